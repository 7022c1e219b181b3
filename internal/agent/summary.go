package agent

import (
	"context"
	"log/slog"
	"maps"
	"slices"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// logSummaries logs one line for each interval in which packets were dropped or audited.
func (d *daemon) logSummaries(ctx context.Context) error {
	if d.SummaryInterval <= 0 {
		return nil
	}
	var before map[policy.RuleID]layer.Count
	return every(ctx, d.SummaryInterval, func() error {
		counts, err := d.guard.Counts()
		if enforced := d.published.Load().enforced; err == nil && enforced != nil && before != nil {
			if attrs := summarize(enforced.Ruleset.RuleNames(), before, counts); attrs != nil {
				d.Logger.Info("packets", append([]any{"in", d.SummaryInterval}, attrs...)...)
			}
		}
		before = counts
		return err
	})
}

// summarize returns the log attributes for what each rule counted between two readings, or nil if none did.
func summarize(names map[policy.RuleID]string, before, after map[policy.RuleID]layer.Count) []any {
	var dropped, audited []any
	for _, name := range slices.Sorted(maps.Values(names)) {
		id := policy.IDOf(name)
		if after[id].Dropped > before[id].Dropped {
			dropped = append(dropped, name, after[id].Dropped-before[id].Dropped)
		}
		if after[id].Audited > before[id].Audited {
			audited = append(audited, name, after[id].Audited-before[id].Audited)
		}
	}
	if dropped == nil && audited == nil {
		return nil
	}
	return []any{slog.Group("dropped", dropped...), slog.Group("audited", audited...)}
}
