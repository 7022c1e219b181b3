package policy_test

import (
	"net/netip"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

func TestASelectorThatMatchesNothingIsNamed(t *testing.T) {
	facts := policytest.KnownCluster()
	facts.Unmatched = []string{"rol=storage", "role=storgae"}
	facts.FromNodes = map[string][]netip.Prefix{"rol=storage": {}, "role=storgae": {}, "role=storage": policytest.Prefixes("10.0.0.6/32")}
	facts.FromPods = map[string][]netip.Prefix{prometheus.String(): {}}
	facts.PodHosts = facts.FromPods
	rs := policytest.CompileKeys(t, `kubernetes: true
zones:
  a: {fromNodes: role=storgae}
  b: {fromNodes: role=storage}
  c: {fromPods: {namespaces: team=monitoring, pods: app=prometheus}}
rules:
- {name: a, ports: 1, allow: [a, b, c], onNodes: rol = storage}
- {name: b, ports: 2, allow: [], onNodes: role=storage}`, facts)
	policytest.WantProblems(t, rs.Warnings, `:4:3: ...zone "a" matches no Node`, `:6:3: ...zone "c" matches no running pod`, `:8:3: ...rule "a" matches no Node`)
	if len(rs.Elsewhere) != 2 || rs.Elsewhere[1].OnNodes != "role=storage" {
		t.Errorf("the rules of other nodes are %+v", rs.Elsewhere)
	}
}

func TestAMissingPodRangeIsNeverSilent(t *testing.T) {
	const text = chartPolicy + "zones: {cluster: 192.0.2.7}"
	facts := policytest.KnownCluster()
	policytest.WantProblems(t, policytest.CompileKeys(t, text, facts).Warnings)
	facts.Zones[policy.ZonePods] = policytest.Prefixes()
	policytest.WantProblems(t, policytest.CompileKeys(t, text, facts).Warnings, "names no pod range...`zones.pods`")
	onlyNodes := policytest.CompileKeys(t, "kubernetes: true\nrules: [{name: a, ports: 1, allow: nodes}]", facts)
	policytest.WantProblems(t, onlyNodes.Warnings, "passes for its node")
	facts.PodsListed = true
	policytest.WantProblems(t, policytest.CompileKeys(t, text, facts).Warnings)
}

func TestPodsOfAnyNamespaceGetAWarning(t *testing.T) {
	p := policytest.MustParse(t, v1+chartPolicy+"zones: {a: {fromPods: {pods: app=prometheus}}}", nil)
	policytest.WantProblems(t, p.Warnings, "has no `namespaces`")
}
