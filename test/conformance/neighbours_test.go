package conformance

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

func TestACNIThatCameFirstStillRuns(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		eth1 := n.tap("eth1")
		modern, legacy := n.standIn(ebpf.SchedCLS, acceptAll), n.standIn(ebpf.SchedCLS, acceptAll)
		modern.attach(eth0, link.Tail())
		legacy.attachFilter(eth1, 0)
		n.check(standard, append(eth0.basics(), eth1.basics()...)...)
		modern.sees(eth0.basics()...)
		legacy.sees(eth1.basics()...)

		n.must(n.guard.Remove())
		for w, program := range map[*wire]*standIn{eth0: modern, eth1: legacy} {
			if got := w.programs(); !slices.Equal(got, []ebpf.ProgramID{program.id()}) {
				n.t.Errorf("%s is left with programs %d, want only the CNI's", w.name, got)
			}
		}
	}, everyLayer...)
}

func TestACNIThatComesLaterStillRuns(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.basics()...)
		cni := n.standIn(ebpf.SchedCLS, acceptAll)
		cni.attach(eth0, link.Tail())
		if n.fastPath == policy.TC && !n.hasTCX() {
			n.reapply() // The CNI's filter displaces ours, which is a known gap.
		}
		cni.sees(eth0.basics()...)
		n.inStep()
	})
}

func TestAProgramPlacedAheadIsOvertaken(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.basics()...)
		cni := n.standIn(ebpf.SchedCLS, acceptAll)
		cni.attach(eth0, link.Head())
		n.damaged(eth0.basics(), n.hasFallback())
		cni.sees(eth0.basics()...)
	}, bothLayers, tcAlone)
}

func TestDamageInTheMiddleOfAPassIsReportedAsRepaired(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.basics()...)
		cni := n.standIn(ebpf.SchedCLS, acceptAll)
		n.guard.BeforeStep = func(step string) error {
			if step == "change the fast path" {
				cni.attach(eth0, link.Head())
			}
			return nil
		}
		if result := n.reapply(); len(result.Repairs) != 1 {
			n.t.Errorf("want one repair, got %+v", result)
		}
		n.guard.BeforeStep = nil
		n.inStep()
		cni.sees(eth0.basics()...)
	}, tcAlone)
}

func TestAnInterfaceThatGoesInTheMiddleOfAPassIsNoDamage(t *testing.T) {
	withFrames(t, func(n *node, _ *wire) {
		eth1 := n.tap("eth1")
		n.apply(standard)
		earlier := n.snapshot()
		n.must(eth1.Close())
		if result, err := n.guard.Apply(n.ruleset, earlier); err != nil || len(result.Repairs) > 0 {
			n.t.Errorf("got %+v, %v", result, err)
		}
	}, bothLayers)
}

// damaged checks whether another layer holds after damage, and that the next apply repairs it.
func (n *node) damaged(wants []want, otherLayerHolds bool) {
	n.t.Helper()
	if otherLayerHolds {
		n.expect(wants...)
	} else {
		for _, w := range wants {
			n.must(w.err()) // Otherwise there was no damage to repair.
		}
	}
	n.repairs()
	n.expect(wants...)
}

func TestACNIThatRedirectsNodePorts(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		pod := n.tap("pod0")
		n.standIn(ebpf.SchedCLS, redirectTo(pod)).attach(eth0, link.Tail())
		wants := dualStack(func(f family) []want {
			return []want{
				eth0.forwards(tcp(f.outsider, f.node, 30080), pod).droppedBy("rule"),
				eth0.forwards(tcp(f.member, f.node, 30080), pod).passes(),
			}
		})
		labtest.Eventually(n.t, wants[0].err)
		n.unguarded(wants...)
		n.apply(oneRule("30080", "nodes"))
		if !n.hasFastPath() {
			n.admitsGap(gapBypass)
			wants = escaping(wants)
		}
		n.expect(wants...)
	})
}

func TestADeletedQdisc(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.standIn(ebpf.SchedCLS, acceptAll).attachFilter(eth0, 0)
		n.check(standard, eth0.basics()...)
		n.must(n.Netlink.QdiscDel(clsact(eth0)))
		if n.fastPath == policy.TC && !n.hasTCX() {
			n.damaged(eth0.basics(), n.hasFallback())
		}
		n.expect(eth0.basics()...)
		n.inStep()
	})
}

func TestADetachedProgramIsPutBack(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.basics()...)
		for _, path := range n.pins() {
			if pinned, err := link.LoadPinnedLink(path, nil); err == nil {
				n.must(pinned.Detach(), pinned.Close())
			}
		}
		if n.fastPath == policy.TC && !n.hasTCX() {
			n.must(n.Netlink.QdiscDel(clsact(eth0)))
		}
		n.damaged(eth0.basics(), n.hasFallback())
	}, bothLayers, tcAlone, xdpAlone)
}

func TestAForeignXDPProgramIsLeftAlone(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		foreign := n.standIn(ebpf.XDP, xdpPass)
		device, err := n.Link("eth0")
		n.must(err)
		n.must(n.Do(func() error { return netlink.LinkSetXdpFd(device, foreign.FD()) }))
		n.unguarded(eth0.basics()...)
		n.ruleset = n.compile(standard)
		n.reapply()
		n.expect(eth0.basics()...)
		if got := n.fastPathOn("eth0"); n.fastPath == policy.XDP && (got.FastPath != policy.TC || got.Reason == "") {
			n.t.Errorf("status shows %+v, want tc and the reason", got)
		}
		n.inStep()
		n.must(n.guard.Remove())
		if got := eth0.programs(); !slices.Equal(got, []ebpf.ProgramID{foreign.id()}) {
			n.t.Errorf("eth0 is left with programs %d, want only the foreign one", got)
		}
	}, bothLayers, xdpAlone)
}

func TestFlushRuleset(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.basics()...)
		n.nftables(n.Namespace, (*nftables.Conn).FlushRuleset)
		if n.hasFallback() {
			n.damaged(eth0.basics(), n.hasFastPath())
		}
		n.expect(eth0.basics()...)
		n.inStep()
	})
}

// pins returns the files in the node's BPF file system.
func (n *node) pins() (paths []string) {
	n.t.Helper()
	n.must(filepath.WalkDir(n.bpffs, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && filepath.Ext(path) != ".debug" { // The kernel may put its own there.
			paths = append(paths, path)
		}
		return err
	}))
	return paths
}

// surroundings is what the guard must leave as it found it.
type surroundings struct {
	Sysctls map[string]string
	MTU     int
	Foreign []*nftables.Rule
}

// traces is what the guard may add to, until it is removed.
type traces struct {
	Tables, Qdiscs, Pins []string
	Programs             []ebpf.ProgramID
}

func (w *wire) survey() (s surroundings, t traces) {
	n := w.n
	n.t.Helper()
	s.Sysctls = map[string]string{}
	n.must(n.Do(func() error {
		for _, pattern := range []string{"ipv?/conf/all/*", "ipv?/conf/eth0/*", "netfilter/nf_conntrack_[at]*"} {
			paths, _ := filepath.Glob("/proc/sys/net/" + pattern)
			for _, path := range paths {
				value, _ := os.ReadFile(path) // Some cannot be read until they are set.
				s.Sysctls[path] = string(value)
			}
		}
		return nil
	}))
	n.nftables(n.Namespace, func(conn *nftables.Conn) {
		tables, err := conn.ListTables()
		n.must(err)
		for _, table := range tables {
			t.Tables = append(t.Tables, table.Name)
		}
		s.Foreign, err = conn.GetRules(foreignTable, &nftables.Chain{Name: "services"})
		n.must(err)
	})
	device, err := n.Link(w.name)
	n.must(err)
	qdiscs, err := n.Netlink.QdiscList(device)
	n.must(err)
	for _, qdisc := range qdiscs {
		t.Qdiscs = append(t.Qdiscs, qdisc.Type())
	}
	s.MTU, t.Pins, t.Programs = device.Attrs().MTU, n.pins(), w.programs()
	return s, t
}

func TestNothingElseIsTouchedAndNothingIsLeft(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.dnat(n.Namespace, 30080, at(v4.pod, 80))
		found, clean := eth0.survey()
		if len(found.Foreign) != 1 || len(found.Sysctls) == 0 {
			n.t.Fatalf("the survey is blind: %+v", found)
		}
		for how, remove := range map[string]func(){
			"Remove":         func() { n.must(n.guard.Remove()) },
			"mode: disabled": func() { n.apply("mode: disabled" + standard) },
		} {
			n.check(standard, eth0.basics()...)
			during, present := eth0.survey()
			if cmp.Equal(clean, present) {
				n.t.Errorf("the survey does not see the guard: %+v", present)
			}
			n.restart()
			n.expect(eth0.basics()...)

			remove()
			after, left := eth0.survey()
			if diff := cmp.Diff(found, during) + cmp.Diff(found, after) + cmp.Diff(clean, left); diff != "" {
				n.t.Errorf("%s (-before +after):\n%s", how, diff)
			}
			n.expect(escaping(eth0.basics())...)
			if status := n.status(); status.Present {
				n.t.Errorf("after %s, status shows %+v", how, status)
			}
			n.must(n.guard.Remove())
		}
	}, everyLayer...)
}

func TestGuardsInTwoNamespacesDoNotCollide(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		// It has the same BPF file system, and an interface with the same name and index.
		other := newNode(n.t, labtest.Namespace(n.t), n.layers, n.bpffs)
		otherEth0 := other.uplink()
		opposite := otherEth0.sources(10255, "kubelet", ips("203.0.113.9"), ips("10.0.0.6"))

		n.check(standard, eth0.basics()...)
		other.check("rules: [{name: kubelet, ports: [10255], allow: [203.0.113.9]}]", opposite...)
		n.expect(eth0.basics()...)
		if got := other.countsSince(nil)["kubelet"].Dropped; got != 1 {
			n.t.Errorf("the other namespace counts %d drops, want 1", got)
		}
		n.inStep()
		n.must(n.guard.Remove())
		other.expect(opposite...)
		other.inStep()
	})
}
