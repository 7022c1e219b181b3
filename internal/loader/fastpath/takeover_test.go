package fastpath

import (
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// guardedNode is a node with an echo server on guardedPort, which the outsider has reached.
type guardedNode struct {
	*fixture
	net *lab.Topology
}

func newGuardedNode(t *testing.T) *guardedNode {
	topology := labtest.Topology(t)
	n := &guardedNode{newFixture(t, topology.Node.Namespace), topology}
	labtest.Echo(t, n.ns, "udp", guardedPort)
	labtest.Check(t, topology.Outsider.Reach("udp", n.port(), lab.Patience))
	return n
}

func (n *guardedNode) port() netip.AddrPort { return netip.AddrPortFrom(n.net.Node.V4, guardedPort) }

func (n *guardedNode) dropped(t *testing.T) uint64 {
	counts, err := n.Counts()
	labtest.Check(t, err)
	return counts[policy.IDOf("kubelet")].Dropped
}

// expectGuarded checks that an outsider's datagram is counted as dropped, and a member is served.
func (n *guardedNode) expectGuarded(t *testing.T) {
	t.Helper()
	before := n.dropped(t)
	labtest.Check(t, n.net.Outsider.Send(n.port()))
	labtest.Eventually(t, func() error {
		if n.dropped(t) == before {
			return errors.New("no drop was counted")
		}
		return nil
	})
	labtest.Check(t, n.net.Member.Reach("udp", n.port(), lab.Patience))
}

func namesIn(t *testing.T, dir string) (names []string) {
	paths, err := pinsIn(dir)
	labtest.Check(t, err)
	for _, path := range paths {
		names = append(names, filepath.Base(path))
	}
	return names
}

func TestAnotherLayoutIsTakenOverWithNoGap(t *testing.T) {
	for _, hook := range ingressHooks {
		n, rs := newGuardedNode(t), guarding(hook, setOf(lab.Nodes4))
		n.apply(t, rs)
		n.expectGuarded(t)

		old := readGeneration(n.pin(currentDir))
		old.Layout++
		text, err := json.Marshal(old.label)
		labtest.Check(t, err, writeNote(filepath.Join(old.dir, labelNote), text), os.Mkdir(n.pin("elsewhere"), dirMode))
		for _, name := range []string{bpfMapInterfaces, bpfMapDestinations, programNames[hook]} {
			labtest.Check(t, os.Rename(filepath.Join(old.dir, name), filepath.Join(n.pin("elsewhere"), name)))
		}
		// The same name now holds something else, as it may in another layout.
		labtest.Check(t, writeNote(filepath.Join(old.dir, bpfMapInterfaces), []byte("?")))
		links, counted := namesIn(t, n.pin(linksDir)), n.dropped(t)

		successor := New(n.bpffs, "test")
		labtest.Check(t, n.ns.Do(func() error {
			h, err := host.Read()
			if err != nil {
				return err
			}
			tx, err := successor.Begin(layer.Want{Ruleset: rs, Host: h}, false, func(string) error {
				n.expectGuarded(t)
				return nil
			})
			if err != nil {
				return err
			}
			return tx.Commit()
		}))

		n.expectGuarded(t)
		if now := readGeneration(n.pin(currentDir)); !now.isOwn() || now.Programs[hook] == old.Programs[hook] {
			t.Errorf("%s: the old generation is still there: %+v", hook, now.label)
		}
		wantPins := []string{currentDir, persistentDir}
		if hook == policy.XDP {
			wantPins = []string{currentDir, dispatcherDir, persistentDir}
		}
		if len(links) > 0 { // A clsact filter has no pin.
			wantPins = append(wantPins, linksDir)
		}
		if diff := cmp.Diff(wantPins, namesIn(t, n.dir)); diff != "" {
			t.Errorf("%s: pins (-want +got):\n%s", hook, diff)
		}
		if !cmp.Equal(links, namesIn(t, n.pin(linksDir))) || n.dropped(t) <= counted {
			t.Errorf("%s: the links or the counters were replaced", hook)
		}
	}
}

func TestAProgramPinnedInAnotherBPFFSIsReplaced(t *testing.T) {
	for _, hook := range ingressHooks {
		n := newGuardedNode(t)
		newFixture(t, n.ns).apply(t, guarding(hook, setOf("203.0.113.0/24")))
		rs := guarding(hook, setOf(lab.Nodes4))
		if r := n.read(t, rs); !r.Present || len(r.Drift) == 0 {
			t.Errorf("%s: the other program went unnoticed: %+v", hook, r)
		}
		n.apply(t, rs)
		n.expectGuarded(t)

		labtest.Check(t, n.ns.Do(New(t.TempDir(), "test").Remove), n.net.Outsider.Reach("udp", n.port(), lab.Patience))
	}
}

func TestClsactGoesFirstAndLeavesOthersAlone(t *testing.T) {
	n, rs := newGuardedNode(t), guarding(policy.TC, setOf(lab.Nodes4))
	n.avoidTCX, rs.Interfaces = true, []string{"eth0"}
	eth0, err := n.ns.Link("eth0")
	labtest.Check(t, err)
	hasQdisc := func() bool {
		qdiscs, err := n.ns.Netlink.QdiscList(eth0)
		labtest.Check(t, err)
		return len(qdiscs) > 0 && qdiscs[len(qdiscs)-1].Type() == "clsact"
	}

	n.apply(t, rs)
	n.expectGuarded(t)
	if r := n.read(t, rs); !r.Clsact || !hasQdisc() {
		t.Fatalf("no filter holds the program: %+v", r)
	}
	if labtest.Check(t, n.ns.Do(n.Remove)); hasQdisc() {
		t.Error("our qdisc was left behind")
	}

	// As Cilium does it, with a program that ends the chain.
	n.apply(t, rs)
	labtest.Check(t, n.ns.Netlink.FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: eth0.Attrs().Index, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL, Priority: 1, Handle: 1,
		},
		Fd: labtest.Keep(t, acceptEverything).FD(), Name: "cni", DirectAction: true,
	}), n.net.Outsider.Reach("udp", n.port(), lab.Patience))
	if r := n.read(t, rs); len(r.Drift) != 1 {
		t.Errorf("drift = %q, want the filter ahead", r.Drift)
	}
	n.apply(t, rs)
	n.expectGuarded(t)

	labtest.Check(t, n.ns.Do(n.Remove))
	if left, err := n.ns.Netlink.FilterList(eth0, netlink.HANDLE_MIN_INGRESS); err != nil || len(left) != 1 {
		t.Errorf("filters left = %v (%v), want the CNI's alone", left, err)
	}
}

func acceptEverything() (*ebpf.Program, error) {
	return ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()}})
}
