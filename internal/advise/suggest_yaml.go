package advise

import (
	"net/netip"

	"portguard/internal/advise/proposal"
	"portguard/internal/policy/config"
)

// SuggestionsYAML returns the entries as parts of a policy file, or "" if there are none.
func SuggestionsYAML(rules []Suggestion) string {
	proposals := make([]proposal.Proposal, len(rules))
	for i := range rules {
		proposals[i] = rules[i].Proposal()
	}
	return proposal.YAML(proposals)
}

// Proposal returns the entries, and where they belong.
func (r *Suggestion) Proposal() proposal.Proposal {
	return proposal.Proposal{
		Name: r.Name, Port: r.Port, Entries: r.Entries, Partial: r.Omitted > 0,
		Zone: r.Zone, AlsoOpens: r.AlsoOpens, NewRule: r.NewRule, Ports: r.ports.Texts(), Allow: r.rule.Allow,
	}
}

// Notes returns, for each source, that of the entry that holds it.
func (r *Suggestion) Notes() map[netip.Addr]string {
	notes := map[netip.Addr]string{}
	for _, entry := range r.Entries {
		members, _ := config.ParseAddresses(entry.Text)
		for _, source := range r.Sources {
			if members.Contains(source.Address) {
				notes[source.Address] = entry.Note
			}
		}
	}
	return notes
}
