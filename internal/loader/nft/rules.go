package nft

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

const fastPathChain = "audited_by_fast_path"

// addRules adds each rule's counters, and a chain for each that guards anything.
func (l *layout) addRules(in inputs) {
	rs := in.ruleset
	admit := make([][]rule, len(rs.IPSets))
	admitting := func(sources []int) (rules []rule) {
		for _, i := range sources {
			if admit[i] == nil {
				admit[i] = l.addIPSet(rs.IPSets[i])
			}
			rules = append(rules, admit[i]...)
		}
		return rules
	}
	if len(in.fastPathAudits) > 0 {
		counted := l.chain(fastPathChain)
		for _, match := range in.fastPathAudits {
			counted.add("", match, accept())
		}
	}
	var enforced [][]int
	for _, r := range rs.Rules {
		l.counters = append(l.counters, ruleItem(droppedCounter, r.Name), ruleItem(auditedCounter, r.Name))
		for _, f := range families {
			first, last := auditedSets(r.Name, f)
			l.kept[first.name], l.kept[last.name] = true, true
		}
		switch {
		case r.Enforces():
			l.addEnforcing(r.Name, admitting(r.IPSets))
			enforced = append(enforced, r.IPSets)
		case r.Guards():
			l.addAuditing(r.Name, admitting(r.IPSets))
		}
	}
	l.counters = append(l.counters, ruleItem(droppedCounter, policy.HiddenPorts))
	if len(enforced) > 0 {
		shared, others := reachingAll(rs.IPSets, enforced)
		rules := admitting(shared)
		for _, source := range others {
			rules = append(rules, l.addIPSet(source)...)
		}
		l.addEnforcing(policy.HiddenPorts, rules)
	}
}

func (l *layout) addRuleChain(name string, admit []rule) *chain {
	c := l.chain(ruleItem(ruleChain, name))
	c.rules = admit
	c.add("", jump(exemptChain))
	return c
}

func (l *layout) addEnforcing(name string, admit []rule) {
	c := l.addRuleChain(name, admit)
	c.add("", report(policy.Drop, policy.IDOf(name)))
	c.add(name, count(ruleItem(droppedCounter, name)), drop())
}

// addAuditing gives each record a rule of its own, since a full set or a spent limit ends a rule.
func (l *layout) addAuditing(name string, admit []rule) {
	c := l.addRuleChain(name, admit)
	if l.named[fastPathChain] {
		c.add("", jump(fastPathChain))
	}
	for _, f := range families {
		first, last := auditedSets(name, f)
		c.add("", recordSource(f, l.use(first), l.use(last)))
	}
	c.add("", report(policy.Audited, policy.IDOf(name)))
	c.add(name, count(ruleItem(auditedCounter, name)), accept())
}

// addIPSet adds a source's sets, and returns the rules that accept its members.
func (l *layout) addIPSet(source policy.IPSet) []rule {
	var admit chain
	for _, f := range families {
		if len(source.Members.Spans(f.Family)) > 0 {
			members := l.addMembers(source, f)
			for _, via := range arrivesVia(source.Via) {
				admit.add(source.Name, via, members)
			}
		}
	}
	return admit.rules
}

// addMembers returns the code that accepts a packet from one of the source's members.
func (l *layout) addMembers(source policy.IPSet, f family) code {
	label := "from" + f.suffix + "_" + identifier(source.Name)
	key := zoneKey{label, source.Members.Digest()}
	zone := l.earlierZones[key]
	if zone == nil {
		zone = cutZone(label, f, source.Members.Spans(f.Family))
	}
	l.zones[key] = zone
	if len(zone) == 1 {
		return l.admit(f, zone[0])
	}
	unique := sha256.Sum256([]byte(source.Name))
	search := fmt.Sprintf("%s_%x", label, unique[:8])
	l.addShardSearch(search, f, zone)
	return join(f.matches(), jump(search))
}

// reachingAll finds who is admitted by every one of the rules, each given as its indexes in sources.
// That is the sources that all rules share, and others that it makes from where the rest overlap.
func reachingAll(sources []policy.IPSet, rules [][]int) (shared []int, others []policy.IPSet) {
	for _, i := range rules[0] {
		if !slices.ContainsFunc(rules, func(r []int) bool { return !slices.Contains(r, i) }) {
			shared = append(shared, i)
		}
	}
	admittedOn := func(iface string) addrset.Set {
		unions := make([][]addrset.Set, len(rules))
		for r, allowed := range rules {
			for _, i := range allowed {
				if !slices.Contains(shared, i) && sources[i].CountsOn(iface) {
					unions[r] = append(unions[r], sources[i].Members)
				}
			}
		}
		return overlap(unions)
	}
	everywhere := admittedOn("*")
	others = []policy.IPSet{{Name: "every rule", Members: everywhere}}
	// Patterns are nested or disjoint, so the narrowest that fits an interface decides what counts on it.
	var patterns []string
	for _, source := range sources {
		patterns = append(patterns, source.Via...)
	}
	slices.Sort(patterns)
	for _, pattern := range slices.Compact(patterns) {
		members := admittedOn(pattern).Without(everywhere)
		others = append(others, policy.IPSet{Name: "every rule via " + pattern, Members: members, Via: []string{pattern}})
	}
	return shared, others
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
