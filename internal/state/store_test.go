package state

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

const sampleText = "version: 1\nkubernetes: {enabled: true}\nzones:\n  monitoring: {files: [monitoring.txt]}\n" +
	"rules:\n  - {name: kubelet, ports: [10250], allow: [nodes, monitoring]}\n"

// sample is what testdata/format1 holds.
func sample(t testing.TB) *Revision { return sampleWith(t, sampleText, "10.9.0.0/16\n", "10.0.0.6/32") }

func sampleWith(t testing.TB, text, zoneFile, node string) *Revision {
	t.Helper()
	request, err := config.Request{
		Path: "/etc/portguard/config.yaml", Text: config.NewBlob([]byte(text)),
		Overrides: config.Overrides{Mode: policy.Audit, FastPath: policy.XDP, Fallback: policy.NoFallback},
	}.Parse(new(config.Cache), func(string) ([]byte, error) { return []byte(zoneFile), nil })
	labtest.Check(t, err)
	revision, err := Resolve(request, policy.Facts{
		Zones:     map[string][]netip.Prefix{"nodes": {netip.MustParsePrefix(node)}, "services": {}},
		FromNodes: map[string][]netip.Prefix{"role=storage": {netip.MustParsePrefix("fd00::7/128")}},
		Labels:    map[string]string{"tier": "worker"}, LabelsKnown: true,
	})
	labtest.Check(t, err)
	return revision
}

func savedSample(t testing.TB) *Store {
	t.Helper()
	store := &Store{Dir: t.TempDir()}
	labtest.Check(t, store.Save(State{Good: sample(t)}))
	return store
}

// A stored revision leaves out what only reports need.
var asStored = cmp.Options{
	cmpopts.IgnoreFields(Revision{}, "Policy", "Applied", "savedDigest"), cmpopts.IgnoreFields(policy.Ruleset{}, "Zones"),
	cmpopts.IgnoreUnexported(config.Request{}), cmpopts.EquateComparable(netip.Prefix{}), cmpopts.EquateEmpty(),
	cmp.Comparer(func(a, b config.Blob) bool { return a.Same(b) && string(a.Bytes()) == string(b.Bytes()) }),
}

func expectSaved(t *testing.T, dir string, want State) State {
	t.Helper()
	got, err := (&Store{Dir: dir}).Load()
	if diff := cmp.Diff(want, got, asStored); err != nil || diff != "" {
		t.Fatalf("%v\n%s", err, diff)
	}
	return got
}

func TestARecordWithNoRulesetIsCompiledAndSavedWithOne(t *testing.T) {
	store := &Store{Dir: t.TempDir()}
	labtest.Check(t, os.CopyFS(store.Dir, os.DirFS("testdata/format1")))
	old, err := store.Load()
	if expectSaved(t, store.Dir, State{Good: sample(t)}); err != nil || !old.Good.HasDigest("0123456789abcdef0123456789abcdef") {
		t.Fatalf("the digest that it was saved with is not recognised (%v)", err)
	}
	labtest.Check(t, store.Save(old))
	if expectSaved(t, store.Dir, State{Good: sample(t)}).Good.Policy != nil {
		t.Error("the text was parsed again")
	}
}

func TestASavedRulesetDoesNotDependOnItsText(t *testing.T) {
	store, good := &Store{Dir: t.TempDir()}, sample(t)
	good.Text = config.NewBlob([]byte("no longer: [valid"))
	labtest.Check(t, store.Save(State{Good: good}))
	if got := expectSaved(t, store.Dir, State{Good: good}); got.Good.Ruleset.Digest() != good.Digest {
		t.Error("the ruleset has another digest")
	}
}

// A field that the stored form lacks would be lost at the next boot.
func TestEveryFieldOfARulesetIsStored(t *testing.T) {
	for live, stored := range map[reflect.Type]reflect.Type{
		reflect.TypeFor[policy.Ruleset]():  reflect.TypeFor[storedRuleset](),
		reflect.TypeFor[policy.Rule]():     reflect.TypeFor[storedRule](),
		reflect.TypeFor[policy.Scope]():    reflect.TypeFor[storedScope](),
		reflect.TypeFor[policy.PodGuard](): reflect.TypeFor[storedPodGuard](),
		reflect.TypeFor[policy.PodRule]():  reflect.TypeFor[storedPodRule](),
		reflect.TypeFor[policy.IPSet]():    reflect.TypeFor[storedSet](),
	} {
		for field := range live.Fields() {
			if _, found := stored.FieldByName(field.Name); !found && field.Name != "Zones" && field.Name != "Members" {
				t.Errorf("%s lacks %s", stored, field.Name)
			}
		}
	}
}

func TestNewFactsRewriteNoLargeZone(t *testing.T) {
	var zone strings.Builder
	for i := range mostInline + 1 {
		fmt.Fprintf(&zone, "10.9.%d.%d\n2001:db8:%x::/64\n", i/128, i%128*2, i)
	}
	store := &Store{Dir: t.TempDir()}
	labtest.Check(t, store.Save(State{Good: sampleWith(t, sampleText, zone.String(), "10.0.0.6/32")}))
	before, _ := filepath.Glob(store.path(filesName, "*"))
	for i, path := range before {
		labtest.Check(t, os.Link(path, store.path(fmt.Sprint(i))))
	}
	next := State{Good: sampleWith(t, sampleText, zone.String(), "10.0.0.7/32")}
	labtest.Check(t, (&Store{Dir: store.Dir}).Save(next))
	if got := expectSaved(t, store.Dir, next); got.Good.Policy != nil || len(before) != 3 {
		t.Errorf("want the text, the zone file and its set, each read back; got %q", before)
	}
	for i, path := range before {
		if !sameFile(path, store.path(fmt.Sprint(i))) {
			t.Errorf("%s was written again", path)
		}
	}
}

func TestDamageIsNamedAndRepairedByTheNextSave(t *testing.T) {
	blob := filepath.Join(filesName, sample(t).Text.Sum())
	for name, c := range map[string]struct{ file, old, new, want string }{
		"cut short":      {goodName, "}}\n", "", "is corrupt"},
		"a changed bit":  {goodName, "10.0.0.6", "10.0.0.7", "checksum"},
		"no format":      {goodName, `"format":1,`, "", "is corrupt"},
		"a newer format": {goodName, `"format":1,"sha256":"`, `"format":2,"sha256":[],"x":"`, "has format 2"},
		"a changed file": {blob, "10250", "10251", "checksum"},
	} {
		t.Run(name, func(t *testing.T) {
			store := &Store{Dir: savedSample(t).Dir}
			text, err := os.ReadFile(store.path(c.file))
			labtest.Check(t, err, os.WriteFile(store.path(c.file), []byte(strings.Replace(string(text), c.old, c.new, 1)), 0o600))
			damaged, err := store.Load()
			if err == nil || damaged.Good != nil || !strings.Contains(err.Error(), c.want) {
				t.Fatalf("want %q, got %v", c.want, err)
			}
			if labtest.Check(t, store.Save(damaged)); !exists(store.path(goodName)) {
				t.Error("a record that could not be read was deleted")
			}
			labtest.Check(t, store.Save(State{Good: sample(t)}))
			expectSaved(t, store.Dir, State{Good: sample(t)})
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
			if state, err := (&Store{Dir: store.Dir}).Load(); state.Good == nil {
				t.Error("no policy:", err)
			}
			select {
			case <-done:
				return
			case <-time.After(100 * time.Microsecond):
			}
		}
	})
	for i := range 30 {
		labtest.Check(t, store.Save(State{Good: sampleWith(t, fmt.Sprintln(sampleText, "#", i), "10.9.0.1", "10.0.0.6/32")}))
	}
}

func onTrial(t *testing.T) State {
	deadline := Now()
	deadline.Uptime += time.Hour
	return State{
		Good:        sample(t),
		Trial:       &Trial{Revision: sampleWith(t, sampleText+"# on trial", "10.9.0.1", "10.0.0.6/32"), Previous: sample(t), ID: "1", Deadline: deadline},
		Unconfirmed: &Unconfirmed{Latest: true, Keys: []string{"key"}},
	}
}

func TestATrialKeepsItsOwnWayBack(t *testing.T) {
	store, state := &Store{Dir: t.TempDir()}, onTrial(t)
	labtest.Check(t, store.Save(state))
	expectSaved(t, store.Dir, state)
	labtest.Check(t, os.Remove(store.path(goodName)))
	deadline := expectSaved(t, store.Dir, State{Trial: state.Trial, Unconfirmed: state.Unconfirmed}).Trial.Deadline
	if Now().Until(deadline) == 0 || (Instant{Boot: "later"}).Until(deadline) != 0 {
		t.Error("a trial should last until its deadline, and not through a reboot")
	}
	labtest.Check(t, os.RemoveAll(store.Dir), store.Save(state))
	expectSaved(t, store.Dir, state)
}

func TestDisablingLeavesOnlyWhatIsNotOurs(t *testing.T) {
	store := storeOf(t.TempDir(), hostName)
	disabled, err := Resolve(config.Disabled(), policy.Facts{})
	labtest.Check(t, err, store.Save(onTrial(t)),
		os.WriteFile(store.path(filesName, ".policy.json123"), nil, 0o600), os.WriteFile(store.path(filesName, "notes"), nil, 0o600),
		os.WriteFile(store.path(goodName), []byte("corrupt"), 0o600), store.Save(State{Good: disabled}))
	store.release()
	top, _ := filepath.Glob(store.path("*"))
	below, _ := filepath.Glob(store.path("*", "*"))
	if len(top) != 1 || len(below) != 1 || filepath.Base(below[0]) != "notes" {
		t.Errorf("left %q and %q", top, below)
	}
}

func FuzzLoad(f *testing.F) {
	store := savedSample(f)
	text, err := os.ReadFile(store.path(goodName))
	labtest.Check(f, err)
	f.Add(text)
	empty, err := json.Marshal(envelope{format, config.NewBlob([]byte("null")).Sum(), []byte("null")})
	labtest.Check(f, err)
	f.Add(empty)
	f.Fuzz(func(t *testing.T, text []byte) {
		labtest.Check(t, os.WriteFile(store.path(goodName), text, 0o600))
		if state, err := store.Load(); err == nil && !cmp.Equal(state.Good, sample(t), asStored) {
			t.Errorf("damaged state was accepted: %+v", state.Good)
		}
	})
}
