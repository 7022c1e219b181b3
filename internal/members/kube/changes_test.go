package kube

import (
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

// overhear returns what gives the lines that have been logged since it was last called.
func overhear(c *Cluster) func() string {
	var log strings.Builder
	c.changes.logger = slog.New(slog.NewTextHandler(&log, nil))
	return func() string {
		defer log.Reset()
		return log.String()
	}
}

func expectLine(t *testing.T, got, want string) {
	t.Helper()
	if !strings.HasSuffix(got, want+"\n") || strings.Count(got, "\n") != 1 {
		t.Errorf("want one line that ends in %s, got:\n%s", want, got)
	}
}

func workers(first, last int) (objects []string) {
	for i := first; i <= last; i++ {
		objects = append(objects, fmt.Sprintf(`{metadata: {name: w%d}, status: {addresses: [{type: InternalIP, address: 10.0.0.%[1]d}]}}`, i))
	}
	return objects
}

func TestTheLogNamesTheNodesThatComeAndGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := offline(t, Options{Saved: policy.Facts{Zones: map[string][]netip.Prefix{policy.ZoneNodes: {netip.MustParsePrefix("10.0.0.99/32")}}}})
		heard := overhear(c)
		give(t, c, ciliumNodes)
		give(t, c, apiEndpoints)
		give(t, c, nodes, workers(1, 2)...)
		expectLine(t, heard(), `zone=nodes admitted="w1 (10.0.0.1), w2 (10.0.0.2)" revoked=10.0.0.99`)
		give(t, c, nodes, workers(2, 3)...)
		expectLine(t, heard(), `admitted="w3 (10.0.0.3)" revoked="w1 (10.0.0.1)"`)
		give(t, c, nodes, workers(2, 53)...)
		expectLine(t, heard(), ` and 40 more"`)

		time.Sleep(time.Hour)
		for i := range changeBurst + 7 {
			give(t, c, nodes, workers(1, 1+i%2)...)
		}
		if lines := strings.Count(heard(), "\n"); lines != changeBurst {
			t.Errorf("a flood of changes made %d lines", lines)
		}
		time.Sleep(time.Second)
		give(t, c, nodes, workers(1, 3)...)
		expectLine(t, heard(), "earlierChangesNotLogged=7")
	})
}

func TestPublishedMembersAreNamedToo(t *testing.T) {
	const all = zoneList + policy.ZoneNodes
	s := newSubscriber(t)
	s.digests = make([]string, publication.Shards)
	heard := overhear(s.Cluster)
	controller := offline(t, Options{Publishing: true})
	publish := func(objects []string) {
		give(t, controller, nodes, objects...)
		shards, err := new(publication.Splitter).Split(controller.Survey().Lists)
		if err != nil {
			t.Fatal(err)
		}
		s.publish(shards)
		s.writeIndex(0, all)
	}
	publish(workers(1, 2))
	heard()
	publish(workers(1, 3))
	expectLine(t, heard(), `zone=nodes admitted="w3 (10.0.0.3)"`)
	publish(workers(2, 3))
	expectLine(t, heard(), `zone=nodes revoked="w1 (10.0.0.1)"`)
}
