package config_test

import (
	"errors"
	"slices"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

func FuzzParse(f *testing.F) {
	f.Add(plainPolicy, "")
	f.Add(v1+"kubernetes: true\nrules: [{name: a, ports: 1-2, allow: 10.0.0.0/31, onNodes: a}, {name: b, ports: 1, allow: 10.0.0.1-10.0.0.2},"+
		"{name: a & b, ports: 3, allow: []}]", "")
	f.Add(bigPolicy, "10.0.0.0/8 # a\r\n::ffff:1.2.3.4, fd00::1-fd00::9")
	f.Add(v1+"kubernetes: true\nlabels: a=b\nzones: {cluster: &c {via: 'e*', except: '::/1'}, pods: {<<: *c, fromNodes: 'a in (b)'}}"+"\nrules: [{name: a, ports: 1, allow: cluster}, {name: b, ports: 2, allow: pods}]", "")
	f.Add(v1+"kubernetes: {enabled: true, guardPods: true}\nzones: {a: {fromPods: {namespaces: {a: b}, pods: ['!c', d]}, via: e}}\n"+
		"rules: [{name: a, ports: 2379, allow: a, onNodes: role=storage}]\nprofiles: kubernetes", "")
	f.Add(`{"version": 1, "mode": "disabled", "healthChecks": [{"name": "a", "url": "https://[::1]:1/"}]}`, "\xff\xfe1\x00")
	f.Add(v1+"kubernetes: {enabled: true, loadBalancers: true}\ndefault: {allow: nodes, mode: audit}\nblock: [a, '::/2']\naddresses: 192.0.2.0/30\nzones: {a: {files: f}}\n"+
		"rules: [{name: a, ports: [ping, 68/udp], allow: any, rate: 1/s, to: 192.0.2.1, onNodes: a}, {name: b, ports: [1-99/udp, ip-proto-1], allow: a, via: 'e*', action: reject}]", "10.0.0.0/8")
	f.Add(v1+"default: drop\nblock: b\nkubernetes: {nodePorts: 20000-20009}\n"+
		"zones: {a: {urls: 'https://u:p@a.test/l?k=1', query: '.a[]', refresh: 6h, description: d}, b: {names: b.test, zones: [a, c]}, c: {files: f, query: .a}}\n"+
		"rules: [{name: a, ports: [ssh, dns/udp, nodeports], allow: a, rate: 10/minute, description: d}]", `{"a": ["192.0.2.1"]}`)
	f.Add(v1+"include: more.yaml\ndefault: audit", "zones: {a: 10.0.0.0/8}\nblock: 192.0.2.1\nrules: [{name: a, ports: https, allow: a}]")
	for _, profile := range config.Profiles() {
		f.Add(string(profile.Text)+"zones: {nodes: 10.0.0.0/24, pods: 10.244.0.0/16}", "")
	}
	f.Fuzz(func(t *testing.T, text, zoneFile string) {
		p, err := config.Parse("c.yaml", []byte(text), func(string) ([]byte, error) { return []byte(zoneFile), nil })
		if err != nil {
			problems, _ := errors.AsType[policy.Problems](err)
			if len(problems) == 0 || problems[0].Line < 1 || problems[0].Column < 1 {
				t.Fatalf("a mistake without a position: %v", err)
			}
			return
		}
		for _, facts := range []policy.Facts{{}, policytest.KnownCluster()} {
			rs := policytest.MustCompile(t, p, facts)
			if checkInvariants(t, rs); len(policy.Compare(rs, rs))+len(policy.Opened(rs, rs)) > 0 {
				t.Error("the policy differs from itself")
			}
		}
	})
}

// checkInvariants checks what the layers rely on.
func checkInvariants(t *testing.T, rs *policy.Ruleset) {
	t.Helper()
	var decided policy.PortSet
	used := map[string]bool{}
	for _, rule := range rs.Rules {
		if len(decided.Intersect(rule.Ports)) > 0 || !slices.Equal(policy.NewPortSet(rule.Ports), rule.Ports) {
			t.Errorf("the ports of %q overlap or are not sorted: %v", rule.Name, rule.Ports)
		}
		if !rule.Scoped() {
			decided = policy.NewPortSet(decided, rule.Ports)
		}
	}
	for _, rule := range append(rs.Counted(), policy.Rule{IPSets: rs.Cluster}) {
		for _, i := range rule.IPSets {
			used[rs.IPSets[i].Name] = true
		}
	}
	for _, rule := range rs.PodGuard.Rules {
		if len(rule.Ports) == 0 || !slices.Equal(policy.NewPortSet(rule.Ports), rule.Ports) {
			t.Errorf("the ports of %q for pods are none, or not sorted: %v", rule.Name, rule.Ports)
		}
	}
	if len(used) != len(rs.IPSets) || len(rs.RuleNames()) != len(rs.Counted())+2 {
		t.Errorf("an IP set is unused, or a name is repeated: %+v", rs)
	}
}
