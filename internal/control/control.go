// Package control lets other commands talk to the daemon, over a socket in its state folder that only its user can open.
package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/state"
)

// Report is what the daemon knows and the kernel does not show.
type Report struct {
	Ready  bool `json:"ready"`
	InSync bool `json:"inSync"`
	// Reason says why one of them is not set.
	Reason string `json:"reason"`
	// Config is the file that the daemon follows. It is empty if it was given Cluster.
	Config  string   `json:"config"`
	Cluster []string `json:"cluster"`
	// ConfigFolder identifies the folder of Config, since a container has another under the same name.
	ConfigFolder string          `json:"configFolder"`
	Overrides    state.Overrides `json:"overrides"`
	// Facts is what the enforced policy was compiled with, if it follows Kubernetes.
	Facts *policy.Facts `json:"facts"`
	Gaps  []loader.Gap  `json:"gaps"`
	// SaveError says why the last good policy is not saved.
	SaveError string `json:"saveError"`
	// Trial is the ID of the trial that is enforced, if one is.
	Trial string `json:"trial"`
}

// TrialRequest asks the daemon to enforce a text for a while, as if its policy file held it.
type TrialRequest struct {
	ID     string        `json:"id"`
	Text   []byte        `json:"text"`
	Within time.Duration `json:"within"`
}

// Daemon is what answers on the socket.
type Daemon interface {
	Report() Report
	// Reload reads the files again, soon.
	Reload()
	// Try returns once the trial is enforced or has failed.
	Try(context.Context, TrialRequest) error
}

// Each connection carries one request and one reply.
type request struct {
	Reload bool          `json:"reload,omitempty"`
	Trial  *TrialRequest `json:"trial,omitempty"`
}

type reply struct {
	Report Report `json:"report"`
	Error  string `json:"error,omitempty"`
}

// withSocketPath gives use a name for the socket that fits a socket address, however long the folder's is.
func withSocketPath(dir string, use func(path string) error) error {
	folder, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer folder.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), state.SocketName))
}

// FolderID identifies a folder across mount namespaces. It is empty if there is none.
func FolderID(path string) string {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return ""
	}
	return fmt.Sprintf("%d:%d", stat.Dev, stat.Ino)
}

// Client talks to the daemon that uses a state folder.
type Client struct{ Dir string }

// Report asks how the daemon is doing. It answers also while it is busy with the kernel.
func (c Client) Report(ctx context.Context) (*Report, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	return c.call(ctx, request{})
}

// Reload makes the daemon read its files now. It does not wait for that.
func (c Client) Reload(ctx context.Context) error {
	_, err := c.call(ctx, request{Reload: true})
	return err
}

// Try hands a trial to the daemon, and returns once it is enforced.
func (c Client) Try(ctx context.Context, trial TrialRequest) error {
	_, err := c.call(ctx, request{Trial: &trial})
	return err
}

func (c Client) call(ctx context.Context, ask request) (*Report, error) {
	var answer reply
	err := withSocketPath(c.Dir, func(path string) error {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if err != nil {
			return err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if err := json.NewEncoder(conn).Encode(ask); err != nil {
			return err
		}
		return json.NewDecoder(conn).Decode(&answer)
	})
	if err != nil {
		return nil, fmt.Errorf("ask the daemon in %s: %w", c.Dir, err)
	}
	if answer.Error != "" {
		return nil, errors.New(answer.Error)
	}
	return &answer.Report, nil
}
