package fastpath

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// readCounters returns each slot of the counts map, summed over the CPUs.
func readCounters(counts *ebpf.Map) ([]bpfCount, error) {
	slots, cpus := int(counts.MaxEntries()), ebpf.MustPossibleCPU()
	parts := make([]bpfCount, slots*cpus)
	_, err := counts.BatchLookup(new(ebpf.MapBatchCursor), make([]uint32, slots), parts, nil)
	if err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil, fmt.Errorf("read the counters: %w", err)
	}
	sums := make([]bpfCount, slots)
	for i, part := range parts {
		sum := &sums[i/cpus]
		sum.Rule, sum.Dropped, sum.Audited = part.Rule, sum.Dropped+part.Dropped, sum.Audited+part.Audited
	}
	return sums, nil
}

// resetCounter gives a slot to a rule, or frees it if id is zero.
func resetCounter(counts *ebpf.Map, slot int, id policy.RuleID) error {
	return counts.Put(uint32(slot), slices.Repeat([]bpfCount{{Rule: uint64(id)}}, ebpf.MustPossibleCPU()))
}

// assignCounters returns each rule's slot. A rule that had one keeps it, and its counts.
func assignCounters(counts *ebpf.Map, rs *policy.Ruleset) (map[policy.RuleID]uint32, error) {
	held, err := readCounters(counts)
	if err != nil {
		return nil, err
	}
	slots := map[policy.RuleID]uint32{}
	for id, name := range rs.RuleNames() {
		slot := slices.IndexFunc(held, func(c bpfCount) bool { return c.Rule == uint64(id) })
		if slot < 0 {
			if slot = slices.IndexFunc(held, func(c bpfCount) bool { return c.Rule == 0 }); slot < 0 {
				return nil, fmt.Errorf("no counter is free for the rule %q; `portguard restore` frees those of failed changes", name)
			}
			held[slot].Rule = uint64(id)
			if err := resetCounter(counts, slot, id); err != nil {
				return nil, fmt.Errorf("make a counter for the rule %q: %w", name, err)
			}
		}
		slots[id] = uint32(slot)
	}
	return slots, nil
}

// eachCounter visits the slots that are in use, and none if the map is not pinned.
func (p *Path) eachCounter(visit func(counts *ebpf.Map, slot int, count bpfCount) error) error {
	counts, err := p.persistentMap(bpfMapCounts)
	if counts == nil {
		return err
	}
	defer counts.Close()
	held, err := readCounters(counts)
	for slot, count := range held {
		if count.Rule != 0 {
			err = errors.Join(err, visit(counts, slot, count))
		}
	}
	return err
}

// Counts implements layer.Layer.
func (p *Path) Counts() (map[policy.RuleID]layer.Count, error) {
	byRule := map[policy.RuleID]layer.Count{}
	return byRule, p.eachCounter(func(_ *ebpf.Map, _ int, count bpfCount) error {
		byRule[policy.RuleID(count.Rule)] = layer.Count{Dropped: count.Dropped, Audited: count.Audited}
		return nil
	})
}

// freeCounters frees the slots of the rules that rs does not have.
func (p *Path) freeCounters(rs *policy.Ruleset) error {
	names := rs.RuleNames()
	return p.eachCounter(func(counts *ebpf.Map, slot int, count bpfCount) error {
		if _, kept := names[policy.RuleID(count.Rule)]; kept {
			return nil
		}
		return resetCounter(counts, slot, 0)
	})
}
