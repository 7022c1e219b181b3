package policy

import (
	"crypto/sha256"
	"net/netip"
	"slices"
	"sort"
	"sync"

	"portguard/internal/addrset"
)

// part is a portion of a zone that changes on its own, and becomes one IPSet.
type part struct {
	IPSet
	// fromAPI is set if Kubernetes supplies the members.
	fromAPI bool
}

// resolution is what a zone's name stands for.
type resolution struct {
	parts []part
	// missing names the zones that this one needs and that are not known.
	missing []string
}

func (r resolution) plus(other resolution) resolution {
	sum := resolution{slices.Clone(r.parts), slices.Clone(r.missing)}
	for _, p := range other.parts {
		if !slices.ContainsFunc(sum.parts, func(have part) bool { return have.Name == p.Name }) {
			sum.parts = append(sum.parts, p)
		}
	}
	for _, name := range other.missing {
		if !slices.Contains(sum.missing, name) {
			sum.missing = append(sum.missing, name)
		}
	}
	return sum
}

func missing(zone string) resolution { return resolution{missing: []string{zone}} }

// resolver works out the zones of one policy under one set of facts.
type resolver struct {
	policy   *Policy
	facts    Facts
	resolved map[string]resolution
	// listed holds the API's members of each well-known zone. Many rules ask, and there may be tens of thousands.
	listed map[string]addrset.Set
	// podRanges and podAddresses make up the listed pods.
	podRanges, podAddresses addrset.Set
}

func newResolver(p *Policy, facts Facts) *resolver {
	r := &resolver{policy: p, facts: facts.For(p), resolved: map[string]resolution{}, listed: map[string]addrset.Set{}}
	for name, prefixes := range r.facts.Zones {
		r.listed[name] = setOfFacts(prefixes)
	}
	r.podRanges, r.podAddresses = r.listed[ZonePods], setOfFacts(r.facts.PodAddresses)
	r.listed[ZonePods] = r.podRanges.Union(r.podAddresses)
	return r
}

// zone returns the file's definition, or else an empty or built-in one.
func (r *resolver) zone(name string) *ZoneSpec {
	if z := r.policy.Zones[name]; z != nil {
		return z
	}
	return &ZoneSpec{Name: name, Members: loadBalancerZones[name]}
}

// given reports whether the file or the API gives the zone, so that it takes no default.
func (r *resolver) given(name string) bool {
	return r.zone(name).Listed || len(r.facts.Zones[name]) > 0 || name == ZonePods && r.facts.PodsListed
}

// allowed returns everyone whom a rule lets in.
func (r *resolver) allowed(ru *RuleSpec) resolution {
	if ru.NeedsListedMembers {
		return r.withJoiningMachines(r.named(ru))
	}
	return r.named(ru)
}

// named returns those in a rule's allow list.
func (r *resolver) named(ru *RuleSpec) resolution {
	var all resolution
	for _, ref := range ru.Zones {
		all = all.plus(r.resolve(ref.Name))
	}
	if !ru.Inline.IsEmpty() {
		all.parts = append(all.parts, part{IPSet: IPSet{Name: "rule:" + ru.Name, Members: ru.Inline}})
	}
	return all
}

func (r *resolver) resolve(name string) resolution {
	if _, done := r.resolved[name]; !done {
		r.resolved[name] = r.own(name).plus(r.narrow(r.included(name), r.zone(name)))
	}
	return r.resolved[name]
}

// own returns the members that the file and the API give the zone itself.
func (r *resolver) own(name string) resolution {
	z := r.zone(name)
	var own resolution
	if !z.Members.IsEmpty() {
		own.parts = []part{{IPSet: IPSet{Name: name, Zone: name, Members: z.Members, Via: z.Via}}}
	}
	if len(z.Feeds) > 0 {
		own = own.plus(r.fetched(z))
	}
	own = own.plus(r.nested(z))
	if z.FromPods != nil {
		own = own.plus(r.pickedPods(z))
	}
	apiFills := r.policy.Kubernetes && name != ZoneCluster && slices.Contains(WellKnownZones, name)
	if !apiFills && z.FromNodes == "" {
		return own
	}
	var prefixes []netip.Prefix
	known := true
	if z.FromNodes != "" {
		prefixes, known = r.facts.FromNodes[z.FromNodes]
	}
	members := setOfFacts(prefixes)
	if apiFills {
		members, known = members.Union(r.listed[name]), known && r.hasListed(name)
	}
	if !known {
		own.missing = []string{name}
	}
	members = members.Without(z.Except)
	own.parts = append(own.parts, part{IPSet{Name: name + "/kubernetes", Zone: name, Members: members, Via: z.Via}, true})
	return own
}

// pickedPods returns the pods that the zone picks, and their nodes, behind whose addresses they may arrive.
func (r *resolver) pickedPods(z *ZoneSpec) resolution {
	pods, podsKnown := r.facts.FromPods[z.FromPods.String()]
	hosts, hostsKnown := r.facts.PodHosts[z.FromPods.String()]
	members := setOfFacts(slices.Concat(pods, hosts)).Without(z.Except)
	picked := resolution{parts: []part{{IPSet{Name: z.Name + "/picked-pods", Zone: z.Name, Members: members, Via: z.Via}, true}}}
	if !podsKnown || !hostsKnown {
		picked.missing = []string{z.Name}
	}
	return picked
}

// hasListed reports whether the API has given a complete answer for a well-known zone.
func (r *resolver) hasListed(name string) bool {
	_, listed := r.facts.Zones[name]
	return listed
}

// included returns what a well-known zone takes from other zones: those that it contains, or its default.
func (r *resolver) included(name string) resolution {
	var all resolution
	switch name {
	case ZoneCluster:
		for _, inner := range WellKnownZones[1:] {
			all = all.plus(r.own(inner)) // a default would only repeat what the cluster holds
			if (inner == ZoneNodes || inner == ZonePods) && r.lacksDefault(inner) {
				all = all.plus(missing(inner))
			}
		}
	case ZoneNodes:
		if r.policy.Kubernetes {
			all = r.own(ZoneControlPlane)
		}
		all = all.plus(r.defaultToCluster(name))
	case ZonePods:
		all = r.defaultToCluster(name)
	case ZoneControlPlane:
		if !r.given(name) {
			all = r.resolve(ZoneNodes)
		}
	}
	return all
}

// lacksDefault reports whether nodes or pods needs the file's cluster entries, and there are none.
func (r *resolver) lacksDefault(name string) bool {
	knownEmpty := name == ZoneNodes && r.hasListed(name)
	return !r.given(name) && !r.zone(ZoneCluster).Listed && !knownEmpty
}

func (r *resolver) defaultToCluster(name string) resolution {
	switch {
	case r.given(name):
		return resolution{}
	case r.lacksDefault(name):
		return missing(name)
	}
	return r.own(ZoneCluster)
}

// narrow applies a zone's via and except to the parts that it takes from other zones.
func (r *resolver) narrow(inner resolution, outer *ZoneSpec) resolution {
	if len(outer.Via) == 0 && outer.Except.IsEmpty() {
		return inner
	}
	narrowed := resolution{missing: inner.missing}
	for _, p := range inner.parts {
		var anywhere bool
		if p.Via, anywhere = commonVia(p.Via, outer.Via); !anywhere {
			continue
		}
		p.Name = outer.Name + "/" + p.Name
		p.Members = r.policy.derived.get("set "+p.Name, []addrset.Set{p.Members, outer.Except}, func() addrset.Set {
			return p.Members.Without(outer.Except)
		})
		narrowed.parts = append(narrowed.parts, p)
	}
	return narrowed
}

// commonVia returns the interfaces that both lists name, and whether there are any.
func commonVia(a, b []string) ([]string, bool) {
	if len(a) == 0 || len(b) == 0 {
		return slices.Concat(a, b), true
	}
	common := slices.Concat(patternsWithin(a, b), patternsWithin(b, a))
	slices.Sort(common)
	return slices.Compact(common), len(common) > 0
}

// patternsWithin returns the patterns that match no more than one of the wider ones does.
func patternsWithin(patterns, wider []string) []string {
	return slices.DeleteFunc(slices.Clone(patterns), func(pattern string) bool {
		return !MatchesVia(wider, pattern)
	})
}

// members returns a zone's addresses from every origin.
func (r *resolver) members(name string) addrset.Set {
	var sets []addrset.Set
	for _, p := range r.resolve(name).parts {
		sets = append(sets, p.Members)
	}
	// Smallest first, so that a large part is merged once.
	slices.SortStableFunc(sets, func(a, b addrset.Set) int { return a.Len() - b.Len() })
	return r.policy.derived.get("zone "+name, sets, func() (all addrset.Set) {
		for _, set := range sets {
			all = all.Union(set)
		}
		return all
	})
}

// setOfFacts skips invalid prefixes, which a damaged state file could hold.
func setOfFacts(prefixes []netip.Prefix) addrset.Set {
	var b addrset.Builder
	// Facts are sorted, so this is the number of IPv4 entries.
	v4 := sort.Search(len(prefixes), func(i int) bool { return prefixes[i].Addr().Is6() })
	b.Grow(addrset.IPv4, v4)
	b.Grow(addrset.IPv6, len(prefixes)-v4)
	for _, prefix := range prefixes {
		if prefix.IsValid() {
			b.AddPrefix(prefix)
		}
	}
	return b.Set()
}

// derivedSets remembers the last set computed under each name, so that compiling
// with new facts does not copy a large zone that they do not touch.
type derivedSets struct{ last sync.Map }

type derivedSet struct {
	inputs [][sha256.Size]byte
	set    addrset.Set
}

func (d *derivedSets) get(name string, inputs []addrset.Set, compute func() addrset.Set) addrset.Set {
	digests := make([][sha256.Size]byte, len(inputs))
	for i, input := range inputs {
		digests[i] = input.Digest()
	}
	stored, _ := d.last.Load(name)
	if last, ok := stored.(derivedSet); ok && slices.Equal(last.inputs, digests) {
		return last.set
	}
	set := compute()
	d.last.Store(name, derivedSet{digests, set})
	return set
}
