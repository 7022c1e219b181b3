package policy_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

// wantPodVerdicts takes lines of the form "ACTION SOURCE DESTINATION PORT".
func wantPodVerdicts(t *testing.T, rs *policy.Ruleset, lines ...string) {
	t.Helper()
	for _, line := range lines {
		fields := strings.Fields(line)
		ports, err := config.ParsePorts(fields[3])
		if err != nil {
			t.Fatal(err)
		}
		flow := policy.PodFlow{Source: netip.MustParseAddr(fields[1]), Destination: netip.MustParseAddr(fields[2]), Protocol: ports[0].Protocol, Port: ports[0].First}
		if got := rs.PodGuard.Judge(flow).Action; got != policy.Action(fields[0]) {
			t.Errorf("got %s, want %s", got, line)
		}
	}
}

func TestByDefaultNoPodReachesEtcd(t *testing.T) {
	facts := clusterOf("10.0.0.5/32", "10.0.0.6/32", "10.244.1.0/32")
	facts.PodAddresses = policytest.Prefixes("10.0.0.77/32")
	rs := policytest.CompileKeys(t, chartPolicy, facts)
	policytest.WantVerdicts(t, rs, "drop 10.244.1.7 2379", "drop 10.0.0.77 2379", "pass 10.244.1.0 2379", "pass 10.0.0.78 2379")
	wantPodVerdicts(t, rs, "drop 10.244.1.7 10.0.0.6 2379", "drop 10.0.0.77 10.0.0.6 2380", "pass 10.244.1.7 10.0.0.6 10250",
		"pass 10.244.1.7 10.0.0.9 2379", "pass 10.244.1.0 10.0.0.6 2379", "pass 203.0.113.9 10.0.0.6 2379")
	if len(rs.PodGuard.Rules) != 1 {
		t.Errorf("rules that refuse no pod are kept: %v", rs.PodGuard.Rules)
	}

	off := policytest.CompileKeys(t, "kubernetes: {enabled: true, guardPods: false}\nprofiles: kubernetes", facts)
	policytest.WantVerdicts(t, off, "pass 10.244.1.7 2379")
	wantPodVerdicts(t, off, "pass 10.244.1.7 10.0.0.6 2379")
}

func TestMachinesJoinFromARangeThatTheyShareWithPods(t *testing.T) {
	facts := clusterOf("10.0.0.5/32", "198.51.100.5/32")
	rs := policytest.CompileKeys(t, chartPolicy+"zones: {pods: [10.0.0.0/16, 10.128.0.0/14]}", facts)
	policytest.WantVerdicts(t, rs, "pass 10.0.9.9 2380", "drop 10.128.0.9 2380")
	wantPodVerdicts(t, rs, "drop 10.0.9.9 10.0.0.5 2380")

	overlaid := clusterOf("192.168.1.5/32")
	overlaid.Zones[policy.ZonePods] = policytest.Prefixes("192.168.0.0/16")
	policytest.WantVerdicts(t, policytest.CompileKeys(t, chartPolicy, overlaid), "pass 192.168.1.6 2380")
}

func TestOnlyPodsOnTheirWayToNodesAreJudged(t *testing.T) {
	rs := policytest.CompileKeys(t, chartPolicy+"zones: {nodes: 10.0.0.0/24, pods: {except: 10.244.66.0/24}, cluster: 192.168.0.0/16}", policytest.KnownCluster())
	wantPodVerdicts(t, rs, "pass 10.244.1.7 10.0.0.50 2379", "pass 192.168.0.9 10.0.0.6 2379", "drop 10.244.66.7 10.0.0.6 10250")
}

func TestPodsReachTheAPIServerUnlessARulePicksPods(t *testing.T) {
	const zones = "kubernetes: true\nzones: {scrapers: {fromPods: {namespaces: team=monitoring, pods: app=prometheus}}}\n"
	rs := policytest.CompileKeys(t, zones+"rules: [{name: a, ports: [443, 6443, 22], allow: nodes}]", withPrometheus())
	wantPodVerdicts(t, rs, "pass 10.244.1.9 172.16.0.1 6443", "pass 10.244.1.9 172.16.0.1 443", "drop 10.244.1.9 172.16.0.1 22", "drop 10.244.1.9 10.0.0.6 443")
	rs = policytest.CompileKeys(t, zones+"rules: [{name: a, ports: 6443, allow: [nodes, scrapers]}]", withPrometheus())
	wantPodVerdicts(t, rs, "drop 10.244.1.9 172.16.0.1 6443", "pass 10.244.1.7 172.16.0.1 6443")
}

func TestNoPodIsDroppedForWantOfAnAnswer(t *testing.T) {
	before := policytest.CompileKeys(t, chartPolicy, policytest.KnownCluster())
	for name, keys := range map[string]string{
		"a zone":           "zones: {b: {fromPods: {namespaces: a=b}}}\nrules: [{name: a, ports: 2379, allow: [nodes, b], needsListedMembers: true}]",
		"the rule's nodes": "rules: [{name: a, ports: 2379, allow: any, onNodes: tier=db}]",
	} {
		rs := policytest.CompileKeys(t, chartPolicy+keys, policytest.KnownCluster())
		flow := policy.PodFlow{Source: netip.MustParseAddr("10.244.1.7"), Destination: netip.MustParseAddr("10.0.0.6"), Protocol: policy.TCP, Port: 2379}
		if rs.PodGuard.Judge(flow).Action == policy.Drop || !rs.WantsMembers() || !strings.Contains(fmt.Sprint(rs.Warnings), "no pod is dropped on its way to 2379/tcp") {
			t.Errorf("without %s: got %v, and the warnings %v", name, rs.PodGuard.Judge(flow), rs.Warnings)
		}
		// That is what holds the change.
		if !slices.ContainsFunc(policy.Opened(before, rs), func(o policy.Opening) bool { return o.OfPods && o.After.AuditReason != "" }) {
			t.Errorf("without %s: the opening is not put down to that", name)
		}
	}
}

func TestALabelInTheFileSaysNothingOfOtherNodes(t *testing.T) {
	rs := policytest.CompileKeys(t, chartPolicy+"labels: {role: storage}\nrules: [{name: a, ports: 2379, allow: nodes, onNodes: role=storage}]", policytest.KnownCluster())
	wantPodVerdicts(t, rs, "pass 10.244.1.7 10.0.0.6 2379", "drop 10.244.1.7 10.0.0.6 2380")
	if !strings.Contains(fmt.Sprint(rs.Warnings), "pods pass for their node on 2379/tcp") {
		t.Errorf("the warnings are %v", rs.Warnings)
	}
}

func TestAPlanShowsWhatChangesForPods(t *testing.T) {
	facts := withPrometheus()
	guarded := policytest.CompileKeys(t, scrapersPolicy, facts)
	off := policytest.CompileKeys(t, strings.Replace(scrapersPolicy, "true", "{enabled: true, guardPods: false}", 1), facts)
	if got := policy.Compare(guarded, off); len(got) != 1 || !got[0].OfPods || got[0].After.State != policy.PortOpen || guarded.Digest() == off.Digest() {
		t.Errorf("switching the guard off gives %+v", got)
	}
	wider := policytest.CompileKeys(t, strings.Replace(scrapersPolicy, ", except: 10.244.1.8", "", 1), facts)
	if got := policy.Compare(guarded, wider); len(got) != 2 || fmt.Sprint(got[1].Gained, got[1].Lost) != "[{[] [10.244.1.8/32]}] []" {
		t.Errorf("another pod gives %+v", got)
	}
}

// The sender must say what the destination would, had it seen the pod's own address; and Opened must find what that lets through.
func TestTheSenderAgreesWithTheDestination(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	tiers := map[string]string{"10.0.0.5": "a", "10.0.0.6": "b", "10.0.0.7": "c"}
	factsOf := func(node string) policy.Facts {
		facts := withPrometheus()
		facts.Zones[policy.ZoneNodes] = policytest.Prefixes("10.0.0.5/32", "10.0.0.6/32", "10.0.0.7/32")
		facts.FromNodes = map[string][]netip.Prefix{
			"tier=a": policytest.Prefixes("10.0.0.5/32"), "tier=b": policytest.Prefixes("10.0.0.6/32"), "tier!=b": policytest.Prefixes("10.0.0.5/32", "10.0.0.7/32"),
		}
		facts.Labels = map[string]string{"tier": tiers[node]}
		return facts
	}
	previous, compared := &policy.Ruleset{}, 0
	for range 150 {
		text := v1 + chartPolicy + "zones: {scrapers: {fromPods: {namespaces: team=monitoring, pods: app=prometheus}}}\nrules:\n"
		for i := range 1 + random.IntN(4) {
			first := 2378 + random.IntN(4)
			text += fmt.Sprintf("- {name: r%d, ports: %d-%d, allow: [%s], mode: %s%s}\n", i, first, first+random.IntN(3),
				pick("", "any", "nodes", "pods", "scrapers", "10.244.1.9"), pick("enforce", "enforce", "audit"),
				pick("", ", onNodes: tier=a", ", onNodes: tier=b", ", onNodes: tier!=b"))
		}
		p, err := config.Parse("c.yaml", []byte(text), nil)
		if err != nil {
			continue // a rule that can never match
		}
		sender := policytest.MustCompile(t, p, factsOf("10.0.0.5"))
		opened := policy.Opened(previous, sender)
		for port := uint16(2377); port < 2385; port++ {
			opens := false
			for node := range tiers {
				destination := policytest.MustCompile(t, p, factsOf(node))
				for _, pod := range []string{"10.244.1.7", "10.244.1.9", "10.244.2.2"} {
					flow := policy.PodFlow{Source: netip.MustParseAddr(pod), Destination: netip.MustParseAddr(node), Protocol: policy.TCP, Port: port}
					got, want := sender.PodGuard.Judge(flow), destination.Judge(policy.Packet{Source: flow.Source, Protocol: policy.TCP, Port: port})
					if compared++; got.Action != want.Action || got.Action != policy.Pass && got.Rule.Name != want.Rule.Name {
						t.Fatalf("%+v: the sender says %v, and the destination %v, under\n%s", flow, got, want, text)
					}
					opens = opens || got.Action != policy.Drop && previous.PodGuard.Judge(flow).Action == policy.Drop
				}
			}
			if found := slices.ContainsFunc(opened, func(o policy.Opening) bool {
				return o.OfPods && (&policy.Rule{Ports: o.Ports}).Names(policy.TCP, port)
			}); opens && !found {
				t.Fatalf("Opened misses %d under\n%s", port, text)
			}
		}
		if again := policy.Opened(sender, sender); len(again) > 0 {
			t.Fatalf("no change opens %v", again)
		}
		previous = sender
	}
	if compared < 5000 {
		t.Errorf("only %d flows were compared", compared)
	}
}
