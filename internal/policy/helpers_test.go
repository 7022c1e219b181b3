package policy

import (
	"errors"
	"io/fs"
	"net/netip"
	"strings"
	"testing"

	"portguard/internal/addrset"
)

// files stands for a folder of zone files.
type files map[string]string

func (f files) read(path string) ([]byte, error) {
	text, ok := f[path]
	if !ok {
		return nil, &fs.PathError{Op: "read", Path: path, Err: fs.ErrNotExist}
	}
	return []byte(text), nil
}

const v1 = "version: 1\n"

func mustParse(t testing.TB, text string, folder files) *Policy {
	t.Helper()
	p, err := Parse("c.yaml", []byte(text), folder.read)
	if err != nil {
		t.Fatalf("refused:\n%v", err)
	}
	return p
}

func mustCompile(t testing.TB, p *Policy, facts Facts) *Ruleset {
	t.Helper()
	rs, err := Compile(p, facts)
	if err != nil {
		t.Fatal(err)
	}
	return rs
}

// compile takes a policy without its version line.
func compile(t testing.TB, text string, facts Facts) *Ruleset {
	t.Helper()
	return mustCompile(t, mustParse(t, v1+text, nil), facts)
}

func mistakesOf(t *testing.T, text string, folder files) Problems {
	t.Helper()
	p, err := Parse("c.yaml", []byte(text), folder.read)
	problems, ok := errors.AsType[Problems](err)
	if !ok || p != nil {
		t.Fatalf("got %v, %v; want mistakes", p, err)
	}
	return problems
}

// wantProblems compares problems, in order, with patterns in which "..." stands for any text.
func wantProblems(t *testing.T, got Problems, want ...string) {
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

// wantVerdicts takes lines of the form "ACTION SOURCE PORT [INTERFACE]".
func wantVerdicts(t *testing.T, rs *Ruleset, lines ...string) {
	t.Helper()
	for _, line := range lines {
		fields := append(strings.Fields(line), "eth0")
		port, err := ParsePorts(fields[2])
		if err != nil {
			t.Fatal(err)
		}
		packet := Packet{Source: netip.MustParseAddr(fields[1]), Protocol: port.Protocol, Port: port.First, Interface: fields[3]}
		if got := rs.Judge(packet).Action; got != Action(fields[0]) {
			t.Errorf("got %s, want %s", got, line)
		}
	}
}

func prefixes(texts ...string) []netip.Prefix {
	list := []netip.Prefix{}
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func prefixText(set addrset.Set) string {
	var texts []string
	for prefix := range set.Prefixes() {
		texts = append(texts, prefix.String())
	}
	return strings.Join(texts, " ")
}

// manyAddresses returns a zone file of addresses that are out of order and never neighbours.
func manyAddresses(count int) string {
	var text []byte
	for i := range uint32(count) {
		n := i * 2654435762 // twice an odd number: distinct, even and scattered
		text = netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}), 32).AppendTo(text)
		text = append(text, '\n')
	}
	return string(text)
}
