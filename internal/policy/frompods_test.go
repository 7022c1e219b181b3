package policy_test

import (
	"net/netip"
	"slices"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

const scrapersPolicy = `kubernetes: true
zones:
  scrapers: {fromPods: {namespaces: team=monitoring, pods: {app: prometheus}}, except: 10.244.1.8}
rules:
- {name: metrics, ports: 10255, allow: scrapers}
`

var prometheus = policy.PodSelector{Namespaces: "team=monitoring", Pods: "app=prometheus"}

func withPrometheus() policy.Facts {
	facts := policytest.KnownCluster()
	facts.FromPods = map[string][]netip.Prefix{prometheus.String(): policytest.Prefixes("10.244.1.7/32", "10.244.1.8/32", "fd44::7/128")}
	facts.PodHosts = map[string][]netip.Prefix{prometheus.String(): policytest.Prefixes("10.0.0.6/32")}
	return facts
}

func TestFromPodsAdmitsThePodsAndTheirNodes(t *testing.T) {
	p := policytest.MustParse(t, v1+scrapersPolicy, nil)
	if got := p.PodSelectors(); !slices.Equal(got, []policy.PodSelector{prometheus}) {
		t.Errorf("the selectors are %v", got)
	}
	policytest.WantVerdicts(t, policytest.MustCompile(t, p, withPrometheus()), "pass 10.244.1.7 10255", "pass fd44::7 10255",
		"pass 10.0.0.6 10255", "drop 10.0.0.5 10255", "drop 10.244.1.8 10255", "drop 10.244.1.9 10255")
}

func TestFromPodsAuditsUntilPodsAndNodesAreKnown(t *testing.T) {
	noHosts := withPrometheus()
	noHosts.PodHosts = nil
	for _, facts := range []policy.Facts{policytest.KnownCluster(), noHosts} {
		rs := policytest.CompileKeys(t, scrapersPolicy, facts)
		policytest.WantVerdicts(t, rs, "audit 10.0.0.6 10255")
		if len(rs.Waiting) != 1 {
			t.Errorf("the node waits for %q", rs.Waiting)
		}
	}
}

func TestGuardPodsIsOnWithKubernetes(t *testing.T) {
	for kubernetes, want := range map[string]bool{
		"true": true, "{enabled: true}": true, "{enabled: true, guardPods: false}": false, "false": false, "{guardPods: true}": false,
	} {
		if p := policytest.MustParse(t, v1+"rules: [{name: a, ports: 1, allow: []}]\nkubernetes: "+kubernetes, nil); p.GuardPods != want {
			t.Errorf("%s gives %t", kubernetes, p.GuardPods)
		}
	}
}
