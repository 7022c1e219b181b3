package fleet

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding/unicode"

	"portguard/internal/console"
)

func textOf(t testing.TB, s *Snapshot) string {
	t.Helper()
	text, err := json.Marshal(s)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func read(text string) *Report {
	m := NewMerger()
	m.AddFiles([]string{"-"}, strings.NewReader(text))
	return m.Report(Options{Part: Whole})
}

func written(r *Report, format string) (string, error) {
	var out strings.Builder
	err := r.Write(&console.Printer{Out: &out}, &Format{Name: format})
	return out.String(), err
}

func TestWhatIsNoGoodSnapshotIsNamedAndSkipped(t *testing.T) {
	good := textOf(t, sound("a", seen("db", source("10.0.0.1", 1))))
	edit := func(old, replacement string) string { return strings.Replace(good, old, replacement, 1) }
	for _, test := range []struct{ text, want string }{
		{"", "empty"},
		{good[:len(good)-1], "cut short"},
		{"ssh: connect to host a port 22: No route to host", "not a snapshot"},
		{`{"ready": true}`, "not a snapshot"},
		{"null", "not a snapshot"},
		{"[" + good + "]", "not a snapshot"},
		{edit(`"version":1`, `"version":2`), "version 2"},
		{`{"kind": "portguard-snapshot", "version": 2, "ports": 7, "rules": [{"sources": [{"address": "a new way"}]}]}`, "version 2"},
		{edit(`"ports":[]`, `"ports":7`), "damaged"},
		{edit(`"ports":[]`, `"ports":null`), "missing"},
		{edit(`"10.0.0.1"`, `"fe80::1%\u001b[2J"`), "no plain address"},
		{edit(`"10.0.0.1"`, `""`), "no plain address"},
		{edit(`"ports":[]`, `"ports":[`+strings.Repeat("{},", maxEntries)+`{}]`), "entries"},
		{edit(`"ports":[]`, `"ports":[`+strings.Repeat("0,", maxEntries)+`0]`), "entries"},
		{edit(`"a"`, `"`+strings.Repeat("a", MaxSize)+`"`), "16 MiB"},
	} {
		r := read(test.text)
		if len(r.Nodes) > 0 || len(r.Skipped) != 1 || r.Skipped[0].File != "stdin" || !strings.Contains(r.Skipped[0].Reason, test.want) {
			t.Errorf("%.80q: want %q, got %v and %d nodes", test.text, test.want, r.Skipped, len(r.Nodes))
		}
		if _, err := written(r, Tables); err == nil || errors.Is(err, ErrBad) {
			t.Errorf("%.80q: the outcome is %v", test.text, err)
		}
	}
}

func TestOtherSpellingsJustWork(t *testing.T) {
	a, b := textOf(t, sound("a")), textOf(t, sound("b"))
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(a + "\r\n" + b)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{a + b, "\ufeff" + a + "\r\n" + b + "\r\n", utf16, a + strings.Replace(b, "{", `{"later": [1],`, 1), a + a} {
		if r := read(text); len(r.Nodes) != 2 || len(r.Skipped) > 0 {
			t.Errorf("%.60q: got %v, skipped %v", text, r.Nodes, r.Skipped)
		}
	}
	r := read(a + strings.Replace(a, `"version":1`, `"version":9`, 1) + b + a[:50])
	if len(r.Nodes) != 2 || len(r.Skipped) != 2 || r.Skipped[0].File != "stdin, snapshot 2" || r.Skipped[1].File != "stdin, snapshot 4" {
		t.Errorf("got %v, skipped %v", r.Nodes, r.Skipped)
	}
}

func TestDirectories(t *testing.T) {
	dir, empty := t.TempDir(), t.TempDir()
	err := errors.Join(os.Mkdir(filepath.Join(dir, "a"), 0o700),
		os.WriteFile(filepath.Join(dir, "a", "snapshot.json"), []byte(textOf(t, sound("a"))), 0o600),
		os.WriteFile(filepath.Join(dir, "report.html"), nil, 0o600))
	if err != nil {
		t.Fatal(err)
	}
	m := NewMerger()
	m.AddFiles([]string{dir, empty, filepath.Join(empty, "gone\x1b.json")}, nil)
	r := m.Report(Options{Part: Whole})
	if len(r.Nodes) != 1 || len(r.Skipped) != 2 || r.Skipped[0].File != empty || !strings.HasSuffix(r.Skipped[1].File, `gone\x1b.json`) {
		t.Errorf("got %v, skipped %v", r.Nodes, r.Skipped)
	}
}

// FuzzReport checks that no input puts a control character in any format, an element in the page, or a key in the YAML.
func FuzzReport(f *testing.F) {
	s := sound("TEXT", seen("TEXT", source("10.0.0.1", 3)), seen("(default)", source("10.0.0.2", 1)))
	s.Release, s.Status.Reason, s.Status.Policy, s.Unread = "TEXT", "TEXT", "TEXT", []string{"TEXT"}
	s.Status.Gaps, s.Bans = []Gap{{"TEXT", "TEXT"}}, []Ban{{Address: "TEXT", Reason: "TEXT"}}
	s.Ports = []Port{{Port: "TEXT", Process: "TEXT", Service: "TEXT", Reach: "zones", Rule: "TEXT", Allow: []string{"TEXT"}, Exposed: true}}
	s.Rules[0].Sources[0].Note, s.Rules[0].Sources[0].Ports = "TEXT", []string{"TEXT"}
	s.Rules[0].Proposals[0].NewRule, s.Rules[0].Proposals[0].Ports = "TEXT", []string{"TEXT"}
	s.Rules[1].Proposals[0].Zone, s.Rules[1].Proposals[0].AlsoOpens = "TEXT", []string{"TEXT"}
	for _, text := range []string{"plain", `\u001b[2J\u009b\u202e\u007f`, `x\nmode: disabled\u2028mode: audit\u0085`, `\"><img src=x></script>`, `], a: [`} {
		f.Add(strings.ReplaceAll(textOf(f, s), "TEXT", text))
	}
	f.Fuzz(func(t *testing.T, text string) {
		r := read(text)
		for _, format := range []string{Tables, JSON, YAML, HTML} {
			out, err := written(r, format)
			if incomplete := r.Incomplete(); err != nil && !errors.Is(err, ErrBad) && (incomplete == nil || err.Error() != incomplete.Error()) {
				t.Fatalf("-o %s: %v", format, err)
			}
			if !utf8.ValidString(out) || strings.ContainsFunc(out, func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) }) {
				t.Fatalf("-o %s is not printable: %q", format, out)
			}
			if format == HTML && (strings.Contains(out, "<img") || strings.Count(out, "</script>") != 1) {
				t.Fatalf("text has become markup:\n%s", out)
			}
		}
		var policy yaml.Node
		if err := yaml.NewDecoder(strings.NewReader(r.YAML)).Decode(&policy); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			t.Fatalf("%v:\n%s", err, r.YAML)
		}
		for i, key := range policy.Content[0].Content {
			if i%2 == 0 && key.Value != "zones" && key.Value != "rules" {
				t.Fatalf("text has become a key:\n%s", r.YAML)
			}
		}
	})
}
