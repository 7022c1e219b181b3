package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

const chartPolicy = "kubernetes: true\nprofiles: kubernetes\n"

func clusterOf(nodes ...string) policy.Facts {
	facts := policytest.KnownCluster()
	facts.Zones[policy.ZoneNodes], facts.Zones[policy.ZoneControlPlane] = policytest.Prefixes(nodes...), policytest.Prefixes()
	return facts
}

func TestEtcdAdmitsThePrivateRangesOfTheMachines(t *testing.T) {
	for _, zones := range []string{"", "cluster: 10.0.0.0/16", "nodes: []", "nodes: {fromNodes: role=storage}"} {
		rs := policytest.CompileKeys(t, chartPolicy+"zones: {"+zones+"}", policytest.KnownCluster())
		policytest.WantVerdicts(t, rs, "drop 203.0.113.9 2379", "drop 2001:db8::9 2380", "drop 192.168.0.9 2380", "drop fd00::9 2380",
			"pass 10.0.0.5 2379", "pass 10.200.0.9 2380", "pass 172.31.0.9 2380", "drop 10.200.0.9 10250")
		if len(rs.Waiting)+len(rs.Warnings) > 0 {
			t.Errorf("the node waits for %v, and warns of %v", rs.Waiting, rs.Warnings)
		}
	}
	dualStack := policytest.CompileKeys(t, chartPolicy, clusterOf("100.64.0.5/32", "fd00::5/128", "198.51.100.5/32", "2001:db8::5/128"))
	policytest.WantVerdicts(t, dualStack, "pass 100.127.0.9 2380", "pass fc00::9 2380", "pass 198.51.100.5 2380", "pass 2001:db8::5 2380",
		"drop 10.0.0.9 2380", "drop 198.51.100.6 2380", "drop 2001:db8::6 2380")
	narrowed := policytest.CompileKeys(t, chartPolicy+"zones: {nodes: {via: eth1, except: 10.9.0.0/16}}", clusterOf("10.0.0.5/32"))
	policytest.WantVerdicts(t, narrowed, "pass 10.8.0.1 2380 eth1", "drop 10.8.0.1 2380 eth0", "drop 10.9.0.1 2380 eth1")
}

func TestEtcdWaitsForTheFirstMachine(t *testing.T) {
	for advice, facts := range map[string]policy.Facts{"reach the API": {}, "names no machine yet": clusterOf()} {
		rs := policytest.CompileKeys(t, chartPolicy+"zones: {cluster: 10.0.0.0/16}", facts)
		policytest.WantVerdicts(t, rs, "audit 10.9.0.9 2380")
		if rs.RuleFor(policy.Packet{Protocol: policy.TCP, Port: 2380}).AuditReason == "" || !strings.Contains(fmt.Sprint(rs.Waiting), advice) || len(rs.Hints) > 0 {
			t.Errorf("got %+v", rs)
		}
	}
}

func TestAnEmptiedListOfMachinesOpensNothing(t *testing.T) {
	for _, kubernetes := range []string{"true", "false"} {
		p := policytest.MustParse(t, v1+"profiles: etcd\nzones: {nodes: {files: z.txt}, pods: []}\nkubernetes: "+kubernetes, policytest.Files{"z.txt": ""})
		policytest.WantVerdicts(t, policytest.MustCompile(t, p, policytest.KnownCluster()), "drop 10.200.0.9 2380", "drop 203.0.113.9 2380")
	}
}

func TestTheHintNarrowsEtcdToTheSubnet(t *testing.T) {
	var scattered []string
	for i := range 9 {
		scattered = append(scattered, fmt.Sprintf("10.0.%d.5/32", 4*i))
	}
	for want, nodes := range map[string][]string{
		`nodes: ["10.0.0.0/24"]`:                 {"10.0.0.5/32", "10.0.0.6/32", "10.244.1.1/32", "198.51.100.5/32"},
		`nodes: ["10.0.0.0/24", "fd00::/64"]`:    {"10.0.0.5/32", "fd00::5/128"},
		`nodes: ["10.0.0.0/19", "10.0.32.0/22"]`: scattered,
	} {
		hints := policytest.CompileKeys(t, chartPolicy, clusterOf(nodes...)).Hints
		if len(hints) != 1 || !strings.Contains(hints[0], "`"+want+"`") || !strings.Contains(hints[0], "all of 10.0.0.0/8") {
			t.Errorf("got %q, want %s", hints, want)
		}
		rs := policytest.CompileKeys(t, chartPolicy+"zones:\n  "+want, clusterOf(nodes...))
		policytest.WantVerdicts(t, rs, "pass 10.0.0.99 2380", "drop 10.200.0.9 2380")
		if len(rs.Hints) > 0 {
			t.Errorf("%s leaves the hint %q", want, rs.Hints)
		}
	}
}

func TestPublicMachinesGetAHintOnJoining(t *testing.T) {
	rs := policytest.CompileKeys(t, chartPolicy, clusterOf("198.51.100.5/32"))
	policytest.WantVerdicts(t, rs, "pass 198.51.100.5 2380", "drop 198.51.100.6 2380", "drop 10.0.0.5 2380")
	if len(rs.Hints) != 1 || !strings.Contains(rs.Hints[0], "only once it is a Node") {
		t.Errorf("got %q", rs.Hints)
	}
}

func TestEtcdAdmitsListedMachinesAtOnce(t *testing.T) {
	for _, zones := range []string{"nodes: 192.0.2.0/29", "control-plane: 192.0.2.0/29"} {
		text := "kubernetes: true\nprofiles: kubernetes\nzones: {" + zones + "}"
		policytest.WantVerdicts(t, policytest.CompileKeys(t, text, policy.Facts{}), "pass 192.0.2.1 2380", "drop 203.0.113.9 2380", "audit 203.0.113.9 10250")
		policytest.WantVerdicts(t, policytest.CompileKeys(t, text, policytest.KnownCluster()), "pass 192.0.2.1 2380", "pass 10.0.0.5 2379", "drop 10.244.0.1 2379", "pass 10.244.0.1 2381")
	}
	policytest.WantVerdicts(t, policytest.CompileKeys(t, "profiles: kubernetes\nzones: {cluster: 10.0.0.0/16, control-plane: 192.0.2.1}", policy.Facts{}),
		"pass 192.0.2.1 2380", "drop 192.0.2.2 2380")
}
