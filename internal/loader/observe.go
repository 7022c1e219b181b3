package loader

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Counts returns each rule's packets over both layers.
func (g *Guard) Counts() (map[policy.RuleID]layer.Count, error) {
	sums := map[policy.RuleID]layer.Count{}
	return sums, g.eachLayer(func(l layer.Layer) error {
		counts, err := l.Counts()
		for id, count := range counts {
			sums[id] = layer.Count{Dropped: sums[id].Dropped + count.Dropped, Audited: sums[id].Audited + count.Audited}
		}
		return err
	})
}

// AuditedSources returns the audited sources of both layers, by rule and source.
func (g *Guard) AuditedSources() ([]layer.AuditedSource, error) {
	var all []layer.AuditedSource
	err := g.eachLayer(func(l layer.Layer) error {
		sources, err := l.AuditedSources()
		all = append(all, sources...)
		return err
	})
	slices.SortFunc(all, func(a, b layer.AuditedSource) int {
		return cmp.Or(cmp.Compare(a.Rule, b.Rule), a.Source.Compare(b.Source), a.First.Compare(b.First))
	})
	merged := all[:0]
	for _, next := range all {
		n := len(merged)
		if n == 0 || merged[n-1].Rule != next.Rule || merged[n-1].Source != next.Source {
			merged = append(merged, next)
			continue
		}
		merged[n-1].Packets += next.Packets
		if next.Last.After(merged[n-1].Last) {
			merged[n-1].Last = next.Last
		}
	}
	return merged, err
}

// Events follows both layers until ctx ends, and then closes the channel.
func (g *Guard) Events(ctx context.Context) (<-chan layer.Event, error) {
	ctx, stop := context.WithCancel(ctx)
	merged := make(chan layer.Event)
	var followers sync.WaitGroup
	err := g.eachLayer(func(l layer.Layer) error {
		events, err := l.Events(ctx)
		if err != nil {
			return err
		}
		followers.Go(func() {
			for event := range events {
				select {
				case merged <- event:
				case <-ctx.Done():
				}
			}
		})
		return nil
	})
	if err != nil {
		stop()
		return nil, err
	}
	go func() {
		defer close(merged)
		defer stop()
		followers.Wait()
	}()
	return merged, nil
}
