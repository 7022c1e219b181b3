package policy_test

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite testdata/profiles.golden")

const listedZones = "zones: {nodes: 10.0.0.0/24, pods: 10.244.0.0/16}\n"

// Within one file version a profile must never guard more: a change to the golden file may only open.
func TestProfilesGuardWhatTheyDid(t *testing.T) {
	const golden = "testdata/profiles.golden"
	var got strings.Builder
	for _, profile := range config.Profiles() {
		fmt.Fprintf(&got, "%s: %s\n", profile.Name, profile.Summary)
		for _, rule := range policytest.CompileKeys(t, "kubernetes: true\nprofiles: "+profile.Name, policytest.KnownCluster()).Rules {
			fmt.Fprintf(&got, "  %s %v from %v", rule.Name, rule.Ports, rule.Allow)
			if rule.AuditReason != "" {
				got.WriteString(" once members are listed")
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

// A port that two profiles name goes by one order of all rules, so pairs stand for every combination.
func TestProfilesCombineWithoutCuttingACluster(t *testing.T) {
	node, pod, joining := netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("10.244.0.9"), netip.MustParseAddr("10.0.0.99")
	for _, zones := range []string{listedZones, "kubernetes: true\n"} {
		for _, a := range profileNames() {
			alone := policytest.CompileKeys(t, zones+"profiles: "+a, policytest.KnownCluster())
			for _, b := range profileNames() {
				both := policytest.CompileKeys(t, zones+"profiles: "+a+","+b, policytest.KnownCluster())
				if both.Digest() != policytest.CompileKeys(t, zones+"profiles: "+b+","+a, policytest.KnownCluster()).Digest() {
					t.Errorf("the order of %s and %s matters", a, b)
				}
				for _, packet := range packetsTo(alone, node, pod, joining) {
					verdict := both.Judge(packet)
					// On kOps, 2381 is an etcd peer port and has no metrics for pods.
					kopsPeer := packet.Source == pod && verdict.Rule.Name == "kops/etcd"
					if verdict.Action == policy.Drop && alone.Judge(packet).Action != policy.Drop && !kopsPeer {
						t.Errorf("beside %s, %s drops %+v", a, verdict.Rule.Name, packet)
					}
				}
			}
		}
	}
	all := policytest.CompileKeys(t, listedZones+"profiles: "+strings.Join(profileNames(), ","), policy.Facts{})
	policytest.WantProblems(t, all.Warnings)
	policytest.WantVerdicts(t, all, "drop 203.0.113.9 10255", "drop 10.244.0.9 2379", "drop 10.244.0.9 22623", "pass 203.0.113.9 51820/udp")
}

// packetsTo returns a packet from each source to each port that the rules name.
func packetsTo(rs *policy.Ruleset, sources ...netip.Addr) []policy.Packet {
	var packets []policy.Packet
	for _, rule := range rs.Rules {
		for _, ports := range rule.Ports {
			for port := int(ports.First); port <= int(ports.Last); port++ {
				for _, source := range sources {
					packets = append(packets, policy.Packet{Source: source, Protocol: ports.Protocol, Port: uint16(port)})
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
			ports := strings.ReplaceAll(policy.PortSet(ru.Ports).String(), " and ", ", ")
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
			p, err := config.Parse(page, []byte(text), func(string) ([]byte, error) { return []byte("192.0.2.0/24"), nil })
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
