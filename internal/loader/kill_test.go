package loader_test

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

const (
	victimVariable   = "PORTGUARD_TEST_VICTIM"
	keptPort         = 10255 // both policies guard it
	oldPort, newPort = 1000, 2000
)

// TestMain doubles as the process that is killed: it takes a bpffs, a step number, and the old and the new policy.
func TestMain(m *testing.M) {
	if os.Getenv(victimVariable) == "" {
		m.Run()
		return
	}
	stepsLeft, _ := strconv.Atoi(os.Args[2])
	guard, err := loader.New(os.Args[1])
	if err == nil {
		_, err = applyAndRead(guard, os.Args[3]) // A daemon knows the policy that it replaces.
	}
	if err == nil {
		guard.BeforeStep = func(string) error {
			if stepsLeft--; stepsLeft < 0 {
				return syscall.Kill(os.Getpid(), syscall.SIGKILL)
			}
			return nil
		}
		_, err = applyAndRead(guard, os.Args[4])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func policyText(layers string, otherPort int) string {
	return fmt.Sprintf("{version: 1, %s, rules: [{name: r, ports: [%d/udp, %d/udp], allow: [%s]}]}", layers, keptPort, otherPort, lab.Nodes4)
}

func compile(text string) (*policy.Ruleset, error) {
	parsed, err := config.Parse("test.yaml", []byte(text), nil)
	if err != nil {
		return nil, err
	}
	return policy.Compile(parsed, policy.Facts{})
}

// applyAndRead must run in the guard's namespace.
func applyAndRead(guard *loader.Guard, text string) (loader.Status, error) {
	rs, compileErr := compile(text)
	h, err := host.Read()
	if err = errors.Join(compileErr, err); err == nil {
		_, err = guard.Apply(rs, h)
	}
	if err != nil {
		return loader.Status{}, err
	}
	return guard.Status(rs, h)
}

func TestAKillAtAnyStepOpensNothingAndIsClearedUp(t *testing.T) {
	changes := [][2]string{
		{"fastPath: tc", "fastPath: tc"},
		{"fastPath: xdp", "fastPath: xdp"},
		{"fastPath: tc, fallback: none", "fastPath: xdp, fallback: none"},
		{"fastPath: none", "fastPath: tc, fallback: none"},
		{"fastPath: xdp, fallback: none", "fastPath: none"},
	}
	if os.Getenv("PORTGUARD_TEST_VM") != "" {
		changes = changes[:1]
	}
	for _, layers := range changes {
		t.Run(layers[0]+" to "+layers[1], func(t *testing.T) {
			killAtEachStep(t, policyText(layers[0], oldPort), policyText(layers[1], newPort), layers[0] == layers[1])
		})
	}
}

func killAtEachStep(t *testing.T, before, after string, sameLayers bool) {
	net, bpffs := labtest.Topology(t), labtest.BPFFS(t)
	node, port := net.Node.Namespace, netip.AddrPortFrom(net.Node.V4, keptPort)
	labtest.Echo(t, node, "udp", keptPort, oldPort, newPort)
	labtest.Check(t, net.Outsider.Reach("udp", port, lab.Patience))
	guard := newGuard(t, node, bpffs)
	settle := func(text string) {
		status, err := lab.Get(node, func() (loader.Status, error) { return applyAndRead(guard, text) })
		leftovers, _ := filepath.Glob(filepath.Join(bpffs, "portguard", "*", "next"))
		if err != nil || !status.Enforcing || len(leftovers) > 0 {
			t.Fatalf("after the next start: %+v, leftovers %v, error %v", status, leftovers, err)
		}
	}
	dropped := func() uint64 {
		counts, err := guard.Counts()
		labtest.Check(t, err)
		return counts[policy.IDOf("r")].Dropped
	}

	for step := 0; ; step++ {
		settle(before)
		victim := exec.Command("/proc/self/exe", bpffs, strconv.Itoa(step), before, after)
		victim.Env, victim.Stderr = slices.Concat(os.Environ(), []string{victimVariable + "=1"}), os.Stderr
		if node.Run(victim) == nil {
			if step < 2 {
				t.Fatalf("the change had only %d steps", step)
			}
			return
		}
		if victim.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
			t.Fatalf("step %d: the change failed by itself", step)
		}

		counted := dropped()
		labtest.Check(t, net.Outsider.Send(port))
		labtest.Eventually(t, func() error {
			if dropped() == counted {
				return fmt.Errorf("step %d: no drop was counted", step)
			}
			return net.Member.Reach("udp", port, lab.Patience)
		})
		if sameLayers {
			expectAPolicy(t, net)
		}
		// The next start may want either policy.
		settle([]string{after, before}[step%2])
	}
}

// expectAPolicy checks that, of the two ports on which the policies differ, one at least is closed.
func expectAPolicy(t *testing.T, net *lab.Topology) {
	t.Helper()
	isOpen := func(port uint16) bool {
		return net.Outsider.Reach("udp", netip.AddrPortFrom(net.Node.V4, port), 50*time.Millisecond) == nil
	}
	if isOpen(oldPort) && isOpen(newPort) {
		t.Fatal("neither policy is enforced")
	}
}
