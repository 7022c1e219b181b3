package policy

import (
	"cmp"
	"slices"

	"portguard/internal/wording"
)

// adviseOnShadows warns of each port that one of the file's rules takes from a later rule.
func (f *Findings) adviseOnShadows(zones *resolver, ru *RuleSpec, earlier, later []*RuleSpec) {
	left := ru.Ports
	for _, other := range earlier {
		if other.appliesWherever(ru) {
			left = left.Without(other.Ports)
		}
	}
	for _, other := range later {
		// A rule with a scope above a wider one is how an exception is written.
		if taken := left.Intersect(ru.portsBeside(other.NamedAlone)).Intersect(other.Ports); len(taken) > 0 && !ru.excludes(other) && ru.covers(other.Scope) {
			f.warnOfTaking(zones, ru, other, taken)
			if other.appliesWherever(ru) {
				left = left.Without(taken)
			}
		}
	}
}

// warnOfTaking says what it changes that winner decides ports which loser names too, unless that is nothing.
func (f *Findings) warnOfTaking(zones *resolver, winner, loser *RuleSpec, ports PortSet) {
	if len(ports) == 0 || !f.WantsWarnings() {
		return
	}
	gained, lost := zones.beyond(winner, loser), zones.beyond(loser, winner)
	if gained == "" && lost == "" {
		return
	}
	whose, where := "later", ""
	if loser.Profile != "" {
		whose = "profile's"
	}
	if winner.OnNodes != nil {
		where = " on the nodes that it selects"
	}
	f.Warnf(winner.At, "the rule %q takes %s from the %s rule %q%s; access gained: %s; access lost: %s",
		winner.Name, ports, whose, loser.Name, where, cmp.Or(gained, "none"), cmp.Or(lost, "none"))
}

// beyond names whom a lets in and b does not, as far as the file tells, or returns "".
func (r *resolver) beyond(a, b *RuleSpec) string {
	switch {
	case b.Public || b.Mode == Audit:
		return ""
	case a.Public:
		return "everyone else"
	case a.Mode == Audit:
		return "everyone else, since the rule only audits"
	}
	var names []string
	others := r.allowed(b).parts
	for _, p := range r.allowed(a).parts {
		if name := p.beyond(others, a); name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return wording.Enumerate(names, "and")
}

// beyond names the part, which is one of ru's, unless the others cover it.
func (p part) beyond(others []part, ru *RuleSpec) string {
	rest := p.Members
	for _, other := range others {
		if other.Name == p.Name {
			return ""
		}
		if len(other.Via) == 0 || len(p.Via) > 0 && len(patternsWithin(p.Via, other.Via)) == len(p.Via) {
			rest = rest.Without(other.Members)
		}
	}
	name := p.Zone
	if name == "" {
		name = wording.Enumerate(ru.addressesAsWritten(), "and")
	}
	switch {
	case p.Name == PrivateRangesSet:
		return "the machines' private ranges"
	case p.fromAPI || rest.Equal(p.Members):
		return name
	case rest.IsEmpty():
		return ""
	}
	return "part of " + name
}

func (ru *RuleSpec) addressesAsWritten() []string {
	return slices.DeleteFunc(slices.Clone(ru.Allow), func(entry string) bool {
		return slices.ContainsFunc(ru.Zones, func(zone ZoneRef) bool { return zone.Name == entry })
	})
}
