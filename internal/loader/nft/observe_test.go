package nft

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

func next[T any](t *testing.T, from <-chan T) (value T, open bool) {
	t.Helper()
	select {
	case value, open = <-from:
	case <-time.After(lab.Patience):
		t.Fatal("nothing came")
	}
	return value, open
}

func (n *node) events(ctx context.Context) (<-chan layer.Event, error) {
	return lab.Get(n.Namespace, func() (<-chan layer.Event, error) { return New().Events(ctx) })
}

func TestEveryReaderGetsEveryEvent(t *testing.T) {
	n := newNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var readers [logGroups]<-chan layer.Event
	for i := range readers {
		var err error
		readers[i], err = n.events(ctx)
		labtest.Check(t, err)
	}
	if _, err := n.events(ctx); err == nil || !strings.Contains(err.Error(), "all have a reader") {
		t.Errorf("one reader too many: %v", err)
	}

	n.apply(sample())
	n.send(udp(member4, guardedPort), udp(outsider4, guardedPort))
	n.nft("flush ruleset")
	n.apply(sample())
	options := append([]byte{unix.IPPROTO_UDP, 0, 1, 4, 0, 0, 0, 0}, transport(policy.UDP, auditedPort)...)
	n.send(toNode(netip.MustParseAddr(outsider6), unix.IPPROTO_DSTOPTS, options))

	event := func(rule string, action policy.Action, from, to string, port uint16) layer.Event {
		return layer.Event{
			Time: time.Now(), Layer: "nftables", Rule: policy.IDOf(rule), Action: action, InterfaceIndex: n.tun.Index, Protocol: policy.UDP,
			Source: netip.AddrPortFrom(netip.MustParseAddr(from), 40000), Destination: netip.AddrPortFrom(netip.MustParseAddr(to), port),
		}
	}
	for _, want := range []layer.Event{
		event("private", policy.Drop, outsider4, node4, guardedPort), event("trial", policy.Audited, outsider6, node6, auditedPort),
	} {
		for _, reader := range readers {
			got, _ := next(t, reader)
			if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.AddrPort{}), cmpopts.EquateApproxTime(time.Minute)); diff != "" {
				t.Error(diff)
			}
		}
	}
	cancel()
	if _, open := next(t, readers[0]); open {
		t.Error("an event after the end")
	}
	_, err := n.events(t.Context())
	labtest.Check(t, err)
}

func TestAFloodIsSampledAndAllDropped(t *testing.T) {
	const flood = 3000
	n := newNode(t)
	n.apply(sample())
	events, err := n.events(t.Context())
	labtest.Check(t, err)
	start := time.Now()
	for range flood {
		n.send(udp(outsider4, guardedPort))
	}
	allowed := int(eventsPerSecond*(1+time.Since(start).Seconds())) + 1
	n.send(udp(outsider4, auditedPort))
	sampled := 0
	for event, _ := next(t, events); event.Action == policy.Drop; event, _ = next(t, events) {
		sampled++
	}
	if dropped := n.count("private").Dropped; sampled == 0 || sampled > allowed || dropped != flood {
		t.Errorf("%d events, of at most %d; %d drops", sampled, allowed, dropped)
	}
}

func TestAuditedSourcesOutlastReloads(t *testing.T) {
	const pause, tick = 300 * time.Millisecond, 50 * time.Millisecond
	n := newNode(t)
	n.apply(sample())
	start := time.Now()
	n.send(udp(outsider4, auditedPort), udp(outsider6, auditedPort), udp(member4, auditedPort), udp(outsider4, guardedPort))
	time.Sleep(pause)
	n.table = New()
	n.apply(sampleWith(members("10.1.0.0/16")))
	n.send(udp(outsider4, auditedPort))

	enforcing := sample()
	enforcing.Ruleset.Rules[1].Mode = policy.Enforce
	n.apply(enforcing)
	got := inside(n, New().AuditedSources)
	if len(got) != 2 || got[1].Source.String() != outsider6 || got[1].Packets != 1 {
		t.Fatalf("%+v", got)
	}
	if s := got[0]; s.Rule != policy.IDOf("trial") || s.Source.String() != outsider4 || s.Packets != 2 ||
		s.First.Before(start.Add(-tick)) || s.Last.Before(start.Add(pause-tick)) || s.Last.After(time.Now()) || !s.First.Before(s.Last) {
		t.Errorf("%+v, begun at %v", s, start)
	}
}

func TestAScanDoesNotCrowdOutASourceThatKeepsSending(t *testing.T) {
	const scanners, steady = 3 * mostAudited, 200
	n := newNode(t)
	n.apply(sample())
	for i := range uint64(scanners) {
		probe := udp(addrset.Addr{Lo: 32<<24 + i}.IP(addrset.IPv4).String(), auditedPort)
		n.send(probe, probe)
	}
	for range steady {
		n.send(udp(outsider4, auditedPort))
	}
	got := inside(n, n.table.AuditedSources)
	if count := n.count("trial"); count != (layer.Count{Audited: 2*scanners + steady}) || len(got) == 0 || len(got) > mostAudited+1 {
		t.Fatalf("%+v, and %d sources", count, len(got))
	}
	if last := got[len(got)-1]; last.Source.String() != outsider4 || last.Packets != steady-fewPackets {
		t.Errorf("the last source is %+v", last)
	}
	n.expectSample()
}

func TestWatchWakesForOthersChangesToOurTable(t *testing.T) {
	n := newNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	changes := inside(n, func() (<-chan struct{}, error) { return n.table.Watch(ctx) })
	n.apply(sampleWith(scattered(5000)))
	n.nft("add table ip portguard; add table inet other; add chain inet other portguard")
	select {
	case <-changes:
		t.Error("woken by its own load or by another table")
	case <-time.After(200 * time.Millisecond):
	}
	n.nft("add chain inet portguard foreign")
	next(t, changes)

	labtest.Check(t, n.table.watchers.conns[0].SetReadBuffer(1))
	var large strings.Builder
	for i := range 3000 {
		fmt.Fprintf(&large, "%d,", i)
	}
	// Whether the reader falls behind is up to the scheduler.
	labtest.Eventually(t, func() error {
		n.nft("add set inet other s { type inet_service; }; flush set inet other s; add element inet other s { %s }", &large)
		select {
		case <-changes:
			return nil
		default:
			return unix.EAGAIN
		}
	})
	time.Sleep(100 * time.Millisecond)
	for len(changes) > 0 {
		<-changes
	}
	n.nft("flush ruleset")
	if _, open := next(t, changes); !open {
		t.Error("the watch ended after an overflow")
	}
	cancel()
	for open := true; open; {
		_, open = next(t, changes)
	}
}

func TestAWatchThatDiesSaysWhy(t *testing.T) {
	n := newNode(t)
	var logged strings.Builder
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
	changes := inside(n, func() (<-chan struct{}, error) { return n.table.Watch(t.Context()) })
	labtest.Check(t, n.table.watchers.conns[0].SetReadDeadline(time.Now()))
	if _, open := next(t, changes); open || !strings.Contains(logged.String(), "timeout") {
		t.Errorf("open = %t, and logged %q", open, &logged)
	}
}

func FuzzParseEvent(f *testing.F) {
	for _, source := range []string{outsider4, outsider6} {
		f.Add([]byte(attrs{}.Text(logPrefixAttr, "drop 1f").Bytes(logPayloadAttr, udp(source, guardedPort))))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		event, ok := parseEvent(body)
		if ok && (!event.Source.IsValid() || event.Source.Addr().Is4() != event.Destination.Addr().Is4()) {
			t.Errorf("%+v", event)
		}
	})
}

func FuzzReadBack(f *testing.F) {
	wanted := rule{code: join(ipv4.load(arriving.peer), isIn("nodes"), accept())}
	f.Add([]byte(wanted.code))
	f.Fuzz(func(t *testing.T, found []byte) {
		if sameRule(wanted, found) && !strings.Contains(string(found), "nodes\x00") {
			t.Errorf("taken for the rule: %x", found)
		}
		if intervalSet("", ipv4Key, members("10.0.0.0/8").RangesOf(addrset.IPv4)).holdsExactly([]attrs{found}) {
			t.Errorf("one element taken for two: %x", found)
		}
	})
}
