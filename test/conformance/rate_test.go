package conformance

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// Nothing is earned back at this rate while a test runs.
const limited = zones + `
rules:
  - {name: ssh, ports: [ssh], allow: [any], rate: 3/hour}
  - {name: datagrams, ports: [8472/udp], allow: [nodes], rate: 3/hour}
  - {name: ping, ports: [ping], allow: [any], rate: 3/hour}
  - {name: trial, ports: [25], allow: [any], rate: 3/hour, mode: audit}
`

// burst wants the first three of a probe to pass, and the next two to be over the rate.
func burst(excess want) []want {
	return []want{excess.passes(), excess.passes(), excess.passes(), excess, excess}
}

func TestARateBoundsEachSourceUnderEachRule(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		ssh := func(from string) probe { return eth0.carries(tcp(ip(from), familyOf(ip(from)).node, 22)) }
		n.check(limited, append(dualStack(func(f family) []want {
			return slices.Concat(
				burst(ssh(f.outsider.String()).droppedBy("ssh")),
				burst(eth0.carries(udp(f.member, f.node, 8472)).droppedBy("datagrams")),
				burst(eth0.carries(echoRequest(f.outsider, f.node)).droppedBy("ping")),
				burst(eth0.carries(tcp(f.outsider, f.node, 25)).auditedBy("trial")),
				[]want{eth0.carries(udp(f.outsider, f.node, 8472)).droppedBy("datagrams")})
		}), ssh("203.0.113.10").passes(), ssh("2001:db8:bad:1::9").passes(), ssh("2001:db8:bad:0:ffff::1").droppedBy("ssh"))...)
	}, everyLayer...)
}

func TestAPacketIsChargedOnceOnStackedDevices(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.bridgeOver()
		br0 := eth0.toward("br0")
		labtest.Eventually(n.t, br0.carries(tcp(v6.outsider, v6.node, 22)).err)
		n.check(limited, dualStack(func(f family) []want { return burst(br0.carries(tcp(f.outsider, f.node, 22)).droppedBy("ssh")) })...)
	}, bothLayers, tcAlone, nftablesAlone)
}

func TestARateLeavesConnectionsAndRepliesAlone(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Member, 53)
		sshd := n.listen(net.Node, 22)
		n.apply(limited)
		for _, f := range families {
			var s stream
			for range 3 {
				s = n.connect(net.Outsider, netip.AddrPort{}, at(f.node, 22), sshd)
			}
			for range 5 {
				n.expect(s.upward().passes(), s.downward().passes(), dialsFrom(net.Node, "udp", fromPort(8472), at(f.member, 53)).passes())
			}
		}
		n.countedNothingSince(nil)
		for _, f := range families {
			fourth := dials(net.Outsider, "tcp", at(f.node, 22))
			n.seen[fourth.name] = true // Three like it have just arrived.
			n.expect(fourth.droppedBy("ssh"))
		}
	})
}

func TestASourceEarnsItsRateBack(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.apply(`rules: [{name: ssh, ports: [ssh], allow: [any], rate: 2/second}]`)
		for _, f := range families {
			knock := eth0.carries(tcp(f.outsider, f.node, 22))
			labtest.Eventually(n.t, func() error {
				if knock.arrives() {
					return errors.New("the rate is never exceeded")
				}
				return nil
			})
			// Its refused attempts must not keep it out.
			labtest.Eventually(n.t, knock.err)
		}
	})
}

func TestAFullTableOfRatesRefusesNoNewSource(t *testing.T) {
	if inGuest {
		t.Skip("emulation is too slow to fill the table")
	}
	withFrames(t, func(n *node, eth0 *wire) {
		n.apply(limited)
		from := ip("100.64.0.0")
		for range policy.MaxRatedSources + 1000 {
			from = from.Next()
			frames, _ := eth0.encode(echoRequest(from, v4.node))
			eth0.inject(frames[0])
		}
		n.expect(eth0.carries(echoRequest(v4.outsider, v4.node)).passes())
		n.countedNothingSince(nil)
	}, tcAlone, nftablesAlone)
}
