// Package members supplies what a policy is compiled from: the files that name the members, and what others say of them.
package members

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/policy"
)

// Supplier is a source of members: the files, the Kubernetes API, or the feeds.
type Supplier interface {
	// Supply adds what the supplier knows now, and from then on follows what in.Policies need. It never waits:
	// when it knows more it wakes its owner, who calls it again.
	Supply(ctx context.Context, in *Inputs)
}

// Inputs is what the suppliers know, each adding to those before it.
type Inputs struct {
	// File is the policy file as it is now, or nil if that has yet to be read.
	File *File
	// Policies holds every policy that may be enforced.
	Policies []*policy.Policy
	// Facts starts as the last known facts, which stand wherever no supplier knows better.
	Facts policy.Facts
	// Incomplete is set while a supplier has yet to give its first whole answer, and Failing if it has met an error too.
	Incomplete, Failing bool
	// Fetching is set while a feed has yet to answer or fail. Each has its own time limit.
	Fetching bool
	Gaps     []Gap
}

// Gap says why members may be missing or stale, with the way out.
type Gap struct {
	// Name is the gap's row in docs/gaps.md.
	Name   string `json:"name"`
	Detail string `json:"detail"`
}

// Gather asks each supplier in turn. Whatever they say, a known pod range or label is never forgotten for an unknown one.
func Gather(ctx context.Context, in Inputs, suppliers ...Supplier) Inputs {
	last := in.Facts
	for _, supplier := range suppliers {
		supplier.Supply(ctx, &in)
	}
	if !in.Facts.LabelsKnown {
		in.Facts.Labels, in.Facts.LabelsKnown = last.Labels, last.LabelsKnown
	}
	if pods := last.Zones[policy.ZonePods]; len(pods) > 0 && len(in.Facts.Zones[policy.ZonePods]) == 0 {
		zones := maps.Clone(last.Zones)
		maps.Copy(zones, in.Facts.Zones)
		zones[policy.ZonePods], in.Facts.Zones = pods, zones
		in.Gaps = append(in.Gaps, Gap{Name: "stale-pod-ranges",
			Detail: "Kubernetes no longer names a pod range, so the last known ones stay until it names another"})
	}
	return in
}

// A first answer may take answerTime, but only retryTime more once a request has failed.
const answerTime, retryTime, pollTime = 15 * time.Second, 2 * time.Second, 20 * time.Millisecond

// Await calls gather until the suppliers have given whole answers, or have had long enough.
func Await(ctx context.Context, gather func() Inputs) Inputs {
	deadline := time.Now().Add(answerTime)
	for ; ; time.Sleep(pollTime) {
		in := gather()
		if in.Failing && time.Until(deadline) > retryTime {
			deadline = time.Now().Add(retryTime)
		}
		if ctx.Err() != nil || !in.Fetching && (!in.Incomplete || time.Now().After(deadline)) {
			return in
		}
	}
}

// SameFacts reports whether two sets of facts say the same.
func SameFacts(a, b policy.Facts) bool {
	same := func(a, b map[string][]netip.Prefix) bool { return maps.EqualFunc(a, b, slices.Equal) }
	return a.LabelsKnown == b.LabelsKnown && maps.Equal(a.Labels, b.Labels) && slices.Equal(a.Unmatched, b.Unmatched) &&
		a.PodsListed == b.PodsListed && slices.Equal(a.PodAddresses, b.PodAddresses) &&
		a.LoadBalancersKnown == b.LoadBalancersKnown && slices.Equal(a.LoadBalancers, b.LoadBalancers) &&
		same(a.Zones, b.Zones) && same(a.FromNodes, b.FromNodes) && same(a.FromPods, b.FromPods) && same(a.PodHosts, b.PodHosts) &&
		maps.Equal(a.Feeds, b.Feeds)
}

// Signal is a wake-up that never blocks and does not pile up.
type Signal chan struct{}

// NewSignal returns a signal that has not been raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise wakes whoever waits, now or next.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait returns false once ctx has ended.
func (s Signal) Wait(ctx context.Context) bool {
	select {
	case <-ctx.Done():
	case <-s:
	}
	return ctx.Err() == nil
}
