package agent

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/state"
)

const (
	// An entry is a newcomer until its packets span regularAfter. Newcomers and regulars, dropped and audited,
	// each have room for dropsOfAKind, so a scan crowds out only the newcomers of its own action.
	regularAfter = 5 * time.Second
	dropsOfAKind = 4096
	// The time between saves doubles from the first to the last, to spare the disk. Readers ask the daemon.
	firstDropsSave, lastDropsSave = 2 * time.Second, 15 * time.Minute
)

// Drops returns who was dropped or audited, latest first: the daemon's record, or else what the last daemon saved.
func (n Node) Drops(ctx context.Context) (drops []state.Drop, recording bool, err error) {
	dir, err := state.Open(n.StateDir)
	if err != nil {
		return nil, false, err
	}
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	if answer, err := (client{dir.Dir}).exchange(ctx, call{Verb: verbDrops}); err == nil && answer.Verb == verbDrops && answer.Error == "" {
		return answer.Drops, true, nil
	}
	drops, err = dir.LoadDrops()
	return drops, false, err
}

type dropKey struct {
	action   policy.Action
	rule     policy.RuleID
	source   netip.Addr
	protocol policy.Protocol
	port     uint16
}

// dropRecord sums up the kernel's events. It is safe for concurrent use.
type dropRecord struct {
	mu      sync.Mutex
	entries map[dropKey]*state.Drop
	// trimAt is the size at which the record is next cut back.
	trimAt int
	// names holds the enforced rules. An event can come before its rule's name does.
	names map[policy.RuleID]string
}

func newDropRecord(saved []state.Drop) *dropRecord {
	r := &dropRecord{entries: map[dropKey]*state.Drop{}}
	for i, d := range saved {
		r.entries[dropKey{d.Action, policy.IDOf(d.Rule), d.Source, d.Protocol, d.Port}] = &saved[i]
	}
	return r
}

func (r *dropRecord) setNames(names map[policy.RuleID]string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.names = names
	for key, d := range r.entries {
		if d.Rule == "" {
			d.Rule = names[key.rule]
		}
	}
}

func (r *dropRecord) add(e layer.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	key, at := dropKey{e.Action, e.Rule, e.Source.Addr(), e.Protocol, 0}, e.Time.Truncate(time.Millisecond)
	if e.Protocol.HasPorts() {
		key.port = e.Destination.Port()
	}
	d := r.entries[key]
	if d == nil {
		d = &state.Drop{Action: e.Action, Rule: r.names[e.Rule], Source: key.source, Protocol: e.Protocol, Port: key.port, First: at}
		r.entries[key] = d
	}
	if d.Packets++; at.After(d.Last) {
		d.Last = at
	}
	if len(r.entries) > r.trimAt {
		r.trim()
	}
}

// trim forgets the entries of each kind that have been silent longest, and returns the rest, latest first.
func (r *dropRecord) trim() []*state.Drop {
	type kind struct {
		action  policy.Action
		regular bool
	}
	type entry struct {
		dropKey
		*state.Drop
	}
	all := make([]entry, 0, len(r.entries))
	for key, d := range r.entries {
		all = append(all, entry{key, d})
	}
	slices.SortFunc(all, func(a, b entry) int {
		return cmp.Or(b.Last.Compare(a.Last), a.source.Compare(b.source), cmp.Compare(a.port, b.port))
	})
	var kept []*state.Drop
	counts := map[kind]int{}
	for _, e := range all {
		k := kind{e.action, e.Last.Sub(e.First) >= regularAfter}
		if counts[k]++; counts[k] > dropsOfAKind {
			delete(r.entries, e.dropKey)
		} else {
			kept = append(kept, e.Drop)
		}
	}
	r.trimAt = len(kept) + dropsOfAKind/2
	return kept
}

func (r *dropRecord) list() (drops []state.Drop) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range r.trim() {
		if d.Rule != "" {
			drops = append(drops, *d)
		}
	}
	return drops
}

// recordDrops follows the kernel's events until ctx ends, beside the loop.
func (d *daemon) recordDrops(ctx context.Context) error {
	events, err := d.guard.Events(ctx)
	if err != nil {
		return err
	}
	// due is nil while there is nothing to save.
	var due <-chan time.Time
	save := func() {
		if due = nil; d.published.Load().guards() {
			if err := d.dir.SaveDrops(d.drops.list()); err != nil {
				d.Logger.Warn("the record of drops is not saved", "error", err)
			}
		}
	}
	for delay := firstDropsSave; ; {
		select {
		case <-due:
			save()
			delay = min(2*delay, lastDropsSave)
		case event, open := <-events:
			if !open {
				if due != nil {
					save()
				}
				return errors.New("neither layer reports packets")
			}
			if d.drops.add(event); due == nil {
				due = time.After(delay)
			}
		}
	}
}
