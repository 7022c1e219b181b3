package nft

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const moreFragments = 0x2000

func randomSource(random *rand.Rand) netip.Addr {
	// The lowest and highest addresses, where intervals have their special cases.
	family := addrset.Families[random.IntN(2)]
	if offset := (addrset.Addr{Lo: random.Uint64N(4)}); random.IntN(2) == 0 {
		return addrset.Addr{Lo: offset.Lo + 2}.IP(family)
	} else if family == addrset.IPv4 {
		return family.Max().Minus(offset).IP(family)
	}
	return addrset.Addr{Hi: 0x2a00 << 48, Lo: random.Uint64N(4)}.IP(family)
}

func randomRuleset(random *rand.Rand, ports []policy.PortRange) *policy.Ruleset {
	rs := &policy.Ruleset{Mode: policy.Enforce, Rules: make([]policy.Rule, 3)}
	vias := [][]string{nil, nil, {device}, {"tun*"}, {"t*", "eth0"}, {"eth0"}, {"*"}, {"tun"}, {"longer-than-any-name"}}
	for i := range 4 {
		var b addrset.Builder
		for range random.IntN(30) {
			b.AddAddr(randomSource(random))
		}
		rs.IPSets = append(rs.IPSets, policy.IPSet{Name: fmt.Sprint("zone ", i), Members: b.Set(), Via: vias[random.IntN(len(vias))]})
	}
	for i := range rs.Rules {
		rs.Rules[i] = policy.Rule{
			Name: fmt.Sprint("rule ", i), Mode: []policy.Mode{policy.Enforce, policy.Enforce, policy.Audit}[random.IntN(3)],
			Public: random.IntN(8) == 0, IPSets: random.Perm(len(rs.IPSets))[:random.IntN(4)],
		}
	}
	for _, r := range ports {
		if i := random.IntN(len(rs.Rules) + 1); i < len(rs.Rules) {
			rs.Rules[i].Ports = append(rs.Rules[i].Ports, r)
		}
	}
	return rs
}

// The ports are many, to need a search, and the zones overlap, to make hidden ports hard.
func TestVerdictsMatchTheReference(t *testing.T) {
	ports := []policy.PortRange{port(unix.IPPROTO_GRE, 0), port(unix.IPPROTO_ESP, 0)}
	for _, protocol := range portProtocols {
		for i := range uint16(3 * portFanOut) {
			ports = append(ports, policy.PortRange{Protocol: protocol, First: 3 * i, Last: 3*i + i%3})
		}
		ports = append(ports, port(protocol, 65535))
	}
	n, random := newNode(t), rand.New(rand.NewPCG(3, 4))
	seen := map[string]int{}
	for range scaled(30) {
		want := sample()
		want.Ruleset = randomRuleset(random, ports)
		n.apply(want)
		for range 60 {
			near := ports[random.IntN(len(ports))]
			p := policy.Packet{
				Source: randomSource(random), Protocol: near.Protocol, Port: near.Last + uint16(random.IntN(2)),
				Interface: device, PortsHidden: near.Protocol.HasPorts() && random.IntN(3) == 0,
			}
			payload, reference := transport(p.Protocol, p.Port), want.Ruleset.Judge(p)
			var wantRule policy.RuleID
			if reference.Action != policy.Pass {
				wantRule = reference.Rule.ID()
			}
			if p.PortsHidden {
				if payload = payload[:2]; wantRule != 0 {
					wantRule = policy.IDOf(policy.HiddenPorts)
				}
			}
			if action, rule := n.verdict(toNode(p.Source, p.Protocol, payload)); action != reference.Action || rule != wantRule {
				t.Fatalf("%+v: %s, want %s\n%s", p, action, reference.Action, n.nft("list ruleset"))
			}
			seen[fmt.Sprint(reference.Action, p.PortsHidden)]++
		}
	}
	if len(seen) != 5 {
		t.Errorf("not every kind of verdict came up: %v", seen)
	}
}

func TestFragments(t *testing.T) {
	n := newNode(t)
	n.apply(sample())
	for _, addrs := range [][3]string{{member4, outsider4, node4}, {member6, outsider6, node6}} {
		member, outsider, node := netip.MustParseAddr(addrs[0]), netip.MustParseAddr(addrs[1]), netip.MustParseAddr(addrs[2])
		n.expect(policy.Pass, ipPacket(member, node, policy.TCP, moreFragments, nil))
		if _, rule := n.verdict(ipPacket(outsider, node, policy.TCP, moreFragments, nil)); rule != policy.IDOf(policy.HiddenPorts) {
			t.Errorf("an empty first fragment from %s was not counted as hiding its ports", outsider)
		}
		// A later fragment passes, though its payload looks like a SYN to a guarded port.
		n.expect(policy.Pass, ipPacket(outsider, node, policy.TCP, 100, transport(policy.TCP, 10250)))

		// The first fragment decides, so the rest are never put together.
		for protocol, port := range map[policy.Protocol]uint16{policy.UDP: guardedPort, unix.IPPROTO_IPIP: 0} {
			n.expect(policy.Drop, ipPacket(outsider.Next(), node, protocol, moreFragments, transport(policy.UDP, port)))
			n.expect(policy.Pass, ipPacket(outsider.Next(), node, protocol, 1, make([]byte, 8)))
		}
	}
}

func TestOnlyTheNodesOwnDestinationsAreGuarded(t *testing.T) {
	n, want := newNode(t), sample()
	labtest.Check(t, n.LocalRoute("192.0.2.0/24", "fd00:96::/64"), n.Sysctl("net.ipv6.conf.all.forwarding=1"))
	for _, addr := range []string{"192.0.2.80", "fd00:96::80"} {
		want.Host.Forwarded = append(want.Host.Forwarded, host.Service{Addr: netip.MustParseAddr(addr), Protocol: policy.UDP, Port: guardedPort})
	}
	n.apply(want)
	for destination, action := range map[string]policy.Action{
		"10.0.0.255": policy.Drop, "255.255.255.255": policy.Drop, "224.0.0.1": policy.Drop, "127.0.0.1": policy.Drop,
		"192.0.2.1": policy.Drop, "ff02::1": policy.Drop, "fd00::": policy.Drop, "fd00:96::1": policy.Drop,
		"10.0.0.77": policy.Pass, "198.51.100.1": policy.Pass, "fd00::77": policy.Pass, "2001:db8::1": policy.Pass,
		"192.0.2.80": policy.Pass, "fd00:96::80": policy.Pass,
	} {
		to, from := netip.MustParseAddr(destination), outsider6
		if to.Is4() {
			from = outsider4
		}
		n.expect(action, ipPacket(netip.MustParseAddr(from), to, policy.UDP, 0, transport(policy.UDP, guardedPort)))
	}
	service := want.Host.Forwarded[0]
	n.expect(policy.Drop, ipPacket(netip.MustParseAddr(outsider4), service.Addr, policy.TCP, 0, transport(policy.TCP, 10250)))

	service.Port = openPort
	want.Host.Forwarded = append(want.Host.Forwarded, service)
	if n.apply(want) {
		t.Error("a service on an unguarded port caused a change")
	}
}

func TestAuditsAreLeftToTheFastPathWhereItCounts(t *testing.T) {
	n, want := newNode(t), sample()
	want.FastPathAudits = []int{n.tun.Index}
	for _, known := range [][]host.Interface{nil, {{Index: n.tun.Index, Name: device}}} {
		want.Host.Interfaces = known
		n.apply(want)
		n.expect(policy.Pass, udp(outsider4, auditedPort))
		n.expect(policy.Drop, udp(outsider4, guardedPort))
	}
	if got := inside(n, n.table.AuditedSources); len(got) > 0 {
		t.Errorf("sources: %v", got)
	}
	want.FastPathAudits = []int{n.tun.Index + 1}
	n.apply(want)
	n.expectSample()
}

// For a forged source only the IP sets with `via` count, also when it hides its ports.
func TestForgedSourcesMatchTheReference(t *testing.T) {
	n, random := newRoutedNode(t), rand.New(rand.NewPCG(5, 6))
	labtest.Check(t, n.Address(device, "198.51.100.5/24"), n.Sysctl("net.ipv4.conf.all.rp_filter=0"))
	labtest.Keep(t, func() (*lab.Tap, error) { return n.Tun("eth1", "172.16.0.1/24") })
	sources := map[string]bool{"172.16.0.2": true, "172.16.1.2": false} // whether the route back leaves by eth1
	passed := map[string]int{}
	for range scaled(40) + 10 {
		want := sample()
		want.Ruleset = randomRuleset(random, []policy.PortRange{port(policy.UDP, 1), port(policy.UDP, 2), port(policy.UDP, 3)})
		for i := range want.Ruleset.IPSets {
			want.Ruleset.IPSets[i].Members = members("172.16.0.0/16")
		}
		n.apply(want) // With no snapshot of the host, as at boot.
		for source, forged := range sources {
			for port := range uint16(4) {
				p := policy.Packet{Source: netip.MustParseAddr(source), Protocol: policy.UDP, Port: port, Interface: device, Forged: forged, PortsHidden: port == 0}
				header := transport(policy.UDP, port)
				if p.PortsHidden {
					header = header[:2]
				}
				action := want.Ruleset.Judge(p).Action
				if n.expect(action, ipPacket(p.Source, netip.MustParseAddr("198.51.100.5"), policy.UDP, 0, header)); action == policy.Pass {
					passed[source]++
				}
			}
		}
	}
	if passed["172.16.0.2"] == 0 || passed["172.16.0.2"] >= passed["172.16.1.2"] {
		t.Errorf("forging made no difference, or all of it: %v", passed)
	}
}
