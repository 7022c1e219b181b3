package kube

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"portguard/internal/members"
	"portguard/internal/policy"
)

// The tests with a real API server are in test/apiserver. These cover orders of events that it cannot be made to keep.

func offline(t testing.TB, options Options) *Cluster {
	t.Helper()
	options.NodeName, options.Logger = "Node1", slog.New(slog.DiscardHandler)
	c, err := newCluster(options)
	if err != nil {
		t.Fatal(err)
	}
	c.startMirror = func(store) context.CancelFunc { return func() {} }
	c.refresh()
	return c
}

// give hands the cluster a complete list of one kind.
func give(t testing.TB, c *Cluster, k kind, objects ...string) {
	t.Helper()
	var records []any
	for _, object := range objects {
		records = append(records, store{c, k, c.view[k]}.put(decode(t, k, object)))
	}
	if err := (store{c, k, c.view[k]}).Replace(records, ""); err != nil {
		t.Fatal(err)
	}
	c.refresh()
}

func expectZone(t testing.TB, facts policy.Facts, zone, want string) {
	t.Helper()
	members, known := facts.Zones[zone]
	got := joined(members)
	if !known {
		got = "unknown"
	}
	if got != want {
		t.Errorf("%s is %q, want %q", zone, got, want)
	}
}

const sampleNode = `{metadata: {name: node1}, spec: {podCIDRs: [10.244.1.0/24]},
  status: {addresses: [{type: InternalIP, address: 10.0.0.5}], conditions: [{type: Ready, message: "%d"}]}}`

func TestAZoneWaitsForItsLastOrigin(t *testing.T) {
	for _, test := range []struct {
		name   string
		saved  map[string][]netip.Prefix
		before string
	}{
		{"nothing saved", nil, "unknown"},
		{"saved with no range", map[string][]netip.Prefix{policy.ZonePods: {}}, ""},
		{"saved", map[string][]netip.Prefix{policy.ZonePods: {netip.MustParsePrefix("10.9.0.0/16")}}, "10.9.0.0/16 10.244.1.0/24"},
	} {
		t.Run(test.name, func(t *testing.T) {
			c := offline(t, Options{Saved: policy.Facts{Zones: test.saved}})
			give(t, c, nodes, fmt.Sprintf(sampleNode, 0))
			give(t, c, ciliumNodes)
			expectZone(t, c.Facts(), policy.ZonePods, test.before)
			expectZone(t, c.Facts(), policy.ZoneNodes, "unknown")

			for _, k := range []kind{calicoPools, calicoV3Pools} {
				give(t, c, k)
				expectZone(t, c.Facts(), policy.ZonePods, test.before)
			}
			give(t, c, allPods)
			expectZone(t, c.Facts(), policy.ZonePods, "10.244.1.0/24")
			give(t, c, apiEndpoints)
			expectZone(t, c.Facts(), policy.ZoneNodes, "10.0.0.5")
		})
	}
}

func TestAnEmptyZoneIsStillKnownAfterSaving(t *testing.T) {
	c := offline(t, Options{})
	give(t, c, serviceCIDRs)
	text, err := json.Marshal(c.Facts())
	var saved policy.Facts
	if err != nil || json.Unmarshal(text, &saved) != nil {
		t.Fatalf("%s: %v", text, err)
	}
	expectZone(t, offline(t, Options{Saved: saved}).Facts(), policy.ZoneServices, "")
}

func TestAHeartbeatIsDroppedBeforeAnyWork(t *testing.T) {
	c := offline(t, Options{})
	give(t, c, nodes, fmt.Sprintf(sampleNode, 0))
	<-c.stirred
	store{c, nodes, c.view[nodes]}.put(decode(t, nodes, fmt.Sprintf(sampleNode, 1)))
	if len(c.stirred) > 0 || c.stale {
		t.Error("a heartbeat counts as a change")
	}
}

func TestNoTokenLeavesSavedMembersInForce(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	saved := policy.Facts{Zones: map[string][]netip.Prefix{policy.ZoneNodes: {netip.MustParsePrefix("10.0.0.6/32")}}}
	c, err := Start(t.Context(), Options{Saved: saved, Wake: members.NewSignal(), Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	<-c.options.Wake
	expectZone(t, c.Facts(), policy.ZoneNodes, "10.0.0.6")
	if notes := c.Notes(); len(notes) != 1 || !strings.Contains(notes[0].Detail, "--kubeconfig") {
		t.Errorf("notes: %v", notes)
	}
}

func TestAMalformedTaintIsRefused(t *testing.T) {
	if _, err := Start(context.Background(), Options{LiftTaint: "not a key"}); err == nil || !strings.Contains(err.Error(), "--lift-taint") {
		t.Errorf("got %v", err)
	}
}

func TestARepeatedMessageIsLoggedOnceInAPeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		logger := slog.New(newQuietHandler(slog.NewTextHandler(&log, nil)))
		for attempt := range 2 * quietPeriod / time.Second {
			logger.With("attempt", attempt).Error("failed")
			time.Sleep(time.Second)
		}
		logger.Info("another")
		if lines := strings.Count(log.String(), "\n"); lines != 3 {
			t.Errorf("got %d lines, want 3:\n%s", lines, &log)
		}
	})
}

func TestAFlappingNoteIsLoggedRarelyAndEndsOnTheTruth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		c := offline(t, Options{})
		c.options.Logger = slog.New(slog.NewTextHandler(&log, nil))
		go c.run(t.Context())
		go c.logNotes(t.Context())
		for range 100 {
			c.problems.clear(unreachable)
			time.Sleep(700 * time.Millisecond)
			c.problems.set(unreachable, NoteAPI, "down")
			time.Sleep(700 * time.Millisecond)
		}
		time.Sleep(notePause)
		synctest.Wait()
		if text := log.String(); strings.Count(text, "\n") > 6 || !strings.HasSuffix(text, "msg=down gap="+NoteAPI+"\n") {
			t.Errorf("got:\n%s", text)
		}
	})
}
