package conformance

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// viaPolicy lets the pods' range in only on some interfaces, and the nodes anywhere.
func viaPolicy(via string) string {
	return fmt.Sprintf(`
zones:
  nodes: [10.0.0.0/24, "fd00::/64"]
  inside: {cidrs: [10.244.0.0/16, "fd00:244::/48"], via: [%s]}
rules: [{name: rule, ports: [10255], allow: [nodes, inside]}]
`, via)
}

// trusted wants viaPolicy to count the pods' range on this wire, or not to.
func (w *wire) trusted(counts bool, tags ...tag) []want {
	w.n.t.Helper()
	return dualStack(func(f family) []want {
		from := func(source netip.Addr) probe {
			p := tcp(source, f.node, 10255)
			p.tags, p.note = tags, fmt.Sprint(tags)
			return w.carries(p)
		}
		pod := from(f.pod).droppedBy("rule")
		if counts {
			pod = from(f.pod).passes()
		}
		return []want{pod, from(f.member).passes(), from(f.outsider).droppedBy("rule")}
	})
}

func TestViaNamesWhereMembersCount(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(viaPolicy(`eth1, "wg*"`), slices.Concat(
			eth0.trusted(false),
			n.tap("eth1").trusted(true),
			n.tap("eth10").trusted(false),
			n.tun("wg0").trusted(true),
			n.tun("w").trusted(false),
		)...)
	})
}

func TestViaNamesTheBridgeAndNotItsPort(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		eth1 := n.tap("eth1")
		n.bridgeOver()
		eth0 = eth0.toward("br0")
		n.check(viaPolicy("br0"), append(eth0.trusted(true), eth1.trusted(false)...)...)

		n.apply(viaPolicy(`"eth*"`))
		n.expect(append(eth0.trusted(false), eth1.trusted(true)...)...)

		enslaved := n.compile(viaPolicy("eth0"))
		if err := n.snapshot().CheckVia(enslaved); err == nil || !strings.Contains(err.Error(), "br0") {
			n.t.Errorf("naming a bridge's port gave %v, want an error that names the bridge", err)
		}
		n.inStep()
	})
}

func TestViaNamesAMacvlan(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.must(n.Add(&netlink.Macvlan{LinkAttrs: above(eth0, "mv0"), Mode: netlink.MACVLAN_MODE_BRIDGE}))
		viaEither(n, eth0.trusted, "mv0", eth0.toward("mv0").trusted)
	})
}

// above returns the attributes of a device that sits on a wire.
func above(w *wire, name string) netlink.LinkAttrs {
	attrs := lab.Named(name)
	attrs.ParentIndex = w.Index
	return attrs
}

// viaEither checks that via tells eth0 from a device that sits on it.
func viaEither(n *node, onEth0 func(bool, ...tag) []want, upper string, onUpper func(bool, ...tag) []want) {
	n.t.Helper()
	n.check(viaPolicy(upper), append(onUpper(true), onEth0(false)...)...)
	n.apply(viaPolicy("eth0"))
	n.expect(append(onUpper(false), onEth0(true)...)...)
}

func TestDevicesWithNoEthernetHeader(t *testing.T) {
	withFrames(t, func(n *node, _ *wire) {
		tun := n.tun("tun0")
		wants := tun.basics()
		untagged := slices.DeleteFunc(slices.Clone(transparent), func(d disguise) bool { return d.tags != nil })
		tun.disguised(untagged, func(rule string, member, outsider, _ probe) {
			wants = append(wants, member.passes(), outsider.droppedBy(rule))
		})
		n.check(standard, wants...)
	})
}

// late expects what the guard does about a change to the host until the next apply, and after it.
func (n *node) late(wants ...want) {
	n.t.Helper()
	if n.hasFallback() {
		n.expect(wants...)
	} else {
		n.admitsGap(gapLate)
		n.expect(escaping(wants)...)
	}
	if result := n.reapply(); result.Reloaded {
		n.t.Errorf("following the host was a reload: %+v", result)
	}
	n.expect(wants...)
	n.inStep()
}

func TestInterfacesThatAppearLater(t *testing.T) {
	withFrames(t, func(n *node, _ *wire) {
		eth1, tun := n.tap("eth1"), n.tun("tun0")
		n.unguarded(append(eth1.basics(), tun.basics()...)...)
		n.must(eth1.Close(), tun.Close())
		n.apply(standard)
		for range 2 { // The second time, devices of the same names have been there before.
			eth1, tun = n.tap("eth1"), n.tun("tun0")
			n.late(append(eth1.basics(), tun.basics()...)...)
			n.must(eth1.Close(), tun.Close())
		}
	})
}

func TestAddressesThatComeAndGo(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		wants := dualStack(func(f family) []want {
			return []want{eth0.carries(tcp(f.outsider, f.spare, 10250)).droppedBy("kubelet")}
		})
		holder := n.tap("service0", spareAddresses...)
		n.unguarded(wants...)
		n.must(holder.Close())
		n.apply(standard)

		holder = n.tap("service0", spareAddresses...)
		n.late(wants...)

		// The address moves on to a machine behind the node.
		n.must(holder.Close(), n.Sysctl("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"))
		behind := n.tun("tun0")
		n.must(n.Route("tun0", "", spareAddresses...))
		n.reapply()
		for _, f := range families {
			n.expect(eth0.forwards(tcp(f.outsider, f.spare, 10250), behind).passes())
		}
	})
}

func TestARenamedInterface(t *testing.T) {
	withFrames(t, func(n *node, _ *wire) {
		eth1 := n.tap("eth1")
		n.check(viaPolicy("eth1"), eth1.trusted(true)...)
		link, err := n.Link("eth1")
		n.must(err)
		n.must(n.Down("eth1"), n.Netlink.LinkSetName(link, "wan.7"), n.Up("wan.7"))
		n.expect(eth1.trusted(true)[1:3]...) // Whoever does not depend on the name notices nothing.
		n.reapply()
		n.expect(eth1.trusted(false)...)
		n.inStep()
	})
}

// At boot, the policy can be restored before a NIC has its final name.
func TestAnInterfaceThatGetsItsViaNameLater(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		eth1 := n.tap("eth1")
		n.check(viaPolicy("ens4"), append(eth0.trusted(false), eth1.trusted(false)...)...)
		link, err := n.Link("eth1")
		n.must(err)
		n.must(n.Down("eth1"), n.Netlink.LinkSetName(link, "ens4"), n.Up("ens4"))
		if n.hasFallback() {
			n.expect(append(eth0.trusted(false), eth1.trusted(true)...)...)
		}
		if status := n.status(); status.Enforcing || !strings.Contains(fmt.Sprint(status.Drift), "ens4") {
			n.t.Errorf("status does not show the new name: %+v", status)
		}
		n.reapply()
		n.expect(append(eth0.trusted(false), eth1.trusted(true)...)...)
		n.inStep()
	}, bothLayers, tcAlone)
}

// A node with pods forwards, and then the fast path asks the routes itself.
func TestTheRouteBackIsFollowedWithNoApply(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		wan0 := n.tap("wan0", "198.51.100.5/24", "2001:db8:5::5/64")
		forged := dualStack(func(f family) []want { return []want{wan0.carries(tcp(f.member, f.node, 10255)).droppedBy("kubelet")} })
		routed := dualStack(func(f family) []want { return []want{wan0.carries(tcp(f.pod, f.node, 10255)).droppedBy("kubelet")} })
		n.check(standard, slices.Concat(forged, routed)...)
		n.must(n.Route("wan0", "", lab.Pods4, lab.Pods6))
		n.expect(slices.Concat(forged, escaping(routed))...)

		n.must(n.Sysctl("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"))
		n.expect(slices.Concat(forged, escaping(routed))...)
		n.nftables(n.Namespace, (*nftables.Conn).FlushRuleset)
		for _, w := range slices.Concat(forged, escaping(routed), eth0.basics()) {
			if arrived := w.arrives(); arrived != (w.action == policy.Pass) {
				n.t.Errorf("%s: arrived = %t with the table flushed", w.name, arrived)
			}
		}
	}, bothLayers, xdpAndBackup)
}

func TestAnInterfaceThatMovesAwayTakesNoGuardAlong(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.basics()...)
		other := newNode(n.t, labtest.Namespace(n.t), n.layers, n.bpffs)
		link, err := n.Link("eth0")
		n.must(err)
		n.must(n.Netlink.LinkSetNsFd(link, other.FD()), other.Up("eth0"), other.Address("eth0", nodeAddresses...))
		moved := &wire{Tap: eth0.Tap, n: other, name: "eth0"}

		eth0 = n.uplink()
		n.reapply()
		n.expect(eth0.basics()...)
		other.unguarded(moved.basics()...)
	})
}

func TestTheFallbackCoversWhereTheFastPathIsNotAttached(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		left := n.tap("wan0").basics()
		n.unguarded(left...)
		n.check(`interfaces: ["eth*"]`+standard, eth0.basics()...)
		if got := n.fastPathOn("wan0"); got.FastPath != policy.NoFastPath {
			n.t.Errorf("status shows %+v", got)
		}
		n.unattached(gapUnattached, left...)
	})
}

// unattached expects verdicts on an interface that the fast path leaves out.
func (n *node) unattached(gap string, wants ...want) {
	n.t.Helper()
	if !n.hasFallback() {
		n.admitsGap(gap)
		wants = escaping(wants)
	}
	n.expect(wants...)
}

func TestPodsAreNotNodes(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 10250)
		n.must(net.Member.Address("lo", "10.244.2.7"), n.Route("eth0", v4.member.String(), "10.244.2.0/24"))
		remote := dialsFrom(net.Member, "tcp", at(ip("10.244.2.7"), 0), at(v4.node, 10250))
		local := dualStack(func(f family) []want { return []want{dials(net.Pod, "tcp", at(f.node, 10250)).droppedBy("rule")} })

		n.apply(oneRule("10250", "nodes, pods"))
		n.expect(append(escaping(local), remote.passes())...)

		n.apply(oneRule("10250", "nodes"))
		n.expect(remote.droppedBy("rule"))
		n.unattached(gapLocalPods, local...)

		n.apply(`interfaces: [eth0, "veth*"]` + oneRule("10250", "nodes"))
		n.expect(local...)
	})
}

func TestJumboFramesAndOffloads(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		for ns, names := range map[*lab.Namespace][]string{
			n.Namespace: {"eth0"}, net.Member.Namespace: {"eth0"}, net.Switch: {"node", "member"},
		} {
			for _, name := range names {
				link, err := ns.Link(name)
				n.must(err, ns.Netlink.LinkSetMTU(link, 9000))
			}
		}
		n.echo(net.Node, 10255)
		n.check(standard, dials(net.Outsider, "tcp", at(v4.node, 10255)).droppedBy("kubelet"))
		s := n.connect(net.Member, netip.AddrPort{}, at(v6.node, 2379), n.listen(net.Node, 2379))
		const size = 1 << 20
		go func() { _, _ = s.client.Write(make([]byte, size)) }()
		n.must(s.server.SetDeadline(time.Now().Add(lab.Patience)))
		_, err := io.CopyN(io.Discard, s.server, size)
		n.must(err)
	})
}

// tunnelled checks the guard on a tunnel, named tunnel0 at both ends, between the node and the member.
func tunnelled(n *node, net *lab.Topology, versions ...family) {
	n.t.Helper()
	n.echo(net.Node, 10255, 2379)
	var wants []want
	for _, f := range versions {
		// Two more machines are behind the member: one with a pod's address and one without.
		pod, stranger := f.pod.Next(), f.outsider.Next()
		n.must(
			n.Address("tunnel0", f.spare.String()), n.Route("tunnel0", "", pod.String(), stranger.String()),
			net.Member.Address("tunnel0", pod.String(), stranger.String()), net.Member.Route("tunnel0", "", f.spare.String()),
		)
		wants = append(wants,
			dialsFrom(net.Member, "tcp", at(pod, 0), at(f.spare, 10255)).passes(),
			dialsFrom(net.Member, "tcp", at(pod, 0), at(f.spare, 2379)).droppedBy("etcd"),
			dialsFrom(net.Member, "tcp", at(stranger, 0), at(f.spare, 10255)).droppedBy("kubelet"),
		)
	}
	n.check(standard, wants...)
}

// bothEnds makes a tunnel's device on the node and on the member.
func bothEnds(n *node, topology *lab.Topology, device func(local, remote net.IP) netlink.Link) {
	n.t.Helper()
	node, member := v4.node.AsSlice(), v4.member.AsSlice()
	n.must(n.Add(device(node, member)), topology.Member.Add(device(member, node)))
}

func TestInsideVXLAN(t *testing.T) {
	withSockets(t, func(n *node, topology *lab.Topology) {
		bothEnds(n, topology, func(local, remote net.IP) netlink.Link {
			return &netlink.Vxlan{LinkAttrs: lab.Named("tunnel0"), VxlanId: 1, SrcAddr: local, Group: remote, Port: 4789}
		})
		tunnelled(n, topology, families...)
	})
}
