package fleet

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/advise/proposal"
)

// mostSources bounds what is kept of a rule's sources: every node of a public fleet sees scanners of its own.
const mostSources = 8000

// ruleTally sums up one rule over the nodes.
type ruleTally struct {
	dropped, audited uint64
	sources          map[netip.Addr]*SeenSource
	// most is the most sources that are known to have been seen.
	most int
	// proposals holds, by port, that of the first node by name.
	proposals map[string]nodeProposal
}

type nodeProposal struct {
	proposal.Proposal
	node string
}

func (t *ruleTally) add(node string, rule Rule) {
	if t.sources == nil {
		t.sources, t.proposals = map[netip.Addr]*SeenSource{}, map[string]nodeProposal{}
	}
	t.dropped, t.audited = sum(t.dropped, rule.Dropped), sum(t.audited, rule.Audited)
	for _, p := range rule.Proposals {
		if held, found := t.proposals[p.Port]; !found || compareNames(node, held.node) < 0 {
			t.proposals[p.Port] = nodeProposal{p, node}
		}
	}
	for _, source := range rule.Sources {
		seen := entry(t.sources, source.Address)
		seen.Absorb(source)
		seen.Nodes = withNode(seen.Nodes, node)
	}
	if t.most = max(t.most, len(t.sources), len(rule.Sources)+rule.Omitted); len(t.sources) > mostSources {
		kept := t.busiest(mostSources / 4)
		clear(t.sources)
		for _, source := range kept {
			t.sources[source.Address] = source
		}
	}
}

func (t *ruleTally) busiest(top int) []*SeenSource {
	return Busiest(slices.Collect(maps.Values(t.sources)), top)
}

func (s *Source) source() *Source { return s }

// Busiest sorts sources, and keeps the top ones that are suggested and as many that are not; zero keeps all.
// So scanners of closed ports crowd out nobody who needs admitting.
func Busiest[S interface{ source() *Source }](sources []S, top int) []S {
	slices.SortFunc(sources, func(a, b S) int {
		return cmp.Or(cmp.Compare(b.source().Packets, a.source().Packets), a.source().Address.Compare(b.source().Address))
	})
	kept, counts := sources[:0], map[bool]int{}
	for _, s := range sources {
		if counts[s.source().Suggested]++; top == 0 || counts[s.source().Suggested] <= top {
			kept = append(kept, s)
		}
	}
	return kept
}

func (m *Merger) ruleTotals(options Options) (totals []RuleTotal, yaml string) {
	totals = []RuleTotal{}
	var proposals []proposal.Proposal
	for _, name := range slices.Sorted(maps.Keys(m.rules)) {
		t := m.rules[name]
		total := RuleTotal{Name: name, Dropped: t.dropped, Audited: t.audited, Sources: []SeenSource{}, Omitted: t.most}
		wanted := func(s *SeenSource) bool { return s.Suggested || options.Part != PartSuggestions }
		for _, source := range t.sources {
			if !wanted(source) {
				total.Omitted--
			}
		}
		for _, source := range t.busiest(options.Top) {
			if wanted(source) {
				if options.Name != nil {
					source.Name = options.Name(source.Source)
				}
				total.Sources, total.Omitted = append(total.Sources, *source), total.Omitted-1
			}
		}
		if len(total.Sources) > 0 || options.Part != PartSuggestions && (t.dropped > 0 || t.audited > 0) {
			totals = append(totals, total)
		}
		if options.Part&PartSuggestions != 0 {
			proposals = append(proposals, t.propose(total)...)
		}
	}
	return totals, proposal.YAML(proposals)
}

// propose gives each source an entry of its own, so that each can be named, and weighed, by itself.
func (t *ruleTally) propose(total RuleTotal) (proposals []proposal.Proposal) {
	entries := map[string][]proposal.Entry{}
	for _, s := range total.Sources {
		// A policy reads an IPv4-mapped address as IPv4, so such an entry would admit someone else.
		if s.Suggested && !s.Address.Is4In6() {
			for _, port := range append([]string{""}, nonEmpty(s.SuggestedFor...)...) {
				entries[port] = append(entries[port], proposal.Entry{Text: s.Address.String(), Note: strings.Join(nonEmpty(s.Name, s.Note), "; ")})
			}
		}
	}
	for _, port := range slices.SortedFunc(maps.Keys(t.proposals), compareNames) {
		p := t.proposals[port].Proposal
		p.Name, p.Entries = total.Name, entries[port]
		proposals = append(proposals, p)
	}
	return proposals
}
