package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

func TestAZoneTakesInOthersWithTheirViaAndExcept(t *testing.T) {
	rs := policytest.CompileKeys(t, `zones:
  office: {cidrs: [192.0.2.0/24], except: [192.0.2.9], via: [eth0, eth1]}
  vpn: [198.51.100.0/24]
  staff: {zones: [office, vpn], except: [198.51.100.9], via: ["eth*", wg0]}
  cluster: {cidrs: [10.0.0.0/16], zones: [vpn]}
  all: {zones: [staff, cluster]}
rules:
  - {name: staff, ports: [1], allow: [staff]}
  - {name: all, ports: [2], allow: [all]}
  - {name: nodes, ports: [3], allow: [nodes]}`, policy.Facts{})
	policytest.WantVerdicts(t, rs,
		"pass 192.0.2.1 1 eth1", "drop 192.0.2.1 1 wg0", "drop 192.0.2.9 1", "pass 198.51.100.1 1 wg0", "drop 198.51.100.1 1 br0", "drop 198.51.100.9 1",
		"pass 192.0.2.1 2", "pass 10.0.0.1 2 br0", "drop 192.0.2.9 2", "pass 198.51.100.9 3", "drop 192.0.2.1 3")
}

func TestAZoneThatTakesInAnUnknownOneWaitsForIt(t *testing.T) {
	const keys = "kubernetes: true\nzones: {trusted: {zones: [pods]}}\nrules: [{name: r, ports: [1], allow: [trusted]}]"
	if rs := policytest.CompileKeys(t, keys, policy.Facts{}); rs.Rules[0].AuditReason == "" {
		t.Errorf("the rule would cut the pods off: %+v", rs.Rules[0])
	}
	policytest.WantVerdicts(t, policytest.CompileKeys(t, keys, policytest.KnownCluster()), "drop 203.0.113.9 1")
}

func TestNestingThatCannotBeResolvedIsRefused(t *testing.T) {
	// Every zone can be reached in two ways, each with its own name.
	var doubling strings.Builder
	for i := range 20 {
		fmt.Fprintf(&doubling, "a%d: {zones: [l%[1]d, r%[1]d]}, l%[1]d: {zones: [a%d], via: eth0}, r%[1]d: {zones: [a%[2]d], via: eth0}, ", i, i+1)
	}
	for zones, want := range map[string]string{
		"a0: {zones: [b]}, b: {zones: [a0]}":               "a0 > b > a0",
		"a0: {zones: [ofice]}, office: []":                 `did you mean "office"`,
		"a0: {zones: [any]}":                               "cannot take in",
		"a0: {zones: [nodes]}, cluster: {zones: [a0]}":     "cluster cannot take in nodes",
		doubling.String() + "a20: [192.0.2.1]":             "more than the limit of 384",
		"a0: {urls: [\"ftp://u:secret@x/\"]}":              "bad url: write one",
		"a0: {names: [\"https://x.example\"]}":             "is no DNS name",
		"a0: {names: [x.example], refresh: 10}":            "bad refresh",
		"a0: {cidrs: [192.0.2.1], refresh: 1h}":            "is for `urls` and `names`",
		"a0: {cidrs: [192.0.2.1], query: \".a\"}":          "and it has none",
		"a0: {names: [" + strings.Repeat("x,", 257) + "]}": "limit of 256",
	} {
		p, err := config.Parse("c.yaml", []byte("version: 1\nzones: {"+zones+"}\nrules: [{name: r, ports: [1], allow: [a0]}]"), nil)
		if err == nil {
			_, err = policy.Compile(p, policy.Facts{})
		}
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%.60s: want %q, got %v", zones, want, err)
		}
	}
}
