// Package events gives names to the kernel's sample of dropped and audited packets, and says how many it left out.
package events

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"portguard/internal/agent"
	"portguard/internal/loader"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

const (
	// countInterval is the time between comparisons of the counters with the events.
	countInterval = time.Second
	// drainTime lets the events of the packets that were counted last arrive.
	drainTime = 200 * time.Millisecond
)

// Packet is one dropped or audited packet.
type Packet struct {
	Time      time.Time     `json:"time"`
	Action    policy.Action `json:"action"`
	Rule      string        `json:"rule"`
	Layer     string        `json:"layer"`
	Interface string        `json:"interface"`
	Protocol  string        `json:"protocol"`
	// The ports are zero if the packet shows none.
	Source          netip.Addr `json:"source"`
	SourcePort      uint16     `json:"sourcePort"`
	Destination     netip.Addr `json:"destination"`
	DestinationPort uint16     `json:"destinationPort"`
	// OverRate is set if the rule allows the source, but not this often, and Rejected if it tells those whom it drops.
	OverRate bool `json:"overRate,omitempty"`
	Rejected bool `json:"rejected,omitempty"`
}

// LeftOut counts the packets since the last LeftOut for which there was no event.
type LeftOut struct {
	Time    time.Time `json:"time"`
	Packets uint64    `json:"leftOut"`
}

// Sink receives what Follow finds. An error from it ends Follow.
type Sink interface {
	// Following is called once events can no longer be missed.
	Following(guarded bool)
	Packet(Packet) error
	LeftOut(LeftOut) error
}

// Follow reports to the sink until ctx ends.
func Follow(ctx context.Context, node agent.Node, source config.Source, sink Sink) error {
	guard, err := loader.New(node.BPFFS)
	if err != nil {
		return err
	}
	defer guard.Close()
	// The stream outlasts ctx, for the last account.
	streaming, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	stream, err := guard.Events(streaming)
	if err != nil {
		return err
	}
	f := &follower{stream: stream, sink: sink, names: names{ctx: streaming, guard: guard, node: node, source: source}}
	if f.tally.counts, err = guard.Counts(); err != nil {
		return err
	}
	sink.Following(!errors.Is(f.names.readRules(), agent.ErrNothingEnforced))
	for last := false; !last; {
		until, wait := ctx, countInterval
		if last = ctx.Err() != nil; last {
			until, wait = streaming, drainTime
		}
		// The counters are read before the wait, so that the events of all that they count can arrive.
		if counts, err := guard.Counts(); err == nil {
			f.tally.count(counts)
		}
		if err := f.relay(until, wait); err != nil {
			return err
		}
		if until.Err() != nil {
			continue
		}
		if missed := f.tally.leftOut(); missed > 0 {
			if err := sink.LeftOut(LeftOut{time.Now(), missed}); err != nil {
				return err
			}
		}
	}
	return nil
}

type follower struct {
	stream <-chan layer.Event
	sink   Sink
	names  names
	tally  tally
}

// relay passes events on for a while.
func (f *follower) relay(ctx context.Context, duration time.Duration) error {
	for end := time.After(duration); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-end:
			return nil
		case e, open := <-f.stream:
			if !open {
				return errors.New("neither layer reports packets on this kernel; `portguard status` says why")
			}
			f.tally.accounted++
			if err := f.sink.Packet(f.names.describe(e)); err != nil {
				return err
			}
		}
	}
}

// tally compares the packets that the rules counted with those that were reported, one by one or as left out.
type tally struct {
	counts             map[policy.RuleID]layer.Count
	counted, accounted uint64
}

func (t *tally) count(now map[policy.RuleID]layer.Count) {
	for id, count := range now {
		total, before := count.Dropped+count.Audited, t.counts[id].Dropped+t.counts[id].Audited
		// A counter falls when a layer is removed; what it counted since then is not known.
		t.counted += max(total, before) - before
	}
	t.counts = now
}

func (t *tally) leftOut() uint64 {
	missed := max(t.counted, t.accounted) - t.accounted
	t.accounted += missed
	return missed
}
