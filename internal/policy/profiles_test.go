package policy_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite testdata/profiles.golden")

const listedZones = "zones: {nodes: 10.0.0.0/24, pods: 10.244.0.0/16}\n"

// A change to the golden file changes what users' nodes guard, so it belongs in the changelog.
func TestProfilesGuardWhatTheyDid(t *testing.T) {
	const golden = "testdata/profiles.golden"
	var got strings.Builder
	for _, profile := range config.Profiles() {
		fmt.Fprintf(&got, "%s: %s\n", profile.Name, profile.Summary)
		rs := policytest.CompileKeys(t, "kubernetes: true\nprofiles: "+profile.Name, policytest.KnownCluster())
		for _, rule := range rs.Rules {
			fmt.Fprintf(&got, "  %s %v from %v", rule.Name, rule.Ports.Texts(), rule.Allow)
			if slices.ContainsFunc(rule.IPSets, func(i int) bool { return rs.IPSets[i].Name == policy.PrivateRangesSet }) {
				got.WriteString(" and private ranges")
			}
			got.WriteString("\n")
		}
	}
	if *update {
		if err := os.WriteFile(golden, []byte(got.String()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if diff := cmp.Diff(readText(t, golden), got.String()); diff != "" {
		t.Error(diff)
	}
}

func TestProfilesLeaveVitalPortsOpen(t *testing.T) {
	vital := policy.NewPortSet([]policy.PortRange{{Protocol: policy.TCP, First: 30000, Last: 32767}, {Protocol: policy.UDP, First: 30000, Last: 32767}, {Protocol: policy.SCTP, First: 30000, Last: 32767}})
	for _, port := range []uint16{
		22, 50000, // SSH and Talos' apid
		443, 6443, 6444, 7445, 8443, // the API server and its proxies
		1936, 3990, 6080, 9789, 10256, // what load balancers check
		3987, 3988, 3993, 3998, 3999, 4000, 5050, 6180, 6183, 6385, 9345, 50001, // joining
	} {
		vital = policy.NewPortSet(vital, []policy.PortRange{{Protocol: policy.TCP, First: port, Last: port}})
	}
	for _, profile := range config.Profiles() {
		for _, rule := range profile.Rules {
			if guarded := vital.Intersect(rule.Ports); len(guarded) > 0 {
				t.Errorf("%s guards %s", rule.Name, guarded)
			}
		}
	}
}

func TestEachProfileIsAPolicyFile(t *testing.T) {
	for _, profile := range config.Profiles() {
		copied := policytest.MustCompile(t, policytest.MustParse(t, string(profile.Text)+listedZones, nil), policy.Facts{})
		if len(copied.Rules) != len(profile.Rules) {
			t.Errorf("%s has %d rules, and a copy of its text %d", profile.Name, len(profile.Rules), len(copied.Rules))
		}
	}
}

// clusters holds the ways in which a policy can know its cluster.
var clusters = []struct {
	keys  string
	facts policy.Facts
}{
	{listedZones, policy.Facts{}},
	{"kubernetes: true\n", policytest.KnownCluster()},
	{"kubernetes: true\n" + listedZones, policytest.KnownCluster()},
	{"kubernetes: true\n" + listedZones, policy.Facts{}},
	{"kubernetes: true\n", policy.Facts{Zones: map[string][]netip.Prefix{policy.ZoneNodes: policytest.Prefixes("10.0.0.5/32"), policy.ZoneControlPlane: {}}}},
}

// checkCombination compares some profiles with the same and more, in one of the clusters.
func checkCombination(t *testing.T, cluster int, some, more []string) {
	t.Helper()
	with := func(profiles ...[]string) *policy.Ruleset {
		return policytest.CompileKeys(t, clusters[cluster].keys+"profiles: "+strings.Join(slices.Concat(profiles...), ","), clusters[cluster].facts)
	}
	before, after := with(some), with(some, more)
	rules := slices.Concat(before.Rules, after.Rules)
	if after.Digest() != with(more, some).Digest() {
		t.Errorf("the order of %s and %s matters", some, more)
	}
	for _, packet := range packetsTo(rules, "203.0.113.9", "2001:db8::9", "10.200.0.9", "172.16.9.9") {
		if verdict := after.Judge(packet); before.Judge(packet).Action == policy.Drop && verdict.Action != policy.Drop {
			t.Errorf("in cluster %d, adding %s to %s admits %+v by %s", cluster, more, some, packet, verdict.Rule.Name)
		}
	}
	if len(before.Waiting)+len(after.Waiting) > 0 {
		return
	}
	for _, packet := range packetsTo(rules, "10.0.0.5", "10.244.0.9", "10.0.0.99") {
		was, is := before.Judge(packet), after.Judge(packet)
		if was.Rule == nil || was.Action == policy.Drop || is.Action != policy.Drop {
			continue
		}
		// Whoever loses access is named in a warning. A known node does so only where 2382 is kOps' and k3s' at once.
		told := strings.Contains(fmt.Sprint(after.Warnings), fmt.Sprintf("from the profile's rule %q", was.Rule.Name))
		if !told || packet.Source.String() == "10.0.0.5" && is.Rule.Name != "k3s/local" {
			t.Errorf("in cluster %d, adding %s to %s drops %+v by %s; warned: %t", cluster, more, some, packet, is.Rule.Name, told)
		}
	}
}

func TestAddingAProfileAdmitsNoOutsiderAndCutsNoNode(t *testing.T) {
	names := profileNames()
	random := rand.New(rand.NewPCG(1, 2))
	for cluster := range clusters {
		for _, a := range names {
			for _, b := range names {
				checkCombination(t, cluster, []string{a}, []string{b})
			}
		}
		for range 20 {
			shuffled := slices.Clone(names)
			random.Shuffle(len(shuffled), reflect.Swapper(shuffled))
			some := 1 + random.IntN(len(shuffled)-1)
			checkCombination(t, cluster, shuffled[:some], shuffled[some:some+1+random.IntN(len(shuffled)-some)])
		}
	}
}

func TestAPortOfTwoProfiles(t *testing.T) {
	for profiles, c := range map[string]struct{ verdicts, warnings []string }{
		"calico, docker": {[]string{"drop 10.200.0.9 4789/udp", "pass 10.0.0.5 4789/udp", "pass 10.200.0.9 2377"},
			[]string{`"calico/overlay" takes 4789/udp..."docker/swarm"; access gained: none; access lost: the machines' private ranges`}},
		"kubernetes, kops":        {[]string{"drop 10.200.0.9 2381", "pass 10.0.0.5 2381"}, []string{`"etcd/metrics" takes 2381/tcp..."kops/etcd"`}},
		"kops":                    {[]string{"pass 10.200.0.9 2381", "drop 203.0.113.9 2381"}, nil},
		"talos":                   {[]string{"pass 203.0.113.9 51820/udp"}, nil},
		"talos, flannel":          {[]string{"drop 203.0.113.9 51820/udp"}, []string{`"talos/kubespan"; access gained: none; access lost: everyone else`}},
		"cilium, openshift":       {[]string{"pass 10.244.0.9 9878"}, []string{`"cilium/local"; access gained: nodes, control-plane, pods and services`}},
		"k3s, calico, monitoring": {[]string{"drop 203.0.113.9 51820/udp"}, nil},
	} {
		rs := policytest.CompileKeys(t, "kubernetes: true\nprofiles: "+profiles, policytest.KnownCluster())
		policytest.WantVerdicts(t, rs, c.verdicts...)
		policytest.WantProblems(t, rs.Warnings, c.warnings...)
	}
	all := policytest.CompileKeys(t, listedZones+"profiles: "+strings.Join(profileNames(), ","), policy.Facts{})
	policytest.WantVerdicts(t, all, "drop 203.0.113.9 10255", "drop 10.244.0.9 2380", "drop 10.244.0.9 22623")
}

func TestOnlyOpenShiftAdmitsPodsToEtcd(t *testing.T) {
	others := slices.DeleteFunc(profileNames(), func(name string) bool { return name == "openshift" })
	for profiles, action := range map[string]string{"openshift": "pass", "kubernetes, openshift": "pass", strings.Join(others, ","): "drop"} {
		for _, zones := range []string{"", listedZones} {
			rs := policytest.CompileKeys(t, zones+"kubernetes: true\nprofiles: "+profiles, policytest.KnownCluster())
			policytest.WantVerdicts(t, rs, action+" 10.244.0.9 2379", "drop 10.244.0.9 2380", "drop 203.0.113.9 2379")
			wantPodVerdicts(t, rs, action+" 10.244.0.9 10.0.0.6 2379", "drop 10.244.0.9 10.0.0.6 2380")
		}
	}
}

// packetsTo returns a packet from each source to both ends of each range that the rules name.
func packetsTo(rules []policy.Rule, sources ...string) []policy.Packet {
	var packets []policy.Packet
	for _, rule := range rules {
		for _, ports := range rule.Ports {
			for _, port := range []uint16{ports.First, ports.Last} {
				for _, source := range sources {
					packets = append(packets, policy.Packet{Source: netip.MustParseAddr(source), Protocol: ports.Protocol, Port: port})
				}
			}
		}
	}
	return packets
}

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestManualListsEveryProfileRule(t *testing.T) {
	manual := readText(t, "../../docs/profiles.md")
	for _, profile := range config.Profiles() {
		for _, ru := range profile.Rules {
			ports := strings.ReplaceAll(ru.Ports.String(), " and ", ", ")
			if row := fmt.Sprintf("| `%s` | %s |", ru.Name, ports); ru.Profile == profile.Name && !strings.Contains(manual, row) {
				t.Errorf("docs/profiles.md lacks %s", row)
			}
		}
	}
}

func TestExamplesInTheManualCompile(t *testing.T) {
	pages, err := filepath.Glob("../../docs/*.md")
	if err != nil {
		t.Fatal(err)
	}
	readme, _ := filepath.Glob("../../README.md")
	block, complete := regexp.MustCompile("(?ms)^( *)```ya?ml\n(.*?)^ *```"), regexp.MustCompile(`(?m)^version: 1\b`)
	examples := 0
	for _, page := range append(pages, readme...) {
		for _, match := range block.FindAllStringSubmatch(readText(t, page), -1) {
			text := strings.ReplaceAll("\n"+match[2], "\n"+match[1], "\n")
			if !complete.MatchString(text) {
				continue
			}
			examples++
			p, err := config.Parse(page, []byte(text), func(path string) ([]byte, error) {
				if _, isPattern := config.PatternDir(path); isPattern {
					return nil, nil
				}
				return []byte("192.0.2.0/24"), nil
			})
			if err == nil {
				_, err = policy.Compile(p, policytest.KnownCluster())
			}
			if err != nil {
				t.Errorf("%v\nin the example%s", err, text)
			}
		}
	}
	if examples == 0 {
		t.Error("found no example")
	}
}

func profileNames() (names []string) {
	for _, profile := range config.Profiles() {
		names = append(names, profile.Name)
	}
	return names
}
