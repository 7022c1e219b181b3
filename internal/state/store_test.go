package state

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const sampleText = "version: 1\nkubernetes: {enabled: true}\nzones:\n  monitoring: {files: [monitoring.txt]}\n" +
	"rules:\n  - {name: kubelet, ports: [10250], allow: [nodes, monitoring]}\n"

// sample is what testdata/format1 holds.
func sample() *Saved {
	return &Saved{Digest: "0123456789abcdef0123456789abcdef", Inputs: Inputs{
		Path:      "/etc/portguard/config.yaml",
		Text:      NewBlob([]byte(sampleText)),
		Files:     map[string]Blob{"/etc/portguard/monitoring.txt": NewBlob([]byte("10.9.0.0/16\n"))},
		Overrides: Overrides{Mode: policy.Audit, FastPath: policy.XDP, Fallback: policy.NoFallback},
		Facts: policy.Facts{
			Zones:     map[string][]netip.Prefix{"nodes": {netip.MustParsePrefix("10.0.0.6/32")}, "services": {}},
			FromNodes: map[string][]netip.Prefix{"role=storage": {netip.MustParsePrefix("fd00::7/128")}},
			Labels:    map[string]string{"tier": "worker"}, LabelsKnown: true,
		},
	}}
}

func savedSample(t testing.TB) *Store {
	t.Helper()
	store := &Store{Dir: t.TempDir()}
	labtest.Check(t, store.Save(sample()))
	return store
}

func expectSaved(t *testing.T, store *Store, want *Saved) {
	t.Helper()
	if got, err := store.Load(); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("want %+v, got %+v (%v)", want, got, err)
	}
}

func TestFormat1Opens(t *testing.T) { expectSaved(t, &Store{Dir: "testdata/format1"}, sample()) }

func TestNewFactsRewriteNoZoneFile(t *testing.T) {
	store, next := savedSample(t), sample()
	zoneFile := store.path(blobsName, next.Files["/etc/portguard/monitoring.txt"].Sum())
	labtest.Check(t, os.Link(zoneFile, store.path("before")))
	next.Facts.Zones["nodes"] = []netip.Prefix{netip.MustParsePrefix("10.0.0.7/32")}
	labtest.Check(t, (&Store{Dir: store.Dir}).Save(next))
	if expectSaved(t, store, next); !sameFile(zoneFile, store.path("before")) {
		t.Error("the zone file was written again")
	}
}

func TestDamageIsNamedAndMendedByTheNextSave(t *testing.T) {
	blob := filepath.Join(blobsName, sample().Text.Sum())
	for name, c := range map[string]struct{ file, old, new, want string }{
		"cut short":      {savedName, "}}\n", "", "is corrupt"},
		"a changed bit":  {savedName, "10.0.0.6", "10.0.0.7", "checksum"},
		"no format":      {savedName, `"format":1,`, "", "is corrupt"},
		"a newer format": {savedName, `"format":1,"sha256":"`, `"format":2,"sha256":[],"x":"`, "has format 2"},
		"a changed file": {blob, "10250", "10251", "checksum"},
	} {
		t.Run(name, func(t *testing.T) {
			store := &Store{Dir: savedSample(t).Dir}
			text, err := os.ReadFile(store.path(c.file))
			labtest.Check(t, err, os.WriteFile(store.path(c.file), []byte(strings.Replace(string(text), c.old, c.new, 1)), 0o600))
			if _, err := store.Load(); err == nil || errors.Is(err, ErrNotFound) || !strings.Contains(err.Error(), c.want) {
				t.Fatalf("want %q, got %v", c.want, err)
			}
			labtest.Check(t, store.Save(sample()))
			expectSaved(t, store, sample())
		})
	}
}

func TestAReaderAlwaysFindsAWholePolicy(t *testing.T) {
	store, done := savedSample(t), make(chan struct{})
	var reader sync.WaitGroup
	defer reader.Wait()
	defer close(done)
	reader.Go(func() {
		for {
			if _, err := (&Store{Dir: store.Dir}).Load(); err != nil {
				t.Error(err)
			}
			select {
			case <-done:
				return
			case <-time.After(100 * time.Microsecond):
			}
		}
	})
	for i := range 30 {
		next := sample()
		next.Text = NewBlob([]byte{byte(i)})
		labtest.Check(t, store.Save(next))
	}
}

func TestATrialIsKeptApartFromWhatIsSaved(t *testing.T) {
	store := savedSample(t)
	trial := &Trial{Inputs: Inputs{Text: NewBlob([]byte("on trial"))}, ID: "1", Deadline: DeadlineIn(time.Hour)}
	labtest.Check(t, store.BeginTrial(trial), store.Save(sample()))
	expectSaved(t, store, sample())
	got, err := store.LoadTrial()
	if err != nil || !reflect.DeepEqual(got, trial) || got.Deadline.Left() == 0 {
		t.Fatalf("got %+v, %v", got, err)
	}
	if got.Deadline.Boot = "earlier"; got.Deadline.Left() != 0 {
		t.Error("a trial outlasts a reboot")
	}
}

func TestAbandoningLeavesOnlyWhatIsNotOurs(t *testing.T) {
	store, err := Claim(t.TempDir())
	labtest.Check(t, err)
	labtest.Check(t, store.Save(sample()), store.BeginTrial(&Trial{Inputs: sample().Inputs}),
		os.WriteFile(store.path(blobsName, ".policy.json123"), nil, 0o600), os.WriteFile(store.path(blobsName, "notes"), nil, 0o600),
		os.WriteFile(store.path(savedName), []byte("corrupt"), 0o600), store.Abandon())
	top, _ := filepath.Glob(store.path("*"))
	below, _ := filepath.Glob(store.path("*", "*"))
	if len(top) != 1 || len(below) != 1 || filepath.Base(below[0]) != "notes" {
		t.Errorf("left %q and %q", top, below)
	}
}

func FuzzLoad(f *testing.F) {
	store := savedSample(f)
	text, err := os.ReadFile(store.path(savedName))
	labtest.Check(f, err)
	f.Add(text)
	f.Add([]byte(`{"format":1,"sha256":"` + NewBlob([]byte("null")).Sum() + `","record":null}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		labtest.Check(t, os.WriteFile(store.path(savedName), text, 0o600))
		if saved, err := store.Load(); err == nil && !reflect.DeepEqual(saved, sample()) {
			t.Errorf("damaged state was accepted: %+v", saved)
		}
	})
}
