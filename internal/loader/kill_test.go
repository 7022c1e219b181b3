package loader_test

import (
	"errors"
	"fmt"
	gonet "net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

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
		{"fastPath: tc, fallback: none", "fastPath: tc, fallback: none"},
		{"fastPath: tc, fallback: none", "fastPath: xdp, fallback: none"},
		{"fastPath: none", "fastPath: tc, fallback: none"},
		{"fastPath: xdp, fallback: none", "fastPath: none"},
	}
	if os.Getenv("PORTGUARD_TEST_VM") != "" {
		changes = changes[:1]
	}
	for _, layers := range changes {
		t.Run(layers[0]+" to "+layers[1], func(t *testing.T) {
			killAtEachStep(t, policyText(layers[0], oldPort), policyText(layers[1], newPort))
		})
	}
}

func TestAKillWhileAMemberMovesBesideALargeZone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "large.txt")
	labtest.Check(t, os.WriteFile(path, labtest.ZoneFile(10_000), 0o600))
	text := func(reachOld, reachNew string) string {
		return fmt.Sprintf(`{version: 1, zones: {large: {files: [%q]}}, rules: [{name: r, ports: [%d/udp], allow: [large, %s]},
			{name: old, ports: [%d/udp], allow: [%s]}, {name: new, ports: [%d/udp], allow: [%s]}]}`,
			path, keptPort, lab.Nodes4, oldPort, reachOld, newPort, reachNew)
	}
	const outsider, nobody = "203.0.113.9", "192.0.2.1"
	killAtEachStep(t, text(nobody, outsider), text(outsider, nobody))
}

func killAtEachStep(t *testing.T, before, after string) {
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
	// A probe ends with an answer or with a drop that is counted, never with silence.
	isOpen := func(port uint16) bool {
		dropped := func() (sum uint64) {
			counts, err := guard.Counts()
			labtest.Check(t, err)
			for _, count := range counts {
				sum += count.Dropped
			}
			return sum
		}
		conn := labtest.Keep(t, func() (gonet.Conn, error) {
			return net.Outsider.DialContext(t.Context(), "udp", netip.AddrPortFrom(net.Node.V4, port).String())
		})
		counted, answer := dropped(), make(chan error, 1)
		go func() { answer <- lab.Exchange(conn, lab.Patience) }()
		labtest.Eventually(t, func() error {
			if len(answer) == 0 && dropped() == counted {
				return fmt.Errorf("port %d neither answers nor counts a drop", port)
			}
			return nil
		})
		if len(answer) > 0 {
			labtest.Check(t, <-answer)
			return true
		}
		return false
	}
	isReady := func(text string) bool {
		rs, compileErr := compile(text)
		h, hostErr := lab.Get(node, host.Read)
		labtest.Check(t, compileErr, hostErr)
		status, err := guard.Status(rs, h)
		labtest.Check(t, err)
		return status.Enforcing
	}
	enforced := func() phase {
		if isOpen(keptPort) {
			t.Fatal("a port that both policies guard is open")
		}
		labtest.Check(t, net.Member.Reach("udp", port, lab.Patience))
		switch oldOpen, newOpen := isOpen(oldPort), isOpen(newPort); {
		case oldOpen && newOpen:
			t.Fatal("neither policy is enforced")
		case newOpen:
			return oldPolicy
		case oldOpen:
			return newPolicy
		}
		return bothPolicies
	}
	oneLayer := strings.Contains(before, "fastPath: tc, fallback: none") && strings.Contains(after, "fastPath: tc, fallback: none")

	reached := oldPolicy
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

		now := enforced()
		switch {
		case now < reached:
			t.Fatalf("step %d: %s, after an earlier step had %s", step, now, reached)
		case now == bothPolicies && oneLayer:
			t.Fatalf("step %d: one layer enforces %s", step, now)
		case now != oldPolicy && isReady(before), now != newPolicy && isReady(after):
			t.Fatalf("step %d: the kernel has %s, and reads back whole as another", step, now)
		}
		reached = now

		// The next start may want either policy, and gets just that.
		settle([]string{after, before}[step%2])
		if got, want := enforced(), []phase{newPolicy, oldPolicy}[step%2]; got != want {
			t.Fatalf("step %d: the next start leaves %s, not %s", step, got, want)
		}
	}
}

// phase is how far a change has come. Both policies are enforced only between the switches of two layers.
type phase int

const (
	oldPolicy phase = iota
	bothPolicies
	newPolicy
)

func (p phase) String() string {
	return []string{"the old policy", "both policies", "the new policy"}[p]
}
