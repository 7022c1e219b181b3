package conformance

import (
	"errors"
	"maps"
	"slices"

	"portguard/internal/lab"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// probe is a way to send something to the node, again and again.
type probe struct {
	// name tells probes apart, and is all that a failure shows.
	name string
	// send makes one attempt. arrived does not block, and stop ends the attempt.
	send func() (arrived func() bool, stop func())
	// instant is set if the packet's fate is settled when send returns, and it is sent exactly once.
	// Otherwise the test waits for an arrival or a count, and there may be several packets.
	instant bool
	// undeliverable is set if this kernel would discard the packet anyway, so that only counters tell.
	undeliverable bool
}

// want is a probe and what should become of it.
type want struct {
	probe
	action policy.Action
	// rules holds the names under one of which the packet is counted.
	rules []string
}

func (p probe) passes() want                   { return want{p, policy.Pass, nil} }
func (p probe) droppedBy(rules ...string) want { return want{p, policy.Drop, rules} }
func (p probe) auditedBy(rule string) want     { return want{p, policy.Audited, []string{rule}} }

// escaping returns what is wanted where a gap lets the packets by.
func escaping(wants []want) []want {
	passing := make([]want, len(wants))
	for i, w := range wants {
		passing[i] = w.passes()
	}
	return passing
}

// dualStack returns what is wanted for both IP versions.
func dualStack(of func(f family) []want) []want { return append(of(v4), of(v6)...) }

// check shows that every probe arrives as things are, then applies the policy and expects its verdicts.
func (n *node) check(text string, wants ...want) {
	n.t.Helper()
	n.unguarded(wants...)
	n.apply(text)
	n.expect(wants...)
}

// unguarded shows that the probes arrive, without which a drop would prove nothing.
func (n *node) unguarded(wants ...want) {
	n.t.Helper()
	for _, w := range wants {
		if w.undeliverable || n.seen[w.name] {
			continue
		}
		if !w.arrives() {
			n.t.Fatalf("%s: does not arrive even unguarded", w.name)
		}
		n.seen[w.name] = true
	}
}

func (p probe) arrives() bool { return p.try(func() bool { return false }) }

// err is for waiting until a path that is being set up carries the probe.
func (p probe) err() error {
	if !p.arrives() {
		return errors.New(p.name + ": does not arrive")
	}
	return nil
}

// try sends the probe and reports whether it arrived. It gives up waiting when dropped says so.
func (p probe) try(dropped func() bool) bool {
	arrived, stop := p.send()
	defer stop()
	if !p.instant {
		_ = lab.Await(func() error {
			if arrived() || dropped() {
				return nil
			}
			return errors.New("neither arrived nor dropped")
		})
	}
	return arrived()
}

// expect sends each probe, and checks both whether it arrives and how it is counted.
func (n *node) expect(wants ...want) {
	n.t.Helper()
	before := n.counts()
	for _, w := range wants {
		if w.action == policy.Drop && !w.undeliverable && !n.seen[w.name] {
			n.t.Fatalf("%s: was never shown to arrive", w.name)
		}
		arrived := w.try(func() bool { return w.action == policy.Drop && w.countedIn(n.countsSince(before)) })
		after := n.counts()
		change := n.difference(before, after)
		before = after
		if arrived != (w.action != policy.Drop && !w.undeliverable) || !w.countedIn(change) {
			n.t.Errorf("%s: arrived = %t and counted %+v; want %s %q", w.name, arrived, change, w.action, w.rules)
		}
		n.seen[w.name] = n.seen[w.name] || arrived
	}
}

// countedIn reports whether a change of the counters is the one that the verdict calls for.
func (w want) countedIn(change map[string]layer.Count) bool {
	if w.action == policy.Pass {
		// A blocked connection of an earlier probe may still be sending.
		return len(change) == 0 || !w.instant
	}
	one := layer.Count{Dropped: 1}
	if w.action == policy.Audited {
		one = layer.Count{Audited: 1}
	}
	return slices.ContainsFunc(w.rules, func(rule string) bool {
		if w.instant {
			return maps.Equal(change, map[string]layer.Count{rule: one})
		}
		return change[rule].Dropped >= one.Dropped && change[rule].Audited >= one.Audited
	})
}

type counts = map[policy.RuleID]layer.Count

func (n *node) counts() counts {
	n.t.Helper()
	now, err := n.guard.Counts()
	n.must(err)
	return now
}

func (n *node) countsSince(before counts) map[string]layer.Count {
	n.t.Helper()
	return n.difference(before, n.counts())
}

func (n *node) countedNothingSince(before counts) {
	n.t.Helper()
	if change := n.countsSince(before); len(change) > 0 {
		n.t.Errorf("packets were counted: %+v", change)
	}
}

// difference returns, by name, the rules whose counts changed.
func (n *node) difference(before, after counts) map[string]layer.Count {
	change := map[string]layer.Count{}
	for id, count := range after {
		if old := before[id]; count != old {
			change[n.ruleset.RuleNames()[id]] = layer.Count{
				Dropped: count.Dropped - old.Dropped, Audited: count.Audited - old.Audited,
			}
		}
	}
	return change
}
