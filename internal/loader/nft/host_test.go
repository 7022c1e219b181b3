package nft

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

const everyKey = `
default: drop
block: [198.51.100.0/24, 10.0.0.0/8, "2001:db8:b10c::/48"]
addresses: [192.0.2.80, "2001:db8:80::80"]
zones:
  cluster: [10.0.0.0/24, "fd00::/64"]
rules:
  - {name: ssh, ports: [ssh], allow: [any], rate: 5/hour}
  - {name: front, ports: [https, 443/udp, ip-proto-47], allow: [any], to: [192.0.2.80, "2001:db8:80::80"]}
  - {name: elsewhere, ports: [https, postgres], allow: [], via: [eth1]}
  - {name: db, ports: [postgres, dns, ip-proto-50], allow: [cluster], via: ["tun*"], action: reject}
  - {name: trial, ports: [ntp, ip-proto-112], allow: [cluster], rate: 100/minute, mode: audit}
  - {name: ping, ports: [ping], allow: [cluster]}
`

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

func randomHostPolicy(random *rand.Rand) string {
	text := pick(random, "", "", "", "mode: audit\n") +
		pick(random, "", "default: drop\n", "default: audit\n", "default: {allow: [cluster]}\n") +
		pick(random, "", "block: [198.51.100.0/24, 10.0.0.0/8, \"2001:db8:b10c::/48\"]\n") + `
addresses: [192.0.2.80, "2001:db8:80::80"]
zones:
  cluster: {cidrs: [10.0.0.0/24, "fd00::/64"]` + pick(random, "", "", ", via: [tun0]", ", via: [eth1]") + `}
rules:
  - {name: ssh, ports: [22], allow: [any]}
`
	for i := range 5 {
		text += fmt.Sprintf("  - {name: r%d, ports: [%d, %s], allow: [%s]%s%s%s}\n", i, 100+i,
			pick(random, "53, 53/udp", "53/sctp, ping", "ping", "1-1000/udp", "68/udp, 546/udp", "ip-proto-1", "ip-proto-2", "ip-proto-47, 53"),
			pick(random, "", "any", "cluster", outsider4),
			pick(random, "", "", ", to: [192.0.2.80]", `, to: ["fd00::5", 10.0.0.5]`), pick(random, "", "", ", via: [eth1]", `, via: ["tun*"]`),
			pick(random, "", "", ", mode: audit", ", rate: 1000/second"))
	}
	return text
}

// randomHostPacket returns a packet as the reference sees it, and as it is sent. Its checksums are wrong, so nothing answers it.
func randomHostPacket(random *rand.Rand) (policy.Packet, []byte) {
	f, sources, destinations := ipv4, []string{member4, outsider4, "198.51.100.1", "192.0.2.1"}, []string{node4, "192.0.2.80"}
	if random.IntN(2) == 0 {
		f, sources, destinations = ipv6, []string{member6, outsider6, "2001:db8:b10c::1", "2001:db8:1::1"}, []string{node6, "2001:db8:80::80"}
	}
	source := random.IntN(len(sources))
	p := policy.Packet{
		Source: netip.MustParseAddr(sources[source]), Destination: netip.MustParseAddr(pick(random, destinations...)), Banned: source%3 == 0, Interface: device,
		Protocol: pick(random, policy.TCP, policy.UDP, policy.UDP, policy.SCTP, f.icmp, f.ping, policy.IGMP, unix.IPPROTO_GRE, 253),
	}
	protocol, header := p.Protocol, bytes.Repeat([]byte{1}, 8)
	switch protocol {
	case policy.TCP, policy.UDP, policy.SCTP:
		p.Port, p.SourcePort = pick[uint16](random, 22, 53, 68, 546, 5000), pick[uint16](random, 67, 40000)
		header = transport(protocol, p.Port)
		copy(header, portKey(p.SourcePort))
	case f.icmp:
		header[0] = pick[byte](random, f.echoReply, 2, 3, 11, 13, 131, 135, 139)
		p.Port = uint16(header[0])
	case f.ping:
		protocol, header[0] = f.icmp, f.echoRequest
	}
	return p, ipPacket(p.Source, p.Destination, protocol, 0, header)
}

func TestWholeHostVerdictsMatchTheReference(t *testing.T) {
	n, random := newNode(t), rand.New(rand.NewPCG(9, 10))
	n.apply(sample())
	n.ban(bansFor(0, member4+"/32", member6+"/128", "192.0.2.0/30", "2001:db8:1::/64")...)
	seen := map[string]bool{}
	for range scaled(8) + 4 {
		text := randomHostPolicy(random)
		want := compiled(t, text)
		n.apply(want)
		for range 80 {
			p, packet := randomHostPacket(random)
			reference := want.Ruleset.Judge(p)
			var wantRule policy.RuleID
			if reference.Action != policy.Pass {
				wantRule, seen[reference.Rule.Name] = reference.Rule.ID(), true
			}
			if action, rule := n.verdict(packet); action != reference.Action || rule != wantRule {
				t.Fatalf("%+v: %s under %q, want %+v\n%s", p, action, want.Ruleset.RuleNames()[rule], reference, text)
			}
		}
	}
	if !seen[policy.DefaultRule] || !seen[policy.BlockedRule] || !seen[policy.BannedRule] {
		t.Errorf("not every kind of verdict came up: %v", seen)
	}
}

func TestAListingWithEveryKeyLoadsBack(t *testing.T) {
	for _, crowded := range []bool{false, true} {
		n, want := newRoutedNode(t), compiled(t, everyKey)
		want.Host.ConntrackHelpers, want.Host.BridgeNetfilter = crowded, crowded
		n.apply(want)
		bans := slices.Concat(bansFor(time.Hour, "192.0.2.1/32", "192.0.3.0/24"), bansFor(0, "192.0.4.0/23", "2001:db8:1::/61", "2001:db8:2::1/128"))
		n.ban(bans...)
		ssh := toNode(netip.MustParseAddr(outsider6), policy.TCP, transport(policy.TCP, 22))
		n.send(ssh, udp(member4, 123), udp(outsider4, 123))
		n.emit(node4, outsider4, unix.IPPROTO_GRE, make([]byte, 8))

		n.nft("flush ruleset\n%s", n.nft("list ruleset"))
		n.table = New()
		if got := n.inspect(n.table, want); len(got.Drift) > 0 {
			t.Errorf("drift after loading the listing: %q", got.Drift)
		}
		n.expectBans(bans...)
		n.expectUnder(policy.BannedRule, policy.Drop, udp("2001:db8:1:7::1", 53))
		n.expectUnder(policy.DefaultRule, policy.Drop, udp(outsider4, openPort))
		n.expect(policy.Pass, ssh)
	}
}

func TestAFullSetOfRatesRefusesNobodyNew(t *testing.T) {
	n, want := newNode(t), compiled(t, "rules: [{name: time, ports: [ntp], allow: [any], rate: 1/hour}]")
	in := inputsOf(want)
	n.table.wanted, n.table.identity = newLayout(in, nil), in.identity()
	for _, s := range n.table.wanted.sets {
		if strings.HasPrefix(s.name, "rated4") {
			*s = *dynamicSet(s.name, s.key, 1, time.Hour).with(within(want.Ruleset.Rules[0].Rate).Get(unix.NFTA_LIST_ELEM))
		}
	}
	n.apply(want)
	n.expect(policy.Pass, udp(outsider4, 123))
	for range 2 {
		n.expect(policy.Pass, udp(member4, 123))
		n.expectUnder("time", policy.Drop, udp(outsider4, 123))
	}
}

func TestOnlyAHelperBringsConntrackIn(t *testing.T) {
	n, want := newNode(t), compiled(t, everyKey)
	for _, helpers := range []bool{false, true, false} {
		want.Host.ConntrackHelpers = helpers
		if result := inside(n, func() (Result, error) { return n.table.Apply(want) }); !result.Changed || len(result.Repairs)+len(result.Warnings) > 0 {
			t.Errorf("with helpers %t: %+v", helpers, result)
		}
		if asks := strings.Contains(n.nft("list ruleset"), "\tct "); asks != helpers {
			t.Errorf("with helpers %t, asking conntrack is %t", helpers, asks)
		}
		n.expectUnder(policy.DefaultRule, policy.Drop, udp(outsider4, openPort))
	}
}

func TestAnUnguardedPacketMeetsOneLookupEachWay(t *testing.T) {
	n := newNode(t)
	n.apply(compiled(t, "zones: {cluster: [10.0.0.0/24]}\nrules: [{name: a, ports: [10250, 8472/udp], allow: [cluster]}]"))
	for _, chain := range []string{arrivalChain, departureChain} {
		lines := strings.Split(n.nft("list chain inet portguard %s", chain), "\n")
		if !strings.Contains(lines[3], "@guarded_ports") || chain == departureChain && strings.TrimSpace(lines[4]) != "}" {
			t.Error(strings.Join(lines, "\n"))
		}
	}
}
