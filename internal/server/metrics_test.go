package server_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"portguard/internal/loader"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/server"
)

func scrape(t *testing.T, reading server.Reading) string {
	t.Helper()
	response := httptest.NewRecorder()
	server.Metrics(func() server.Reading { return reading }).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	if response.Code != http.StatusOK {
		t.Fatalf("status %d: %s", response.Code, response.Body)
	}
	return response.Body.String()
}

func fullReading(t *testing.T) server.Reading {
	t.Helper()
	text, err := config.ClusterText([]string{"10.0.0.0/24", "10.0.1.0/24", "10.9.0.0/16", "fd00::/64"})
	if err != nil {
		t.Fatal(err)
	}
	p, err := config.Parse("config.yaml", text, nil)
	if err != nil {
		t.Fatal(err)
	}
	rs, err := policy.Compile(p, policy.Facts{})
	if err != nil {
		t.Fatal(err)
	}
	return server.Reading{
		Ready: true, Ruleset: rs, Reloads: 3, ReloadFailures: 2, Repairs: 1, Version: "1.2.3", Bans: 4, FeedEntries: map[string]int{"abusers": 9},
		Status: loader.Status{
			Present: true, Fallback: policy.Nftables, HiddenPorts: 7,
			Interfaces: []loader.InterfaceStatus{{Name: "eth0", FastPath: policy.XDP}, {Name: "odd\xff", FastPath: policy.NoFastPath}},
			Rules: []loader.RuleStatus{
				{Name: "kubelet", Mode: policy.Enforce, Count: layer.Count{Dropped: 12}},
				{Name: "ssh", Mode: policy.Enforce, Rate: "10/minute", Reject: true},
				{Name: `a "b" \ é`, Mode: policy.Audit, Count: layer.Count{Audited: 5}},
			},
			Gaps:      []loader.Gap{{Name: "twice", Detail: "eth0"}, {Name: "twice", Detail: "eth1"}},
			Conntrack: &loader.ConntrackUse{Entries: 10, Limit: 100},
		},
	}
}

func TestReadingBecomesSamples(t *testing.T) {
	text := scrape(t, fullReading(t))
	lines := strings.Split(text, "\n")
	for want := range strings.SplitSeq(`# TYPE portguard_dropped_packets_total counter
portguard_dropped_packets_total{rule="kubelet"} 12
portguard_dropped_packets_total{rule="(hidden-ports)"} 7
portguard_audited_packets_total{rule="a \"b\" \\ é"} 5
portguard_rule_info{mode="enforce",rule="kubelet"} 1
portguard_rule_info{action="reject",mode="enforce",rate="10/minute",rule="ssh"} 1
portguard_bans 4
portguard_bans_limit 250000
portguard_feed_entries{zone="abusers"} 9
portguard_build_info{version="1.2.3"} 1
portguard_ready 1
portguard_in_sync 0
portguard_reloads_total 3
portguard_reload_failures_total 2
portguard_repairs_total 1
portguard_fallback_active 1
portguard_interface_info{fast_path="xdp",interface="eth0"} 1
portguard_interface_info{fast_path="none",interface="odd`+"\ufffd"+`"} 1
portguard_gap{gap="twice"} 1
portguard_conntrack_entries 10
portguard_conntrack_entries_limit 100
portguard_policy_info{fallback="nftables",fast_path="tc",mode="enforce"} 1
portguard_zones_awaited 0
portguard_zone_ranges{family="ipv4",zone="cluster"} 2
portguard_zone_ranges{family="ipv6",zone="cluster"} 1`, "\n") {
		if !slices.Contains(lines, want) {
			t.Errorf("missing: %s", want)
		}
	}
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("promlint: %v, %v", problems, err)
	}
}

func TestNothingReadGivesNoFalseCounts(t *testing.T) {
	text := scrape(t, server.Reading{})
	if !strings.Contains(text, "\nportguard_ready 0\n") || strings.Contains(text, "_packets_total") {
		t.Errorf("want only that the node is not ready:\n%s", text)
	}
}

var metricName = regexp.MustCompile(`\bportguard_[a-z_]+`)

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile("../../" + path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestShippedFilesUseOnlyMetricsThatExist(t *testing.T) {
	served := metricName.FindAllString(scrape(t, fullReading(t)), -1)
	for _, path := range []string{
		"deploy/monitoring/alerts.yaml", "deploy/monitoring/alerts_test.yaml", "deploy/monitoring/dashboard.json", "docs/monitoring.md",
	} {
		text := readFile(t, path)
		if strings.HasSuffix(path, ".json") && !json.Valid([]byte(text)) {
			t.Errorf("%s is not valid JSON", path)
		}
		used := metricName.FindAllString(text, -1)
		if len(used) == 0 {
			t.Errorf("%s names no metric", path)
		}
		for _, name := range used {
			if !slices.Contains(served, name) {
				t.Errorf("%s uses %s, which is not served", path, name)
			}
		}
	}
}

func TestEveryMetricAndAlertIsDocumented(t *testing.T) {
	manual := readFile(t, "docs/monitoring.md")
	alerts := regexp.MustCompile(`Portguard[A-Z]\w+`).FindAllString(readFile(t, "deploy/monitoring/alerts.yaml"), -1)
	for _, name := range slices.Concat(alerts, metricName.FindAllString(scrape(t, fullReading(t)), -1)) {
		if !strings.Contains(manual, "`"+name+"`") {
			t.Errorf("docs/monitoring.md leaves out %s", name)
		}
	}
}
