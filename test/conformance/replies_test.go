package conformance

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// closed guards ports that source NAT and a wide ephemeral range can pick.
var closed = oneRule("22623/tcp, 22623/udp, 10255/tcp, 8472/udp", "nodes")

func TestRepliesToLocalSocketsPass(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443, 444)
		n.echo(net.Node, 10255)
		n.check(closed, dials(net.Outsider, "tcp", at(v4.node, 10255)).droppedBy("rule"))
		before := n.counts()
		// With no fallback, nothing has switched connection tracking on yet.
		for _, port := range []uint16{443, 444} {
			for _, f := range families {
				for _, network := range networks {
					n.expect(dialsFrom(net.Node, network, fromPort(22623), at(f.outsider, port)).passes())
				}
			}
			n.track()
		}
		if change := n.countsSince(before); len(change) > 0 {
			n.t.Errorf("replies were counted: %+v", change)
		}
	}, everyLayer...)
}

func TestEveryEphemeralPortCanBeGuarded(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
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
		n.track()
		// It is not connected, as in a DNS or NTP client.
		socket := labtest.Keep(n.t, func() (*net.UDPConn, error) { return n.ListenUDP(8472) })
		from := func(source netip.AddrPort) probe {
			p := udp(source.Addr(), familyOf(source.Addr()).node, 8472)
			p.sourcePort, p.note = source.Port(), fmt.Sprint("from port ", source.Port())
			return eth0.carries(p)
		}
		wants := dualStack(func(f family) []want {
			return []want{from(at(f.outsider, 53)).droppedBy("rule"), from(at(f.outsider, 54)).droppedBy("rule"),
				from(at(f.outsider.Next(), 53)).droppedBy("rule")}
		})
		n.check(closed, wants...)
		n.forgetFlows()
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
	})
}

func TestRepliesToAMasqueradedPodPass(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 53)
		n.echo(net.Node, 22623) // A listener on the port that NAT picks must not confuse the guard.
		n.masquerade(n.Namespace, 53, 22623)
		var wants []want
		for _, f := range families {
			for _, network := range networks {
				wants = append(wants, dials(net.Outsider, network, at(f.node, 22623)).droppedBy("rule"))
			}
		}
		n.check(closed, wants...)
		for _, f := range families {
			for _, network := range networks {
				n.expect(dials(net.Pod, network, at(f.outsider, 53)).passes())
			}
		}
		n.expect(wants...)
	}, everyLayer...)
}

func TestRepliesOnAnUntrackedPort(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 53)
		n.echo(net.Node, 8472)
		n.track()
		n.notrack(8472)
		n.notrack(22623)
		replies := dualStack(func(f family) []want {
			return []want{dialsFrom(net.Node, "udp", fromPort(22623), at(f.outsider, 53)).passes()}
		})
		n.unguarded(replies...)
		n.check(closed, dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "udp", at(f.node, 8472)).droppedBy("rule"),
				dials(net.Member, "udp", at(f.node, 8472)).passes(),
			}
		})...)
		// A known gap: the fallback knows a reply only by connection tracking.
		for _, reply := range replies {
			if n.hasFallback() {
				reply = reply.droppedBy("rule")
			}
			n.expect(reply)
		}
	})
}

func TestRepliesWithoutPorts(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.track()
		const protocol = 253
		answer := eth0.carries(portless(v4.outsider, v4.node, protocol))
		n.check(oneRule(fmt.Sprint("ip-proto-", protocol), "nodes"), answer.droppedBy("rule"))
		n.forgetFlows()
		n.must(unix.Sendto(n.rawSocket(false, protocol), []byte("hello"), 0, &unix.SockaddrInet4{Addr: v4.outsider.As4()}))
		n.expect(answer.passes())
	})
}

func TestAllowedConnectionsLastThroughEveryChange(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		etcd := n.listen(net.Node, 2379)
		wants := dualStack(func(f family) []want {
			s := n.connect(net.Member, netip.AddrPort{}, at(f.node, 2379), etcd)
			return []want{s.upward().passes(), s.downward().passes()}
		})
		n.check(standard, wants...)
		n.apply(oneRule("2379", "nodes"))
		n.expect(wants...)
		n.restart()
		n.inStep()
		n.forgetFlows()
		n.expect(wants...)
		if change := n.countsSince(nil); len(change) > 0 {
			n.t.Errorf("packets were dropped: %+v", change)
		}
	})
}

// The peer speaks first, so that connection tracking takes it for the side that opened the flow.
func TestOutgoingConnectionsOlderThanTheGuardLast(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		server := n.listen(net.Outsider, 443)
		var streams []stream
		for _, f := range families {
			s := n.connect(net.Node, at(f.node, 22623), at(f.outsider, 443), server)
			n.unguarded(s.downward().passes())
			streams = append(streams, s)
		}
		n.apply(closed)
		for _, s := range streams {
			n.forgetFlows()
			if n.hasFallback() {
				// A known gap: the fallback holds the peer back until the node has sent something.
				n.expect(s.downward().droppedBy("rule"), s.upward().passes())
			}
			n.expect(s.downward().passes(), s.upward().passes())
		}
	})
}

func TestAcceptedConnectionsAreCutWithTheirPermission(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		kubelet := n.listen(net.Node, 10255)
		accept := func(from *lab.Host) (streams []stream) {
			for _, f := range families {
				s := n.connect(from, netip.AddrPort{}, at(f.node, 10255), kubelet)
				n.unguarded(s.upward().passes())
				streams = append(streams, s)
			}
			return streams
		}
		cut := func(streams []stream, nodeFirst bool) {
			for _, s := range streams {
				if nodeFirst {
					n.expect(s.downward().passes())
				}
				n.expect(s.upward().droppedBy("rule"))
				// Its retransmissions would be taken for the next one's drop.
				abort(s.client)
				abort(s.server)
			}
		}

		untracked := accept(net.Outsider)
		n.apply(oneRule("10255", "nodes"))
		cut(untracked, false)

		plain, nodeFirst, forgotten := accept(net.Member), accept(net.Member), accept(net.Member)
		n.apply(oneRule("10255", "pods"))
		cut(plain, false)
		cut(nodeFirst, true)
		n.forgetFlows()
		cut(forgotten, false)
	}, everyLayer...)
}

func TestAnsweredDatagramsAreCutWithTheirPermission(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 8472)
		n.track()
		n.check(oneRule("8472/udp", "pods"), dualStack(func(f family) []want {
			return []want{dialsFrom(net.Member, "udp", fromPort(5000), at(f.node, 8472)).droppedBy("rule")}
		})...)
	})
}

func TestPortsAreGuardedBeforeDNAT(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Pod, 80)
		n.echo(net.Node, 10255)
		for _, f := range families {
			n.dnat(n.Namespace, 30080, at(f.pod, 80))
			n.dnat(n.Namespace, 30081, at(f.pod, 80))
			n.dnat(n.Namespace, 31000, at(f.node, 10255))
		}
		n.check(oneRule("30080/tcp, 30080/udp, 10255, 80", "nodes"), dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 30080)).droppedBy("rule"),
				dials(net.Outsider, "udp", at(f.node, 30080)).droppedBy("rule"),
				dials(net.Member, "tcp", at(f.node, 30080)).passes(),
				dials(net.Member, "udp", at(f.node, 30080)).passes(),
				// Only the outside number counts.
				dials(net.Outsider, "tcp", at(f.node, 30081)).passes(),
				dials(net.Outsider, "tcp", at(f.node, 31000)).passes(),
			}
		})...)
	})
}

// Sources are not authenticated, so the place to stop such an outsider is the member.
func TestAnOutsiderBehindAMembersNATLooksLikeTheMember(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 10255)
		n.must(net.Member.Sysctl("net.ipv4.ip_forward=1"))
		n.dnat(net.Member.Namespace, 8443, at(v4.node, 10255))
		n.masquerade(net.Member.Namespace, 10255, 40000)
		relayed := dials(net.Outsider, "tcp", at(v4.member, 8443))
		n.apply(standard)

		member := newNode(n.t, net.Member.Namespace, n.layers, n.bpffs)
		member.check(oneRule("8443", "nodes"), relayed.droppedBy("rule"))
	})
}
