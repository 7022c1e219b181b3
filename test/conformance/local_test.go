package conformance

import (
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket"
	gp "github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

func TestEveryLocalDestinationIsGuarded(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.tap("eth1", "172.16.0.5/24", "fd16::5/64")
		n.tap("down0", "172.17.0.5/24")
		n.must(
			n.Down("down0"),
			n.Sysctl("net.ipv6.conf.all.forwarding=1", "net.ipv4.conf.all.route_localnet=1"),
			n.Address("eth0", "fe80::5/64", "169.254.0.5/16"),
			n.Address("lo", spareAddresses...),
			n.LocalRoute("198.51.100.0/24", "2001:db8:100::/64"),
		)
		var wants []want
		add := func(to netip.Addr, mac net.HardwareAddr) {
			f := familyOf(to)
			outsider, member := udp(f.outsider, to, 8472), udp(f.member, to, 8472)
			outsider.mac, outsider.note, member.mac, member.note = mac, mac.String(), mac, mac.String()
			wants = append(wants, eth0.carries(outsider).droppedBy("overlay"), eth0.carries(member).passes())
		}
		for _, to := range ips(
			"172.16.0.5", "fd16::5", "172.17.0.5", // on other links
			"192.0.2.80", "2001:db8:80::80", // on loopback
			"169.254.0.5", "fe80::5",
			"198.51.100.77", "2001:db8:100::77", // local routes
			"127.0.0.1", "127.9.9.9",
			"fd00::", // the subnet's anycast address
		) {
			add(to, nil)
			wants = append(wants, eth0.carries(tcp(familyOf(to).outsider, to, 10255)).droppedBy("kubelet"))
		}
		for _, to := range ips("10.0.0.5", "fd00::5", "255.255.255.255", "10.0.0.255", "172.16.0.255", "224.0.0.1", "ff02::1") {
			add(to, nil)
			add(to, broadcastMAC)
		}
		add(ip("224.0.0.1"), net.HardwareAddr{1, 0, 0x5e, 0, 0, 1})
		add(ip("ff02::1"), net.HardwareAddr{0x33, 0x33, 0, 0, 0, 1})
		n.check(standard, wants...)
	})
}

func TestNoSourceIsTrustedForLookingLocal(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.must(n.Sysctl("net.ipv4.conf.all.route_localnet=1", "net.ipv4.conf.all.accept_local=1"))
		wants := []want{
			eth0.carries(udp(ip("0.0.0.0"), ip("255.255.255.255"), 8472)).droppedBy("rule"),
			// An old spelling of broadcast, which Linux takes from this source alone.
			eth0.carries(udp(ip("0.0.0.0"), ip("0.0.0.0"), 8472)).droppedBy("rule"),
		}
		for _, from := range ips("10.0.0.5", "127.0.0.2", "127.0.0.1", "fd00::5", "::", "::ffff:10.0.0.5", "::ffff:127.0.0.1", "fe80::9") {
			wants = append(wants, eth0.carries(udp(from, familyOf(from).node, 8472)).droppedBy("rule"))
		}
		n.check(oneRule("8472/udp", "pods"), wants...)

		// IPv6 discards this source before netfilter.
		if loopback := eth0.carries(udp(ip("::1"), v6.node, 8472)); n.hasFastPath() {
			loopback.undeliverable = true
			n.expect(loopback.droppedBy("rule"))
		}
	})
}

func TestLoopbackIsNeverGuarded(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 10248)
		wants := []want{dials(net.Member, "tcp", at(v4.node, 10248)).droppedBy("rule")}
		for _, to := range ips("127.0.0.1", "::1", "10.0.0.5", "fd00::5") {
			for _, network := range networks {
				wants = append(wants, dials(net.Node, network, at(to, 10248)).passes())
			}
		}
		n.check(`interfaces: ["*"]`+oneRule("10248/tcp, 10248/udp", ""), wants...)
	})
}

func TestRoutedPacketsAreUntouched(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 10250)
		n.echo(net.Pod, 10250, 8472)
		n.echo(net.Outsider, 10250)
		n.check(standard, dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 10250)).droppedBy("kubelet"),
				dials(net.Outsider, "tcp", at(f.pod, 10250)).passes(),
				dials(net.Outsider, "udp", at(f.pod, 8472)).passes(),
				dials(net.Pod, "tcp", at(f.outsider, 10250)).passes(),
				dials(net.Node, "tcp", at(f.outsider, 10250)).passes(),
			}
		})...)
	})
}

// bridgeOver moves the node's addresses from eth0 to a bridge that has it as a port.
func (n *node) bridgeOver(ports ...string) {
	n.t.Helper()
	n.strip("eth0")
	n.must(n.Bridge("br0", append(ports, "eth0")...))
	n.adopt("br0")
}

// strip takes the node's addresses from a link.
func (n *node) strip(name string) {
	n.t.Helper()
	link, err := n.Link(name)
	n.must(err)
	for _, text := range nodeAddresses {
		address, err := netlink.ParseAddr(text)
		n.must(err)
		n.must(n.Netlink.AddrDel(link, address))
	}
}

// adopt gives a link the node's addresses and default routes.
func (n *node) adopt(name string) {
	n.t.Helper()
	n.must(n.AwaitLink(name), n.Address(name, nodeAddresses...), n.Route(name, "", "0.0.0.0/0", "::/0"))
}

func TestBridgedPacketsAreUntouched(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		vm := n.tap("vm0")
		n.bridgeOver("vm0")
		toVM := func(p packet) probe {
			p.mac = net.HardwareAddr{2, 0, 0, 0, 0, 77}
			return eth0.forwards(p, vm)
		}
		labtest.Eventually(n.t, toVM(udp(v4.member, v4.spare, openPort)).err)
		n.check(standard, append(eth0.toward("br0").basics(), dualStack(func(f family) []want {
			return []want{
				toVM(tcp(f.outsider, f.member.Next(), 10255)).passes(),
				toVM(udp(f.outsider, f.member.Next(), 8472)).passes(),
			}
		})...)...)

		// The rest is addressed to the node as far as IP can tell, so br_netfilter would hand it to the
		// fallback: a known gap. A kernel without that module has no such settings.
		if err := n.Sysctl("net.bridge.bridge-nf-call-iptables=0", "net.bridge.bridge-nf-call-ip6tables=0"); !errors.Is(err, fs.ErrNotExist) {
			n.must(err)
		}
		flooded := udp(v4.outsider, ip("255.255.255.255"), 8472)
		flooded.mac = broadcastMAC
		nodesCopy, guestsCopy := eth0.carries(flooded), eth0.forwards(flooded, vm)
		n.must(n.guard.Remove())
		n.check(standard, nodesCopy.droppedBy("overlay"))
		n.must(guestsCopy.err())
		// A guest's network may reuse an address that the node has too.
		n.expect(toVM(tcp(v4.outsider, v4.node, 10255)).passes(), toVM(tcp(v6.outsider, v6.node, 10255)).passes())
	})
}

// hears returns a probe that arrives when a frame reaches the node's handlers for its type.
func (w *wire) hears(name string, handler uint16, data []byte) probe {
	w.n.t.Helper()
	networkOrder := nl.Swap16(handler)
	socket := w.n.socket(w.n.Namespace, unix.AF_PACKET, unix.SOCK_RAW, int(networkOrder))
	return probe{name: name, instant: true, send: func() (func() bool, func()) {
		w.inject(data)
		return settled(received(socket, data))
	}}
}

// icmp returns a packet that holds an ICMP message.
func (w *wire) icmp(name string, from, to netip.Addr, kind, code uint8, rest []byte) probe {
	w.n.t.Helper()
	d := datagram{from: from, to: to, next: gp.IPProtocolICMPv6}
	if from.Is4() {
		d.next = gp.IPProtocolICMPv4
		d.body = serialize(&gp.ICMPv4{TypeCode: gp.CreateICMPv4TypeCode(kind, code), Seq: 1280}, gopacket.Payload(rest))
	} else {
		header := &gp.ICMPv6{TypeCode: gp.CreateICMPv6TypeCode(kind, code)}
		w.n.must(header.SetNetworkLayerForChecksum(d.header()))
		d.body = serialize(header, gopacket.Payload(append([]byte{0, 0, 5, 0}, rest...)))
	}
	socket := w.n.rawSocket(from.Is6(), policy.Protocol(d.next))
	return probe{name: name, instant: true, send: func() (func() bool, func()) {
		w.inject(frame(w.MAC, nil, etherType(from), d.bytes()))
		return settled(received(socket, d.body))
	}}
}

func TestOtherProtocolsAreUntouched(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		arp := serialize(&gp.ARP{
			AddrType: gp.LinkTypeEthernet, Protocol: gp.EthernetTypeIPv4, Operation: gp.ARPRequest,
			SourceHwAddress: peerMAC, SourceProtAddress: v4.outsider.AsSlice(),
			DstHwAddress: make([]byte, 6), DstProtAddress: v4.node.AsSlice(),
		})
		// What would be dropped, if it were taken for IP.
		bait := func(f family) []byte { return tcp(f.outsider, f.node, 10255).datagram().bytes() }
		dhcp := udp(ip("0.0.0.0"), ip("255.255.255.255"), 68)
		dhcp.mac, dhcp.sourcePort = broadcastMAC, 67
		n.check(standard, append(eth0.basics(),
			eth0.hears("ARP", unix.ETH_P_ARP, frame(broadcastMAC, nil, gp.EthernetTypeARP, arp)).passes(),
			eth0.hears("LLDP", unix.ETH_P_LLDP, frame(broadcastMAC, nil, gp.EthernetTypeLinkLayerDiscovery, bait(v4))).passes(),
			eth0.hears("LLC", unix.ETH_P_802_2, frame(broadcastMAC, nil, gp.EthernetTypeLLC, bait(v4))).passes(),
			eth0.carries(dhcp).passes(),
			eth0.carries(portless(v4.outsider, ip("224.0.0.1"), policy.Protocol(gp.IPProtocolVRRP))).passes(),
			eth0.carries(portless(v4.outsider, v4.node, unix.IPPROTO_ESP)).passes(),
			eth0.carries(portless(v6.outsider, v6.node, unix.IPPROTO_ESP)).passes(),
			eth0.icmp("ping", v4.outsider, v4.node, gp.ICMPv4TypeEchoRequest, 0, bait(v4)).passes(),
			eth0.icmp("fragmentation needed", v4.outsider, v4.node,
				gp.ICMPv4TypeDestinationUnreachable, gp.ICMPv4CodeFragmentationNeeded, bait(v4)).passes(),
			eth0.icmp("packet too big", v6.outsider, v6.node, gp.ICMPv6TypePacketTooBig, 0, bait(v6)).passes(),
			eth0.icmp("neighbour solicitation", ip("fe80::9"), ip("ff02::1:ff00:5"),
				gp.ICMPv6TypeNeighborSolicitation, 0, v6.node.AsSlice()).passes(),
		)...)
	})
}
