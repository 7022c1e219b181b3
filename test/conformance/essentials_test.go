package conformance

import (
	"net/netip"
	"slices"
	"testing"

	"portguard/internal/policy"
)

// essentials returns a packet of each kind that docs/policy.md lists, from the outsider.
func essentials() []packet {
	packets := []packet{
		portless(v4.outsider, ip("224.0.0.1"), policy.IGMP),
		udp(v4.outsider, v4.node, 68).fromPort(67),
		udp(v4.outsider, ip("255.255.255.255"), 68).fromPort(67),
		udp(v6.outsider, v6.node, 546).fromPort(547),
		udp(ip("fe80::9"), v6.node, 546).fromPort(40000),
	}
	for _, kind := range []uint16{3, 11, 12} {
		packets = append(packets, icmpMessage(v4.outsider, v4.node, kind))
	}
	for _, kind := range []uint16{1, 2, 3, 4, 130, 131, 132, 133, 134, 135, 136, 137, 143} {
		packets = append(packets, icmpMessage(v6.outsider, v6.node, kind))
	}
	// A real MLD query has a router alert.
	query := icmpMessage(ip("fe80::9"), ip("ff02::1"), 130)
	query.shape = behind(hopByHop)
	return append(packets, query)
}

// nearlyEssential returns UDP packets that differ from an essential one in a port or the IP version.
func nearlyEssential() []packet {
	return []packet{
		udp(v4.outsider, v4.node, 68).fromPort(5000), udp(v4.outsider, v4.node, 69).fromPort(67),
		udp(v6.outsider, v6.node, 68).fromPort(67), udp(v4.outsider, v4.node, 546).fromPort(547), udp(v6.outsider, v6.node, 547).fromPort(547),
	}
}

func TestEssentialsPassWhateverElseIsDropped(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		passing := eth0.each(essentials(), policy.Pass, "")
		otherICMP := []packet{icmpMessage(v4.outsider, v4.node, 135), icmpMessage(v6.outsider, v6.node, 11), icmpMessage(v6.outsider, v6.node, 139)}
		only := func(rule string, others ...packet) []want {
			return append(eth0.each(append(nearlyEssential(), others...), policy.Drop, rule), passing...)
		}
		n.check(byDefault("drop"), only(policy.DefaultRule, otherICMP...)...)
		n.check(oneRule("1-65535/udp", "nodes"), only("rule")...)
		n.ban(forEver("0.0.0.0/0", "::/0")...)
		n.expect(only(policy.BannedRule, otherICMP...)...)
		n.ban()
		n.check(standard+`block: [0.0.0.0/0, "::/0"]`, only(policy.BlockedRule, otherICMP...)...)
	}, everyLayer...)
}

func TestARuleThatNamesAnEssentialAloneDecidesIt(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		answers := func(v4From, v6From netip.Addr) []packet {
			return []packet{udp(v4From, v4.node, 68).fromPort(67), udp(v6From, v6.node, 546).fromPort(547), portless(v4From, v4.node, policy.IGMP)}
		}
		n.check(oneRule("68/udp, 546/udp, ip-proto-2", "nodes"), slices.Concat(
			eth0.each(answers(v4.outsider, v6.outsider), policy.Drop, "rule"),
			eth0.each(answers(v4.member, v6.member), policy.Pass, ""))...)
	})
}
