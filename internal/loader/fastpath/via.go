package fastpath

import (
	"slices"

	"portguard/internal/host"
	"portguard/internal/policy"
)

func hasZoneVia(rs *policy.Ruleset) bool {
	return slices.ContainsFunc(rs.IPSets, func(s policy.IPSet) bool { return len(s.Via) > 0 })
}

func usesVia(rs *policy.Ruleset) bool {
	return hasZoneVia(rs) || slices.ContainsFunc(rs.Rules, func(r policy.Rule) bool { return len(r.Via) > 0 })
}

// matchVia returns the IP sets and the rules with a scope that have no `via`, or one that fits.
func (s *selection) matchVia(fits func(via []string) bool) bpfViaMatch {
	match := bpfViaMatch{Sets: maskOf(s.rules, func(set *policy.IPSet) bool { return len(set.Via) == 0 || fits(set.Via) })}
	scoped, _ := splitByScope(s.rules)
	for i, rule := range scoped {
		if len(rule.Via) == 0 || fits(rule.Via) {
			match.Rules |= 1 << i
		}
	}
	return match
}

// receptionOn is for a packet that IP receives on that very interface.
func (s *selection) receptionOn(iface *host.Interface) bpfReception {
	var names []string
	if iface.Name != "" {
		names = s.host.ViaNames(iface)
	}
	match := s.matchVia(func(via []string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return policy.MatchesVia(via, name) })
	})
	return bpfReception{Surely: match, Maybe: match}
}

// awaitsInterface reports whether a `via` name fits no interface, so that one may yet be given it.
func (s *selection) awaitsInterface(via []string) bool {
	return slices.ContainsFunc(via, func(pattern string) bool {
		return !slices.ContainsFunc(s.host.Interfaces, func(iface host.Interface) bool { return policy.MatchesVia([]string{pattern}, iface.Name) })
	})
}

// merge takes in another way in which the packet may be received.
func (r *bpfReception) merge(other bpfReception) {
	r.Maybe.Rules |= other.Maybe.Rules
	r.Surely.Rules &= other.Surely.Rules
	for i := range r.Maybe.Sets.Words {
		r.Maybe.Sets.Words[i] |= other.Maybe.Sets.Words[i]
		r.Surely.Sets.Words[i] &= other.Surely.Sets.Words[i]
	}
}

// stackedEntry tells the program about an interface and the devices above it.
func (s *selection) stackedEntry(iface *host.Interface) bpfInterface {
	here := s.receptionOn(iface)
	entry := bpfInterface{Here: here, HereOrAbove: here}
	for _, upper := range s.uppers[iface.Index] {
		above := s.stackedEntry(upper)
		entry.HereOrAbove.merge(above.HereOrAbove)
		// A master takes every packet, and nothing in a frame shows that an ipvlan will take it.
		if upper.Index == iface.Master || upper.Kind == "ipvlan" {
			entry.Here.merge(above.HereOrAbove)
		}
		if upper.Kind == "bridge" || above.BelowBridge && upper.Index == iface.Master {
			entry.BelowBridge = true
		}
	}
	return entry
}
