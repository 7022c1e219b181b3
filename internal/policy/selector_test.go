package policy_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

func TestOnNodes(t *testing.T) {
	const rules = `
rules:
- {name: masters, ports: 1, allow: [], onNodes: "tier in (control-plane, etcd), !spot"}
- {name: others, ports: 1, allow: any}
`
	for name, c := range map[string]struct {
		text  string
		facts policy.Facts
		want  string
	}{
		"the file's label matches":   {"labels: {tier: etcd}", policy.Facts{}, "drop"},
		"another label excludes":     {"labels: tier=etcd,spot", policy.Facts{}, "pass"},
		"no label":                   {"", policy.Facts{}, "pass"},
		"the API's label differs":    {"kubernetes: true", policytest.KnownCluster(), "pass"},
		"the file wins over the API": {"kubernetes: true\nlabels: {tier: etcd}", policytest.KnownCluster(), "drop"},
		"labels are not known yet":   {"kubernetes: true", policy.Facts{}, "drop"},
	} {
		t.Run(name, func(t *testing.T) {
			policytest.WantVerdicts(t, policytest.CompileKeys(t, c.text+rules, c.facts), c.want+" 10.0.0.1 1")
		})
	}
}

func TestUnknownLabelsNeverWiden(t *testing.T) {
	const text = `kubernetes: true
rules:
- {name: bastion, ports: [22, 23], allow: any, onNodes: "role=bastion, !spot"}
- {name: ssh, ports: 22, allow: 10.0.0.0/24}
`
	rs := policytest.CompileKeys(t, text, policy.Facts{})
	policytest.WantVerdicts(t, rs, "drop 203.0.113.9 22", "pass 10.0.0.9 22", "pass 203.0.113.9 23")
	policytest.WantProblems(t, rs.Warnings, "on the nodes that it selects; access gained: everyone else", `labels are not known, so on 22/tcp the rule "bastion"`)
	// What the file says of a label is known. Only it can rule a selector in or out.
	policytest.WantVerdicts(t, policytest.CompileKeys(t, text+"labels: role=bastion", policy.Facts{}), "drop 203.0.113.9 22")
	known := strings.Replace(text, ", !spot", "", 1) + "labels: role=bastion"
	policytest.WantVerdicts(t, policytest.CompileKeys(t, known, policy.Facts{}), "pass 203.0.113.9 22")
	const closing = "kubernetes: true\nrules: {name: a, ports: 1, allow: [], onNodes: 'role=db, !spot'}\n"
	policytest.WantVerdicts(t, policytest.CompileKeys(t, closing, policy.Facts{}), "drop 203.0.113.9 1")
	policytest.WantVerdicts(t, policytest.CompileKeys(t, closing+"labels: role=web", policy.Facts{}), "pass 203.0.113.9 1")
}

func TestUnknownLabelsDropWhomAnyLabelsWould(t *testing.T) {
	const head = v1 + "kubernetes: true\nzones: {low: 10.0.0.0/31, high: 10.0.0.1-10.0.0.2, tied: {cidrs: 10.0.0.0/30, via: eth1}}\nrules:\n"
	rapid.Check(t, func(r *rapid.T) {
		pick := func(texts ...string) string { return rapid.SampledFrom(texts).Draw(r, "choice") }
		text := head
		for i := range 4 { // Each rule has a label and a port of its own, so that it can always match.
			text += fmt.Sprintf("- {name: r%d, ports: [%d, %s], allow: [%s], mode: %s%s}\n", i, 10+i, pick("1", "2", "1-2"),
				pick("", "any", "low", "high", "tied", "low, tied"), pick("enforce", "enforce", "audit"), pick("", fmt.Sprintf(", onNodes: l%d", i)))
		}
		p := policytest.MustParse(t, text, nil)
		unknown := policytest.MustCompile(t, p, policy.Facts{})
		var labelled []*policy.Ruleset
		for bits := range 16 {
			facts := policy.Facts{LabelsKnown: true, Labels: map[string]string{}}
			for i := range 4 {
				if bits>>i&1 == 1 {
					facts.Labels[fmt.Sprint("l", i)] = ""
				}
			}
			labelled = append(labelled, policytest.MustCompile(t, p, facts))
		}
		for _, packet := range packetsTo(unknown.Rules, "10.0.0.0", "10.0.0.1", "10.0.0.2", "10.0.0.3", "203.0.113.9") {
			for _, packet.Interface = range []string{"eth0", "eth1"} {
				drops := func(rs *policy.Ruleset) bool { return rs.Judge(packet).Action == policy.Drop }
				if drops(unknown) != slices.ContainsFunc(labelled, drops) {
					r.Fatalf("%+v is dropped: %t, under\n%s", packet, drops(unknown), text)
				}
			}
		}
	})
}
