package advise

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// AuditRecord is what the kernel has recorded. Read Counts first, so that packets in between do not look lost.
type AuditRecord struct {
	Counts  map[policy.RuleID]layer.Count
	Sources []layer.AuditedSource
	// Arrival describes how a source's packets arrive, without their port.
	Arrival func(netip.Addr) policy.Packet
}

// SuggestOptions shapes the suggestions.
type SuggestOptions struct {
	// Top keeps only each rule's busiest sources; zero keeps all.
	Top int
	// Subnets proposes each source's /24 or /64 in place of its address.
	Subnets bool
}

// Suggestion is who a rule would have dropped.
type Suggestion struct {
	Name string `json:"name"`
	// Sources holds those that the policy still does not admit, busiest first.
	Sources []Source `json:"sources"`
	// Omitted counts the sources beyond SuggestOptions.Top. No entry is proposed for them.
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

// Suggest returns, in the policy's order, the rules of rs that would have dropped someone or that saw only a sample.
func Suggest(rs *policy.Ruleset, seen AuditRecord, options SuggestOptions) []Suggestion {
	byRule := map[policy.RuleID][]layer.AuditedSource{}
	for _, s := range seen.Sources {
		byRule[s.Rule] = append(byRule[s.Rule], s)
	}
	rules := []Suggestion{}
	for i, rule := range rs.Counted() {
		if !rule.Guards() {
			continue
		}
		appliesHere := i < len(rs.Rules)
		r := Suggestion{Name: rule.Name, Sources: []Source{}, Audited: seen.Counts[rule.ID()].Audited, rule: &rule}
		r.Unattributed = r.Audited
		for _, source := range sourcesOf(byRule[rule.ID()]) {
			r.Unattributed -= min(r.Unattributed, source.Packets)
			packet := seen.Arrival(source.Address)
			packet.Protocol, packet.Port = rule.Ports[0].Protocol, rule.Ports[0].First
			if source.Interface = packet.Interface; packet.Interface == policy.Loopback {
				packet.Interface = "" // It was audited, so it only claimed to be one of ours.
			}
			if appliesHere && rs.Judge(packet).Action != policy.Pass || rs.PodGuard.Refuses(rule.Name, source.Address) {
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

func sourcesOf(audited []layer.AuditedSource) []Source {
	sources := make([]Source, len(audited))
	for i, s := range audited {
		sources[i] = Source{Address: s.Source, Public: addrset.IsPublic(s.Source), Packets: s.Packets, FirstSeen: s.First, LastSeen: s.Last}
	}
	slices.SortFunc(sources, func(a, b Source) int { return cmp.Or(cmp.Compare(b.Packets, a.Packets), a.Address.Compare(b.Address)) })
	return sources
}
