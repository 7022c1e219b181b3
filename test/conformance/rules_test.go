package conformance

import (
	"fmt"
	"net/netip"
	"testing"

	gp "github.com/gopacket/gopacket/layers"
	"go4.org/netipx"

	"portguard/internal/lab"
	"portguard/internal/policy"
)

func TestOutsidersAreDroppedAndMembersServed(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 10255, 8472, openPort)
		n.check(standard, dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 10255)).droppedBy("kubelet"),
				dials(net.Outsider, "udp", at(f.node, 8472)).droppedBy("overlay"),
				dials(net.Outsider, "tcp", at(f.node, openPort)).passes(),
				dials(net.Member, "tcp", at(f.node, 10255)).passes(),
				dials(net.Member, "udp", at(f.node, 8472)).passes(),
				dials(net.Pod, "tcp", at(f.node, 10255)).passes(),
			}
		})...)
		if got := n.fastPathOn("eth0"); got.FastPath != n.fastPath {
			n.t.Errorf("status shows %+v", got)
		}
		if got := n.status().Fallback; got != n.fallback {
			n.t.Errorf("status shows the fallback %q", got)
		}
		n.inStep()
	}, everyLayer...)
}

func TestARuleNamesAProtocolAndItsPorts(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, dualStack(func(f family) []want {
			fromGuardedPort := tcp(f.outsider, f.node, openPort)
			fromGuardedPort.sourcePort, fromGuardedPort.note = 10255, "from port 10255"
			return []want{
				eth0.carries(tcp(f.outsider, f.node, 2378)).passes(),
				eth0.carries(tcp(f.outsider, f.node, 2379)).droppedBy("etcd"),
				eth0.carries(tcp(f.outsider, f.node, 2380)).droppedBy("etcd"),
				eth0.carries(tcp(f.outsider, f.node, 2381)).passes(),
				eth0.carries(tcp(f.outsider, f.node, 0x0f28)).passes(), // 10255 with its bytes swapped
				eth0.carries(fromGuardedPort).passes(),
				eth0.carries(tcp(f.member, f.node, 2379)).passes(),
				eth0.carries(tcp(f.member.Next(), f.node, 2379)).droppedBy("etcd"),
				eth0.carries(tcp(f.member.Next(), f.node, 10250)).passes(),

				eth0.carries(udp(f.outsider, f.node, 10255)).passes(),
				eth0.carries(tcp(f.outsider, f.node, 8472)).passes(),
				eth0.carries(sctp(f.outsider, f.node, 10255)).passes(),
				eth0.carries(sctp(f.outsider, f.node, 9899)).droppedBy("overlay"),
				eth0.carries(sctp(f.member, f.node, 9899)).passes(),
				eth0.carries(udp(f.outsider, f.node, 9899)).passes(),

				eth0.carries(portless(f.outsider, f.node, 4)).droppedBy("overlay"),
				eth0.carries(portless(f.member, f.node, 4)).passes(),
				eth0.carries(portless(f.outsider, f.node, 253)).passes(),
			}
		})...)
	})
}

func TestTheFirstRuleDecides(t *testing.T) {
	const overlapping = zones + `
rules:
  - {name: public, ports: [1005], allow: [any]}
  - {name: nobody, ports: [1006], allow: []}
  - {name: watched, ports: [1007], allow: [pods], mode: audit}
  - {name: inline, ports: [1008], allow: [203.0.113.9, "2001:db8:bad::/64"]}
  - {name: elsewhere, ports: [1009], allow: [any], onNodes: tier=storage}
  - {name: wide, ports: [1000-1010], allow: [nodes]}
`
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(overlapping, dualStack(func(f family) []want {
			return []want{
				eth0.carries(tcp(f.outsider, f.node, 1004)).droppedBy("wide"),
				eth0.carries(tcp(f.outsider, f.node, 1005)).passes(),
				eth0.carries(tcp(f.member, f.node, 1006)).droppedBy("nobody"),
				eth0.carries(tcp(f.outsider, f.node, 1007)).auditedBy("watched"),
				eth0.carries(tcp(f.outsider, f.node, 1008)).passes(),
				eth0.carries(tcp(f.member, f.node, 1008)).droppedBy("inline"),
				eth0.carries(tcp(f.outsider, f.node, 1009)).droppedBy("wide"),
				eth0.carries(tcp(f.member, f.node, 1009)).passes(),
			}
		})...)
	})
}

// A scan with odd flags opens no connection, but its answer would tell an open port from a closed one.
func TestSegmentsOfNoFlowAreDropped(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		var wants []want
		for note, flags := range map[string]*gp.TCP{
			"SYN with ECN": {SYN: true, ECE: true, CWR: true},
			"SYN and FIN":  {SYN: true, FIN: true},
			"SYN and ACK":  {SYN: true, ACK: true},
			"ACK":          {ACK: true},
			"RST":          {RST: true},
			"no flags":     {},
		} {
			for _, f := range families {
				p := tcp(f.outsider, f.node, 10255)
				p.flags, p.note = flags, note
				wants = append(wants, eth0.carries(p).droppedBy("kubelet"))
			}
		}
		n.check(standard, wants...)
	})
}

func TestIPVersionsShareNoMembers(t *testing.T) {
	const separate = `
rules:
  - {name: four, ports: [1004/udp], allow: ["::ffff:10.0.0.0/120"]}
  - {name: six, ports: [1006/udp], allow: ["fd00::/64", "::/96"]}
  - {name: all-four, ports: [1040/udp], allow: [0.0.0.0/0]}
  - {name: all-six, ports: [1060/udp], allow: ["::/0"]}
`
	withFrames(t, func(n *node, eth0 *wire) {
		mapped := ip("::ffff:10.0.0.6")
		n.check(separate,
			eth0.carries(udp(v4.member, v4.node, 1004)).passes(),
			eth0.carries(udp(v6.member, v6.node, 1004)).droppedBy("four"),
			eth0.carries(udp(mapped, v6.node, 1004)).droppedBy("four"),
			eth0.carries(udp(ip("a00:6::"), v6.node, 1004)).droppedBy("four"),
			eth0.carries(udp(v6.member, v6.node, 1006)).passes(),
			eth0.carries(udp(v4.member, v4.node, 1006)).droppedBy("six"),
			eth0.carries(udp(v4.outsider, v4.node, 1040)).passes(),
			eth0.carries(udp(v6.outsider, v6.node, 1040)).droppedBy("all-four"),
			eth0.carries(udp(mapped, v6.node, 1040)).droppedBy("all-four"),
			eth0.carries(udp(v6.outsider, v6.node, 1060)).passes(),
			eth0.carries(udp(v4.outsider, v4.node, 1060)).droppedBy("all-six"),
		)
	})
}

func TestOverlappingAndAdjacentMembersLoad(t *testing.T) {
	const untidy = `
zones:
  untidy:
    cidrs: [10.1.0.0/24, 10.1.0.7, 10.1.1.0/24, 10.1.0.0/24, 10.1.1.200-10.1.2.9, "fd01::/64", "fd01::7", "fd01:0:0:1::/64"]
    except: [10.1.0.128/30, "fd01::80/126"]
rules: [{name: rule, ports: [10255], allow: [untidy]}]
`
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(untidy, eth0.sources(10255, "rule",
			ips("10.1.0.0", "10.1.0.7", "10.1.0.127", "10.1.0.132", "10.1.1.0", "10.1.2.9",
				"fd01::7", "fd01::7f", "fd01::84", "fd01:0:0:1:ffff:ffff:ffff:ffff"),
			ips("10.0.255.255", "10.1.0.128", "10.1.0.131", "10.1.2.10", "fd01::80", "fd01::83", "fd01:0:0:2::"))...)
	})
}

func TestTheEndsOfEveryRange(t *testing.T) {
	const ends = `
rules:
  - {name: low, ports: [1], allow: [0.0.0.0/1, "::/1"]}
  - {name: high, ports: [65534-65535], allow: [255.255.255.254/31, "feff:ffff::-ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"]}
  - {name: top-protocol, ports: [ip-proto-254], allow: []}
  - {name: all, ports: [1-65535/udp], allow: []}
`
	withFrames(t, func(n *node, eth0 *wire) {
		wants := eth0.sources(1, "low",
			ips("0.0.0.1", "126.255.255.255", "::2", "7fff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"), ips("128.0.0.0", "8000::"))
		wants = append(wants, eth0.sources(65535, "high",
			ips("255.255.255.254", "feff:ffff::", "feff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"),
			ips("255.255.255.253", "0.0.0.1", "feff:fffe:ffff:ffff:ffff:ffff:ffff:ffff", "::2"))...)
		n.check(ends, append(wants, dualStack(func(f family) []want {
			return []want{
				eth0.carries(tcp(f.outsider, f.node, 0)).passes(),
				eth0.carries(tcp(f.outsider, f.node, 65533)).passes(),
				eth0.carries(udp(f.outsider, f.node, 0)).passes(),
				eth0.carries(udp(f.outsider, f.node, 1)).droppedBy("all"),
				eth0.carries(udp(f.outsider, f.node, 65535)).droppedBy("all"),
				eth0.carries(sctp(f.outsider, f.node, 1)).passes(),
				eth0.carries(portless(f.outsider, f.node, 254)).droppedBy("top-protocol"),
			}
		})...)...)
	})
}

func TestBigZonesLoadWhole(t *testing.T) {
	size := effort(20000, 2500)
	// Every second prefix is left out, so that none merge.
	nth := func(i int) []netip.Prefix {
		high, low := byte(i>>7), byte(i<<1)
		return []netip.Prefix{
			netip.PrefixFrom(netip.AddrFrom4([4]byte{32, high, low}), 24),
			netip.PrefixFrom(netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 0, 1, high, low}), 64),
		}
	}
	var file []byte
	for i := range size {
		file = fmt.Appendf(file, "%s\n%s\n", nth(i)[0], nth(i)[1])
	}
	var members, outsiders []netip.Addr
	// One netlink attribute holds 1,023 IPv6 or 1,638 IPv4 prefixes.
	for _, i := range []int{0, 499, 500, 1022, 1023, 1024, 1637, 1638, 1639, size / 2, size - 1} {
		for _, prefix := range nth(i) {
			first, last := endsOf(prefix)
			members, outsiders = append(members, first, last), append(outsiders, first.Prev(), last.Next())
		}
	}
	withFrames(t, func(n *node, eth0 *wire) {
		n.files["big.txt"] = file
		n.check("zones: {big: {files: [big.txt]}}\nrules: [{name: rule, ports: [10255], allow: [big]}]",
			eth0.sources(10255, "rule", members, append(outsiders, v4.outsider, v6.outsider))...)
		n.inStep()
	})
}

func TestTheMostRulesAndZones(t *testing.T) {
	const zoneCount = 64
	member := func(zone int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(zone % zoneCount), 1}) }
	own := func(rule int) netip.Addr { return netip.AddrFrom4([4]byte{10, 2, byte(rule), 1}) }
	text := "zones:\n"
	for i := range zoneCount {
		text += fmt.Sprintf("  zone%d: [%s]\n", i, member(i))
	}
	text += "rules:\n"
	for i := range policy.MaxRules {
		text += fmt.Sprintf("  - {name: rule%d, ports: [%d], allow: [zone%d, %s]}\n", i, 1000+i, i%zoneCount, own(i))
	}
	withFrames(t, func(n *node, eth0 *wire) {
		var wants []want
		for _, i := range []int{0, 31, 32, 63, 64, 127, 128, policy.MaxRules - 1} {
			wants = append(wants, eth0.sources(uint16(1000+i), fmt.Sprint("rule", i),
				[]netip.Addr{member(i), own(i)}, []netip.Addr{member(i + 1), member(i + 32), own(i + 1), own(i + 64)})...)
		}
		n.check(text, wants...)
	})
}

func TestTheKubernetesProfile(t *testing.T) {
	const health = `
zones: {cluster: [10.0.0.0/24]}
rules: [{name: health, ports: [10256], allow: [cluster, gcp-health-checks]}]
profiles: [kubernetes]
`
	withFrames(t, func(n *node, eth0 *wire) {
		n.must(n.LocalRoute(v4.spare.String())) // A load balancer's address is local, and on no link.
		ruleset, checker := n.compile(health), ip("35.191.0.9")
		guarding := func(port uint16) string { return ruleset.RuleFor(policy.Packet{Protocol: policy.TCP, Port: port}).Name }
		var wants []want
		for _, port := range []uint16{22, 6443, 9345, 22623, 3988, 50001, 30080} { // A joining machine needs these.
			wants = append(wants, eth0.carries(tcp(v4.outsider, v4.node, port)).passes())
		}
		for _, to := range []netip.Addr{v4.node, v4.spare} {
			wants = append(wants,
				eth0.carries(tcp(checker, to, 10256)).passes(),
				eth0.carries(tcp(checker, to, 10250)).droppedBy(guarding(10250)),
				eth0.carries(tcp(v4.outsider, to, 10256)).droppedBy("health"),
				eth0.carries(tcp(v4.outsider, to, 2380)).droppedBy(guarding(2380)),
				eth0.carries(tcp(v4.member, to, 2380)).passes(),
			)
		}
		n.check(health, wants...)
	})
}

// sources wants SYNs to a port to pass from the members, and the rule to drop those of the outsiders.
func (w *wire) sources(port uint16, rule string, members, outsiders []netip.Addr) (wants []want) {
	w.n.t.Helper()
	for _, from := range members {
		wants = append(wants, w.carries(tcp(from, familyOf(from).node, port)).passes())
	}
	for _, from := range outsiders {
		wants = append(wants, w.carries(tcp(from, familyOf(from).node, port)).droppedBy(rule))
	}
	return wants
}

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return v4
	}
	return v6
}

func ips(texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		addrs = append(addrs, ip(text))
	}
	return addrs
}

func endsOf(prefix netip.Prefix) (first, last netip.Addr) {
	return prefix.Masked().Addr(), netipx.PrefixLastIP(prefix)
}
