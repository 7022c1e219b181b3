package advise

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/addrset"
	"portguard/internal/inventory"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

// auditedBy has the first source send one packet, the second two, and so on.
func auditedBy(rule string, sources ...string) Evidence {
	seen := Evidence{Listeners: []inventory.Listener{listener(80, 80, "::")}, Arrival: func(source netip.Addr) policy.Packet { return policy.Packet{Source: source, Interface: "eth0"} }}
	var count layer.Count
	for i, source := range sources {
		packets := uint64(i + 1)
		seen.Sources = append(seen.Sources, layer.AuditedSource{Rule: policy.IDOf(rule), Source: netip.MustParseAddr(source), Packets: packets})
		count.Audited += packets
	}
	seen.Counts = map[policy.RuleID]layer.Count{policy.IDOf(rule): count}
	return seen
}

const ownRule = "mode: audit, rules: [{name: r, ports: [80], allow: [10.0.0.0/24]}]"

func TestEntries(t *testing.T) {
	seen := auditedBy("r", "10.1.0.1", "10.1.0.2", "10.2.0.0", "10.2.0.1", "10.0.0.9", "::ffff:10.3.0.1", "2001:db8::1")
	for options, want := range map[SuggestOptions][]string{
		{}:              {"10.1.0.1-10.1.0.2 false", "10.2.0.0/31 false", "2001:db8::1 false"},
		{Top: 3}:        {"10.2.0.1 false", "2001:db8::1 false"},
		{Subnets: true}: {"10.1.0.0/24 true", "10.2.0.0/24 true", "2001:db8::/64 true"},
	} {
		rule := Suggest(compile(t, ownRule), seen, options).Rules[0]
		var got []string
		for _, entry := range rule.Entries {
			got = append(got, fmt.Sprint(entry.Text, " ", entry.Wider))
			if entry.Wider != strings.Contains(entry.Note, "wider") || strings.HasPrefix(entry.Text, "2001") != strings.Contains(entry.Note, "public") {
				t.Errorf("%+v: got %+v", options, entry)
			}
		}
		if diff := cmp.Diff(want, got); diff != "" || rule.Sample || len(rule.Sources)+rule.Omitted != 6 {
			t.Errorf("%+v: got %+v (-want +got):\n%s", options, rule, diff)
		}
	}
}

func TestEntriesAdmitExactlyWhoWasSeen(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 50 {
		var sources, entries []string
		var want addrset.Builder
		for _, n := range random.Perm(64)[:1+random.IntN(63)] {
			sources = append(sources, fmt.Sprintf("192.0.2.%d", n))
			want.AddAddr(netip.MustParseAddr(sources[len(sources)-1]))
		}
		for _, entry := range Suggest(compile(t, ownRule), auditedBy("r", sources...), SuggestOptions{}).Rules[0].Entries {
			entries = append(entries, entry.Text)
		}
		if got, err := config.ParseAddresses(strings.Join(entries, ",")); err != nil || !got.Equal(want.Set()) || len(entries) != got.Len() {
			t.Fatalf("%v gave %v (%v)", sources, entries, err)
		}
	}
}

func TestASampleIsReportedEvenWithNobodyToName(t *testing.T) {
	seen := auditedBy("r", "10.0.0.9")
	if rules := Suggest(compile(t, ownRule), seen, SuggestOptions{}).Rules; len(rules) > 0 {
		t.Errorf("a member is named: %+v", rules)
	}
	seen.Counts[policy.IDOf("r")] = layer.Count{Audited: 10}
	if rules := Suggest(compile(t, ownRule), seen, SuggestOptions{}).Rules; len(rules) != 1 || !rules[0].Sample || rules[0].Unattributed != 9 || SuggestionsYAML(rules) != "" {
		t.Errorf("got %+v", rules)
	}
}

func TestWhereAProfilesEntriesGo(t *testing.T) {
	for _, c := range []struct{ zones, rule, want string }{
		// Defining nodes would shut the rest of the cluster out of etcd.
		{"cluster: [10.0.0.0/24]", "etcd/members", "  cluster:\n    - 10.9.0.1\n"},
		{"nodes: [10.0.0.0/24], pods: []", "etcd/members", "  nodes:\n    - 10.9.0.1\n"},
		{"nodes: [10.0.0.0/24], pods: []", "kubernetes/kubelet", "  cluster:\n    - 10.9.0.1\n"},
		{"cluster: [10.0.0.0/24]", "kubernetes/kubelet", "etcd/members"},
		{"cluster: {cidrs: [10.0.0.0/8], via: eth1}", "kubernetes/kubelet", `10.9.0.1  # also needs "eth0" in the zone's via`},
		{"cluster: [10.0.0.0/24]", "docker/plain-api", "  - name: docker-plain-api\n    ports: [2375/tcp]\n    allow:\n      - 10.9.0.1\n"},
	} {
		rs := compile(t, "mode: audit, profiles: [kubernetes, docker], zones: {"+c.zones+"}")
		if got := SuggestionsYAML(Suggest(rs, auditedBy(c.rule, "10.9.0.1"), SuggestOptions{}).Rules); !strings.Contains(got, c.want) {
			t.Errorf("%s with %s: want %q in:\n%s", c.rule, c.zones, c.want, got)
		}
	}
}

func TestYAMLKeepsARulesName(t *testing.T) {
	for _, name := range []string{"a: b # c", "null", `é "x" \`, "007"} {
		rs := compile(t, fmt.Sprintf("mode: audit, rules: [{name: %q, ports: [80], allow: ['fd00::/64']}]", name))
		merged := policytest.Compile(t, "version: 1\n"+SuggestionsYAML(Suggest(rs, auditedBy(name, "fd01::"), SuggestOptions{}).Rules)+"    ports: [80]\n")
		for _, source := range []string{"fd00::1", "fd01::"} {
			verdict := merged.Judge(policy.Packet{Source: netip.MustParseAddr(source), Protocol: policy.TCP, Port: 80})
			if verdict.Action != policy.Pass || verdict.Rule.Name != name {
				t.Errorf("%q, %s: got %+v", name, source, verdict)
			}
		}
	}
}

func TestAuditedPodsAreShownUnderTheRuleOfAnotherNode(t *testing.T) {
	rs := policytest.CompileKeys(t, "mode: audit\nkubernetes: true\nrules: [{name: r, ports: 80, allow: [10.244.1.8], onNodes: role=storage}]", policytest.KnownCluster())
	got := Suggest(rs, auditedBy("r", "10.244.1.7", "10.244.1.8"), SuggestOptions{}).Rules
	if len(got) != 1 || len(got[0].Entries) != 1 || got[0].Entries[0].Text != "10.244.1.7" || !strings.Contains(got[0].Entries[0].Note, "fromPods") {
		t.Errorf("got %+v", got)
	}
}
