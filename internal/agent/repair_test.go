package agent_test

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"sync"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const repairs = "portguard_repairs_total"

var table = &nftables.Table{Family: nftables.TableFamilyINet, Name: "portguard"}

func editTables(t *testing.T, n *agenttest.Node, edit func(*nftables.Conn)) {
	t.Helper()
	conn, err := nftables.New(nftables.WithNetNSFd(n.Node.FD()))
	labtest.Check(t, err)
	edit(conn)
	labtest.Check(t, conn.Flush())
}

func flushRuleset(t *testing.T, n *agenttest.Node) {
	t.Helper()
	editTables(t, n, (*nftables.Conn).FlushRuleset)
}

func awaitRepair(t *testing.T, n *agenttest.Node, before float64) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if now := n.Metric(repairs); now <= before {
			return fmt.Errorf("%s is still %v", repairs, now)
		}
		return nil
	})
}

func acceptEverything(t *testing.T, n *agenttest.Node) {
	editTables(t, n, func(conn *nftables.Conn) {
		chains, err := conn.ListChains()
		labtest.Check(t, err)
		for _, chain := range chains {
			conn.InsertRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}})
		}
	})
}

// detach takes the fast path off every interface: its links, or on a kernel without TCX its qdisc.
func detach(t *testing.T, n *agenttest.Node) {
	pins, err := filepath.Glob(filepath.Join(n.BPFFS, "portguard/*/links/*"))
	labtest.Check(t, err)
	for _, pin := range pins {
		pinned, err := link.LoadPinnedLink(pin, nil)
		labtest.Check(t, err)
		labtest.Check(t, pinned.Detach(), pinned.Close())
	}
	if len(pins) == 0 {
		labtest.Check(t, n.Node.Netlink.QdiscDel(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
			LinkIndex: eth0(t, n), Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
		}}))
	}
}

func eth0(t *testing.T, n *agenttest.Node) int {
	t.Helper()
	device, err := n.Node.Link("eth0")
	labtest.Check(t, err)
	return device.Attrs().Index
}

// overtake puts a program that accepts everything ahead of ours.
func overtake(t *testing.T, n *agenttest.Node) {
	program := labtest.Keep(t, func() (*ebpf.Program, error) {
		return ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()}})
	})
	options := link.TCXOptions{Interface: eth0(t, n), Program: program, Attach: ebpf.AttachTCXIngress, Anchor: link.Head()}
	labtest.Keep(t, func() (link.Link, error) {
		return lab.Get(n.Node.Namespace, func() (link.Link, error) { return link.AttachTCX(options) })
	})
}

// Each layer runs alone, so that only the repair can close the port again.
func TestDamageIsRepaired(t *testing.T) {
	t.Parallel()
	var cases sync.WaitGroup
	for _, c := range []struct {
		name, layers string
		damage       func(*testing.T, *agenttest.Node)
	}{
		{"flushed ruleset", "fastPath: none", flushRuleset},
		{"edited table", "fastPath: none", acceptEverything},
		{"detached tc", "fallback: none", detach},
		{"detached xdp", "fallback: none\nfastPath: xdp", detach},
		{"program ahead", "fallback: none", overtake},
	} {
		// These mostly wait for the daemon's timer, so they do not take turns.
		cases.Go(func() {
			t.Run(c.name, func(t *testing.T) {
				n := agenttest.New(t)
				n.Daemon(guarding(portA) + c.layers)
				n.Guards(portA)
				if c.name == "program ahead" && n.HasGap("clsact") {
					t.Skip("this kernel has no TCX")
				}
				c.damage(t, n)
				awaitRepair(t, n, 0)
				n.AwaitGuards(portA) // A pass in the middle of the damage mends only a part.
				n.AwaitStatus(true, true, "")
			})
		})
	}
	cases.Wait()
}

func TestAFlushOpensNothingAndForeignTablesStay(t *testing.T) {
	n := newNode(t)
	n.Daemon(guarding(portA))
	n.Besiege(portA)
	editTables(t, n, func(conn *nftables.Conn) {
		conn.FlushRuleset()
		conn.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "foreign"})
	})
	awaitRepair(t, n, 0)
	editTables(t, n, func(conn *nftables.Conn) {
		if tables, err := conn.ListTables(); len(tables) != 2 {
			t.Errorf("want our table and the foreign one, got %v (%v)", tables, err)
		}
	})
}

func awaitFastPath(t *testing.T, n *agenttest.Node, name string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		status := n.Status()
		for _, device := range status.Interfaces {
			if device.Name == name && device.FastPath == policy.TC && status.Ready {
				return nil
			}
		}
		return fmt.Errorf("%s has no fast path: %+v", name, status)
	})
}

func TestNewInterfacesAreGuardedWithNoReload(t *testing.T) {
	n := newNode(t)
	n.Daemon(guarding(portA) + "fallback: none")
	peer, addr := labtest.Namespace(t), netip.MustParseAddr("198.51.100.1")
	for range 2 {
		labtest.Check(t, lab.Veth(n.Node.Namespace, "eth1", peer, "eth0"),
			n.Node.Address("eth1", "198.51.100.1/24"), peer.Address("eth0", "198.51.100.2/24"))
		awaitFastPath(t, n, "eth1")
		labtest.Eventually(t, func() error { return agenttest.Knock(peer, addr, portB) })
		if agenttest.Knock(peer, addr, portA) == nil {
			t.Fatal("the new interface lets an outsider in")
		}
		labtest.Check(t, n.Node.Delete("eth1"))
	}
	labtest.Keep(t, func() (*lab.Tap, error) { return n.Node.Tun("wg0", "192.0.2.1/24") })
	awaitFastPath(t, n, "wg0")
	if reloads := n.Metric("portguard_reloads_total"); reloads != 1 {
		t.Errorf("want only the first load, got %v", reloads)
	}
}

func TestAStormOfPodLinksReloadsAndRepairsNothing(t *testing.T) {
	n := newNode(t)
	n.Daemon(guarding(portA))
	n.Besiege(portA)
	pod := labtest.Namespace(t)
	for i := range 40 {
		veth := &netlink.Veth{LinkAttrs: lab.Named(fmt.Sprintf("cali%011x", i)), PeerName: fmt.Sprint("eth", i), PeerNamespace: netlink.NsFd(pod.FD())}
		labtest.Check(t, n.Node.Add(veth), pod.Up(veth.PeerName))
		if i%2 == 0 {
			labtest.Check(t, n.Node.Delete(veth.Name))
		}
	}
	labtest.Keep(t, func() (*lab.Tap, error) { return n.Node.Tap("last0") })
	awaitFastPath(t, n, "last0")
	if reloads, repaired := n.Metric("portguard_reloads_total"), n.Metric(repairs); reloads != 1 || repaired != 0 {
		t.Errorf("want only the first load, got %v loads and %v repairs", reloads, repaired)
	}
}
