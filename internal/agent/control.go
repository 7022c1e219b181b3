package agent

// Commands talk to the daemon over a socket in its state directory, which only its user can open.

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// report is what the daemon knows and the kernel does not show.
type report struct {
	Ready, InSync bool
	// Reason says why one of them is not set.
	Reason string
	// Held is set while the daemon's file is.
	Held, OnTrial bool
	// Config is the file that the daemon follows. It is empty if it was given Cluster.
	Config  string
	Cluster []string
	// Follows names the NodeGuardPolicy that takes the place of both, if one does.
	Follows string
	// ConfigDirectory identifies the directory of Config, since a container has another under the same name.
	ConfigDirectory string
	Overrides       config.Overrides
	// Facts is what the enforced policy was compiled with.
	Facts policy.Facts
	Gaps  []loader.Gap
}

// A call with no verb only asks for the report.
const (
	verbApply    = "apply"
	verbConfirm  = "confirm"
	verbRollback = "rollback"
	verbDrops    = "drops"
)

// answerTime bounds the wait for an answer that does not need the daemon's loop.
const answerTime = 10 * time.Second

// Each connection carries one call and one reply.
type call struct {
	Verb string
	// Text is to be applied as if the daemon's file held it.
	Text    []byte
	Options Options
}

type reply struct {
	// Verb is the call's, if the daemon knows what a verb is.
	Verb    string
	Report  report
	Outcome Outcome
	Drops   []state.Drop `json:",omitempty"`
	Error   string
}

var errOtherRelease = errors.New("the daemon is of another release than this command, and cannot do that; restart it")

// settle carries out a call that ends a trial.
func (r *reconciler) settle(c call) (Outcome, error) {
	switch c.Verb {
	case verbConfirm:
		return r.confirm(c.Options.DryRun)
	case verbRollback:
		return r.rollback()
	}
	return Outcome{}, errOtherRelease
}

// withSocketPath gives use a name for the socket that fits a socket address, however long the directory's is.
func withSocketPath(dir string, use func(path string) error) error {
	directory, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer directory.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", directory.Fd(), state.SocketName))
}

// client talks to the daemon that uses a state directory.
type client struct{ dir string }

// report is answered also while the daemon is busy with the kernel.
func (c client) report(ctx context.Context) (*report, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	answer, err := c.exchange(ctx, call{})
	if err != nil {
		return nil, err
	}
	return &answer.Report, nil
}

func (c client) ask(ctx context.Context, what call) (Outcome, error) {
	answer, err := c.exchange(ctx, what)
	switch {
	case err != nil:
	case answer.Verb != what.Verb:
		err = errOtherRelease
	case answer.Error != "":
		err = errors.New(answer.Error)
	}
	return answer.Outcome, err
}

func (c client) exchange(ctx context.Context, what call) (answer reply, err error) {
	err = withSocketPath(c.dir, func(path string) error {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if err != nil {
			return err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if err := json.NewEncoder(conn).Encode(what); err != nil {
			return err
		}
		return json.NewDecoder(conn).Decode(&answer)
	})
	if err != nil {
		err = fmt.Errorf("ask the daemon in %s: %w", c.dir, err)
	}
	return answer, err
}

var errSocketGone = errors.New("its socket was deleted")

// serveControl answers until ctx ends or the socket is gone. We hold the guard's lock, so any old socket is dead.
func (d *daemon) serveControl(ctx context.Context) error {
	socket := filepath.Join(d.dir.Dir, state.SocketName)
	_ = os.Remove(socket)
	var listener *net.UnixListener
	err := cmp.Or(d.dir.Claim(), withSocketPath(d.dir.Dir, func(path string) (err error) {
		listener, err = listenPrivately(ctx, path)
		return err
	}))
	if listener == nil {
		return fmt.Errorf("listen on %s: %w", socket, err)
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	defer os.Remove(socket)
	for {
		_ = listener.SetDeadline(time.Now().Add(time.Second))
		conn, err := listener.Accept()
		if err == nil {
			go d.answer(ctx, conn)
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		} else if _, err := os.Lstat(socket); err != nil {
			d.wake.Raise() // The records may have gone with it.
			return errSocketGone
		}
	}
}

// listenPrivately sets the mode before binding, which leaves no moment in which the umask decides.
func listenPrivately(ctx context.Context, path string) (*net.UnixListener, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		failed := raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) })
		return cmp.Or(failed, err)
	}}
	listener, err := config.Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	private := listener.(*net.UnixListener)
	// By then the path, which goes through a descriptor, leads elsewhere.
	private.SetUnlinkOnClose(false)
	return private, nil
}

func (d *daemon) answer(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	var what call
	if json.NewDecoder(conn).Decode(&what) != nil {
		return
	}
	out := reply{Verb: what.Verb}
	if what.Verb == verbDrops {
		out.Drops = d.drops.list()
	} else if what.Verb != "" {
		var err error
		if out.Outcome, err = d.carryOut(ctx, what); err != nil {
			out.Error = err.Error()
		}
	}
	out.Report = d.report()
	_ = conn.SetWriteDeadline(time.Now().Add(time.Minute))
	_ = json.NewEncoder(conn).Encode(out)
}
