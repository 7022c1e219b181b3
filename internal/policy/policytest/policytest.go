// Package policytest reads, compiles and checks policies for tests. A mistake in a policy ends the test.
package policytest

import (
	"io/fs"
	"net/netip"
	"strings"
	"testing"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// Compile returns the Ruleset of a policy's text, without Kubernetes facts.
func Compile(t testing.TB, text string) *policy.Ruleset {
	t.Helper()
	return MustCompile(t, MustParse(t, text, nil), policy.Facts{})
}

// CompileKeys takes a policy without its version line.
func CompileKeys(t testing.TB, keys string, facts policy.Facts) *policy.Ruleset {
	t.Helper()
	return MustCompile(t, MustParse(t, "version: 1\n"+keys, nil), facts)
}

// Files stands for a directory of zone files.
type Files map[string]string

// Read is a readFile for config.Parse.
func (f Files) Read(path string) ([]byte, error) {
	text, ok := f[path]
	if !ok {
		return nil, &fs.PathError{Op: "read", Path: path, Err: fs.ErrNotExist}
	}
	return []byte(text), nil
}

// MustParse reads text as the file c.yaml.
func MustParse(t testing.TB, text string, directory Files) *policy.Policy {
	t.Helper()
	p, err := config.Parse("c.yaml", []byte(text), directory.Read)
	if err != nil {
		t.Fatalf("refused:\n%v\nin:\n%.2000s", err, text)
	}
	return p
}

// MustCompile compiles a policy that has been read.
func MustCompile(t testing.TB, p *policy.Policy, facts policy.Facts) *policy.Ruleset {
	t.Helper()
	rs, err := policy.Compile(p, facts)
	if err != nil {
		t.Fatal(err)
	}
	return rs
}

// WantProblems compares problems, in order, with patterns in which "..." stands for any text.
func WantProblems(t *testing.T, got policy.Problems, want ...string) {
	t.Helper()
	matches := len(got) == len(want)
	for i := 0; matches && i < len(want); i++ {
		rest := got[i].String()
		for piece := range strings.SplitSeq(want[i], "...") {
			var found bool
			_, rest, found = strings.Cut(rest, piece)
			matches = matches && found
		}
	}
	if !matches {
		t.Errorf("got:\n%v\nwant:\n%s", got, strings.Join(want, "\n"))
	}
}

// WantVerdicts takes lines of the form "ACTION SOURCE PORT [INTERFACE]".
func WantVerdicts(t *testing.T, rs *policy.Ruleset, lines ...string) {
	t.Helper()
	for _, line := range lines {
		fields := append(strings.Fields(line), "eth0")
		ports, err := config.ParsePorts(fields[2])
		if err != nil {
			t.Fatal(err)
		}
		packet := policy.Packet{Source: netip.MustParseAddr(fields[1]), Protocol: ports[0].Protocol, Port: ports[0].First, Interface: fields[3]}
		if got := rs.Judge(packet).Action; got != policy.Action(fields[0]) {
			t.Errorf("got %s, want %s", got, line)
		}
	}
}

// Prefixes parses CIDRs. The list is never nil.
func Prefixes(texts ...string) []netip.Prefix {
	list := []netip.Prefix{}
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// PrefixText spells a set as CIDRs with spaces between them.
func PrefixText(set addrset.Set) string {
	var texts []string
	for prefix := range set.Prefixes() {
		texts = append(texts, prefix.String())
	}
	return strings.Join(texts, " ")
}

// KnownCluster returns the facts of a small cluster, as a worker sees them.
func KnownCluster() policy.Facts {
	return policy.Facts{
		Zones: map[string][]netip.Prefix{
			policy.ZoneNodes:        Prefixes("10.0.0.5/32", "10.0.0.6/32"),
			policy.ZoneControlPlane: Prefixes("172.16.0.1/32"),
			policy.ZonePods:         Prefixes("10.244.0.0/16"),
			policy.ZoneServices:     Prefixes("10.96.0.0/12"),
		},
		FromNodes:   map[string][]netip.Prefix{"role=storage": Prefixes("10.0.0.6/32")},
		Labels:      map[string]string{"tier": "worker"},
		LabelsKnown: true,
	}
}
