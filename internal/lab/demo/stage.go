package demo

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"portguard/internal/lab"
	"portguard/internal/loader"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

const podList = `{"kind":"PodList","items":[]}`

// stage is all that the demo makes.
type stage struct {
	binary string
	out    io.Writer

	net    *lab.Topology
	bpffs  *lab.BPFFS
	dir    string
	policy string
	daemon *lab.Process
	log    bytes.Buffer
	events <-chan layer.Event
	undo   []func() error
}

func (s *stage) sayf(format string, args ...any) { _, _ = fmt.Fprintf(s.out, format+"\n", args...) }

func (s *stage) build() (err error) {
	if s.net, err = lab.NewTopology(); err != nil {
		return err
	}
	s.undo = append(s.undo, s.net.Close)
	if s.bpffs, err = lab.MountBPFFS(); err != nil {
		return err
	}
	s.undo = append(s.undo, s.bpffs.Close)
	if s.dir, err = os.MkdirTemp("", "portguard-demo-"); err != nil {
		return err
	}
	s.undo = append(s.undo, func() error { return os.RemoveAll(s.dir) })

	listener, err := s.net.Node.Listen(fmt.Sprintf(":%d", kubeletPort))
	if err != nil {
		return err
	}
	kubelet := &http.Server{ReadHeaderTimeout: lab.Patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, podList)
	})}
	go func() { _ = kubelet.Serve(listener) }()
	s.undo = append(s.undo, kubelet.Close)
	return nil
}

func (s *stage) close() (err error) {
	for _, undo := range slices.Backward(s.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (s *stage) config() string { return filepath.Join(s.dir, "config.yaml") }

// command prepares a portguard command that knows of nothing but the demo's own files.
func (s *stage) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, s.binary, args...)
	cmd.Args[0] = "portguard"
	cmd.Env = []string{
		"PORTGUARD_CONFIG=" + s.config(),
		"PORTGUARD_STATE_DIR=" + filepath.Join(s.dir, "state"),
		"PORTGUARD_BPFFS=" + s.bpffs.Path,
	}
	return cmd
}

// output runs a portguard command on the node.
func (s *stage) output(ctx context.Context, args ...string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd := s.command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := s.net.Node.Run(cmd); err != nil {
		return nil, fmt.Errorf("portguard %s: %w\n%s%s", args[0], err, &stdout, &stderr)
	}
	return stdout.Bytes(), nil
}

func (s *stage) write(fastPath policy.FastPath, allow string) action {
	return func(context.Context) error {
		s.policy = fmt.Sprintf(policyFile, fastPath, allow)
		return os.WriteFile(s.config(), []byte(s.policy), 0o600)
	}
}

func (s *stage) showPolicy(context.Context) error {
	for line := range strings.Lines(s.policy) {
		s.sayf("     | %s", strings.TrimSuffix(line, "\n"))
	}
	return nil
}

func (s *stage) startDaemon(ctx context.Context) (err error) {
	cmd := s.command(ctx, "run")
	cmd.Stdout, cmd.Stderr = &s.log, &s.log
	if s.daemon, err = s.net.Node.Start(cmd); err == nil {
		s.undo = append(s.undo, func() error { return s.killDaemon(ctx) })
	}
	return err
}

func (s *stage) killDaemon(context.Context) error {
	_ = s.daemon.Stop(syscall.SIGKILL) // The error is that it was killed.
	return nil
}

// daemonLog ends the daemon and returns what it said, to follow an error.
func (s *stage) daemonLog() string {
	if s.daemon == nil {
		return ""
	}
	_ = s.daemon.Stop(syscall.SIGKILL)
	return "\nthe daemon's log:\n" + s.log.String()
}

// awaitPolicy waits until `portguard status` reads the file's policy back from the kernel.
func (s *stage) awaitPolicy(fastPath policy.FastPath) action {
	return func(ctx context.Context) error {
		var status struct {
			InSync bool
			loader.Status
		}
		var stopped error
		err := lab.Await(func() error {
			select {
			case <-s.daemon.Done():
				stopped = errors.New("the daemon has stopped")
				return nil
			default:
			}
			text, err := s.output(ctx, "status", "-o", "json")
			if err == nil {
				err = json.Unmarshal(text, &status)
			}
			if err == nil && !status.InSync {
				err = fmt.Errorf("the kernel does not hold the file's policy:\n%s", text)
			}
			return err
		})
		if err = errors.Join(stopped, err); err != nil {
			return err
		}
		onEth0 := policy.NoFastPath
		for _, link := range status.Interfaces {
			if link.Name == "eth0" {
				onEth0 = link.FastPath
			}
		}
		if onEth0 != fastPath || status.Fallback != policy.Nftables {
			return fmt.Errorf("this kernel gave the fast path %q and the fallback %q, not %q and %q",
				onEth0, status.Fallback, fastPath, policy.Nftables)
		}
		s.sayf("   status: in step with the file; fast path %s, fallback %s", onEth0, status.Fallback)
		return nil
	}
}

func (s *stage) followEvents(ctx context.Context) error {
	guard, err := lab.Get(s.net.Node.Namespace, func() (*loader.Guard, error) { return loader.New(s.bpffs.Path) })
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	s.undo = append(s.undo, func() error { cancel(); return guard.Close() })
	s.events, err = guard.Events(ctx)
	return err
}

func (s *stage) remove(ctx context.Context) error {
	_, err := s.output(ctx, "remove")
	return err
}
