package host_test

import (
	"strings"
	"testing"

	"portguard/internal/host"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

func TestCheckViaNamesTheMaster(t *testing.T) {
	ns, _ := withNIC(t)
	labtest.Check(t, ns.Bridge("br0", "eth0"))
	s := in(t, ns, host.Read)
	for owner, with := range map[string]func(via ...string) *policy.Ruleset{
		`zone "nodes"`: func(via ...string) *policy.Ruleset {
			return &policy.Ruleset{IPSets: []policy.IPSet{{Name: "nodes", Via: via}}}
		},
		`rule "ssh"`: func(via ...string) *policy.Ruleset {
			return &policy.Ruleset{Rules: []policy.Rule{{Name: "ssh", Scope: policy.Scope{Via: via}}}}
		},
	} {
		labtest.Check(t, s.CheckVia(with("br0", "eth*", "absent")))
		if err := s.CheckVia(with("eth0")); err == nil || !strings.Contains(err.Error(), owner) || !strings.Contains(err.Error(), `name "br0" instead`) {
			t.Errorf("%s: got %v", owner, err)
		}
	}
}

func TestAScopeThatMatchesNothingIsAWarning(t *testing.T) {
	ns, _ := withNIC(t)
	s := in(t, ns, host.Read)
	for scope, want := range map[string]string{
		`via: ["eth*"]`:     "",
		"via: [eht0]":       `rule "db": via ["eht0"] matches no interface`,
		"to: [10.0.0.0/24]": "",
		"to: [192.0.2.80]":  "",
		"to: [192.0.2.81]":  "list it under `addresses`",
	} {
		rs := policytest.Compile(t, "{version: 1, addresses: [192.0.2.80], rules: [{name: db, ports: [5432], allow: [], "+scope+"}]}")
		if got := strings.Join(s.UnmatchedVia(rs), "\n"); !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%s: got %q, want %q", scope, got, want)
		}
	}
}
