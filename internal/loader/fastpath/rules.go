package fastpath

import (
	"iter"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/policy"
)

// firstPortOf gives the place of each protocol's ports in rule_numbers.
var firstPortOf = map[policy.Protocol]bpfConstant{
	policy.TCP: bpfConstantTCP_PORTS, policy.UDP: bpfConstantUDP_PORTS, policy.SCTP: bpfConstantSCTP_PORTS,
	policy.Ping4: bpfConstantPING4, policy.Ping6: bpfConstantPING6,
}

// placesOf yields the place in rule_numbers of each of a rule's ports.
func placesOf(rule *policy.Rule) iter.Seq[int] {
	return func(yield func(int) bool) {
		for _, ports := range rule.Ports {
			start, listed := firstPortOf[ports.Protocol]
			if !listed {
				start = bpfConstantPORTLESS + bpfConstant(ports.Protocol)
			}
			for port := int(ports.First); port <= int(ports.Last); port++ {
				if !yield(int(start) + port) {
					return
				}
			}
		}
	}
}

// splitByScope keeps the order. The index of a rule with a scope is also its bit in the program's masks.
func splitByScope(rs *policy.Ruleset) (scoped, unscoped []*policy.Rule) {
	for i := range rs.Rules {
		if rule := &rs.Rules[i]; rule.Scoped() {
			scoped = append(scoped, rule)
		} else {
			unscoped = append(unscoped, rule)
		}
	}
	return scoped, unscoped
}

func hasRates(rs *policy.Ruleset) bool {
	return slices.ContainsFunc(rs.Rules, func(r policy.Rule) bool { return r.Limits() })
}

func hasRejects(rs *policy.Ruleset) bool {
	return slices.ContainsFunc(rs.Rules, func(r policy.Rule) bool { return r.Reject })
}

func (t *tables) fillRules(rs *policy.Ruleset, counters map[policy.RuleID]uint32) {
	scoped, unscoped := splitByScope(rs)
	fillArray(t, bpfMapRules, int(bpfConstantRULE_SLOTS), func(rules []bpfRule) {
		put := func(index bpfConstant, rule *policy.Rule) { rules[index] = ruleOf(rule, counters[rule.ID()]) }
		for i, rule := range slices.Concat(scoped, unscoped) {
			put(bpfConstant(i), rule)
			rules[i].IsPublic = !rule.Guards()
		}
		put(bpfConstantBLOCKED_RULE, &policy.Rule{Name: policy.BlockedRule, Mode: rs.Mode, IPSets: rs.Cluster})
		put(bpfConstantBANNED_RULE, &policy.Rule{Name: policy.BannedRule, Mode: rs.Mode, IPSets: rs.Cluster})
		put(bpfConstantHIDDEN_PORTS_RULE, &policy.Rule{Name: policy.HiddenPorts, Mode: policy.Enforce})
	})
	fillArray(t, bpfMapRuleNumbers, int(bpfConstantRULE_NUMBERS), func(numbers []uint8) {
		for i, rule := range unscoped {
			for place := range placesOf(rule) {
				numbers[place] = uint8(len(scoped) + i + 1)
			}
		}
	})
	t.fillScopes(scoped)
}

func ruleOf(rule *policy.Rule, counter uint32) bpfRule {
	r := bpfRule{
		Counter: counter, Enforces: rule.Mode == policy.Enforce, Rejects: rule.Reject, IsDefault: rule.Name == policy.DefaultRule,
		HasRanges: slices.ContainsFunc(rule.Ports, func(ports policy.PortRange) bool { return ports.First < ports.Last }),
	}
	for _, set := range rule.IPSets {
		r.Allowed.add(set)
	}
	if rule.Limits() {
		r.IntervalNs = uint64(rule.Rate.Per / time.Duration(rule.Rate.Count))
		r.BurstNs = r.IntervalNs * uint64(rule.Rate.Count-1)
	}
	return r
}

func (t *tables) fillScopes(scoped []*policy.Rule) {
	places := 2 // One element: an array cannot be empty.
	if len(scoped) > 0 {
		places = int(bpfConstantRULE_NUMBERS)
	}
	fillArray(t, bpfMapScopedRules, places, func(masks []uint32) {
		for i, rule := range scoped {
			for place := range placesOf(rule) {
				masks[place] |= 1 << i
			}
		}
	})

	byPrefix := map[netip.Prefix]uint32{}
	for i, rule := range scoped {
		for prefix := range rule.To.Prefixes() {
			byPrefix[prefix] |= 1 << i
		}
	}
	trie := t.make(bpfMapRulesByTo)
	for prefix, mask := range byPrefix {
		// The trie finds only the longest prefix, which therefore takes in those around it.
		for bits := range prefix.Bits() {
			mask |= byPrefix[netip.PrefixFrom(prefix.Addr(), bits).Masked()]
		}
		if t.err == nil {
			t.err = trie.Put(keyOfPrefix(prefix), mask)
		}
	}
}

// settingsOf switches on only the parts of the program that the Ruleset needs.
func settingsOf(rs *policy.Ruleset) bpfSettings {
	scoped, _ := splitByScope(rs)
	settings := bpfSettings{
		UsesVia: hasZoneVia(rs), UsesScopes: len(scoped) > 0, UsesRates: hasRates(rs), UsesReject: hasRejects(rs),
		HasDefault: rs.Default() != nil, NamesIgmp: rs.NamedAlone.Contains(policy.IGMP, 0),
		NamesDhcp: rs.NamedAlone.Contains(policy.UDP, dhcpClientPort), NamesDhcpv6: rs.NamedAlone.Contains(policy.UDP, dhcpv6ClientPort),
		SetsWithVia: maskOf(rs, func(set *policy.IPSet) bool { return len(set.Via) > 0 }),
	}
	for i, rule := range scoped {
		if rule.To.IsEmpty() {
			settings.RulesWithoutTo |= 1 << i
		}
	}
	if rs.Block != nil {
		settings.Blocked = ruleOf(rs.Block, 0).Allowed
		for _, set := range rs.Block.IPSets {
			settings.HasBlock, settings.BlocksVia = true, settings.BlocksVia || len(rs.IPSets[set].Via) > 0
		}
	}
	return settings
}

const dhcpClientPort, dhcpv6ClientPort = 68, 546
