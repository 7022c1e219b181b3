package advise

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/advise/proposal"
	"portguard/internal/inventory"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/state"
)

// Evidence is what is known of the packets that were audited or dropped.
type Evidence struct {
	// Counts and Sources are the kernel's, which keeps no ports. Read Counts first, so that packets in between do not look lost.
	Counts  map[policy.RuleID]layer.Count
	Sources []layer.AuditedSource
	// Drops is the daemon's record, and Recording is set while a daemon adds to it.
	Drops     []state.Drop
	Recording bool
	Banned    addrset.Set
	Listeners []inventory.Listener
	// Arrival describes how a source's packets arrive, without their port.
	Arrival func(netip.Addr) policy.Packet
}

// SuggestOptions shapes the suggestions.
type SuggestOptions struct {
	// Top keeps only each rule's busiest sources; zero keeps all.
	Top int
	// Subnets proposes each source's /24 or /64 in place of its address.
	Subnets bool
	// Since leaves out the sources that have been silent from then on.
	Since time.Time
}

// Suggestions is who is kept out, and might not be meant to be.
type Suggestions struct {
	// Rules is in the policy's order. The default has one for each port.
	Rules []Suggestion `json:"rules"`
	Idle  Idle         `json:"idle"`
}

// Suggestion is who a rule has dropped, or would have.
type Suggestion struct {
	Name string `json:"name"`
	// Port is set only for the default. Without it the ports are unknown, and nothing is proposed.
	Port string `json:"port,omitempty"`
	// Sources holds those that the policy still does not admit, busiest first.
	Sources []Source `json:"sources"`
	// Omitted counts the sources beyond SuggestOptions.Top. No entry is proposed for them.
	Omitted int `json:"omitted"`
	// Audited counts all the packets that the rule has audited, and Unattributed those whose source
	// the kernel no longer has, or had no room for. If there are any, Sample is set. A Port has none of these.
	Audited      uint64 `json:"audited"`
	Unattributed uint64 `json:"unattributed"`
	Sample       bool   `json:"sample"`

	// Entries would admit the sources, when added to Zone, or to the allow list of NewRule, or else to that of the rule.
	Entries []proposal.Entry `json:"entries"`
	Zone    string           `json:"zone"`
	NewRule string           `json:"newRule,omitempty"`
	// AlsoOpens names the other rules that allow Zone.
	AlsoOpens []string `json:"alsoOpens"`

	rule  *policy.Rule
	ports policy.PortSet
}

// Source is an address that was dropped, or would have been.
type Source struct {
	Address   netip.Addr `json:"address"`
	Interface string     `json:"interface"`
	Public    bool       `json:"public"`
	// Ports is empty unless the daemon has recorded them.
	Ports     []string  `json:"ports"`
	Packets   uint64    `json:"packets"`
	FirstSeen time.Time `json:"firstSeen"`
	LastSeen  time.Time `json:"lastSeen"`
}

// Idle sums up what was sent to ports on which nothing listens. Nobody is proposed for it.
type Idle struct {
	Sources int `json:"sources"`
	// PrivatePorts holds the ports that private addresses tried, since a service may only be down.
	PrivatePorts []string `json:"privatePorts"`
}

// Suggest returns whom rs still keeps out, and the rules that saw only a sample. It leaves out the blocked and the banned.
func Suggest(rs *policy.Ruleset, seen Evidence, options SuggestOptions) Suggestions {
	s := newSifter(rs, seen, options.Since)
	all := Suggestions{Rules: []Suggestion{}, Idle: Idle{len(s.idleSources), policy.NewPortSet(s.idlePorts).Texts()}}
	for _, rule := range s.rules {
		whole := Suggestion{Name: rule.Name, Audited: seen.Counts[rule.ID()].Audited, rule: &rule, ports: rule.Ports}
		whole.Unattributed = whole.Audited - min(whole.Audited, s.attributed[rule.ID()])
		whole.Sample = whole.Unattributed > 0
		var suggestions []Suggestion
		for _, port := range s.portsOf(rule.Name) {
			r := Suggestion{Name: rule.Name, Port: port.String(), rule: &rule, ports: policy.PortSet{port}}
			r.Sources, r.NewRule = s.sourcesOf(group{rule.Name, port}), newRuleName(rs, port)
			suggestions = append(suggestions, r)
		}
		whole.Sources = s.sourcesOf(group{rule: rule.Name})
		for _, r := range append(suggestions, whole) {
			if options.Top > 0 && len(r.Sources) > options.Top {
				r.Sources, r.Omitted = r.Sources[:options.Top], len(r.Sources)-options.Top
			}
			if len(r.Sources) > 0 || r.Sample {
				r.propose(rs, options.Subnets)
				all.Rules = append(all.Rules, r)
			}
		}
	}
	return all
}

// NamesSomeone reports whether anyone is still kept out.
func (s Suggestions) NamesSomeone() bool {
	return slices.ContainsFunc(s.Rules, func(r Suggestion) bool { return len(r.Sources) > 0 })
}

// PortsUnknown reports whether the suggestion is for sources of which only the kernel knows that the default met them.
func (r *Suggestion) PortsUnknown() bool { return r.Name == policy.DefaultRule && r.Port == "" }

var protocolNames = map[policy.Protocol]string{
	1: "icmp", 2: "igmp", 4: "ipip", 41: "ipv6-in-ip", 47: "gre", 50: "esp", 51: "ah", 89: "ospf", 103: "pim", 112: "vrrp", 115: "l2tp",
}

// newRuleName holds the port unless a protocol's name says it all, so no two are the same.
func newRuleName(rs *policy.Ruleset, port policy.PortRange) string {
	name := cmp.Or(protocolNames[port.Protocol], notInNames.ReplaceAllString(port.String(), "-"))
	if service := ServiceOn(port).Name; service != "" {
		name = service + "-" + name
	}
	for slices.ContainsFunc(slices.Concat(rs.Rules, rs.Elsewhere), func(rule policy.Rule) bool { return rule.Name == name }) {
		name += "-too"
	}
	return name
}
