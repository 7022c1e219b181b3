// Package fleet merges what many nodes say of themselves into one report. It builds on every platform.
package fleet

import (
	"net/netip"
	"time"

	"portguard/internal/advise/proposal"
)

// Kind and Version open a snapshot. New fields leave Version as it is; it rises when one changes its meaning.
const (
	Kind    = "portguard-snapshot"
	Version = 1
)

// Snapshot is what one node says of itself.
type Snapshot struct {
	Kind    string    `json:"kind"`
	Version int       `json:"version"`
	Node    string    `json:"node"`
	Taken   time.Time `json:"taken"`
	Release string    `json:"release"`
	Status  *Status   `json:"status"`
	Ports   []Port    `json:"ports"`
	Rules   []Rule    `json:"rules"`
	// Bans holds the latest of BanCount bans.
	Bans     []Ban `json:"bans"`
	BanCount int   `json:"banCount"`
	// Unread says what the node failed to read, and so is missing here.
	Unread []string `json:"unread"`
}

// Status is the gist of `portguard status`.
type Status struct {
	// Present is set if the kernel holds a guard.
	Present bool   `json:"present"`
	Ready   bool   `json:"ready"`
	InSync  bool   `json:"inSync"`
	Reason  string `json:"reason"`
	Mode    string `json:"mode"`
	// Policy is a digest of the policy's text, so it is the same on nodes that were given the same file.
	Policy string `json:"policy"`
	Gaps   []Gap  `json:"gaps"`
}

// ScanGap names the Gap that holds the warnings of `portguard scan`.
const ScanGap = "scan"

// Gap is an exception to the policy, or to what a scan can see.
type Gap struct {
	Name   string `json:"name"`
	Detail string `json:"detail"`
}

// Port is a row of `portguard scan`.
type Port struct {
	Port      string   `json:"port"`
	Process   string   `json:"process"`
	Service   string   `json:"service"`
	Private   bool     `json:"private"`
	Reach     string   `json:"reach"`
	Rule      string   `json:"rule"`
	Allow     []string `json:"allow"`
	AuditOnly bool     `json:"auditOnly"`
	// Unjudged is set if NAT takes it in at an address that no rule sees.
	Unjudged bool `json:"unjudged"`
	Exposed  bool `json:"exposed"`
}

// Rule is what one rule has dropped and audited.
type Rule struct {
	Name    string `json:"name"`
	Dropped uint64 `json:"dropped"`
	Audited uint64 `json:"audited"`
	// Sources holds the busiest, and Omitted counts the rest.
	Sources []Source `json:"sources"`
	Omitted int      `json:"omitted"`
	// Proposals says where entries for the sources belong. The default has one for each port.
	Proposals []proposal.Proposal `json:"proposals,omitempty"`
}

// Source is an address that a rule has dropped or audited.
type Source struct {
	Address netip.Addr `json:"address"`
	// Dropped is set if any of its packets was, and not only audited.
	Dropped bool `json:"dropped"`
	// Ports holds the first few of those that it tried, where they are known.
	Ports []string `json:"ports"`
	// Packets is a lower bound.
	Packets uint64    `json:"packets"`
	First   time.Time `json:"first"`
	Last    time.Time `json:"last"`
	// Suggested is set if `portguard suggest` names it: under the default, for the ports in SuggestedFor.
	Suggested    bool     `json:"suggested"`
	SuggestedFor []string `json:"suggestedFor,omitempty"`
	// Note says what to weigh before admitting it.
	Note string `json:"note,omitempty"`
}

// Ban is an address or a network that is banned.
type Ban struct {
	Address string `json:"address"`
	Reason  string `json:"reason"`
	// Until is zero for a ban that never ends.
	Until time.Time `json:"until,omitzero"`
}

// These bound a source's lists, since a scanner tries every port.
const mostPorts, mostSuggestedPorts = 8, 64

// Absorb adds what another sighting of the address knows.
func (s *Source) Absorb(other Source) {
	s.Address, s.Dropped, s.Note = other.Address, s.Dropped || other.Dropped, max(s.Note, other.Note)
	s.Suggested, s.SuggestedFor = s.Suggested || other.Suggested, union(s.SuggestedFor, other.SuggestedFor, mostSuggestedPorts)
	s.Ports, s.Packets = union(s.Ports, other.Ports, mostPorts), sum(s.Packets, other.Packets)
	if s.First.IsZero() || other.First.Before(s.First) {
		s.First = other.First
	}
	if other.Last.After(s.Last) {
		s.Last = other.Last
	}
}
