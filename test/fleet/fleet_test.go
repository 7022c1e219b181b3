// Package fleet tests `snapshot` and `report` as commands, and the report's page in a real browser.
package fleet

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"portguard/internal/advise/proposal"
	"portguard/internal/fleet"
	"portguard/internal/lab/labtest"
)

var taken = time.Date(2026, 12, 30, 9, 30, 0, 0, time.UTC)

func guardedPort(port, service, process, rule string, allow ...string) fleet.Port {
	return fleet.Port{Port: port, Service: service, Process: process, Private: true, Reach: "zones", Rule: rule, Allow: allow}
}

func openPort(port, service, process string, private bool) fleet.Port {
	return fleet.Port{Port: port, Service: service, Process: process, Private: private, Reach: "anyone", Exposed: private}
}

func sighting(address, port string, packets uint64, dropped, suggested bool) fleet.Source {
	return fleet.Source{
		Address: netip.MustParseAddr(address), Ports: []string{port}, Packets: packets,
		Dropped: dropped, Suggested: suggested, First: taken.Add(-time.Hour), Last: taken.Add(-time.Minute),
	}
}

// madeUpFleet has five kinds of node, and the usual troubles on a few.
func madeUpFleet(size int) (all []*fleet.Snapshot) {
	for _, kind := range []struct {
		name  string
		count int
		ports []fleet.Port
	}{
		{"control", 3, []fleet.Port{guardedPort("2379/tcp", "etcd", "etcd", "etcd/client", "control-plane"), openPort("6443/tcp", "kube-apiserver", "kube-apiserver", false)}},
		{"edge", 12, []fleet.Port{openPort("443/tcp", "https", "envoy", false), guardedPort("179/tcp", "bgp", "bird", "calico/bgp", "nodes")}},
		{"cache", 6, []fleet.Port{openPort("6379/tcp", "redis", "redis-server", true)}},
		{"gpu", 40, nil},
		{"worker", size - 61, nil},
	} {
		for number := 1; number <= kind.count; number++ {
			s := &fleet.Snapshot{
				Kind: fleet.Kind, Version: fleet.Version, Node: fmt.Sprint(kind.name, "-", number), Taken: taken, Release: "1.2.0",
				Status: &fleet.Status{Present: true, Ready: true, InSync: true, Mode: "enforce", Policy: "5e1f09ac"},
				Ports: append([]fleet.Port{
					openPort("22/tcp", "ssh", "sshd", false),
					guardedPort("9100/tcp", "node-exporter", "node_exporter", "monitoring/node-exporter", "cluster"),
					guardedPort("10250/tcp", "kubelet", "kubelet", "kubernetes/kubelet", "cluster"),
				}, kind.ports...),
				Rules: []fleet.Rule{{
					Name: "kubernetes/kubelet", Dropped: uint64(40 + number%37), Proposals: []proposal.Proposal{{Zone: "cluster"}},
					Sources: []fleet.Source{sighting("203.0.113.9", "10250/tcp", 31, true, false), sighting(fmt.Sprint("198.51.100.", 7+number%3), "10250/tcp", 4, true, false)},
				}},
			}
			addTrouble(s, kind.name, number)
			all = append(all, s)
		}
	}
	return all
}

func addTrouble(s *fleet.Snapshot, kind string, number int) {
	switch {
	case kind == "gpu":
		s.Status.Mode, s.Status.Policy = "audit", "b7730d42"
		for i := 1; i < 3; i++ {
			s.Ports[i].Reach, s.Ports[i].AuditOnly, s.Ports[i].Exposed = "anyone", true, true
		}
		s.Rules = []fleet.Rule{{
			Name: "monitoring/node-exporter", Audited: 240, Proposals: []proposal.Proposal{{Zone: "cluster"}},
			Sources: []fleet.Source{sighting("10.9.0.12", "9100/tcp", 240, false, true)},
		}}
	case kind == "edge":
		s.Bans, s.BanCount = []fleet.Ban{{Address: "192.0.2.77", Reason: "password guessing", Until: taken.Add(72 * time.Hour)}}, 1
	case kind == "worker" && number == 17:
		s.Status, s.Rules = &fleet.Status{Reason: "the saved policy is not in the kernel; run `portguard restore`"}, nil
		s.Ports[1], s.Ports[2] = openPort("9100/tcp", "node-exporter", "node_exporter", true), openPort("10250/tcp", "kubelet", "kubelet", true)
	case kind == "worker" && number%200 == 4:
		s.Status.InSync, s.Status.Policy, s.Status.Reason = false, "91c4e6d8", "/etc/portguard/config.yaml differs from the policy in the kernel"
	case kind == "worker" && number%50 == 9:
		s.Ports = append(s.Ports, openPort("8080/tcp", "http", "DNAT", false))
	}
}

// besiege fills a snapshot as a day on the Internet would: more ports, and ten rules with scanners that no other node sees.
func besiege(s *fleet.Snapshot, random *rand.Rand) {
	for i := range 40 {
		s.Ports = append(s.Ports, openPort(fmt.Sprint(30000+i, "/tcp"), "nodeport", "DNAT", false))
	}
	for number := range 10 {
		rule := fleet.Rule{Name: fmt.Sprint("rule-", number), Dropped: 1e6, Omitted: 4000, Proposals: []proposal.Proposal{{Allow: []string{"cluster"}}}}
		for range fleet.DefaultTop {
			address := fmt.Sprintf("2001:db8::%x:%x", random.IntN(1<<16), random.IntN(1<<16))
			source := sighting(address, "22/tcp", random.Uint64N(1000), true, true)
			source.Note = "public: add it only if you know whose it is"
			rule.Sources = append(rule.Sources, source)
		}
		s.Rules = append(s.Rules, rule)
	}
}

func save(t testing.TB, snapshots []*fleet.Snapshot) (dir string) {
	dir = t.TempDir()
	for i, s := range snapshots {
		text, err := json.MarshalIndent(s, "", "  ")
		labtest.Check(t, err, os.WriteFile(filepath.Join(dir, fmt.Sprint(i, ".json")), text, 0o600))
	}
	return dir
}

// report runs the command, and checks its exit status.
func report(t testing.TB, status int, args ...string) string {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), labtest.Binary(t), append([]string{"report"}, args...)...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != status {
		t.Fatalf("report %s: want exit status %d, got %v:\n%s%s", args, status, err, &stdout, &stderr)
	}
	return stdout.String() + stderr.String()
}
