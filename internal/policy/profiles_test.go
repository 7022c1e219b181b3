package policy

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite testdata/profiles.golden")

const listedZones = "zones: {nodes: 10.0.0.0/24, pods: 10.244.0.0/16}\n"

// Within one file version a profile must never guard more: a change to the golden file may only open.
func TestProfilesGuardWhatTheyDid(t *testing.T) {
	const golden = "testdata/profiles.golden"
	var got strings.Builder
	for _, profile := range Profiles() {
		fmt.Fprintf(&got, "%s: %s\n", profile.Name, profile.Summary)
		for _, rule := range compile(t, "kubernetes: true\nprofiles: "+profile.Name, knownCluster()).Rules {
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
	vital := newPortSet([]PortRange{{TCP, 30000, 32767}, {UDP, 30000, 32767}, {SCTP, 30000, 32767}})
	for _, port := range []uint16{
		22, 50000, // SSH and Talos' apid
		443, 6443, 6444, 7445, 8443, // the API server and its proxies
		1936, 3990, 6080, 9789, 10256, // what load balancers check
		3987, 3988, 3993, 3998, 3999, 4000, 5050, 6180, 6183, 6385, 9345, 50001, // joining
	} {
		vital = newPortSet(vital, []PortRange{{TCP, port, port}})
	}
	for _, profile := range Profiles() {
		for _, rule := range profile.Rules {
			if guarded := vital.intersect(rule.Ports); len(guarded) > 0 {
				t.Errorf("%s guards %s", rule.Name, guarded)
			}
		}
	}
}

func TestEachProfileIsAPolicyFile(t *testing.T) {
	for _, profile := range Profiles() {
		copied := mustCompile(t, mustParse(t, string(profile.Text)+listedZones, nil), Facts{})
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
			alone := compile(t, zones+"profiles: "+a, knownCluster())
			for _, b := range profileNames() {
				both := compile(t, zones+"profiles: "+a+","+b, knownCluster())
				if both.Digest() != compile(t, zones+"profiles: "+b+","+a, knownCluster()).Digest() {
					t.Errorf("the order of %s and %s matters", a, b)
				}
				for _, packet := range packetsTo(alone, node, pod, joining) {
					verdict := both.Judge(packet)
					// On kOps, 2381 is an etcd peer port and has no metrics for pods.
					kopsPeer := packet.Source == pod && verdict.Rule.Name == "kops/etcd"
					if verdict.Action == Drop && alone.Judge(packet).Action != Drop && !kopsPeer {
						t.Errorf("beside %s, %s drops %+v", a, verdict.Rule.Name, packet)
					}
				}
			}
		}
	}
	all := compile(t, listedZones+"profiles: "+strings.Join(profileNames(), ","), Facts{})
	wantProblems(t, all.Warnings)
	wantVerdicts(t, all, "drop 203.0.113.9 10255", "drop 10.244.0.9 2379", "drop 10.244.0.9 22623", "pass 203.0.113.9 51820/udp")
}

// packetsTo returns a packet from each source to each port that the rules name.
func packetsTo(rs *Ruleset, sources ...netip.Addr) []Packet {
	var packets []Packet
	for _, rule := range rs.Rules {
		for _, ports := range rule.Ports {
			for port := int(ports.First); port <= int(ports.Last); port++ {
				for _, source := range sources {
					packets = append(packets, Packet{Source: source, Protocol: ports.Protocol, Port: uint16(port)})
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
	for _, file := range builtinProfiles() {
		for _, ru := range file.rules {
			if row := fmt.Sprintf("| `%s` | %s |", ru.name, strings.ReplaceAll(ru.ports.String(), " and ", ", ")); !strings.Contains(manual, row) {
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
			p, err := Parse(page, []byte(text), func(string) ([]byte, error) { return []byte("192.0.2.0/24"), nil })
			if err == nil {
				_, err = Compile(p, knownCluster())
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
