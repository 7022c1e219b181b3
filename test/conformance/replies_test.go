package conformance

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	gp "github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// closed guards ports that source NAT and a wide ephemeral range can pick.
var closed = oneRule("22623/tcp, 22623/udp, 10255/tcp, 8472/udp", "nodes")

// trackedOrNot is withSockets on a host that has connection tracking, and on one that has none.
func trackedOrNot(t *testing.T, test func(n *node, net *lab.Topology), chosen ...layers) {
	t.Helper()
	labtest.NeedRoot(t)
	t.Parallel()
	t.Run("tracked", func(t *testing.T) {
		withSockets(t, func(n *node, net *lab.Topology) {
			n.track()
			test(n, net)
		}, chosen...)
	})
	t.Run("untracked", func(t *testing.T) {
		withSockets(t, func(n *node, net *lab.Topology) {
			test(n, net)
			n.tracksNothing()
		}, chosen...)
	})
}

func (n *node) tracksNothing() {
	n.t.Helper()
	flows, err := lab.Get(n.Namespace, host.TrackedFlows)
	if n.must(err); len(flows) > 0 {
		n.t.Errorf("the guard switched connection tracking on: %+v", flows)
	}
}

// asks returns a probe that arrives when an echo server answers a socket that is not connected, as a DNS or NTP client's.
func asks(h *lab.Host, from uint16, to netip.AddrPort) probe {
	return inBackground(fmt.Sprintf("query from port %d to %s", from, to), func(ctx context.Context) error {
		socket, err := h.ListenUDP(from)
		if err != nil {
			return err
		}
		defer socket.Close()
		defer context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Now()) })()
		// Both ways it takes several fragments.
		query := make([]byte, 4000)
		if _, err = socket.WriteToUDPAddrPort(query, to); err == nil {
			_, err = socket.Read(query)
		}
		return err
	})
}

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
		if change := n.countsSince(before); len(change) > 0 {
			n.t.Errorf("replies were counted: %+v", change)
		}
	}, everyLayer...)
}

func TestTrafficOfEveryKindLeavesConntrackOff(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		n.echo(net.Node, 10255, 4789, openPort)
		n.echo(net.Pod, 10255)
		var wants []want
		for _, f := range families {
			for _, network := range networks {
				wants = append(wants,
					dials(net.Outsider, network, at(f.node, 10255)).droppedBy("rule"),
					dials(net.Outsider, network, at(f.node, 4789)).auditedBy("trial"),
					dials(net.Outsider, network, at(f.node, openPort)).passes(),
					dials(net.Outsider, network, at(f.pod, 10255)).passes(),
					dials(net.Member, network, at(f.node, 10255)).passes(),
					dials(net.Node, network, at(f.node, 10255)).passes())
			}
		}
		n.check(zones+`
rules:
  - {name: rule, ports: [10255/tcp, 10255/udp, 22623/tcp, 22623/udp, 8472/udp, 9899/sctp, ip-proto-4], allow: [nodes]}
  - {name: trial, ports: [4789/tcp, 4789/udp], allow: [nodes], mode: audit}
`, wants...)
		n.expect(ownFlows(net)...)
		n.inStep()
		n.tracksNothing()

		n.track()
		n.expect(ownFlows(net)[0])
		if flows, err := lab.Get(n.Namespace, host.TrackedFlows); len(flows) == 0 {
			n.t.Errorf("the test cannot see tracked flows: %v", err)
		}
	}, bothLayers)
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
			p := udp(source.Addr(), familyOf(source.Addr()).node, 8472)
			p.sourcePort, p.note = source.Port(), fmt.Sprint("from port ", source.Port())
			return eth0.carries(p)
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

func TestRepliesOutsideTheDefaultConntrackZonePass(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 53, 443)
		for name, hook := range map[string]*nftables.ChainHook{"zone-in": nftables.ChainHookPrerouting, "zone-out": nftables.ChainHookOutput} {
			n.foreignRule(n.Namespace, nftables.Chain{Name: name, Hooknum: hook, Priority: nftables.ChainPriorityRaw},
				&expr.Immediate{Register: 1, Data: binaryutil.NativeEndian.PutUint16(7)}, &expr.Ct{Key: expr.CtKeyZONE, Register: 1, SourceRegister: true})
		}
		n.masquerade(n.Namespace, 53, 22623)
		n.apply(closed)
		n.expect(ownFlows(net)...)
		for _, f := range families {
			for _, network := range networks {
				n.expect(dials(net.Pod, network, at(f.outsider, 53)).passes())
			}
		}
	})
}

func TestRepliesOnAnUntrackedPort(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		n.echo(net.Node, 10255)
		n.track()
		for _, port := range []uint16{8472, 10255, 22623} {
			n.notrack(port)
		}
		n.check(closed, dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 10255)).droppedBy("rule"),
				dials(net.Member, "tcp", at(f.node, 10255)).passes(),
			}
		})...)
		n.expect(ownFlows(net)...)
	})
}

// sends makes the node send a packet of any protocol.
func (n *node) sends(p packet) {
	n.t.Helper()
	n.must(unix.Sendto(n.rawSocket(p.to.Is6(), unix.IPPROTO_RAW), p.datagram().bytes(), 0, inFamily(at(p.to, 0))))
}

// inFamily is sockaddr for a socket of the address's own family.
func inFamily(to netip.AddrPort) unix.Sockaddr {
	if to.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	return sockaddr(to)
}

// answer returns a packet that goes the other way.
func (p packet) answer() packet {
	p.from, p.to, p.sourcePort, p.port = p.to, p.from, p.port, p.sourcePort
	return p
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

func TestAnsweringAnAuditedOutsiderDoesNotLetItIn(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		var requests []packet
		for _, f := range families {
			query := udp(f.outsider, f.node, 8472)
			query.sourcePort = 5000
			requests = append(requests, query, portless(f.outsider, f.node, 253))
		}
		rule := oneRule("8472/udp, ip-proto-253", "nodes")
		n.apply("mode: audit" + rule)
		for _, p := range slices.Concat(requests, requests) {
			n.expect(eth0.carries(p).auditedBy("rule"))
			n.sends(p.answer())
		}
		n.apply(rule)
		for _, p := range requests {
			n.sends(p.answer())
			n.expect(eth0.carries(p).droppedBy("rule"))
		}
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

// Each time the peer speaks first, so only a record that was made beforehand can let it in.
func TestConnectionsThatTheNodeOpenedGoOn(t *testing.T) {
	trackedOrNot(t, func(n *node, net *lab.Topology) {
		outsider, member := n.listen(net.Outsider, 443), n.listen(net.Member, 443)
		var wants []want
		open := func(port uint16, peer *lab.Host) {
			server := outsider
			if peer == net.Member {
				server = member
			}
			for i, f := range families {
				s := n.connect(net.Node, at(f.node, port), at(peer.Addrs()[i], 443), server)
				wants = append(wants, s.downward().passes(), s.upward().passes())
			}
		}
		open(22623, net.Outsider)
		open(22624, net.Outsider)
		open(22625, net.Member)
		n.check(oneRule("22623, 22625-22626", "nodes"), wants...)

		open(22626, net.Outsider)
		n.apply(oneRule("22623-22626", "pods")) // One port is newly guarded, and one peer is no longer a member.
		n.expect(wants...)

		n.nftables(n.Namespace, (*nftables.Conn).FlushRuleset)
		n.restart()
		n.reapply()
		n.expect(wants...)
		if change := n.countsSince(nil); len(change) > 0 {
			n.t.Errorf("packets were dropped: %+v", change)
		}
	})
}

func TestAcceptedConnectionsAreCutWithTheirPermission(t *testing.T) {
	trackedOrNot(t, func(n *node, net *lab.Topology) {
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

		older, olderNodeFirst := accept(net.Outsider), accept(net.Outsider)
		n.apply(oneRule("10255", "nodes"))
		cut(older, false)
		cut(olderNodeFirst, true)

		plain, nodeFirst, forgotten, forgottenNodeFirst := accept(net.Member), accept(net.Member), accept(net.Member), accept(net.Member)
		n.apply(oneRule("10255", "pods"))
		cut(plain, false)
		cut(nodeFirst, true)
		n.forgetFlows()
		cut(forgotten, false)
		cut(forgottenNodeFirst, true)
	}, everyLayer...)
}

func TestAnsweredDatagramsAreCutWithTheirPermission(t *testing.T) {
	trackedOrNot(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 8472)
		n.apply(oneRule("8472/udp", "nodes"))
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

func TestOnlyTheNodesOwnPingOpensGuardedICMP(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		request := eth0.icmp("echo request", v4.outsider, v4.node, gp.ICMPv4TypeEchoRequest, 0, nil)
		reply := eth0.icmp("echo reply", v4.outsider, v4.node, gp.ICMPv4TypeEchoReply, 0, nil)
		tooBig := eth0.icmp("fragmentation needed", v4.outsider, v4.node, gp.ICMPv4TypeDestinationUnreachable, gp.ICMPv4CodeFragmentationNeeded, nil)
		send := func(kind byte) {
			d := portless(v4.node, v4.outsider, unix.IPPROTO_ICMP).datagram()
			d.body[0] = kind
			n.must(unix.Sendto(n.rawSocket(false, unix.IPPROTO_RAW), d.bytes(), 0, inFamily(at(v4.outsider, 0))))
		}
		n.check(oneRule("ip-proto-1", "nodes"), request.droppedBy("rule"), reply.droppedBy("rule"), tooBig.passes())
		send(gp.ICMPv4TypeDestinationUnreachable)
		send(gp.ICMPv4TypeEchoReply)
		n.expect(reply.droppedBy("rule"))
		send(gp.ICMPv4TypeEchoRequest)
		n.expect(reply.passes(), request.droppedBy("rule"))
	})
}
