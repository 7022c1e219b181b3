package policy_test

import (
	"slices"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

// onePortPerZone gives each well-known zone a port, so that verdicts show its members.
const onePortPerZone = `
rules:
- {name: cluster, ports: 1, allow: cluster}
- {name: nodes, ports: 2, allow: nodes}
- {name: control-plane, ports: 3, allow: control-plane}
- {name: pods, ports: 4, allow: pods}
- {name: services, ports: 5, allow: services}
`

func TestFirstRuleDecides(t *testing.T) {
	rs := policytest.CompileKeys(t, `
zones: {office: [10.0.0.0/24]}
rules:
- {name: public, ports: [22], allow: [any]}
- {name: local, ports: [23], allow: []}
- {name: watch, ports: [24], allow: [office], mode: audit}
- {name: rest, ports: [20-30, 53/udp, 9/sctp, ip-proto-4], allow: [office, 198.51.100.1, "fd00::1"]}
`, policy.Facts{})
	policytest.WantVerdicts(t, rs,
		"pass 203.0.113.9 22", "drop 10.0.0.1 23", "pass 10.0.0.1 23 lo", "audit 198.51.100.1 24", "pass 10.0.0.1 24",
		"drop 203.0.113.9 20", "drop 203.0.113.9 30", "pass 203.0.113.9 31", "pass 203.0.113.9 20/udp",
		"drop 203.0.113.9 53/udp", "drop 203.0.113.9 9/sctp", "drop 203.0.113.9 ip-proto-4", "pass 10.0.0.1 ip-proto-4",
		"pass 198.51.100.1 25", "pass fd00::1 25", "drop fd00::2 25", "drop ::ffff:10.0.0.1 25")
	if got := rs.Rules[3].Ports.String(); got != "ip-proto-4, 20-21/tcp, 25-30/tcp, 53/udp and 9/sctp" {
		t.Errorf("the last rule keeps %s", got)
	}
}

func TestPolicyModes(t *testing.T) {
	policytest.WantVerdicts(t, policytest.CompileKeys(t, "mode: audit\nrules: {name: a, ports: 1, allow: [], mode: enforce}", policy.Facts{}), "audit 10.0.0.1 1")
	for _, text := range []string{"", "profiles: kubernetes", "rules: {name: a, ports: 1, allow: []}\nfastPath: none\nfallback: none"} {
		p := policytest.MustParse(t, v1+"mode: disabled\n"+text, nil)
		if rs := policytest.MustCompile(t, p, policy.Facts{}); rs.Mode != policy.Disabled || len(rs.Rules) > 0 {
			t.Errorf("got %+v", rs)
		}
		overridden := *p
		overridden.Mode = policy.Enforce
		if _, err := policy.Compile(&overridden, policy.Facts{}); err == nil {
			t.Errorf("%q can be enforced by a flag", text)
		}
	}
}

func TestWellKnownZonesFromTheFile(t *testing.T) {
	for zones, want := range map[string][]string{
		"cluster: 10.0.0.1": {"pass 10.0.0.1 1", "pass 10.0.0.1 2", "pass 10.0.0.1 3", "pass 10.0.0.1 4", "drop 10.0.0.1 5"},
		"cluster: 10.0.0.1, nodes: [], pods: 10.0.0.4": {
			"drop 10.0.0.1 2", "drop 10.0.0.1 3", "drop 10.0.0.1 4", "pass 10.0.0.4 4", "pass 10.0.0.4 1", "pass 10.0.0.1 1",
		},
		"cluster: 10.0.0.1, pods: 10.0.0.4":             {"pass 10.0.0.1 2", "drop 10.0.0.4 2"},
		"nodes: 10.0.0.2, pods: [], services: 10.0.0.5": {"pass 10.0.0.2 1", "pass 10.0.0.2 3", "drop 10.0.0.2 4", "pass 10.0.0.5 1"},
		"cluster: [], control-plane: 10.0.0.3":          {"pass 10.0.0.3 1", "drop 10.0.0.3 2", "pass 10.0.0.3 3"},
		"cluster: 10.0.0.1, nodes: {via: eth1}":         {"pass 10.0.0.1 2 eth1", "drop 10.0.0.1 2", "drop 10.0.0.1 3", "pass 10.0.0.1 1"},
	} {
		t.Run(zones, func(t *testing.T) {
			// Facts that were saved while Kubernetes was on must not count.
			rs := policytest.CompileKeys(t, "zones: {"+zones+"}"+onePortPerZone, policytest.KnownCluster())
			policytest.WantVerdicts(t, rs, append(want, "drop 10.244.0.9 1")...)
		})
	}
}

func TestListedPodsNeedNoRange(t *testing.T) {
	const keys = "kubernetes: {enabled: true}" + onePortPerZone
	facts := policytest.KnownCluster()
	facts.Zones[policy.ZonePods] = policytest.Prefixes()
	policytest.WantVerdicts(t, policytest.CompileKeys(t, keys, facts), "audit 10.64.0.9 1", "audit 10.64.0.9 4")
	facts.PodsListed = true
	policytest.WantVerdicts(t, policytest.CompileKeys(t, keys, facts), "drop 10.64.0.9 1", "drop 10.64.0.9 4")
	facts.PodAddresses = policytest.Prefixes("10.64.0.9/32")
	policytest.WantVerdicts(t, policytest.CompileKeys(t, keys, facts), "pass 10.64.0.9 1", "pass 10.64.0.9 4", "drop 10.64.0.9 2", "drop 10.64.0.8 4")
}

func TestKubernetesAddsToTheFile(t *testing.T) {
	rs := policytest.CompileKeys(t, `
kubernetes: true
zones:
  cluster: 192.0.2.1
  nodes: {cidrs: 192.0.2.2, except: 10.0.0.6}
  control-plane: 192.0.2.3
  storage: {fromNodes: role=storage, via: eth1}`+onePortPerZone+"- {name: storage, ports: 6, allow: storage}", policytest.KnownCluster())
	policytest.WantVerdicts(t, rs,
		"pass 192.0.2.1 1", "pass 10.0.0.5 1", "pass 172.16.0.1 1", "pass 10.244.1.7 1", "pass 10.96.0.1 1", "drop 10.0.0.6 1",
		"pass 192.0.2.2 2", "pass 10.0.0.5 2", "pass 172.16.0.1 2", "pass 192.0.2.3 2", "drop 10.244.1.7 2", "drop 192.0.2.1 2",
		"pass 172.16.0.1 3", "drop 10.0.0.5 3", "drop 192.0.2.1 4",
		"pass 10.0.0.6 6 eth1", "drop 10.0.0.6 6", "drop 10.0.0.5 6 eth1")
	i := slices.IndexFunc(rs.Zones, func(z policy.ResolvedZone) bool { return z.Name == policy.ZoneNodes })
	if got := policytest.PrefixText(rs.Zones[i].Members); got != "10.0.0.5/32 172.16.0.1/32 192.0.2.2/31" || len(rs.Waiting) > 0 {
		t.Errorf("nodes is %s; waiting for %v", got, rs.Waiting)
	}
}

func TestEachPartKeepsItsViaUnderTheOuterZones(t *testing.T) {
	rs := policytest.CompileKeys(t, `
zones:
  cluster: {cidrs: 10.0.9.0/24, except: [10.0.0.7, 10.244.7.0/24], via: ["eth*", wg0]}
  nodes: {cidrs: 10.0.0.0/24, via: [eth1, "wg*", bond0]}
  pods: 10.244.0.0/16
  services: {cidrs: 10.96.0.0/12, via: lo2}`+onePortPerZone, policy.Facts{})
	policytest.WantVerdicts(t, rs,
		"pass 10.0.0.1 1 eth1", "pass 10.0.0.1 1 wg0", "drop 10.0.0.1 1 eth0", "drop 10.0.0.1 1 wg1", "drop 10.0.0.1 1 bond0",
		"pass 10.244.0.1 1 eth0", "drop 10.244.0.1 1 cni0", "drop 10.244.7.1 1", "drop 10.0.0.7 1 eth1", "drop 10.96.0.1 1 lo2", "drop 10.96.0.1 1",
		"pass 10.0.0.7 2 bond0", "pass 10.244.7.1 4 cni0")
	policytest.WantProblems(t, rs.Warnings, `7:3: the zone "services" never counts as part of "cluster"`)
}

func TestRulesAuditUntilTheirZonesAreKnown(t *testing.T) {
	without := func(zones ...string) policy.Facts {
		facts := policytest.KnownCluster()
		for _, zone := range zones {
			delete(facts.Zones, zone)
		}
		return facts
	}
	emptied := func(zone string) policy.Facts {
		facts := policytest.KnownCluster()
		facts.Zones[zone] = policytest.Prefixes()
		return facts
	}
	for name, c := range map[string]struct {
		zones            string
		facts            policy.Facts
		auditing, advice string
	}{
		"no list":                   {"", policy.Facts{}, "cluster nodes control-plane pods services", "reach the API"},
		"no list, some in the file": {"cluster: 10.0.0.0/8", policy.Facts{}, "cluster nodes control-plane pods services", "reach the API"},
		"no control plane list":     {"", without(policy.ZoneControlPlane), "cluster nodes control-plane", `"control-plane"`},
		"no list of pods":           {"pods: 10.244.0.0/16", without(policy.ZonePods), "cluster pods", "reach the API"},
		"no pod range":              {"", emptied(policy.ZonePods), "cluster pods", "zones.pods"},
		"pods in the file":          {"pods: 10.244.0.0/16", emptied(policy.ZonePods), "", ""},
		"no pods, says the file":    {"pods: []", emptied(policy.ZonePods), "", ""},
		"pods from cluster":         {"cluster: 10.0.0.0/8", emptied(policy.ZonePods), "", ""},
		"no ServiceCIDR":            {"", emptied(policy.ZoneServices), "", ""},
		"no Node yet":               {"", emptied(policy.ZoneNodes), "", ""},
		"a new selector":            {"services: {fromNodes: a=b}", policytest.KnownCluster(), "cluster services", `"services"`},
	} {
		t.Run(name, func(t *testing.T) {
			rs := policytest.CompileKeys(t, "kubernetes: true\nzones: {"+c.zones+"}"+onePortPerZone, c.facts)
			var auditing []string
			for _, rule := range rs.Rules {
				if rule.Mode == policy.Audit && rule.AuditReason != "" {
					auditing = append(auditing, rule.Name)
				}
			}
			waiting := strings.Join(rs.Waiting, "\n")
			if strings.Join(auditing, " ") != c.auditing || !strings.Contains(waiting, c.advice) || (waiting == "") != (c.advice == "") {
				t.Errorf("auditing: %v; waiting: %s", auditing, waiting)
			}
		})
	}
	policytest.WantProblems(t, policytest.CompileKeys(t, "kubernetes: true"+onePortPerZone, emptied(policy.ZonePods)).Warnings,
		`4:3: the rules "cluster" and "pods" only audit: the members of pods are not known yet`)
	policytest.WantVerdicts(t, policytest.CompileKeys(t, "kubernetes: true"+onePortPerZone, emptied(policy.ZoneControlPlane)), "pass 10.0.0.5 3", "drop 10.244.0.1 3")
}

func TestLoadBalancerZones(t *testing.T) {
	const rules = "rules: {name: lb, ports: 10256, allow: [gcp-health-checks, azure-health-checks]}\n"
	rs := policytest.CompileKeys(t, rules, policy.Facts{})
	policytest.WantVerdicts(t, rs, "pass 35.191.0.9 10256", "pass 2600:2d00:1:b029::9 10256", "pass 168.63.129.16 10256", "drop 203.0.113.9 10256")
	policytest.WantProblems(t, rs.Warnings)
	policytest.WantVerdicts(t, policytest.CompileKeys(t, rules+"zones: {gcp-health-checks: 192.0.2.1}", policy.Facts{}), "drop 35.191.0.9 10256", "pass 192.0.2.1 10256")
}

func TestARuleThatTakesALaterRulesPortWarns(t *testing.T) {
	for rules, want := range map[string][]string{
		"ports: 8000-9000, allow: any}, {name: b, ports: [5432, 8008], allow: 10.0.0.9": {
			`the rule "a" takes 8008/tcp from the later rule "b"; access gained: everyone else; access lost: none`},
		"ports: 5432, allow: x}, {name: b, ports: 5432-5433, allow: y":                                  {"5432/tcp...gained: x; access lost: y"},
		"ports: 1, allow: x, mode: audit}, {name: b, ports: 1-2, allow: x":                              {"gained: everyone else, since the rule only audits"},
		"ports: 1-2, allow: x}, {name: b, ports: [1, 3], allow: y}, {name: c, ports: [2, 4], allow: []": {`1/tcp..."b"`, `2/tcp..."c"`},
		"ports: 1, allow: x}, {name: b, ports: 1-2, allow: 10.0.0.1":                                    nil,
		"ports: 1, allow: x, onNodes: a=b}, {name: b, ports: 1, allow: y, onNodes: a!=b":                nil,
	} {
		rs := policytest.CompileKeys(t, "labels: a=b\nzones: {x: 10.0.0.1, y: 10.0.0.2}\nrules: [{name: a, "+rules+"}]", policy.Facts{})
		policytest.WantProblems(t, rs.Warnings, want...)
	}
}

func TestViaOnSomeOfTheClusterWarns(t *testing.T) {
	const tied = "nodes: {via: eth1}, pods: {via: eth1}"
	for zones, want := range map[string][]string{
		tied:                            {`"nodes" counts only via eth1, but "control-plane" stays trusted`, `"pods" counts only via eth1, but "services"`},
		tied + ", cluster: {via: eth1}": {`"control-plane" stays trusted`},
		tied + ", control-plane: {via: eth1}, services: {via: eth1}": nil,
	} {
		policytest.WantProblems(t, policytest.CompileKeys(t, chartPolicy+"zones: {"+zones+"}", policytest.KnownCluster()).Warnings, want...)
	}
}

func TestWarnings(t *testing.T) {
	const zones = "zones: {nodes: 10.0.0.0/24, pods: 10.244.0.0/16, office: 192.0.2.0/24, file: {files: z.txt}}\nprofiles: kubernetes\n"
	for rule, want := range map[string]string{
		"ports: 1, allow: 10.0.0.5/24":                 "4:35: 10.0.0.5/24 has host bits...10.0.0.0/24",
		"ports: 10250, allow: [nodes, office]":         `4:8: the rule "a" takes 10250/tcp from the profile's rule "kubernetes/kubelet"; access gained: office; access lost: pods`,
		"ports: 10250, allow: [cluster, 192.0.2.9]":    "gained: 192.0.2.9; access lost: none",
		"ports: 10250, allow: [pods, 10.0.0.9]":        "gained: none; access lost: part of nodes",
		"ports: 2379, allow: cluster":                  "gained: pods; access lost: none",
		"ports: 10249, allow: any":                     "gained: everyone else; access lost: none",
		"ports: 10249, allow: [], mode: audit":         "gained: everyone else, since the rule only audits; access lost: none",
		"ports: 10249, allow: []":                      "gained: none; access lost: nodes and pods",
		"ports: [80, 10256], allow: gcp-health-checks": "opens 80/tcp to a load balancer's addresses (gcp-health-checks)",
		"ports: 80, allow: [168.63.129.16]":            "(azure-health-checks)",
		"ports: 80, allow: [], onNodes: teir=worker":   `does not apply here...no label "teir"`,
	} {
		t.Run(rule, func(t *testing.T) {
			p := policytest.MustParse(t, v1+zones+"rules: {name: a, "+rule+"}", policytest.Files{"z.txt": "::1"})
			policytest.WantProblems(t, policytest.MustCompile(t, p, policy.Facts{}).Warnings, want)
		})
	}
	policytest.WantProblems(t, policytest.MustParse(t, v1+zones, policytest.Files{"z.txt": "# nobody"}).Warnings, "lists no address")
	policytest.WantProblems(t, policytest.CompileKeys(t, "rules: {name: a, ports: 80, allow: 0.0.0.0/0}", policy.Facts{}).Warnings)
}

const v1 = "version: 1\n"
