// Package agenttest runs the portguard command on a node in throw-away namespaces, and probes it with real traffic.
package agenttest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"portguard/internal/agent"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// The ports on which the node listens.
const (
	PortA uint16 = 10255
	PortB uint16 = 10250
	PortC uint16 = 2379
)

// Node is a lab topology with a policy file, a state directory and a bpffs of its own.
type Node struct {
	*lab.Topology
	// Dir holds Config and StateDir.
	Dir, Config, StateDir, BPFFS string
	// Binary, if it is set, is run in place of this tree's portguard.
	Binary string
	// Env is added to each command's variables.
	Env []string

	t testing.TB
}

// New returns an unguarded node, having shown that the outsider reaches its ports.
func New(t testing.TB) *Node {
	t.Helper()
	n := &Node{Topology: labtest.Topology(t), Dir: t.TempDir(), BPFFS: labtest.BPFFS(t), t: t}
	n.Config, n.StateDir = n.Path("config.yaml"), n.Path("state")
	labtest.Echo(t, n.Node.Namespace, "tcp", PortA, PortB, PortC)
	n.Guards()
	return n
}

// NewParallel is New for a test that runs beside others.
func NewParallel(t *testing.T) *Node {
	t.Helper()
	t.Parallel()
	return New(t)
}

// Policy returns a policy that keeps the ports for the member.
func Policy(ports ...uint16) string {
	list, _ := json.Marshal(ports)
	return fmt.Sprintf("version: 1\nzones:\n  nodes: [%s, %q]\nrules:\n  - {name: private, ports: %s, allow: [nodes]}\n", lab.Nodes4, lab.Nodes6, list)
}

// Path names a file in Dir.
func (n *Node) Path(name string) string { return filepath.Join(n.Dir, name) }

// Write writes a file in place, and returns its path.
func (n *Node) Write(path, text string) string {
	n.t.Helper()
	// A process that another test forks meanwhile would keep the file open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	labtest.Check(n.t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	return path
}

// Command returns portguard with this node's directories, and none of the test's own variables.
func (n *Node) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(cmp.Or(n.Binary, labtest.Binary(n.t)), args...)
	cmd.Dir = n.Dir
	cmd.Env = slices.Concat([]string{
		labtest.RaceOptions, "PORTGUARD_CONFIG=" + n.Config, "PORTGUARD_STATE_DIR=" + n.StateDir, "PORTGUARD_BPFFS=" + n.BPFFS,
	}, n.Env)
	return cmd
}

// Exec runs a command on the node, and returns all that it printed and its exit status.
func (n *Node) Exec(cmd *exec.Cmd) (output string, status int) {
	n.t.Helper()
	var printed bytes.Buffer
	cmd.Stdout, cmd.Stderr = &printed, &printed
	if err := n.Node.Run(cmd); cmd.ProcessState == nil {
		n.t.Fatal(err)
	}
	return printed.String(), cmd.ProcessState.ExitCode()
}

// Expect runs portguard, which must exit with the status and print the text.
func (n *Node) Expect(status int, text string, args ...string) {
	n.t.Helper()
	if output, got := n.Exec(n.Command(args...)); got != status || !strings.Contains(output, text) {
		n.t.Fatalf("portguard %q: want status %d and %q, got %d and:\n%s", args, status, text, got, output)
	}
}

// Apply writes the policy file and applies it.
func (n *Node) Apply(text string, flags ...string) {
	n.t.Helper()
	n.Write(n.Config, text)
	n.Expect(0, "Applied", append([]string{"apply"}, flags...)...)
}

// Reboot empties the kernel and keeps the state directory.
func (n *Node) Reboot() {
	n.t.Helper()
	n.Expect(0, "", "remove", "--state-dir", n.t.TempDir())
	n.Guards()
}

// Status returns what `status -o json` prints.
func (n *Node) Status(flags ...string) agent.Status {
	n.t.Helper()
	output, code := n.Exec(n.Command(append([]string{"status", "-o", "json"}, flags...)...))
	var status agent.Status
	if err := json.Unmarshal([]byte(output), &status); err != nil || status.Ready != (code == 0) {
		n.t.Fatalf("status exited with %d (%v):\n%s", code, err, output)
	}
	return status
}

// AwaitStatus waits until status has these answers, and a reason that holds the text.
func (n *Node) AwaitStatus(ready, inSync bool, reason string, flags ...string) (status agent.Status) {
	n.t.Helper()
	labtest.Eventually(n.t, func() error {
		if status = n.Status(flags...); status.Ready != ready || status.InSync != inSync || !strings.Contains(status.Reason, reason) {
			return fmt.Errorf("want ready %t, in sync %t and the reason %q; got %+v", ready, inSync, reason, status)
		}
		return nil
	})
	return status
}

// HasGap reports whether status lists the named gap.
func (n *Node) HasGap(name string) bool {
	n.t.Helper()
	for _, gap := range n.Status().Gaps {
		if gap.Name == name {
			return true
		}
	}
	return false
}

// Process is a portguard that keeps running.
type Process struct {
	*lab.Process
	t testing.TB

	mu  sync.Mutex
	log bytes.Buffer
}

// Start starts portguard on the node. What it prints is shown if the test fails.
func (n *Node) Start(args ...string) *Process {
	n.t.Helper()
	p, cmd := &Process{t: n.t}, n.Command(args...)
	cmd.Stdout, cmd.Stderr = p, p
	n.t.Cleanup(func() {
		if strings.Contains(p.Log(), "DATA RACE") {
			n.t.Fail()
		}
		if n.t.Failed() {
			n.t.Logf("portguard %q printed:\n%s", args, p.Log())
		}
	})
	p.Process = labtest.Start(n.t, n.Node.Namespace, cmd)
	return p
}

// Daemon writes the policy file, starts the daemon and waits until it is ready.
func (n *Node) Daemon(text string, flags ...string) *Process {
	n.t.Helper()
	n.Write(n.Config, text)
	p := n.Start(append([]string{"run"}, flags...)...)
	p.AwaitLog("msg=ready")
	return p
}

func (p *Process) Write(text []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.log.Write(text)
}

// Log returns all that the process has printed.
func (p *Process) Log() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.log.String()
}

// AwaitLog waits until the process has printed the text.
func (p *Process) AwaitLog(text string) {
	p.t.Helper()
	labtest.Eventually(p.t, func() error {
		if !strings.Contains(p.Log(), text) {
			return fmt.Errorf("%q was not printed", text)
		}
		return nil
	})
}
