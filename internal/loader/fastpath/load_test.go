package fastpath

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// largest has as many rules and sources as a policy can, and every feature that adds code.
func largest() *policy.Ruleset {
	rs := guarding(policy.XDP, setOf("10.0.0.0/24"))
	for i := 1; i < policy.MaxIPSets; i++ {
		members := setOf(fmt.Sprintf("10.%d.%d.0/24", 1+i/256, i%256))
		rs.IPSets = append(rs.IPSets, policy.IPSet{Name: fmt.Sprint(i), Members: members, Via: []string{"eth*"}[:i%2]})
	}
	for i := 1; i < policy.MaxRules; i++ {
		rs.Rules = append(rs.Rules, policy.Rule{
			Name: fmt.Sprint(i), Mode: []policy.Mode{policy.Enforce, policy.Audit}[i%2], IPSets: []int{i},
			Ports: []policy.PortRange{{Protocol: policy.SCTP, First: uint16(i), Last: uint16(i)}},
		})
	}
	rs.Rules[0].IPSets = []int{policy.MaxIPSets - 2}
	rs.IPSets[0].Members = largeZone()
	for i := 1; i <= policy.MaxScopedRules; i++ {
		rule := &rs.Rules[i]
		rule.Scope, rule.Reject, rule.Rate = policy.Scope{To: setOf("10.0.0.5/32"), Via: []string{"eth0"}}, true, policy.Rate{Count: 1, Per: time.Hour}
	}
	rs.Rules[policy.MaxRules-1] = policy.Rule{Name: policy.DefaultRule, Mode: policy.Enforce, Ports: policy.PortSet{{Protocol: unix.IPPROTO_GRE}}}
	rs.Cluster, rs.Block = []int{2, 3}, &policy.Rule{Name: policy.BlockedRule, Mode: policy.Enforce, IPSets: []int{4, 5}}
	return rs
}

// withCapabilities runs f on a thread that has only those, and then discards the thread.
func withCapabilities(ns *lab.Namespace, capabilities []int, f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		var sets [2]unix.CapUserData
		for _, capability := range capabilities {
			sets[capability/32].Effective |= 1 << (capability % 32)
			sets[capability/32].Permitted |= 1 << (capability % 32)
		}
		err := unix.Setns(ns.FD(), unix.CLONE_NEWNET)
		if err == nil {
			err = unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
		}
		if err == nil {
			err = f()
		}
		done <- err
	}()
	return <-done
}

// The verifier is stricter without CAP_PERFMON, and each setting leaves it different code.
func TestLoadWithFewestCapabilities(t *testing.T) {
	f := newFixture(t, labtest.Namespace(t))
	labtest.Keep(t, func() (*lab.Tap, error) { return f.ns.Tap("eth0", "10.0.0.5/24") })
	capabilities := []int{unix.CAP_BPF, unix.CAP_NET_ADMIN}
	// Without it, Linux 6.1 takes a narrow write over a spilled number for an attack on a pointer.
	if hasTCX, _ := lab.Get(f.ns, func() (bool, error) { return f.hasTCX(), nil }); !hasTCX {
		capabilities = append(capabilities, unix.CAP_PERFMON)
	}
	for _, hasFallback := range []bool{false, true} {
		labtest.Check(t, withCapabilities(f.ns, capabilities, func() error {
			h, err := host.Read()
			if err != nil {
				return err
			}
			tx, err := f.Begin(layer.Want{Ruleset: largest(), Host: h}, hasFallback, noStep)
			if err != nil {
				return err
			}
			return tx.Commit()
		}))
		if g := readGeneration(f.pin(currentDir)); g.NoXDP != "" {
			t.Fatalf("part of the program was refused: %+v", g.label)
		}
		if r := f.read(t, largest()); len(r.Drift) > 0 || r.Interfaces[0].Hook != policy.XDP {
			t.Errorf("read back %+v", r)
		}
		run := f.runnerOf(t, readGeneration(f.pin(currentDir)))
		for source, want := range map[string]bool{"10.2.126.1": false, "10.2.124.1": true} {
			for _, hook := range ingressHooks {
				if got, err := run(hook, udpFrame(netip.MustParseAddr(source), 0)); err != nil || got != want {
					t.Errorf("%s: %s dropped = %v (%v), want %v", hook, source, got, err, want)
				}
			}
		}
	}
}

func TestARefusalIsNotForEver(t *testing.T) {
	f := newFixture(t, labtest.Namespace(t))
	first, second := guarding(policy.TC, setOf("10.0.0.0/24")), guarding(policy.TC, setOf("10.0.1.0/24"))
	load := func(rs *policy.Ruleset) error { return f.ns.Do(func() error { return f.switchTo(rs, nil) }) }
	refuse := func(rs *policy.Ruleset) {
		t.Helper()
		_, err := lab.Get(f.ns, func() (*Transaction, error) {
			return f.Begin(layer.Want{Ruleset: rs, Host: wideHost}, false, func(string) error { return unavailable("refused") })
		})
		if again := load(rs); !errors.Is(err, layer.ErrUnavailable) || !errors.Is(again, layer.ErrUnavailable) {
			t.Fatalf("the refusal gave %v, and the next pass %v", err, again)
		}
	}

	refuse(first)
	labtest.Check(t, load(second))

	refuse(first)
	f.refused.until = f.refused.until.Add(-refusalPause)
	labtest.Check(t, load(first))
	if r := f.read(t, first); r.Unavailable != "" || r.Digest != first.Digest() {
		t.Errorf("read back %+v", r)
	}
}

func TestABuildThatFailsLeavesNothingUnfinished(t *testing.T) {
	f, rs := newFixture(t, labtest.Namespace(t)), guarding(policy.TC, setOf("10.0.0.0/24"))
	f.apply(t, rs)
	counts := labtest.Keep(t, func() (*ebpf.Map, error) { return f.persistentMap(bpfMapCounts) })
	labtest.Check(t, counts.Freeze())
	renamed := guarding(policy.TC, setOf("10.0.0.0/24"))
	renamed.Rules[0].Name = "needs a counter"
	if err := f.ns.Do(func() error { return f.switchTo(renamed, nil) }); err == nil {
		t.Fatal("the build did not fail")
	}
	if r := f.read(t, rs); r.Unfinished || len(r.Drift) > 0 {
		t.Errorf("read back %+v", r)
	}
}

func TestPrivateMountsAreToldFromTheHosts(t *testing.T) {
	const root = "1 0 0:1 / / rw shared:1 - ext4 /dev/vda rw\n"
	for mounts, want := range map[string]bool{
		root + "2 1 0:2 / /sys/fs/bpf rw,nosuid - bpf bpf rw\n":                                          true,
		root + "2 1 0:2 / /sys/fs/bpf rw master:7 - bpf bpf rw\n":                                        false,
		root + "2 1 0:2 / /sys/fs/bpf rw shared:7 - bpf bpf rw\n":                                        false,
		root + "2 1 0:2 / /sys/fs/bpf rw master:7 - bpf bpf rw\n3 2 0:3 / /sys/fs/bpf rw - bpf bpf rw\n": true,
		root + "2 1 0:2 / /sys/fs/bpf rw master:7 - bpf bpf rw\n3 1 0:3 / /sys/fs/b rw - bpf bpf rw\n":   false,
	} {
		if got := isPrivateMount(mounts, "/sys/fs/bpf"); got != want {
			t.Errorf("private = %v for\n%s", got, mounts)
		}
	}
}
