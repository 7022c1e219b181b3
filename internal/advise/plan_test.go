package advise

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/host"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

func compile(t *testing.T, keys string) *policy.Ruleset {
	t.Helper()
	return policytest.Compile(t, "{version: 1, "+keys+"}")
}

func TestSettings(t *testing.T) {
	const rules = "rules: [{name: a, ports: [80], allow: []}]"
	got := SettingChanges(compile(t, rules), compile(t, rules+", fastPath: xdp, interfaces: [eth0]"))
	if diff := cmp.Diff([]string{"fastPath: tc -> xdp", "interfaces: the default -> eth0"}, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestViaWarnings(t *testing.T) {
	h := &host.Snapshot{Interfaces: []host.Interface{
		link(1, "wan", "203.0.113.5/24"), link(2, "lan", "10.0.0.5/24"), link(3, "cgnat", "100.64.0.5/10"), link(4, host.ServiceLink, "198.51.100.1/32"),
	}}
	for zone, want := range map[string]string{
		"[10.0.0.0/24]":                    `"z" are trusted on the public interface "wan" (203.0.113.5), where they can be forged; give their zone ` + "`via: [\"lan\"]`",
		"[192.168.0.0/16]":                 "list those under `via`",
		"{cidrs: [10.0.0.0/24], via: w*}":  `"wan"`,
		"{cidrs: [10.0.0.0/24], via: lan}": "",
		"['fd00::/64']":                    "",
		"[198.51.100.0/24]":                "",
	} {
		warnings := ViaWarnings(compile(t, "zones: {z: "+zone+"}, rules: [{name: a, ports: [80], allow: [z]}]"), h)
		if (want == "") != (len(warnings) == 0) || len(warnings) > 1 || !strings.Contains(fmt.Sprint(warnings), want) {
			t.Errorf("%s: got %v, want %q", zone, warnings, want)
		}
	}
}

func TestViaWarningsNameAZoneOnce(t *testing.T) {
	h := &host.Snapshot{Interfaces: []host.Interface{{Name: "wan", Addresses: []netip.Prefix{netip.MustParsePrefix("203.0.113.5/24")}}}}
	rs := compile(t, "zones: {nodes: [10.0.0.0/24], cluster: {cidrs: [], except: [10.0.0.9]}, pods: []}, profiles: [kubernetes]")
	if warnings := ViaWarnings(rs, h); len(warnings) != 1 {
		t.Errorf("got %v", warnings)
	}
}
