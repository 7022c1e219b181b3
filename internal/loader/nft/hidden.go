package nft

import (
	"cmp"
	"fmt"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// admitToEveryRule returns the rules that accept who may hide its ports: a source that every enforced rule admits.
// Each of those is given as indexes of in.ipSets.
func (l *layout) admitToEveryRule(in inputs, enforced [][]int) (rules []rule) {
	shared := slices.DeleteFunc(slices.Clone(enforced[0]), func(i int) bool {
		return slices.ContainsFunc(enforced, func(allowed []int) bool { return !slices.Contains(allowed, i) })
	})
	for _, i := range shared {
		rules = append(rules, rule{code: l.admit(in, in.ipSets[i], len(in.ipSets[i].Via) == 0, admitted)})
	}
	// For a forged source only the IP sets with `via` count.
	for _, forgeable := range []bool{true, false} {
		counts := func(i int) bool { return !slices.Contains(shared, i) && (forgeable || len(in.ipSets[i].Via) > 0) }
		for _, s := range overlaps(in.ipSets, enforced, counts) {
			s.Name = fmt.Sprint("every rule ", len(rules))
			rules = append(rules, rule{code: l.admit(in, s, forgeable, admitted)})
		}
	}
	return rules
}

// overlaps returns who is admitted, and where, by every one of the rules through the IP sets that count.
func overlaps(ipSets []policy.IPSet, rules [][]int, counts func(int) bool) []policy.IPSet {
	// Patterns are nested or disjoint, so the narrowest that fits an interface decides what counts on it.
	patterns := []string{"*"}
	for _, s := range ipSets {
		patterns = append(patterns, s.Via...)
	}
	slices.Sort(patterns[1:])
	var found []policy.IPSet
	// Patterns on which the same IP sets count have the same answer.
	places := map[string]int{}
	for _, pattern := range slices.Compact(patterns) {
		counting := make([]byte, len(ipSets))
		for i := range ipSets {
			if counts(i) && ipSets[i].CountsOn(pattern) {
				counting[i] = 1
			}
		}
		place, known := places[string(counting)]
		if !known {
			place, places[string(counting)] = len(found), len(found)
			unions := make([][]addrset.Set, len(rules))
			for r, allowed := range rules {
				for _, i := range allowed {
					if counting[i] == 1 {
						unions[r] = append(unions[r], ipSets[i].Members)
					}
				}
			}
			if found = append(found, policy.IPSet{Members: overlap(unions)}); place > 0 {
				found[place].Members = found[place].Members.Without(found[0].Members)
			}
		}
		found[place].Via = append(found[place].Via, pattern)
	}
	return slices.DeleteFunc(found, func(s policy.IPSet) bool { return s.Members.IsEmpty() })
}

// overlap returns what is in every union. It starts with the smallest, so that a large zone is not copied.
func overlap(unions [][]addrset.Set) addrset.Set {
	size := func(union []addrset.Set) (ranges int) {
		for _, members := range union {
			ranges += members.Len()
		}
		return ranges
	}
	slices.SortStableFunc(unions, func(a, b []addrset.Set) int { return cmp.Compare(size(a), size(b)) })
	var common addrset.Set
	for _, members := range unions[0] {
		common = common.Union(members)
	}
	for _, union := range unions[1:] {
		outside := common
		for _, members := range union {
			outside = outside.Without(members)
		}
		common = common.Without(outside)
	}
	return common
}
