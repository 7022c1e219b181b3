package conformance

import (
	"net/netip"
	"os/exec"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// At boot the policy is restored before any interface has an address, and there may be no daemon.
func TestForgedSourcesAreDroppedOnAnInterfaceThatComesLater(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		configure := func() *wire {
			wan0 := n.tap("wan0", "198.51.100.5/24", "2001:db8:5::5/64")
			n.must(n.Route("wan0", "", "10.9.0.0/16", "fd09::/16"))
			return wan0
		}
		n.unguarded(configure().knocks(policy.Drop, memberToWAN)...)
		n.must(n.Delete("wan0"))
		n.apply(withVia(""))
		wan0 := configure()
		n.expect(slices.Concat(
			wan0.knocks(policy.Drop, memberToWAN), wan0.knocks(policy.Pass, remoteToWAN),
			eth0.knocks(policy.Pass, memberToNode), eth0.knocks(policy.Pass, remoteToWAN))...)
	}, bothLayers, nftablesAlone)
}

// Under br_netfilter, prerouting sees a frame before the bridge copies it to its other ports.
func TestBridgedBroadcastsReachTheOtherPorts(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		if inGuest {
			n.must(exec.CommandContext(n.t.Context(), "modprobe", "br_netfilter").Run())
		}
		vm := n.tap("vm0")
		n.bridgeOver("vm0")
		if err := n.Sysctl("net.bridge.bridge-nf-call-iptables=1", "net.bridge.bridge-nf-call-ip6tables=1"); err != nil {
			needGuest(n.t)
			n.must(err)
		}
		var wants []want
		var guestsCopies []probe
		for to, mac := range map[string][]byte{"255.255.255.255": broadcastMAC, "10.0.0.255": broadcastMAC, "ff02::1": {0x33, 0x33, 0, 0, 0, 1}} {
			f := familyOf(ip(to))
			fromOutsider, fromMember, tunnel := udp(f.outsider, ip(to), 8472), udp(f.member, ip(to), 8472), portless(f.outsider, ip(to), 253)
			fromOutsider.mac, fromMember.mac, tunnel.mac = mac, mac, mac
			wants = append(wants, eth0.carries(fromOutsider).droppedBy("rule"), eth0.carries(tunnel).droppedBy("rule"), eth0.carries(fromMember).passes())
			guestsCopies = append(guestsCopies, eth0.forwards(fromOutsider, vm), eth0.forwards(tunnel, vm))
		}
		labtest.Eventually(n.t, guestsCopies[0].err)
		n.check(oneRule("8472/udp, ip-proto-253", "nodes"), wants...)
		for _, p := range guestsCopies {
			n.must(p.err())
		}
	})
}

// dialsInVRF returns a probe that arrives when a socket in the VRF reaches another.
func (n *node) dialsInVRF(vrf string, to netip.AddrPort) probe {
	domain := unix.AF_INET
	if to.Addr().Is6() {
		domain = unix.AF_INET6
	}
	client, server := n.socket(n.Namespace, domain, unix.SOCK_DGRAM, 0), n.socket(n.Namespace, domain, unix.SOCK_DGRAM, 0)
	n.must(unix.BindToDevice(client, vrf), unix.BindToDevice(server, vrf))
	labtest.Eventually(n.t, func() error { return unix.Bind(server, inFamily(to)) })
	return probe{name: "the node itself to " + to.String(), send: func() (func() bool, func()) {
		n.must(unix.Sendto(client, []byte("local"), 0, inFamily(to)))
		var arrived bool
		return func() bool {
			arrived = arrived || received(server, []byte("local"))
			return arrived
		}, func() {}
	}}
}

// The kernel runs prerouting twice for a packet in a VRF, and delivers the VRF's local traffic on its device.
func TestVRF(t *testing.T) {
	needGuest(t)
	withFrames(t, func(n *node, eth0 *wire) {
		n.strip("eth0")
		n.must(n.Add(&netlink.Vrf{LinkAttrs: lab.Named("blue"), Table: 10}), n.Enslave("blue", "eth0"), n.Sysctl("net.ipv4.raw_l3mdev_accept=1"))
		// Not with n.Address, which waits for a route outside the VRF.
		for name, addresses := range map[string][]string{"eth0": nodeAddresses, "blue": {v4.spare.String() + "/32", v6.spare.String() + "/128"}} {
			for _, text := range addresses {
				link, linkErr := n.Link(name)
				address, err := netlink.ParseAddr(text)
				n.must(linkErr, err)
				address.Flags = unix.IFA_F_NODAD
				n.must(n.Netlink.AddrAdd(link, address))
			}
		}
		for _, everywhere := range []string{"0.0.0.0/0", "::/0"} {
			to, err := netlink.ParseIPNet(everywhere)
			n.must(err, n.Netlink.RouteAdd(&netlink.Route{Dst: to, LinkIndex: eth0.Index, Table: 10}))
		}
		var wants []want
		for _, f := range families {
			for _, to := range []netip.Addr{f.node, f.spare} {
				wants = append(wants,
					eth0.carries(udp(f.outsider, to, 8472)).droppedBy("rule"),
					eth0.carries(udp(f.outsider, to, 4789)).auditedBy("trial"),
					eth0.carries(udp(f.member, to, 8472)).passes(),
					eth0.carries(udp(f.member, to, 4789)).passes(),
					n.dialsInVRF("blue", at(to, 8473)).passes())
			}
		}
		for _, f := range families {
			labtest.Eventually(n.t, eth0.carries(udp(f.member, f.spare, openPort)).err)
		}
		for _, via := range []string{"eth0", "blue"} {
			n.check(`
zones:
  peers: {cidrs: [10.0.0.6, "fd00::6"], via: [`+via+`]}
rules:
  - {name: rule, ports: [8472-8473/udp], allow: [peers]}
  - {name: trial, ports: [4789/udp], allow: [peers], mode: audit}
`, wants...)
		}
	})
}
