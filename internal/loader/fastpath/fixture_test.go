package fastpath

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

const guardedPort = 10255

var ingressHooks = []policy.FastPath{policy.TC, policy.XDP}

// fixture is a Path in a namespace of its own.
type fixture struct {
	*Path
	ns          *lab.Namespace
	hasFallback bool
}

func newFixture(t testing.TB, ns *lab.Namespace) *fixture {
	return &fixture{Path: New(labtest.BPFFS(t), "test"), ns: ns}
}

func setOf(prefixes ...string) addrset.Set {
	var b addrset.Builder
	for _, prefix := range prefixes {
		b.AddPrefix(netip.MustParsePrefix(prefix))
	}
	return b.Set()
}

// guarding lets only the members reach guardedPort over TCP and UDP.
func guarding(hook policy.FastPath, members addrset.Set) *policy.Ruleset {
	return &policy.Ruleset{
		Mode: policy.Enforce, FastPath: hook, Fallback: policy.NoFallback,
		IPSets: []policy.IPSet{{Name: "members", Members: members}},
		Rules: []policy.Rule{{Name: "kubelet", Mode: policy.Enforce, IPSets: []int{0}, Ports: []policy.PortRange{
			{Protocol: policy.TCP, First: guardedPort, Last: guardedPort},
			{Protocol: policy.UDP, First: guardedPort, Last: guardedPort},
		}}},
	}
}

// effort cuts a number of repetitions down for an emulated machine.
func effort(repetitions int) int {
	if os.Getenv("PORTGUARD_TEST_VM") != "" {
		return repetitions / 10
	}
	return repetitions
}

func skipUnderEmulation(t *testing.T) {
	if effort(10) < 10 {
		t.Skip("too slow under emulation")
	}
}

func noStep(string) error { return nil }

// switchTo makes a whole change, on the namespace as it is if h is nil.
func (f *fixture) switchTo(rs *policy.Ruleset, h *host.Snapshot) (err error) {
	if h == nil {
		if h, err = host.Read(); err != nil {
			return err
		}
	}
	tx, err := f.Begin(layer.Want{Ruleset: rs, Host: h}, f.hasFallback, noStep)
	if err != nil {
		return err
	}
	return tx.Commit()
}

func (f *fixture) apply(t testing.TB, rs *policy.Ruleset) {
	t.Helper()
	labtest.Check(t, f.ns.Do(func() error { return f.switchTo(rs, nil) }))
}

func (f *fixture) read(t testing.TB, rs *policy.Ruleset) Reading {
	t.Helper()
	reading, err := lab.Get(f.ns, func() (Reading, error) {
		h, err := host.Read()
		if err != nil {
			return Reading{}, err
		}
		return f.Read(layer.Want{Ruleset: rs, Host: h})
	})
	labtest.Check(t, err)
	return reading
}

// wideHost is a node that has the lower half of all addresses.
var wideHost = &host.Snapshot{Local: []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/1"), netip.MustParsePrefix("::/1"), netip.MustParsePrefix("10.0.0.5/32"), netip.MustParsePrefix("2001:db8::5/128"),
}}

// judge loads a Ruleset for wideHost, and returns a function that runs a frame through one of its programs.
func (f *fixture) judge(t testing.TB, rs *policy.Ruleset) func(hook policy.FastPath, frame []byte) (dropped bool, err error) {
	labtest.Check(t, f.ns.Do(func() error { return f.switchTo(rs, wideHost) }))
	// A test run arrives on loopback, which has to count as Ethernet for the parser's shortcut to be tried.
	loopback := ethernetDevicesOf([]*host.Interface{{Index: 1, Ethernet: true}})
	labtest.Check(t, loopback.write(readGeneration(f.pin(currentDir)), bpfMapEthernetDevices))
	return f.runnerOf(t, readGeneration(f.pin(currentDir)))
}

func (f *fixture) runnerOf(t testing.TB, g *generation) func(hook policy.FastPath, frame []byte) (dropped bool, err error) {
	programs := map[policy.FastPath]*ebpf.Program{}
	for hook := range g.Programs {
		programs[hook] = labtest.Keep(t, func() (*ebpf.Program, error) {
			return ebpf.LoadPinnedProgram(filepath.Join(g.dir, programNames[hook]), nil)
		})
	}
	dropCodes := map[policy.FastPath]uint32{policy.TC: 2, policy.XDP: 1}
	return func(hook policy.FastPath, frame []byte) (bool, error) {
		code, err := lab.Get(f.ns, func() (uint32, error) { return programs[hook].Run(&ebpf.RunOptions{Data: frame}) })
		return code == dropCodes[hook], err
	}
}
