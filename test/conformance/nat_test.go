package conformance

import (
	"net/netip"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/policy"
)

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

func TestListedAddressesAreGuardedBeforeDNAT(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Pod, 5432, 80)
		for _, f := range families {
			for _, h := range []*lab.Host{net.Member, net.Outsider} {
				n.must(h.Route("eth0", f.node.String(), f.spare.String(), f.spare.Next().String()))
			}
			n.dnat(n.Namespace, 5432, at(f.pod, 5432))
			n.dnat(n.Namespace, 80, at(f.pod, 80))
		}
		const listed = `addresses: [192.0.2.80, "2001:db8:80::80"]`
		knocks := func(rule string) []want {
			return dualStack(func(f family) (wants []want) {
				for _, network := range networks {
					wants = append(wants,
						dials(net.Outsider, network, at(f.spare, 5432)).droppedBy(rule),
						dials(net.Member, network, at(f.spare, 5432)).passes(),
						dials(net.Outsider, network, at(f.spare.Next(), 5432)).passes())
				}
				return append(wants, dials(net.Outsider, "tcp", at(f.spare, 80)).passes())
			})
		}
		n.check(listed+oneRule("5432/tcp, 5432/udp", "nodes"), knocks("rule")...)
		n.check(listed+byDefault("{allow: [nodes]}"), knocks(policy.DefaultRule)...)
	})
}

func TestDefaultDropLeavesPodsAloneAndGuardsPublishedPorts(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		n.echo(net.Pod, 8000)
		n.masqueradeAll()
		older := n.listen(net.Outsider, 444)
		n.check(byDefault("drop"), dualStack(func(f family) []want {
			n.dnat(n.Namespace, 80, at(f.pod, 8000))
			n.dnat(n.Namespace, 81, at(f.pod, 8000))
			s := n.connect(net.Pod, netip.AddrPort{}, at(f.outsider, 444), older)
			return []want{
				s.downward().passes(), s.upward().passes(),
				dials(net.Outsider, "tcp", at(f.node, 80)).passes(),
				dials(net.Outsider, "tcp", at(f.node, 81)).droppedBy(policy.DefaultRule),
				dials(net.Outsider, "udp", at(f.node, 81)).droppedBy(policy.DefaultRule),
				dials(net.Outsider, "tcp", at(f.pod, 8000)).passes(),
			}
		})...)
		for _, f := range families {
			for _, network := range networks {
				n.expect(dials(net.Pod, network, at(f.outsider, 443)).passes())
			}
		}
	}, everyLayer...)
}
