package policy_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"
)

func TestCompare(t *testing.T) {
	const old = "zones: {z: [10.0.0.0/24]}\nrules: [{name: a, ports: [80-89], allow: [z]}]"
	viaZone := func(via string) string {
		return strings.Replace(old, "[10.0.0.0/24]", "{cidrs: [10.0.0.0/24], via: "+via+"}", 1)
	}
	for name, c := range map[string]struct {
		before, after string
		want          []string
	}{
		"the same access in other words": {old,
			"rules: [{name: b, ports: [85-89], allow: [10.0.0.0/24]}, {name: c, ports: [80-84], allow: [10.0.0.0/25, 10.0.0.128/25]}]", nil},
		"a range moves": {old, strings.Replace(old, "80-89", "85-65535, 53/udp, ip-proto-4", 1), []string{
			"[ip-proto-4 90-65535/tcp 53/udp] open>enforce +[] -[]", "[80-84/tcp] enforce>open +[] -[]"}},
		"members change": {old, strings.Replace(old, "10.0.0.0/24", "10.0.0.0/25, 'fd00::/64'", 1), []string{
			"[80-89/tcp] enforce>enforce +[{[] [fd00::/64]}] -[{[] [10.0.0.128/25]}]"}},
		"a public rule opens its port": {old, strings.Replace(old, "rules: [", "rules: [{name: p, ports: [85], allow: [any]}, ", 1), []string{
			"[85/tcp] enforce>open +[] -[]"}},
		"audit":       {old, old + "\nmode: audit", []string{"[80-89/tcp] enforce>audit +[] -[]"}},
		"disabled":    {old, old + "\nmode: disabled", []string{"[80-89/tcp] enforce>open +[] -[]"}},
		"via appears": {old, viaZone("eth1"), []string{"[80-89/tcp] enforce>enforce +[] -[{[] [10.0.0.0/24]}]"}},
		"via widens":  {viaZone("eth1"), viaZone("'eth*'"), []string{"[80-89/tcp] enforce>enforce +[{[eth*] [10.0.0.0/24]}] -[]"}},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			for _, change := range policy.Compare(policytest.CompileKeys(t, c.before, policy.Facts{}), policytest.CompileKeys(t, c.after, policy.Facts{})) {
				got = append(got, fmt.Sprintf("%s %s>%s +%v -%v", change.Ports, change.Before.State, change.After.State, change.Gained, change.Lost))
			}
			if diff := cmp.Diff(c.want, got); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

// someRuleset draws from few ports, addresses and interfaces, so that two draws overlap in every way.
func someRuleset(t *rapid.T) *policy.Ruleset {
	mode := rapid.SampledFrom([]policy.Mode{policy.Enforce, policy.Enforce, policy.Enforce, policy.Enforce, policy.Disabled, ""}).Draw(t, "mode")
	if mode == "" {
		return nil
	}
	rs := &policy.Ruleset{Mode: mode}
	some := func(texts ...string) []string {
		return rapid.SliceOfN(rapid.SampledFrom(texts), 0, 2).Draw(t, "some")
	}
	for range 3 {
		members := addrset.Of(policytest.Prefixes(some("10.0.0.0/31", "10.0.0.0/32", "10.0.0.1/32", "fd00::/128", "0.0.0.0/0", "::/0")...)...)
		rs.IPSets = append(rs.IPSets, policy.IPSet{Members: members, Via: some("eth0", "eth*", "e*", policy.Loopback)})
	}
	var decided policy.PortSet
	for range rapid.IntRange(0, 3).Draw(t, "rules") {
		ports := policy.NewPortSet(rapid.SliceOfN(rapid.SampledFrom([]policy.PortRange{{Protocol: policy.TCP, First: 1, Last: 2}, {Protocol: policy.TCP, First: 2, Last: 65535}, {Protocol: policy.UDP, First: 1, Last: 1}, {Protocol: 4}}), 1, 2).Draw(t, "ports"))
		var scope policy.Scope
		if rapid.Bool().Draw(t, "scoped") {
			scope = policy.Scope{To: addrset.MustParse(some("192.0.2.0/31", "192.0.2.1/32")...)}
		}
		rs.Rules = append(rs.Rules, policy.Rule{
			Scope:  scope,
			Mode:   rapid.SampledFrom([]policy.Mode{policy.Enforce, policy.Enforce, policy.Audit}).Draw(t, "rule mode"),
			Ports:  ports.Without(decided),
			Public: rapid.IntRange(0, 5).Draw(t, "public") == 5,
			IPSets: rapid.SliceOfN(rapid.IntRange(0, 2), 0, 3).Draw(t, "sets"),
		})
		if !scope.Scoped() {
			decided = policy.NewPortSet(decided, ports)
		}
	}
	return rs
}

func TestOpenedAgreesWithTheVerdicts(t *testing.T) {
	drops := func(rs *policy.Ruleset, p policy.Packet) bool { return rs != nil && rs.Judge(p).Action == policy.Drop }
	rapid.Check(t, func(t *rapid.T) {
		before, after := someRuleset(t), someRuleset(t)
		openings := policy.Opened(before, after)
		for _, p := range []policy.Packet{{Protocol: policy.TCP, Port: 1}, {Protocol: policy.TCP, Port: 2}, {Protocol: policy.TCP, Port: 65535}, {Protocol: policy.UDP, Port: 1}, {Protocol: policy.UDP, Port: 2}, {Protocol: 4}} {
			var opens [][2]*policy.Rule
			for _, source := range []string{"10.0.0.0", "10.0.0.1", "10.0.0.2", "fd00::", "fd00::1"} {
				for _, p.Interface = range []string{"eth0", "eth1", "en0", "wg0", policy.Loopback} {
					for _, destination := range []string{"192.0.2.0", "192.0.2.1", "192.0.2.2"} {
						if p.Source, p.Destination = netip.MustParseAddr(source), netip.MustParseAddr(destination); drops(before, p) && !drops(after, p) {
							opens = append(opens, [2]*policy.Rule{ruleNaming(before, p), ruleNaming(after, p)})
						}
					}
				}
			}
			for _, pair := range opens {
				if !slices.ContainsFunc(openings, func(o policy.Opening) bool {
					return o.Ports.Contains(p.Protocol, p.Port) && pair == [2]*policy.Rule{o.Before, o.After}
				}) {
					t.Fatalf("%d/%s opens, from %+v to %+v; got %+v", p.Port, p.Protocol, pair[0], pair[1], openings)
				}
			}
			for _, o := range openings {
				if o.Ports.Contains(p.Protocol, p.Port) && !slices.Contains(opens, [2]*policy.Rule{o.Before, o.After}) {
					t.Fatalf("%d/%s does not open: %+v", p.Port, p.Protocol, o)
				}
			}
		}
	})
}

func ruleNaming(rs *policy.Ruleset, p policy.Packet) *policy.Rule {
	if rs == nil || rs.Mode == policy.Disabled {
		return nil
	}
	return rs.RuleFor(p)
}
