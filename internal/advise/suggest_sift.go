package advise

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// group is whose sources make one Suggestion. Only the default's have a port.
type group struct {
	rule string
	port policy.PortRange
}

// sighting is some packets of one source under one rule. The zero port is an unknown one.
type sighting struct {
	rule        policy.RuleID
	source      netip.Addr
	port        policy.PortRange
	packets     uint64
	first, last time.Time
}

// sifter judges each sighting again, and files it under the rule that would refuse it now.
type sifter struct {
	rs        *policy.Ruleset
	seen      Evidence
	rules     []policy.Rule
	listening policy.PortSet
	byID      map[policy.RuleID]*policy.Rule

	groups      map[group]map[netip.Addr]*Source
	attributed  map[policy.RuleID]uint64
	idleSources map[netip.Addr]bool
	idlePorts   []policy.PortRange
}

func newSifter(rs *policy.Ruleset, seen Evidence, since time.Time) *sifter {
	s := &sifter{
		rs: rs, seen: seen, groups: map[group]map[netip.Addr]*Source{}, attributed: map[policy.RuleID]uint64{}, idleSources: map[netip.Addr]bool{},
		rules: slices.DeleteFunc(rs.Counted(), func(rule policy.Rule) bool { return !rule.Guards() || rule.Name == policy.BlockedRule }),
	}
	s.byID = map[policy.RuleID]*policy.Rule{}
	for i := range s.rules {
		s.byID[s.rules[i].ID()] = &s.rules[i]
	}
	var listening []policy.PortRange
	for _, l := range seen.Listeners {
		if !l.LocalOnly {
			listening = append(listening, l.Ports)
		}
	}
	s.listening = policy.NewPortSet(listening)
	for _, source := range seen.Sources {
		s.attributed[source.Rule] += source.Packets
	}
	for _, one := range seen.sightings() {
		if !one.last.Before(since) {
			s.sift(one)
		}
	}
	return s
}

// sightings counts no packet twice. The daemon has the ports, and the kernel the exact number, which one port can take.
func (e Evidence) sightings() (all []sighting) {
	type key struct {
		rule   policy.RuleID
		source netip.Addr
	}
	audited := map[key][]int{}
	for i, d := range e.Drops {
		k := key{policy.IDOf(d.Rule), d.Source}
		if d.Action == policy.Audited {
			audited[k] = append(audited[k], i)
		}
		all = append(all, sighting{k.rule, d.Source, policy.PortRange{Protocol: d.Protocol, First: d.Port, Last: d.Port}, d.Packets, d.First, d.Last})
	}
	for _, s := range e.Sources {
		switch recorded := audited[key{s.Rule, s.Source}]; len(recorded) {
		case 0:
			all = append(all, sighting{s.Rule, s.Source, policy.PortRange{}, s.Packets, s.First, s.Last})
		case 1:
			all[recorded[0]].packets = max(all[recorded[0]].packets, s.Packets)
		}
	}
	return all
}

func (s *sifter) sift(one sighting) {
	counted := s.byID[one.rule]
	known, public := one.port != policy.PortRange{}, addrset.IsPublic(one.source)
	if counted != nil && s.rs.PodGuard.Refuses(counted.Name, one.source) { // What listens on the other node is unknown.
		s.file(counted, one)
		return
	}
	if counted == nil && !known {
		return
	}
	rule := s.refusing(one, counted)
	if rule == nil {
		return
	}
	ports, byDefault := rule.Ports, rule.Name == policy.DefaultRule
	if known {
		ports = policy.PortSet{one.port}
	}
	switch {
	case byDefault && !known && public && s.seen.Recording: // Whoever goes on sending gets into the daemon's record.
	case (public || byDefault) && !s.answers(ports, public):
		if s.idleSources[one.source] = true; !public && one.port.Protocol.HasPorts() {
			s.idlePorts = append(s.idlePorts, one.port)
		}
	default:
		s.file(rule, one)
	}
}

// refusing returns the rule that does not let the sighting pass, unless that is `block` or a ban.
func (s *sifter) refusing(one sighting, counted *policy.Rule) *policy.Rule {
	packet := s.seen.Arrival(one.source)
	if packet.Interface == policy.Loopback {
		packet.Interface = "" // It was judged, so it only claimed to be one of ours.
	}
	packet.Banned = s.seen.Banned.Contains(one.source)
	port := one.port
	if port == (policy.PortRange{}) {
		port = counted.Ports[0]
	}
	packet.Protocol, packet.Port = port.Protocol, port.First
	if counted != nil { // Neither record says where the packet went, but it was within the rule's scope.
		for first := range counted.To.Ranges() {
			packet.Destination = first
		}
		if !counted.Holds(packet) {
			packet.Interface = strings.TrimSuffix(counted.Via[0], "*")
		}
	}
	verdict := s.rs.Judge(packet)
	if verdict.Action == policy.Pass || verdict.Rule.Name == policy.BlockedRule || verdict.Rule.Name == policy.BannedRule {
		return nil
	}
	if one.port == (policy.PortRange{}) && verdict.Rule.Name != counted.Name {
		return nil
	}
	return verdict.Rule
}

// answers takes it that something does for a protocol without ports, but for the odd ICMP that scanners send.
func (s *sifter) answers(ports policy.PortSet, public bool) bool {
	return len(ports.Intersect(s.listening)) > 0 || slices.ContainsFunc(ports, func(r policy.PortRange) bool {
		return !r.Protocol.HasPorts() && r.Protocol != policy.ICMPv6 && (r.Protocol != policy.ICMP || !public)
	})
}

func (s *sifter) file(rule *policy.Rule, one sighting) {
	g := group{rule: rule.Name}
	if rule.Name == policy.DefaultRule {
		g.port = one.port
	}
	if s.groups[g] == nil {
		s.groups[g] = map[netip.Addr]*Source{}
	}
	source := s.groups[g][one.source]
	if source == nil {
		source = &Source{
			Address: one.source, Interface: s.seen.Arrival(one.source).Interface, Public: addrset.IsPublic(one.source),
			Ports: []string{}, FirstSeen: one.first, LastSeen: one.last,
		}
		s.groups[g][one.source] = source
	}
	source.Packets += one.packets
	if one.port != (policy.PortRange{}) {
		source.Ports = union(source.Ports, []string{one.port.String()})
	}
	if one.first.Before(source.FirstSeen) {
		source.FirstSeen = one.first
	}
	if one.last.After(source.LastSeen) {
		source.LastSeen = one.last
	}
}

// portsOf returns, in order, the ports that have a group of their own under the rule.
func (s *sifter) portsOf(rule string) (ports []policy.PortRange) {
	for g := range s.groups {
		if g.rule == rule && g.port != (policy.PortRange{}) {
			ports = append(ports, g.port)
		}
	}
	slices.SortFunc(ports, func(a, b policy.PortRange) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.First, b.First))
	})
	return ports
}

func (s *sifter) sourcesOf(g group) []Source {
	sources := []Source{}
	for _, source := range s.groups[g] {
		sources = append(sources, *source)
	}
	slices.SortFunc(sources, func(a, b Source) int { return cmp.Or(cmp.Compare(b.Packets, a.Packets), a.Address.Compare(b.Address)) })
	return sources
}
