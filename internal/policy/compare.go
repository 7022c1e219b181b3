package policy

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"portguard/internal/addrset"
)

// PortState is how a policy treats a port.
type PortState string

// The states of a port.
const (
	PortOpen     PortState = "open"
	PortAudited  PortState = "audit"
	PortEnforced PortState = "enforce"
)

// Access is how a policy treats some ports, and by which rule.
type Access struct {
	State PortState `json:"state"`
	Rule  string    `json:"rule"`
	Allow []string  `json:"allow"`
	// Where is the rule's `to` and `via`.
	Where  string `json:"where,omitempty"`
	Rate   string `json:"rate,omitempty"`
	Reject bool   `json:"reject,omitempty"`
}

// Change is a group of ports that two policies treat differently.
type Change struct {
	Ports  []string `json:"ports"`
	Before Access   `json:"before"`
	After  Access   `json:"after"`
	// Gained and Lost compare who is allowed. They are empty if either state is PortOpen.
	Gained []Sources `json:"gained"`
	Lost   []Sources `json:"lost"`
	// OfPods is set if the change is to what pods may send through this node to other nodes.
	OfPods bool `json:"ofPods,omitempty"`
}

// Sources is some addresses, on some interfaces.
type Sources struct {
	// Via holds the interfaces, as a zone's `via` does; empty means all.
	Via      []string       `json:"via"`
	Prefixes []netip.Prefix `json:"prefixes"`
}

// Compare goes port by port, so that renaming or reordering rules and zones is no change.
// A Ruleset that is nil or disabled guards nothing.
func Compare(before, after *Ruleset) []Change {
	changes := append([]Change{}, changesOfBlock(before, after)...)
	for _, o := range overlaps(before, after, func(r *Rule) bool { return r.Guards() || r.Limits() }) {
		if change, differs := changeOf(o, before.setsOf(o.Before), after.setsOf(o.After)); differs {
			changes = append(changes, change)
		}
	}
	changes = append(changes, changesOfAddresses(before, after)...)
	return append(changes, changesForPods(before.podGuard(), after.podGuard())...)
}

// changeOf takes whom the two rules allow.
func changeOf(o Opening, old, next []IPSet) (change Change, differs bool) {
	change = Change{o.Ports.Texts(), accessOf(o.Before), accessOf(o.After), []Sources{}, []Sources{}, o.OfPods}
	if change.Before.State != PortOpen && change.After.State != PortOpen {
		change.Gained, change.Lost = sourcesOf(onlyIn(next, old)), sourcesOf(onlyIn(old, next))
	}
	return change, change.differs()
}

func (c Change) differs() bool {
	return c.Before.State != c.After.State || c.Before.Rate != c.After.Rate || c.Before.Reject != c.After.Reject || len(c.Gained)+len(c.Lost) > 0
}

// AddressesRule names, in a comparison, the destinations that only one of the policies judges.
const AddressesRule = "(addresses)"

// addressesRule stands in a comparison for all that applies at some of Addresses.
func addressesRule(rs, other *Ruleset) *Rule {
	if rs.guardsNothing() {
		return nil
	}
	only := rs.Addresses
	if !other.guardsNothing() {
		only = only.Without(other.Addresses)
	}
	if only.IsEmpty() {
		return nil
	}
	return &Rule{Name: AddressesRule, Mode: rs.Mode, Ports: everyPort, Scope: Scope{To: only}}
}

func changesOfAddresses(before, after *Ruleset) (changes []Change) {
	for _, o := range []Opening{{Ports: everyPort, Before: addressesRule(before, after)}, {Ports: everyPort, After: addressesRule(after, before)}} {
		if change, differs := changeOf(o, nil, nil); differs {
			changes = append(changes, change)
		}
	}
	return changes
}

// Opening is some ports on which one Ruleset lets in someone whom another dropped.
type Opening struct {
	Ports PortSet
	// Before and After decide the ports. After is nil if no rule names them.
	Before, After *Rule
	// OfPods is set if the ports are those of other nodes, and the rules the PodGuard's.
	OfPods bool
}

// Opened returns every port on which after lets in someone whom before drops. It knows no host, so it
// leaves aside the sources that count as forged there.
// A Ruleset that is nil or disabled guards nothing.
func Opened(before, after *Ruleset) []Opening {
	opened := slices.DeleteFunc(overlaps(before, after, func(*Rule) bool { return true }), func(o Opening) bool {
		return len(onlyIn(after.passing(o.After), before.passing(o.Before))) == 0
	})
	if lost := addressesRule(before, after); lost != nil && lost.Enforces() {
		opened = append(opened, Opening{Ports: everyPort, Before: lost})
	}
	return slices.Concat(opened, openedByBlock(before, after), openedToPods(before.podGuard(), after.podGuard()))
}

// overlaps groups all ports by the pair of rules that decide them, in the order of the ports.
// A rule that does not count leaves its ports unnamed.
func overlaps(before, after *Ruleset, counts func(*Rule) bool) []Opening {
	byPair := map[[2]*Rule]PortSet{}
	for _, way := range waysIn(before, after) {
		next := after.portsByRule(way, counts)
		for beforeRule, beforePorts := range before.portsByRule(way, counts) {
			for afterRule, afterPorts := range next {
				if common, pair := beforePorts.Intersect(afterPorts), [2]*Rule{beforeRule, afterRule}; len(common) > 0 {
					byPair[pair] = NewPortSet(byPair[pair], common)
				}
			}
		}
	}
	var all []Opening
	for pair, ports := range byPair {
		all = append(all, Opening{Ports: ports, Before: pair[0], After: pair[1]})
	}
	slices.SortFunc(all, func(a, b Opening) int {
		return cmp.Or(a.Ports[0].compare(b.Ports[0]), cmp.Compare(a.Before.name(), b.Before.name()), cmp.Compare(a.After.name(), b.After.name()))
	})
	return all
}

func (r *Rule) name() string {
	if r == nil {
		return ""
	}
	return r.Name
}

// portsByRule holds for one way in. It has the ports that no rule names under nil.
func (rs *Ruleset) portsByRule(way Packet, counts func(*Rule) bool) map[*Rule]PortSet {
	ports, undecided := map[*Rule]PortSet{nil: everyPort}, everyPort
	for i := range rs.rules() {
		if rule := &rs.Rules[i]; rule.Holds(way) {
			decided := rule.Ports.Intersect(undecided)
			if undecided = undecided.Without(decided); counts(rule) {
				ports[rule], ports[nil] = decided, ports[nil].Without(decided)
			}
		}
	}
	return ports
}

func accessOf(rule *Rule) Access {
	if rule == nil || rule.Public && !rule.Limits() {
		return Access{State: PortOpen, Allow: []string{}}
	}
	access := Access{PortAudited, rule.Name, append([]string{}, rule.Allow...), rule.Where(), rule.Rate.String(), rule.Reject}
	if rule.Public {
		access.State = PortOpen
	} else if rule.Enforces() {
		access.State = PortEnforced
	}
	return access
}

func (rs *Ruleset) setsOf(rule *Rule) []IPSet {
	if rule == nil {
		return nil
	}
	sets := make([]IPSet, len(rule.IPSets))
	for i, index := range rule.IPSets {
		sets[i] = rs.IPSets[index]
	}
	return sets
}

var everyone = addrset.MustParse("0.0.0.0/0", "::/0")

// passing returns everyone whom the rule, which may be nil, does not drop.
func (rs *Ruleset) passing(rule *Rule) []IPSet {
	if rule == nil || !rule.Enforces() {
		return []IPSet{{Members: everyone}}
	}
	return append(rs.setsOf(rule), IPSet{Members: everyone, Via: []string{Loopback}})
}

const everyInterface = "*"

// onlyIn returns, for each interface pattern of sets, the addresses that others do not allow under all of it.
func onlyIn(sets, others []IPSet) map[string]addrset.Set {
	only := map[string]addrset.Set{}
	for _, set := range sets {
		// Most sets do not change, and subtracting a large one is slow.
		if slices.ContainsFunc(others, func(other IPSet) bool {
			return slices.Equal(other.Via, set.Via) && other.Members.Digest() == set.Members.Digest()
		}) {
			continue
		}
		patterns := set.Via
		if len(patterns) == 0 {
			patterns = []string{everyInterface}
		}
		for _, pattern := range patterns {
			members := set.Members
			for _, other := range others {
				if other.CountsOn(pattern) {
					members = members.Without(other.Members)
				}
			}
			if !members.IsEmpty() {
				only[pattern] = only[pattern].Union(members)
			}
		}
	}
	return only
}

func sourcesOf(byPattern map[string]addrset.Set) []Sources {
	all := []Sources{}
	for _, pattern := range slices.Sorted(maps.Keys(byPattern)) {
		sources := Sources{Via: []string{}, Prefixes: slices.Collect(byPattern[pattern].Prefixes())}
		if pattern != everyInterface {
			sources.Via = []string{pattern}
		}
		all = append(all, sources)
	}
	return all
}
