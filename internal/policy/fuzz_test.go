package policy

import (
	"errors"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func FuzzParse(f *testing.F) {
	f.Add(plainPolicy, "")
	f.Add(bigPolicy, "10.0.0.0/8 # a\r\n::ffff:1.2.3.4, fd00::1-fd00::9")
	f.Add(v1+"kubernetes: true\nlabels: a=b\nzones: {cluster: &c {via: 'e*', except: '::/1'}, pods: {<<: *c, fromNodes: 'a in (b)'}}"+onePortPerZone, "")
	f.Add(`{"version": 1, "mode": "disabled", "healthChecks": [{"name": "a", "url": "https://[::1]:1/"}]}`, "\xff\xfe1\x00")
	for _, profile := range Profiles() {
		f.Add(string(profile.Text)+listedZones, "")
	}
	f.Fuzz(func(t *testing.T, text, zoneFile string) {
		p, err := Parse("c.yaml", []byte(text), func(string) ([]byte, error) { return []byte(zoneFile), nil })
		if err != nil {
			problems, _ := errors.AsType[Problems](err)
			if len(problems) == 0 || problems[0].Line < 1 || problems[0].Column < 1 {
				t.Fatalf("a mistake without a position: %v", err)
			}
			return
		}
		for _, facts := range []Facts{{}, knownCluster()} {
			checkInvariants(t, mustCompile(t, p, facts))
		}
	})
}

// checkInvariants checks what the layers rely on.
func checkInvariants(t *testing.T, rs *Ruleset) {
	t.Helper()
	var decided portSet
	used := map[string]bool{}
	for _, rule := range rs.Rules {
		if len(decided.intersect(rule.Ports)) > 0 || !slices.Equal(newPortSet(rule.Ports), rule.Ports) {
			t.Errorf("the ports of %q overlap or are not sorted: %v", rule.Name, rule.Ports)
		}
		decided = newPortSet(decided, rule.Ports)
		for _, i := range rule.IPSets {
			used[rs.IPSets[i].Name] = true
		}
	}
	if len(used) != len(rs.IPSets) || len(rs.RuleNames()) != len(rs.Rules)+1 {
		t.Errorf("a source is unused, or a name is repeated: %+v", rs)
	}
}

func TestPortSetsMatchANaiveModel(t *testing.T) {
	protocols := []Protocol{4, TCP, UDP}
	ports := []uint16{1, 2, 3, 4, 5, 6, 65533, 65534, 65535}
	ranges := rapid.SliceOf(rapid.Custom(func(t *rapid.T) PortRange {
		r := PortRange{Protocol: rapid.SampledFrom(protocols).Draw(t, "protocol")}
		if a, b := rapid.SampledFrom(ports).Draw(t, "a"), rapid.SampledFrom(ports).Draw(t, "b"); r.Protocol.HasPorts() {
			r.First, r.Last = min(a, b), max(a, b)
		}
		return r
	}))
	rapid.Check(t, func(t *rapid.T) {
		a, b := ranges.Draw(t, "a"), ranges.Draw(t, "b")
		rest := newPortSet(a).without(newPortSet(b))
		for _, protocol := range protocols {
			for _, port := range ports {
				in := func(set []PortRange) bool {
					return slices.ContainsFunc(set, func(r PortRange) bool { return r.Contains(protocol, port) })
				}
				if in(rest) != (in(a) && !in(b)) {
					t.Fatalf("%v is wrong about %d/%s", rest, port, protocol)
				}
			}
		}
		for _, r := range a {
			if again, err := ParsePorts(r.String()); err != nil || again != r {
				t.Fatalf("%v reads back as %v, %v", r, again, err)
			}
		}
	})
}
