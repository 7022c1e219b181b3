package fastpath

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// driversProgram returns the program that eth0's driver was given. Updating the link would change it.
func (n *guardedNode) driversProgram(t *testing.T) uint32 {
	t.Helper()
	h, err := lab.Get(n.ns, host.Read)
	labtest.Check(t, err)
	return h.Named("eth0").XDP.Driver
}

func TestChangesDoNotReachTheXDPDriver(t *testing.T) {
	n := newGuardedNode(t)
	n.apply(t, guarding(policy.XDP, setOf(lab.Nodes4)))
	attached := n.driversProgram(t)

	for i := range 3 {
		n.Path = New(n.bpffs, "test")
		n.apply(t, guarding(policy.XDP, setOf("203.0.113.0/24")))
		labtest.Check(t, n.net.Outsider.Reach("udp", n.port(), lab.Patience))
		rs := guarding(policy.XDP, setOf(lab.Nodes4, fmt.Sprintf("192.0.2.%d/32", i)))
		rs.Rules[0].Ports[0].Last += uint16(i)
		n.apply(t, rs)
		n.expectGuarded(t)
		if now := n.driversProgram(t); now == 0 || now != attached {
			t.Fatalf("the driver had program %d, and has %d", attached, now)
		}
	}
}

func TestALinkWithoutAWholeDispatcherIsRepaired(t *testing.T) {
	n, rs := newGuardedNode(t), guarding(policy.XDP, setOf(lab.Nodes4))
	n.apply(t, rs)
	for _, pin := range []string{n.dispatcher().slotPin(), n.dispatcher().programPin()} {
		if labtest.Check(t, os.Remove(pin)); len(n.read(t, rs).Drift) == 0 {
			t.Errorf("the loss of %s does not show", pin)
		}
		n.apply(t, rs)
		n.expectGuarded(t)
	}

	// Under pin layout 1, the link held the generation's program itself.
	attached := n.driversProgram(t)
	pins, _ := filepath.Glob(filepath.Join(n.pin(linksDir), "xdp-*"))
	l := labtest.Keep(t, func() (link.Link, error) { return link.LoadPinnedLink(pins[0], nil) })
	labtest.Check(t, l.Update(labtest.Keep(t, func() (*ebpf.Program, error) {
		return ebpf.LoadPinnedProgram(filepath.Join(n.pin(currentDir), bpfProgPortguardXdp), nil)
	})))
	n.apply(t, guarding(policy.XDP, setOf(lab.Nodes4, "192.0.2.0/24")))
	if n.expectGuarded(t); n.driversProgram(t) != attached {
		t.Error("the link was not given the dispatcher")
	}
}

func TestXDPWaitsUntilTheLinkIsConfigured(t *testing.T) {
	f, rs := newFixture(t, labtest.Namespace(t)), guarding(policy.XDP, setOf(lab.Nodes4))
	labtest.Keep(t, func() (*lab.Tap, error) { return f.ns.Tap("eth0") })
	expect := func(want policy.FastPath, when string) {
		t.Helper()
		f.apply(t, rs)
		if got := f.read(t, rs).Interfaces[0]; got.Hook != want || (got.Reason == "") != (want == policy.XDP) {
			t.Errorf("%s: %+v", when, got)
		}
	}
	labtest.Check(t, f.ns.Down("eth0"))
	expect(policy.TC, "down")
	labtest.Check(t, f.ns.Up("eth0"))
	expect(policy.TC, "with no address")
	labtest.Check(t, f.ns.Address("eth0", "10.0.0.5/24"))
	expect(policy.XDP, "configured")
	labtest.Check(t, f.ns.Down("eth0"))
	expect(policy.XDP, "down again")
}
