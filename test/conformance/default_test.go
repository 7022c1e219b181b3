package conformance

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	gp "github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// byDefault returns a server's policy with that `default`.
func byDefault(value string) string {
	return zones + `
rules:
  - {name: ssh, ports: [ssh], allow: [nodes]}
  - {name: web, ports: [http], allow: [any]}
default: ` + value + "\n"
}

// unnamed returns a packet of each kind that byDefault leaves to the default.
func unnamed(from netip.Addr) []packet {
	to := familyOf(from).node
	segment := tcp(from, to, openPort)
	segment.note, segment.flags = "of no flow", &gp.TCP{ACK: true}
	return []packet{
		tcp(from, to, openPort), tcp(from, to, 0), tcp(from, to, 65535), segment, udp(from, to, 80), sctp(from, to, 80),
		portless(from, to, unix.IPPROTO_GRE), portless(from, to, unix.IPPROTO_ESP), portless(from, to, policy.Protocol(gp.IPProtocolVRRP)),
		echoReply(from, to), icmpMessage(from, to, gp.ICMPv4TypeTimestampRequest),
	}
}

// each gives every packet the same verdict.
func (w *wire) each(packets []packet, action policy.Action, rule string) (wants []want) {
	w.n.t.Helper()
	for _, p := range packets {
		wants = append(wants, want{w.carries(p), action, []string{rule}})
	}
	return wants
}

func TestDefaultDecidesWhatNoRuleNames(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		for _, c := range []struct {
			value            string
			member, outsider policy.Action
		}{
			{"drop", policy.Drop, policy.Drop},
			{"audit", policy.Audited, policy.Audited},
			{"{allow: [cluster]}", policy.Pass, policy.Drop},
			{"{allow: [cluster], mode: audit}", policy.Pass, policy.Audited},
			{"allow", policy.Pass, policy.Pass},
		} {
			n.check(byDefault(c.value), dualStack(func(f family) []want {
				return slices.Concat(
					eth0.each(unnamed(f.member), c.member, policy.DefaultRule),
					eth0.each(unnamed(f.outsider), c.outsider, policy.DefaultRule),
					[]want{
						eth0.carries(tcp(f.outsider, f.node, 80)).passes(),
						eth0.carries(tcp(f.member, f.node, 22)).passes(),
						eth0.carries(tcp(f.outsider, f.node, 22)).droppedBy("ssh"),
						eth0.carries(echoRequest(f.outsider, f.node)).passes(),
					})
			})...)
			if n.inStep(); n.t.Failed() {
				n.t.Fatalf("under default: %s", c.value)
			}
		}
	}, everyLayer...)
}

func TestRulesOpenOtherProtocolsAndClosePing(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(zones+`
default: drop
rules:
  - {name: private, ports: [ssh, ping, ip-proto-47], allow: [nodes]}
`, dualStack(func(f family) []want {
			return []want{
				eth0.carries(echoRequest(f.member, f.node)).passes(),
				eth0.carries(echoRequest(f.outsider, f.node)).droppedBy("private"),
				eth0.carries(portless(f.member, f.node, 47)).passes(),
				eth0.carries(portless(f.outsider, f.node, 47)).droppedBy("private"),
				eth0.carries(portless(f.member, f.node, 253)).droppedBy(policy.DefaultRule),
				eth0.carries(echoReply(f.outsider, f.node)).droppedBy(policy.DefaultRule),
			}
		})...)
		for _, f := range families {
			n.sends(echoRequest(f.node, f.outsider))
			n.sends(portless(f.node, f.member, 253))
			n.expect(
				eth0.carries(echoReply(f.outsider, f.node)).passes(),
				eth0.carries(echoRequest(f.outsider, f.node)).droppedBy("private"),
				eth0.carries(portless(f.member, f.node, 253)).passes())
		}
	})
}

func TestUnderDefaultDropTheNodeServesAndDials(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		n.echo(net.Node, 80, openPort)
		n.check(byDefault("drop"), dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 80)).passes(),
				dials(net.Outsider, "tcp", at(f.node, openPort)).droppedBy(policy.DefaultRule),
				dials(net.Member, "udp", at(f.node, openPort)).droppedBy(policy.DefaultRule),
				dials(net.Node, "tcp", at(f.node, openPort)).passes(),
			}
		})...)
		n.expect(ownFlows(net)...)
		for _, f := range families {
			for _, network := range networks {
				n.expect(dials(net.Node, network, at(f.outsider, 443)).passes())
			}
		}
	})
}

// olderFlows opens connections both ways between the node and the outsider, and a connected UDP socket of the node's.
// The outsider speaks first in each of own, so only a record that was made beforehand lets it in.
func (n *node) olderFlows(topology *lab.Topology, port uint16) (own []want, accepted []stream) {
	n.t.Helper()
	here, there := n.listen(topology.Node, port), n.listen(topology.Outsider, port)
	for _, f := range families {
		s := n.connect(topology.Node, netip.AddrPort{}, at(f.outsider, port), there)
		socket := func(h *lab.Host, from, to netip.AddrPort) net.Conn {
			return labtest.Keep(n.t, func() (net.Conn, error) { return h.DialFrom(n.t.Context(), "udp", from, to) })
		}
		client := socket(topology.Node, netip.AddrPort{}, at(f.outsider, port))
		server := socket(topology.Outsider, at(f.outsider, port), client.LocalAddr().(*net.UDPAddr).AddrPort())
		n.unguarded(speaks(client, server).passes())
		own = append(own, s.downward().passes(), s.upward().passes(), speaks(server, client).passes())

		s = n.connect(topology.Outsider, netip.AddrPort{}, at(f.node, port), here)
		n.unguarded(s.upward().passes())
		accepted = append(accepted, s)
	}
	return own, accepted
}

// cuts checks that the clients are no longer heard, even after the node has spoken.
func (n *node) cuts(rule string, streams []stream) {
	n.t.Helper()
	for _, s := range streams {
		n.expect(s.downward().passes(), s.upward().droppedBy(rule))
		abort(s.client)
		abort(s.server)
	}
}

func TestDefaultCutsOlderOutsidersAndSparesTheNodesOwnFlows(t *testing.T) {
	trackedOrNot(t, func(n *node, net *lab.Topology) {
		n.apply(standard)
		own, accepted := n.olderFlows(net, openPort)
		n.apply(byDefault("drop"))
		n.expect(own...)
		n.countedNothingSince(nil)
		n.cuts(policy.DefaultRule, accepted)
	})
}
