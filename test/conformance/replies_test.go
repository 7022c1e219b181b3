package conformance

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	gp "github.com/gopacket/gopacket/layers"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// closed guards ports that source NAT and a wide ephemeral range can pick.
var closed = oneRule("22623/tcp, 22623/udp, 10255/tcp, 8472/udp", "nodes")

// ownFlows is what the node opens from a guarded port, of every kind, to an outsider that echoes on port 443.
func ownFlows(net *lab.Topology) []want {
	return dualStack(func(f family) []want {
		return []want{
			dialsFrom(net.Node, "tcp", fromPort(22623), at(f.outsider, 443)).passes(),
			dialsFrom(net.Node, "udp", fromPort(22623), at(f.outsider, 443)).passes(),
			asks(net.Node, 8472, at(f.outsider, 443)).passes(),
		}
	})
}

func TestRepliesToLocalSocketsPass(t *testing.T) {
	trackedOrNot(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		n.echo(net.Node, 10255)
		n.check(closed, dials(net.Outsider, "tcp", at(v4.node, 10255)).droppedBy("rule"))
		before := n.counts()
		n.expect(ownFlows(net)...)
		n.countedNothingSince(before)
	}, everyLayer...)
}

func TestEveryEphemeralPortCanBeGuarded(t *testing.T) {
	trackedOrNot(t, func(n *node, net *lab.Topology) {
		n.must(n.Sysctl("net.ipv4.ip_local_port_range=1024 65535"))
		n.echo(net.Outsider, 53)
		n.echo(net.Node, 1024)
		n.check(oneRule("1024-65535/tcp, 1024-65535/udp", ""), dials(net.Outsider, "tcp", at(v4.node, 1024)).droppedBy("rule"))
		for range effort(10, 2) {
			for _, f := range families {
				for _, network := range networks {
					n.expect(dials(net.Node, network, at(f.outsider, 53)).passes())
				}
			}
		}
	})
}

// A flow from a guarded port lets in its own replies, and nothing else.
func TestAnOutgoingFlowOpensOnlyItself(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		socket := labtest.Keep(n.t, func() (*net.UDPConn, error) { return n.ListenUDP(8472) })
		from := func(source netip.AddrPort) probe {
			return eth0.carries(udp(source.Addr(), familyOf(source.Addr()).node, 8472).fromPort(source.Port()))
		}
		wants := dualStack(func(f family) []want {
			return []want{from(at(f.outsider, 53)).droppedBy("rule"), from(at(f.outsider, 54)).droppedBy("rule"),
				from(at(f.outsider.Next(), 53)).droppedBy("rule")}
		})
		n.check(closed, wants...)
		for _, f := range families {
			_, err := socket.WriteToUDPAddrPort([]byte("query"), at(f.outsider, 53))
			n.must(err)
			large := udp(f.outsider, f.node, 8472)
			large.sourcePort, large.shape = 53, func(d datagram) []datagram { return d.split(16) }
			n.expect(
				from(at(f.outsider, 53)).passes(),
				eth0.carries(large).passes(),
				from(at(f.outsider, 54)).droppedBy("rule"),
				from(at(f.outsider.Next(), 53)).droppedBy("rule"),
			)
		}
		// With connection tracking comes reassembly, ahead of most hooks.
		n.track()
		for _, f := range families {
			large := udp(f.outsider, f.node, 8472)
			large.sourcePort, large.shape = 53, func(d datagram) []datagram { return d.split(16) }
			n.expect(eth0.carries(large).passes(), from(at(f.outsider, 54)).droppedBy("rule"))
		}
	})
}

func TestRepliesWithoutPorts(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		const protocol = 253
		n.check(oneRule(fmt.Sprint("ip-proto-", protocol), "nodes"), dualStack(func(f family) []want {
			return []want{
				eth0.carries(portless(f.outsider, f.node, protocol)).droppedBy("rule"),
				eth0.carries(portless(f.outsider.Next(), f.node, protocol)).droppedBy("rule"),
			}
		})...)
		for _, f := range families {
			n.sends(portless(f.node, f.outsider, protocol))
			n.expect(eth0.carries(portless(f.outsider, f.node, protocol)).passes(), eth0.carries(portless(f.outsider.Next(), f.node, protocol)).droppedBy("rule"))
		}
		n.tracksNothing()
	})
}

func TestAnOpeningPacketIsNeverAReply(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		var openings []packet
		var wants []want
		for _, f := range families {
			for _, p := range []packet{tcp(f.outsider, f.node, 10255), sctp(f.outsider, f.node, 9899)} {
				p.sourcePort = 443
				openings, wants = append(openings, p), append(wants, eth0.carries(p).droppedBy("rule"))
			}
		}
		n.check(oneRule("10255, 9899/sctp", "nodes"), wants...)
		for i, p := range openings {
			n.sends(p.answer())
			n.expect(wants[i])
			p.note, p.flags = "answering", &gp.TCP{SYN: true, ACK: true}
			p.shape = func(d datagram) []datagram {
				if p.protocol == policy.SCTP {
					const tag, chunkType = 7, 12
					d.body[tag], d.body[chunkType] = 1, byte(gp.SCTPChunkTypeInitAck)
				}
				return []datagram{d}
			}
			n.expect(eth0.carries(p).passes())
		}
	})
}

func TestOnlyTheNodesOwnPingOpensGuardedICMP(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		request := eth0.icmp("echo request", v4.outsider, v4.node, gp.ICMPv4TypeEchoRequest, 0, nil)
		reply := eth0.icmp("echo reply", v4.outsider, v4.node, gp.ICMPv4TypeEchoReply, 0, nil)
		tooBig := eth0.icmp("fragmentation needed", v4.outsider, v4.node, gp.ICMPv4TypeDestinationUnreachable, gp.ICMPv4CodeFragmentationNeeded, nil)
		send := func(kind uint16) { n.sends(icmpMessage(v4.node, v4.outsider, kind)) }
		n.check(oneRule("ip-proto-1", "nodes"), request.droppedBy("rule"), reply.droppedBy("rule"), tooBig.passes())
		send(gp.ICMPv4TypeDestinationUnreachable)
		send(gp.ICMPv4TypeEchoReply)
		n.expect(reply.droppedBy("rule"))
		send(gp.ICMPv4TypeEchoRequest)
		n.expect(reply.passes(), request.droppedBy("rule"))
	})
}
