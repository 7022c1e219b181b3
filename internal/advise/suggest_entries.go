package advise

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"portguard/internal/addrset"
	"portguard/internal/advise/proposal"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// propose prefers a rule's own allow list, which opens nothing else. A profile's rule can only be reached through a zone.
func (r *Suggestion) propose(rs *policy.Ruleset, subnets bool) {
	r.AlsoOpens, r.Entries = []string{}, []proposal.Entry{}
	if r.PortsUnknown() { // An entry under `default` would open every port.
		return
	}
	if r.rule.Profile != "" {
		if r.Zone = zoneFor(rs, r.rule); r.Zone == "" {
			r.NewRule = strings.ReplaceAll(r.Name, "/", "-")
		}
	}
	for i := range rs.Rules {
		if other := &rs.Rules[i]; r.Zone != "" && other.Name != r.Name && other.Guards() && allows(rs, other, r.Zone) {
			r.AlsoOpens = append(r.AlsoOpens, other.Name)
		}
	}
	r.Entries = entriesFor(r.Sources, subnets, viaOf(rs, r.Zone))
	for i, entry := range r.Entries {
		if members, err := config.ParseAddresses(entry.Text); err == nil && members.Intersects(rs.PodGuard.Pods) {
			r.Entries[i].Note = "a pod's address, which will be reused: if the pod belongs here, pick it with `fromPods` instead"
		}
	}
}

// zoneFor picks a zone that already has members if it can: defining `nodes` would take away its default, the cluster.
func zoneFor(rs *policy.Ruleset, rule *policy.Rule) string {
	switch {
	case slices.Contains(rule.Allow, policy.ZoneCluster):
		return policy.ZoneCluster
	case len(rule.IPSets) > 0:
		return rs.IPSets[rule.IPSets[0]].Zone
	case len(rule.Allow) > 0:
		return rule.Allow[0]
	}
	return ""
}

func allows(rs *policy.Ruleset, rule *policy.Rule, zone string) bool {
	// A profile names only well-known zones, and the cluster includes them all.
	return slices.Contains(rule.Allow, zone) || slices.Contains(rule.Allow, policy.ZoneCluster) ||
		slices.ContainsFunc(rule.IPSets, func(i int) bool { return rs.IPSets[i].Zone == zone })
}

// viaOf returns an IPSet that counts on the same interfaces as the zone.
func viaOf(rs *policy.Ruleset, zone string) *policy.IPSet {
	for i := range rs.IPSets {
		if zone != "" && rs.IPSets[i].Zone == zone {
			return &rs.IPSets[i]
		}
	}
	return &policy.IPSet{}
}

func entriesFor(sources []Source, subnets bool, zone *policy.IPSet) []proposal.Entry {
	// A policy reads an IPv4-mapped address as IPv4, so such an entry would admit someone else.
	sources = slices.DeleteFunc(slices.Clone(sources), func(s Source) bool { return s.Address.Is4In6() })
	slices.SortFunc(sources, func(a, b Source) int { return a.Address.Compare(b.Address) })
	var proposed addrset.Builder
	for _, source := range sources {
		bits := source.Address.BitLen()
		if subnets {
			bits = map[int]int{32: 24, 128: 64}[bits]
		}
		proposed.AddPrefix(netip.PrefixFrom(source.Address, bits).Masked())
	}
	entries := []proposal.Entry{}
	for first, last := range proposed.Set().Ranges() {
		count := 0
		for count < len(sources) && !last.Less(sources[count].Address) {
			count++
		}
		entries = append(entries, entryOf(netipx.IPRangeFrom(first, last), sources[:count], zone))
		sources = sources[count:]
	}
	return entries
}

// entryOf describes a range, given the sources in it in ascending order.
func entryOf(addresses netipx.IPRange, sources []Source, zone *policy.IPSet) proposal.Entry {
	entry := proposal.Entry{Text: addresses.String()}
	if prefix, ok := addresses.Prefix(); ok && prefix.IsSingleIP() {
		entry.Text = prefix.Addr().String()
	} else if ok {
		entry.Text = prefix.String()
	}
	end := addresses.From()
	for range len(sources) - 1 {
		end = end.Next()
	}
	var notes []string
	if entry.Wider = end != addresses.To(); entry.Wider {
		notes = append(notes, fmt.Sprintf("wider than what was seen: %d of its addresses", len(sources)))
	}
	if slices.ContainsFunc(sources, func(s Source) bool { return s.Public }) {
		notes = append(notes, "public: add it only if you know whose it is")
	}
	if i := slices.IndexFunc(sources, func(s Source) bool { return !zone.CountsOn(s.Interface) }); i >= 0 {
		notes = append(notes, fmt.Sprintf("also needs %+q in the zone's via", sources[i].Interface))
	}
	entry.Note = strings.Join(notes, "; ")
	return entry
}
