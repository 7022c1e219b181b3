package plan

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// State is how a policy treats a port.
type State string

// The states.
const (
	Open     State = "open"
	Audited  State = "audit"
	Enforced State = "enforce"
)

// Access is how a policy treats some ports, and by which rule.
type Access struct {
	State State    `json:"state"`
	Rule  string   `json:"rule"`
	Allow []string `json:"allow"`
}

// Change is a group of ports that two policies treat differently.
type Change struct {
	Ports  []string `json:"ports"`
	Before Access   `json:"before"`
	After  Access   `json:"after"`
	// Gained and Lost compare who is allowed. They are empty if either state is Open.
	Gained []Sources `json:"gained"`
	Lost   []Sources `json:"lost"`
}

// Sources is some addresses, on some interfaces.
type Sources struct {
	// Via holds the interfaces, as a zone's `via` does; empty means all.
	Via      []string       `json:"via"`
	Prefixes []netip.Prefix `json:"prefixes"`
}

// Changes compares two policies port by port, so that renaming or reordering rules and zones is no change.
func Changes(before, after *policy.Ruleset) []Change {
	type pair struct{ before, after *policy.Rule }
	var order []pair
	ports := map[pair][]policy.PortRange{}
	for _, part := range allPorts(before, after) {
		rules := pair{guarding(before, part), guarding(after, part)}
		ranges := ports[rules]
		if len(ranges) == 0 {
			order = append(order, rules)
		}
		if n := len(ranges) - 1; n >= 0 && ranges[n].Protocol == part.Protocol && ranges[n].Last+1 == part.First {
			ranges[n].Last = part.Last
		} else {
			ports[rules] = append(ranges, part)
		}
	}
	changes := []Change{}
	for _, rules := range order {
		change := Change{Before: accessOf(rules.before), After: accessOf(rules.after), Gained: []Sources{}, Lost: []Sources{}}
		if rules.before != nil && rules.after != nil {
			old, next := allowedBy(before, rules.before), allowedBy(after, rules.after)
			change.Gained, change.Lost = onlyIn(next, old), onlyIn(old, next)
		}
		if change.Before.State == change.After.State && len(change.Gained)+len(change.Lost) == 0 {
			continue
		}
		for _, part := range ports[rules] {
			change.Ports = append(change.Ports, part.String())
		}
		changes = append(changes, change)
	}
	return changes
}

// Settings describes the changes that bear on no port in particular.
func Settings(before, after *policy.Ruleset) []string {
	settings := []string{}
	if before.Mode == policy.Disabled || after.Mode == policy.Disabled {
		return settings
	}
	interfaces := func(rs *policy.Ruleset) string { return cmp.Or(strings.Join(rs.Interfaces, ", "), "the default") }
	for _, s := range [][3]string{
		{"fastPath", string(before.FastPath), string(after.FastPath)},
		{"fallback", string(before.Fallback), string(after.Fallback)},
		{"interfaces", interfaces(before), interfaces(after)},
	} {
		if s[1] != s[2] {
			settings = append(settings, fmt.Sprintf("%s: %s -> %s", s[0], s[1], s[2]))
		}
	}
	return settings
}

// allPorts covers every port of every protocol, in runs that neither policy divides.
func allPorts(before, after *policy.Ruleset) []policy.PortRange {
	var parts []policy.PortRange
	for number := range math.MaxUint8 + 1 {
		whole := policy.PortRange{Protocol: policy.Protocol(number)}
		if whole.Protocol.HasPorts() {
			whole.Last = math.MaxUint16
		}
		parts = append(parts, SplitByRule(whole, before, after)...)
	}
	return parts
}

// SplitByRule cuts a range wherever a rule's ports start or end in any of the Rulesets, which may be nil.
func SplitByRule(ports policy.PortRange, rulesets ...*policy.Ruleset) []policy.PortRange {
	var starts []uint16
	for _, rs := range rulesets {
		if rs == nil {
			continue
		}
		for _, rule := range rs.Rules {
			for _, named := range rule.Ports {
				if named.Protocol == ports.Protocol {
					starts = append(starts, named.First, named.Last+1) // After 65535 comes 0, which cuts nothing.
				}
			}
		}
	}
	slices.Sort(starts)
	var parts []policy.PortRange
	for _, start := range starts {
		if ports.First < start && start <= ports.Last {
			parts = append(parts, policy.PortRange{Protocol: ports.Protocol, First: ports.First, Last: start - 1})
			ports.First = start
		}
	}
	return append(parts, ports)
}

func guarding(rs *policy.Ruleset, ports policy.PortRange) *policy.Rule {
	if rule := rs.RuleFor(ports.Protocol, ports.First); rs.Mode != policy.Disabled && rule != nil && rule.Guards() {
		return rule
	}
	return nil
}

func accessOf(rule *policy.Rule) Access {
	if rule == nil {
		return Access{State: Open, Allow: []string{}}
	}
	access := Access{State: Audited, Rule: rule.Name, Allow: append([]string{}, rule.Allow...)}
	if rule.Enforces() {
		access.State = Enforced
	}
	return access
}

// allowed maps an interface pattern to the addresses that a rule allows under it. "*" is every interface.
type allowed map[string]addrset.Set

func allowedBy(rs *policy.Ruleset, rule *policy.Rule) allowed {
	a := allowed{}
	for _, i := range rule.IPSets {
		patterns := rs.IPSets[i].Via
		if len(patterns) == 0 {
			patterns = []string{"*"}
		}
		for _, pattern := range patterns {
			a[pattern] = a[pattern].Union(rs.IPSets[i].Members)
		}
	}
	return a
}

// onlyIn returns what a allows under each of its patterns and b does not allow under all of that pattern.
func onlyIn(a, b allowed) []Sources {
	only := []Sources{}
	for _, pattern := range slices.Sorted(maps.Keys(a)) {
		members := a[pattern]
		for other, others := range b {
			if wider := (policy.IPSet{Via: []string{other}}); wider.CountsOn(pattern) {
				members = members.Without(others)
			}
		}
		if members.IsEmpty() {
			continue
		}
		sources := Sources{Via: []string{}, Prefixes: slices.Collect(members.Prefixes())}
		if pattern != "*" {
			sources.Via = []string{pattern}
		}
		only = append(only, sources)
	}
	return only
}
