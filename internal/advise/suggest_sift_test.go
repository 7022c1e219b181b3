package advise

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/state"
)

// recorded adds a daemon's record. Each drop is "RULE SOURCE PORT", and was last seen at its index in seconds.
func recorded(seen Evidence, action policy.Action, drops ...string) Evidence {
	for i, drop := range drops {
		fields := strings.Fields(drop)
		port := portsNamed(fields[2])[0]
		seen.Drops = append(seen.Drops, state.Drop{
			Action: action, Rule: fields[0], Source: netip.MustParseAddr(fields[1]), Protocol: port.Protocol, Port: port.First, Packets: 1, Last: time.Unix(int64(i), 0),
		})
	}
	seen.Recording = true
	return seen
}

func checkSuggested(t *testing.T, found Suggestions, want ...string) {
	t.Helper()
	var got []string
	for _, r := range found.Rules {
		for _, source := range r.Sources {
			got = append(got, fmt.Sprintf("%s %s %v x%d, %d entries in %q", r.Name, source.Address, source.Ports, source.Packets, len(r.Entries), r.NewRule))
		}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

const wholeHost = "default: drop, block: [192.0.2.0/24], rules: [{name: ssh, ports: [ssh], allow: [any], rate: 1/minute}, {name: db, ports: [5432], allow: []}"

func TestSuggestionsFromTheDaemonsRecord(t *testing.T) {
	seen := recorded(auditedBy(""), policy.Drop,
		"(default) 198.51.100.1 80", "(default) 10.0.0.6 ip-proto-112", "(default) 198.51.100.2 ip-proto-50", "db 10.0.0.7 5432",
		// Scanners, and a neighbour's broadcast.
		"(default) 198.51.100.3 23", "db 198.51.100.4 5432", "(default) 198.51.100.4 ip-proto-1", "(default) 10.0.0.8 137/udp",
		// These were dropped before they were blocked or banned, or for that, or for their rate.
		"(default) 192.0.2.1 80", "(default) 198.51.100.66 80", "(blocked) 192.0.2.1 22", "(banned) 198.51.100.66 22", "ssh 198.51.100.5 22")
	seen.Banned = addrset.MustParse("198.51.100.66/32")
	found := Suggest(compile(t, wholeHost+"]"), seen, SuggestOptions{})
	checkSuggested(t, found,
		`db 10.0.0.7 [5432/tcp] x1, 1 entries in ""`, `(default) 198.51.100.1 [80/tcp] x1, 1 entries in "http-80-tcp"`,
		`(default) 198.51.100.2 [ip-proto-50] x1, 1 entries in "esp"`, `(default) 10.0.0.6 [ip-proto-112] x1, 1 entries in "vrrp"`)
	if diff := cmp.Diff(Idle{3, []string{"137/udp"}}, found.Idle); diff != "" {
		t.Errorf("idle (-want +got):\n%s", diff)
	}

	edited := compile(t, wholeHost+", {name: web, ports: [80], allow: [10.0.0.6]}, {name: ha, ports: [ip-proto-112, ip-proto-50], allow: [any]}]")
	checkSuggested(t, Suggest(edited, seen, SuggestOptions{}), `db 10.0.0.7 [5432/tcp] x1, 1 entries in ""`, `web 198.51.100.1 [80/tcp] x1, 1 entries in ""`)
	checkSuggested(t, Suggest(edited, seen, SuggestOptions{Since: time.Unix(1, 0)}), `db 10.0.0.7 [5432/tcp] x1, 1 entries in ""`)
}

func TestNothingIsProposedForTheDefaultWithoutAPort(t *testing.T) {
	rs, seen := compile(t, "default: audit"), auditedBy(policy.DefaultRule, "198.51.100.1", "10.0.0.6", "10.0.0.7")
	const unplaced = `(default) 10.0.0.6 [] x2, 0 entries in ""`
	checkSuggested(t, Suggest(rs, seen, SuggestOptions{}), `(default) 10.0.0.7 [] x3, 0 entries in ""`, unplaced, `(default) 198.51.100.1 [] x1, 0 entries in ""`)
	checkSuggested(t, Suggest(rs, recorded(seen, policy.Audited, "(default) 10.0.0.7 80"), SuggestOptions{}),
		`(default) 10.0.0.7 [80/tcp] x3, 1 entries in "http-80-tcp"`, unplaced)
}

func TestAScopedRulesSourcesAreJudgedWithinItsScope(t *testing.T) {
	rs := compile(t, "mode: audit, rules: [{name: r, ports: [80], to: [192.0.2.80], via: [wg*], allow: [10.0.0.6]}]")
	checkSuggested(t, Suggest(rs, auditedBy("r", "10.0.0.6", "10.0.0.7"), SuggestOptions{}), `r 10.0.0.7 [] x2, 1 entries in ""`)
}
