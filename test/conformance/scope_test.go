package conformance

import (
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

func TestAPacketOutsideARulesScopeGoesOnToTheNext(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		eth1 := n.tap("eth1")
		n.must(n.Address("eth0", spareAddresses...))
		n.check(zones+`
rules:
  - {name: both, ports: [80], allow: [], to: [192.0.2.80, "2001:db8:80::80"], via: [eth1]}
  - {name: front, ports: [80], allow: [any], to: [192.0.2.0/24, "2001:db8:80::/64"]}
  - {name: inside, ports: [80-81], allow: [203.0.113.9, "2001:db8:bad::9"], via: [eth1]}
  - {name: rest, ports: [80], allow: [nodes]}
`, dualStack(func(f family) []want {
			return []want{
				eth1.carries(tcp(f.outsider, f.spare, 80)).droppedBy("both"),
				eth0.carries(tcp(f.outsider, f.spare, 80)).passes(),
				eth1.carries(tcp(f.outsider, f.node, 80)).passes(),
				eth1.carries(tcp(f.member, f.node, 80)).droppedBy("inside"),
				eth1.carries(tcp(f.member, f.spare, 81)).droppedBy("inside"),
				eth0.carries(tcp(f.outsider, f.node, 80)).droppedBy("rest"),
				eth0.carries(tcp(f.member, f.node, 80)).passes(),
				eth0.carries(tcp(f.outsider.Next(), f.node, 81)).passes(),
			}
		})...)
	})
}

// The fast path sees the packet on the port first, where the rule does not apply.
func TestARulesViaNamesTheBridgeAndNotItsPort(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.bridgeOver()
		br0, eth1 := eth0.toward("br0"), n.tap("eth1")
		labtest.Eventually(n.t, br0.carries(tcp(v6.outsider, v6.node, 22)).err)
		n.check(`
default: drop
rules:
  - {name: inside, ports: [80], allow: [any], via: [br0]}
  - {name: not-inside, ports: [22], allow: [], via: [br0]}
  - {name: ssh, ports: [22], allow: [any]}
`, dualStack(func(f family) []want {
			return []want{
				br0.carries(tcp(f.outsider, f.node, 80)).passes(),
				br0.carries(tcp(f.outsider, f.node, 22)).droppedBy("not-inside"),
				eth1.carries(tcp(f.outsider, f.node, 80)).droppedBy(policy.DefaultRule),
				eth1.carries(tcp(f.outsider, f.node, 22)).passes(),
			}
		})...)
	}, bothLayers, tcAlone, nftablesAlone)
}

func TestRepliesPassAScopedRule(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		own, accepted := n.olderFlows(net, openPort)
		n.apply(`
rules:
  - {name: by-address, ports: [1024-65535/tcp], allow: [], to: [10.0.0.5, "fd00::5"]}
  - {name: by-interface, ports: [1024-65535/udp], allow: [], via: [eth0]}
  - {name: elsewhere, ports: [1024-65535/tcp, 1024-65535/udp], allow: [any]}
`)
		n.expect(append(own, ownFlows(net)...)...)
		n.cuts("by-address", accepted)
	})
}
