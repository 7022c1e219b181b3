package conformance

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables"

	"portguard/internal/lab"
	"portguard/internal/policy"
)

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
		n.countedNothingSince(nil)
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
		n.countedNothingSince(nil)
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

// A VPN, a QUIC server or a media server goes on sending to a peer that has fallen silent.
func TestARevokedPeerStaysOutThoughTheServiceKeepsSending(t *testing.T) {
	t.Parallel()
	open := zones + "rules: [{name: rule, ports: [8472/udp, ip-proto-253], allow: [any]}, {name: other, ports: [1], allow: []}]\n"
	for name, c := range map[string]struct {
		before, rule string
		revoke       func(*node)
	}{
		"out of the zone": {oneRule("8472/udp, ip-proto-253", outsiders), "rule", func(n *node) { n.apply(oneRule("8472/udp, ip-proto-253", "nodes")) }},
		"after an audit":  {byDefault("audit"), policy.DefaultRule, func(n *node) { n.apply(byDefault("drop")) }},
		"blocked":         {open, policy.BlockedRule, func(n *node) { n.apply(open + "block: [" + outsiders + "]") }},
		"banned":          {open, policy.BannedRule, func(n *node) { n.ban(forEver("203.0.113.9/32", "2001:db8:bad::9/128")...) }},
	} {
		chosen := []layers{bothLayers, tcAlone, xdpAlone} // Alone, the fallback has the gap udp-peers.
		if c.rule == policy.DefaultRule {
			chosen = everyLayer
		}
		t.Run(name, func(t *testing.T) {
			withFrames(t, func(n *node, eth0 *wire) {
				n.apply(c.before)
				var questions []packet
				for _, f := range families {
					questions = append(questions, udp(f.outsider, f.node, 8472).fromPort(5000), portless(f.outsider, f.node, 253))
				}
				for _, p := range questions {
					n.unguarded(eth0.carries(p).passes())
					n.sends(p.answer())
				}
				c.revoke(n)
				for _, p := range questions {
					n.expect(eth0.carries(p).droppedBy(c.rule))
					n.sends(p.answer())
					n.expect(eth0.carries(p).droppedBy(c.rule))
				}
			}, chosen...)
		})
	}
}
