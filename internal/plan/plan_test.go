package plan

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/host"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
	"portguard/internal/survey"
)

func compile(t *testing.T, keys string) *policy.Ruleset {
	t.Helper()
	return policytest.Compile(t, "{version: 1, "+keys+"}")
}

func TestChanges(t *testing.T) {
	const old = "zones: {z: [10.0.0.0/24]}, rules: [{name: a, ports: [80-89], allow: [z]}]"
	viaZone := func(via string) string {
		return strings.Replace(old, "[10.0.0.0/24]", "{cidrs: [10.0.0.0/24], via: "+via+"}", 1)
	}
	for name, c := range map[string]struct {
		before, after string
		want          []string
	}{
		"the same access in other words": {old,
			"rules: [{name: b, ports: [85-89], allow: [10.0.0.0/24]}, {name: c, ports: [80-84], allow: [10.0.0.0/25, 10.0.0.128/25]}]", nil},
		"a range moves": {old, strings.Replace(old, "80-89", "85-65535, 53/udp, ip-proto-4", 1), []string{
			"[ip-proto-4 90-65535/tcp 53/udp] open>enforce +[] -[]", "[80-84/tcp] enforce>open +[] -[]"}},
		"members change": {old, strings.Replace(old, "10.0.0.0/24", "10.0.0.0/25, 'fd00::/64'", 1), []string{
			"[80-89/tcp] enforce>enforce +[{[] [fd00::/64]}] -[{[] [10.0.0.128/25]}]"}},
		"a public rule opens its port": {old, strings.Replace(old, "rules: [", "rules: [{name: p, ports: [85], allow: [any]}, ", 1), []string{
			"[85/tcp] enforce>open +[] -[]"}},
		"audit":       {old, old + ", mode: audit", []string{"[80-89/tcp] enforce>audit +[] -[]"}},
		"disabled":    {old, old + ", mode: disabled", []string{"[80-89/tcp] enforce>open +[] -[]"}},
		"via appears": {old, viaZone("eth1"), []string{"[80-89/tcp] enforce>enforce +[] -[{[] [10.0.0.0/24]}]"}},
		"via widens":  {viaZone("eth1"), viaZone("'eth*'"), []string{"[80-89/tcp] enforce>enforce +[{[eth*] [10.0.0.0/24]}] -[]"}},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			for _, change := range Changes(compile(t, c.before), compile(t, c.after)) {
				got = append(got, fmt.Sprintf("%s %s>%s +%v -%v", change.Ports, change.Before.State, change.After.State, change.Gained, change.Lost))
			}
			if diff := cmp.Diff(c.want, got); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestSettings(t *testing.T) {
	const rules = "rules: [{name: a, ports: [80], allow: []}]"
	got := Settings(compile(t, rules), compile(t, rules+", fastPath: xdp, interfaces: [eth0]"))
	if diff := cmp.Diff([]string{"fastPath: tc -> xdp", "interfaces: the default -> eth0"}, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestViaWarnings(t *testing.T) {
	link := func(name, address string) host.Interface {
		return host.Interface{Name: name, Addresses: []netip.Prefix{netip.MustParsePrefix(address)}}
	}
	h := &host.Snapshot{Interfaces: []host.Interface{
		link("wan", "203.0.113.5/24"), link("lan", "10.0.0.5/24"), link("cgnat", "100.64.0.5/10"), link(host.ServiceLink, "198.51.100.1/32"),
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

func TestIsSSH(t *testing.T) {
	for _, c := range []struct {
		protocol          policy.Protocol
		port              uint16
		process, variable string
		want              bool
	}{
		{policy.TCP, 22, "", "", true},
		{policy.UDP, 22, "", "", false},
		{policy.TCP, 2222, "sshd-session", "", true},
		{policy.TCP, 2222, "dropbear", "", true},
		{policy.TCP, 2222, "nginx", "", false},
		{policy.TCP, 2222, "", "::ffff:192.0.2.1 4000 ::ffff:10.0.0.5 2222", true},
		{policy.TCP, 2222, "", "192.0.2.1 4001 10.0.0.5 2222", false},
		{policy.TCP, 2222, "", "not an address", false},
	} {
		connection := survey.Connection{
			Protocol: c.protocol, Peer: netip.MustParseAddrPort("192.0.2.1:4000"),
			Local: netip.AddrPortFrom(netip.MustParseAddr("10.0.0.5"), c.port), Process: host.Process{Name: c.process},
		}
		if isSSH(connection, c.variable) != c.want {
			t.Errorf("%+v: got %t", c, !c.want)
		}
	}
}
