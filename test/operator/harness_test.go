// Package operator_test runs the operator's tools as a user would: the real binary, sockets and guard, in namespaces.
package operator_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// shell runs portguard on the machines of a topology, which share one policy file.
type shell struct {
	*lab.Topology
	t           *testing.T
	binary, dir string
	config      string
	env         []string
}

func newShell(t *testing.T) *shell {
	t.Helper()
	t.Parallel()
	s := &shell{Topology: labtest.Topology(t), t: t, binary: labtest.Binary(t), dir: t.TempDir()}
	s.config = filepath.Join(s.dir, "config.yaml")
	s.env = []string{"PORTGUARD_STATE_DIR=" + filepath.Join(s.dir, "state"), "PORTGUARD_BPFFS=" + labtest.BPFFS(t)}
	return s
}

// output is what a command printed.
type output struct {
	t              *testing.T
	stdout, stderr string
}

// command takes a command line, in which FILE is the policy file.
func (s *shell) command(line string) *exec.Cmd {
	cmd := exec.Command(s.binary, strings.Fields(strings.ReplaceAll(line, "FILE", s.config))...)
	cmd.Env = s.env
	return cmd
}

// await runs a command line on the node until what it prints matches every pattern.
func (s *shell) await(line string, patterns ...string) output {
	s.t.Helper()
	var out bytes.Buffer
	labtest.Eventually(s.t, func() error {
		out.Reset()
		cmd := s.command(line)
		cmd.Stdout, cmd.Stderr = &out, &out
		err := s.Node.Run(cmd)
		for _, pattern := range patterns {
			if !regexp.MustCompile("(?m)" + pattern).Match(out.Bytes()) {
				return fmt.Errorf("portguard %s (%w) does not print %#q:\n%s", line, err, pattern, &out)
			}
		}
		return nil
	})
	return output{t: s.t, stdout: out.String()}
}

func (s *shell) nft(text string) {
	s.t.Helper()
	labtest.Check(s.t, s.Node.Run(exec.Command(labtest.NeedProgram(s.t, "nft"), text)))
}

// on runs a command line, and checks its exit status.
func (s *shell) on(h *lab.Host, status int, line string, changes ...func(*exec.Cmd)) output {
	s.t.Helper()
	cmd := s.command(line)
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	for _, change := range changes {
		change(cmd)
	}
	err := h.Run(cmd)
	if cmd.ProcessState == nil || cmd.ProcessState.ExitCode() != status {
		s.t.Fatalf("portguard %s: %v, want status %d\n%s%s", line, err, status, &stdout, &stderr)
	}
	return output{s.t, stdout.String(), stderr.String()}
}

func (s *shell) run(status int, line string) output {
	s.t.Helper()
	return s.on(s.Node, status, line)
}

func (s *shell) write(text string) {
	s.t.Helper()
	labtest.Check(s.t, os.WriteFile(s.config, []byte(text), 0o644))
}

func (s *shell) read() string {
	s.t.Helper()
	text, err := os.ReadFile(s.config)
	labtest.Check(s.t, err)
	return string(text)
}

// connect leaves a connection open that has carried data.
func (s *shell) connect(from *lab.Host, port uint16, to string) net.Conn {
	s.t.Helper()
	conn := labtest.Keep(s.t, func() (net.Conn, error) {
		return from.DialFrom(s.t.Context(), "tcp", netip.AddrPortFrom(netip.Addr{}, port), netip.MustParseAddrPort(to))
	})
	labtest.Check(s.t, lab.Exchange(conn, lab.Patience))
	return conn
}

func (o output) has(patterns ...string) output {
	o.t.Helper()
	return o.match(true, patterns)
}

func (o output) lacks(patterns ...string) output {
	o.t.Helper()
	return o.match(false, patterns)
}

func (o output) match(want bool, patterns []string) output {
	o.t.Helper()
	for _, pattern := range patterns {
		if regexp.MustCompile("(?m)"+pattern).MatchString(o.stdout+o.stderr) != want {
			o.t.Errorf("matching %#q should be %t:\n%s%s", pattern, want, o.stdout, o.stderr)
		}
	}
	return o
}

// decode reads stdout as JSON, in which nothing may be null.
func (o output) decode(into any) {
	o.t.Helper()
	o.lacks(`: null,?$`)
	labtest.Check(o.t, json.Unmarshal([]byte(o.stdout), into))
}
