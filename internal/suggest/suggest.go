// Package suggest turns what audit mode has seen into the entries that would admit it.
package suggest

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Seen is what the kernel has recorded. Read Counts first, so that packets in between do not look lost.
type Seen struct {
	Counts    map[policy.RuleID]layer.Count
	Sightings []layer.AuditedSource
	// InterfaceOf names the interface on which a source's packets arrive.
	InterfaceOf func(netip.Addr) string
}

// Options shapes the suggestions.
type Options struct {
	// Top keeps only each rule's busiest sources; zero keeps all.
	Top int
	// Subnets proposes each source's /24 or /64 in place of its address.
	Subnets bool
}

// Rule is who a rule would have dropped.
type Rule struct {
	Name string `json:"name"`
	// Sources holds those that the policy still does not admit, busiest first.
	Sources []Source `json:"sources"`
	// Omitted counts the sources beyond Options.Top. No entry is proposed for them.
	Omitted int `json:"omitted"`
	// Audited counts all the packets that the rule has audited, and Unattributed those whose source
	// the kernel no longer has, or had no room for. If there are any, Sample is set.
	Audited      uint64 `json:"audited"`
	Unattributed uint64 `json:"unattributed"`
	Sample       bool   `json:"sample"`

	// Entries would admit the sources, when added to Zone or, if that is empty, to the rule's allow list.
	Entries []Entry `json:"entries"`
	Zone    string  `json:"zone"`
	// AlsoOpens names the other rules that allow Zone.
	AlsoOpens []string `json:"alsoOpens"`

	rule *policy.Rule
}

// Source is an address that would have been dropped.
type Source struct {
	Address   netip.Addr `json:"address"`
	Interface string     `json:"interface"`
	Public    bool       `json:"public"`
	Packets   uint64     `json:"packets"`
	FirstSeen time.Time  `json:"firstSeen"`
	LastSeen  time.Time  `json:"lastSeen"`
}

// For returns, in the policy's order, the rules of rs that would have dropped someone or that saw only a sample.
func For(rs *policy.Ruleset, seen Seen, options Options) []Rule {
	byRule := map[policy.RuleID][]layer.AuditedSource{}
	for _, s := range seen.Sightings {
		byRule[s.Rule] = append(byRule[s.Rule], s)
	}
	rules := []Rule{}
	for i := range rs.Rules {
		rule := &rs.Rules[i]
		if !rule.Guards() {
			continue
		}
		r := Rule{Name: rule.Name, Sources: []Source{}, Audited: seen.Counts[rule.ID()].Audited, rule: rule}
		r.Unattributed = r.Audited
		for _, source := range sourcesOf(byRule[rule.ID()]) {
			r.Unattributed -= min(r.Unattributed, source.Packets)
			source.Interface = seen.InterfaceOf(source.Address)
			packet := policy.Packet{Source: source.Address, Protocol: rule.Ports[0].Protocol, Port: rule.Ports[0].First}
			if source.Interface != policy.Loopback { // It was audited, so it only claimed to be one of ours.
				packet.Interface = source.Interface
			}
			if rs.Judge(packet).Action != policy.Pass {
				r.Sources = append(r.Sources, source)
			}
		}
		r.Sample = r.Unattributed > 0
		if options.Top > 0 && len(r.Sources) > options.Top {
			r.Sources, r.Omitted = r.Sources[:options.Top], len(r.Sources)-options.Top
		}
		if len(r.Sources) > 0 || r.Sample {
			r.propose(rs, options.Subnets)
			rules = append(rules, r)
		}
	}
	return rules
}

func sourcesOf(sightings []layer.AuditedSource) []Source {
	sources := make([]Source, len(sightings))
	for i, s := range sightings {
		sources[i] = Source{Address: s.Source, Public: addrset.IsPublic(s.Source), Packets: s.Packets, FirstSeen: s.First, LastSeen: s.Last}
	}
	slices.SortFunc(sources, func(a, b Source) int { return cmp.Or(cmp.Compare(b.Packets, a.Packets), a.Address.Compare(b.Address)) })
	return sources
}
