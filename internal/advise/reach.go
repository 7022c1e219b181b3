package advise

import (
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// way is one way in to a listener: a destination and an interface.
type way struct {
	policy.Packet
	outward bool
}

// judge returns the port once for each rule that decides some of the ways in.
func (p Port) judge(h *Host, rs *policy.Ruleset) (judged []Port) {
	if unjudged := p.listener.Routed.Without(rs.Addresses); !unjudged.IsEmpty() {
		open := p
		open.Routed, open.Unjudged, open.Reach = slices.Collect(unjudged.Prefixes()), true, ByAnyone
		meant := slices.ContainsFunc(open.byRule(h, rs), func(ifJudged Port) bool { return ifJudged.Reach != ByAnyone })
		open.Exposed = p.Private || meant
		judged = append(judged, open)
		if p.Routed = slices.Collect(p.listener.Routed.Intersect(rs.Addresses).Prefixes()); len(p.Routed) == 0 {
			return judged
		}
	}
	return append(judged, p.byRule(h, rs)...)
}

func (p Port) byRule(h *Host, rs *policy.Ruleset) (judged []Port) {
	var rules []*policy.Rule
	all, byRule := p.waysIn(h, rs), map[*policy.Rule][]way{}
	for _, w := range all {
		rule := rs.RuleFor(w.Packet)
		if byRule[rule] == nil {
			rules = append(rules, rule)
		}
		byRule[rule] = append(byRule[rule], w)
	}
	if p.listener.LocalOnly {
		rules = rules[:1]
	}
	for _, rule := range rules {
		port := p
		port.narrow(byRule[rule], all)
		port.decide(rs, rule, byRule[rule])
		judged = append(judged, port)
	}
	return judged
}

// waysIn never returns none. Linux takes a packet for any of its addresses on any interface.
func (p Port) waysIn(h *Host, rs *policy.Ruleset) (ways []way) {
	links := slices.DeleteFunc(h.links(), func(link *host.Interface) bool {
		return p.listener.Interface != link.Name && (p.listener.Interface != "" || link.PerPod)
	})
	if len(links) == 0 {
		links = []*host.Interface{{}}
	}
	destinations := p.destinations(h, rs)
	for _, link := range links {
		w := way{h.Packet(netip.Addr{}, p.ports.Protocol, p.ports.First, link.Name), link.Name == "" || h.facesOutward(link)}
		for _, w.Destination = range destinations {
			ways = append(ways, w)
		}
	}
	return ways
}

// destinations spells out the wildcards, and gives an address from each part of Routed that a rule's `to` tells apart.
func (p Port) destinations(h *Host, rs *policy.Ruleset) (all []netip.Addr) {
	for _, addr := range p.Addresses {
		before := len(all)
		for _, link := range h.links() {
			for _, prefix := range link.Addresses {
				if own := prefix.Addr(); addr.IsUnspecified() && own.Is4() == addr.Is4() && own.IsGlobalUnicast() {
					all = append(all, own)
				}
			}
		}
		if len(all) == before && (!addr.IsLoopback() || p.listener.LocalOnly) {
			all = append(all, addr)
		}
	}
	for _, prefix := range p.Routed {
		all = append(all, prefix.Addr())
		for _, rule := range rs.Rules {
			for first, last := range rule.To.Ranges() {
				all = append(all, slices.DeleteFunc([]netip.Addr{first, last.Next()}, func(edge netip.Addr) bool { return !prefix.Contains(edge) })...)
			}
		}
	}
	return all
}

// narrow keeps the addresses and interfaces of some of all ways.
func (p *Port) narrow(some, all []way) {
	spread := func(ways []way) (destinations []netip.Addr, links []string) {
		for _, w := range ways {
			destinations, links = append(destinations, w.Destination), append(links, w.Interface)
		}
		slices.SortFunc(destinations, netip.Addr.Compare)
		return slices.Compact(destinations), slices.Compact(links)
	}
	destinations, links := spread(some)
	everyDestination, everyLink := spread(all)
	if len(links) < len(everyLink) || p.listener.Interface != "" {
		p.Via = links
	}
	switch {
	case len(destinations) == len(everyDestination):
	case len(p.Routed) == 0:
		p.Addresses = destinations
	default:
		p.Routed = slices.DeleteFunc(slices.Clone(p.Routed), func(prefix netip.Prefix) bool { return !slices.ContainsFunc(destinations, prefix.Contains) })
	}
}

func (p *Port) decide(rs *policy.Ruleset, rule *policy.Rule, ways []way) {
	essential := slices.Contains(policy.EssentialPorts, p.ports) && !rs.NamedAlone.Contains(p.ports.Protocol, p.ports.First)
	if rule != nil && essential {
		p.Rule, rule = essentialRule, nil
	} else if rule != nil {
		p.Rule, p.Allow, p.Rate = rule.Name, append([]string{}, rule.Allow...), rule.Rate.String()
	}
	switch {
	case p.listener.LocalOnly:
	case rule == nil || rule.Public:
		p.Reach = ByAnyone
	default:
		if p.Reach = reachUnder(rs, rule, ways); p.Reach != ByAnyone && !rule.Enforces() {
			p.Reach, p.AuditOnly = ByAnyone, true
		}
	}
	if p.Reach == ByAnyone && len(p.Via) > 0 && !slices.ContainsFunc(ways, func(w way) bool { return w.outward }) {
		p.Reach = ByInterfaces
	}
	p.Exposed = p.Private && p.Reach == ByAnyone
}

// internet holds, for each IP version, all that an outsider's address can be.
var internet = [2]addrset.Set{
	addrset.IPv4: addrset.MustParse("0.0.0.0/0").Without(addrset.PrivateRanges).
		Without(addrset.MustParse("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")),
	addrset.IPv6: addrset.MustParse("2000::/3"),
}

// reachUnder goes by the zones' members, not their names: a zone can be empty, or hold the whole Internet.
func reachUnder(rs *policy.Ruleset, rule *policy.Rule, ways []way) Reach {
	reach := ByLocalhost
	for _, family := range addrset.Families {
		ways := slices.DeleteFunc(slices.Clone(ways), func(w way) bool { return w.Destination.Is4() != (family == addrset.IPv4) })
		if len(ways) == 0 {
			continue
		}
		shutOut := internet[family]
		for _, i := range rule.IPSets {
			set := &rs.IPSets[i]
			if len(set.Members.RangesOf(family)) > 0 {
				reach = ByZones
			}
			if len(set.Via) == 0 || slices.ContainsFunc(ways, func(w way) bool { return w.outward && set.CountsOn(w.Interface) }) {
				shutOut = shutOut.Without(set.Members)
			}
		}
		if shutOut.IsEmpty() {
			return ByAnyone
		}
	}
	return reach
}
