package policy

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"path"
	"slices"

	"portguard/internal/addrset"
)

// Mode says what happens to a packet that a rule does not allow.
type Mode string

// The modes. Only a whole policy can be disabled.
const (
	Enforce  Mode = "enforce"
	Audit    Mode = "audit"
	Disabled Mode = "disabled"
)

// FastPath is the hook on which the eBPF program runs.
type FastPath string

// The fast paths.
const (
	TC         FastPath = "tc"
	XDP        FastPath = "xdp"
	NoFastPath FastPath = "none"
)

// Fallback is the layer behind the fast path.
type Fallback string

// The fallbacks.
const (
	Nftables   Fallback = "nftables"
	NoFallback Fallback = "none"
)

// Bounds on a Ruleset, on which the layers rely.
const (
	MaxRules  = 255
	MaxIPSets = 384
)

// Ruleset is a policy resolved for one node: all that the kernel is told. It is immutable.
type Ruleset struct {
	Mode     Mode
	FastPath FastPath
	Fallback Fallback
	// Interfaces holds path.Match patterns for where the fast path attaches; empty means the default.
	Interfaces []string
	// Addresses holds destinations that count as this node's although no interface has them.
	Addresses addrset.Set
	// IPSets holds what Cluster, Block and the rules index.
	IPSets []IPSet
	// NamedAlone holds the EssentialPorts that rules have taken.
	NamedAlone PortSet
	// Cluster indexes the members of that zone, to whom neither Block nor a ban applies.
	Cluster []int
	// Block is nil unless the policy has `block`. Its IPSets and Allow hold whom it drops, not whom it admits.
	// It has IPSets only in the Ruleset's own Mode.
	Block *Rule
	// Rules holds the rules that apply on this node, in order. DefaultRule, if there is one, is the last.
	Rules []Rule
	// PodGuard judges what pods send through this node to other nodes. Only the fallback enforces it.
	PodGuard PodGuard

	// Elsewhere holds, as written, the rules that `onNodes` keeps from this node, for reports. They have no IPSets.
	Elsewhere []Rule
	// Zones holds the resolved members of each zone, for reports. The layers use IPSets.
	Zones []ResolvedZone
	// Warnings holds what compiling has to tell the operator.
	Warnings []Problem
	// Waiting says, with what to set, which zones the cluster has yet to supply.
	// Their rules only audit, and the node is not ready.
	Waiting []string
	// Hints holds ways to make the policy tighter. Unlike a warning, a hint needs no action.
	Hints []string
}

// ResolvedZone is a zone with every member from every origin.
type ResolvedZone struct {
	Name, Description string
	Members           addrset.Set
	// Via is the zone's own. The zones within it keep theirs.
	Via []string
	// From names the feeds and the other zones that give it members.
	From []string
}

// IPSet is a set of addresses that rules allow: a zone, a part of one, or a rule's inline addresses.
type IPSet struct {
	// Name is unique in the Ruleset and stays the same while members change.
	Name string
	// Zone names the zone that lists the members, for reports. It is empty for a rule's inline addresses.
	Zone    string
	Members addrset.Set
	// Via holds interface names, each exact or with one trailing "*"; empty means every interface.
	Via []string
}

// CountsOn reports whether the members count on the named interface.
func (s *IPSet) CountsOn(iface string) bool {
	return len(s.Via) == 0 || MatchesVia(s.Via, iface)
}

// Rule names ports and who may reach them.
type Rule struct {
	// Name is unique in the Ruleset. It is the user's text: quote it.
	Name string
	// Mode is Enforce or Audit, with the policy's own mode already applied.
	Mode Mode
	// Ports holds what the rule names, less what an earlier rule with no Scope names. So a port is in
	// some rules with a Scope, and then in at most one without. There may be none.
	Ports PortSet
	Scope
	// Public is set when the rule allows every source on every interface.
	Public bool
	// IPSets indexes Ruleset.IPSets. One match lets a packet pass.
	IPSets []int
	// Rate bounds what the rule lets pass. The excess is dropped in silence, or audited.
	Rate Rate
	// Reject is set if a source that the rule does not allow is told so.
	Reject bool

	// Allow is the rule's allow list as written.
	Allow []string
	// Profile names the profile that supplied the rule, if one did.
	Profile string
	// OnNodes is the rule's selector, if it has one.
	OnNodes string
	// AuditReason is set only if the rule was meant to enforce and audits for want of members. It says whose.
	AuditReason string
	// Description is the user's text: quote it.
	Description string
}

// RuleID stands for a rule in the kernel's counters and events. It depends on the name alone, so counts last.
type RuleID uint64

// The names under which packets are counted that no rule of the file decides.
const (
	HiddenPorts = "(hidden-ports)"
	DefaultRule = "(default)"
	BlockedRule = "(blocked)"
	BannedRule  = "(banned)"
)

// ReservedNames holds the names that no rule may have.
var ReservedNames = []string{HiddenPorts, DefaultRule, BlockedRule, BannedRule}

// IDOf returns the ID of the rule with that name.
func IDOf(name string) RuleID {
	sum := sha256.Sum256([]byte(name))
	return RuleID(binary.BigEndian.Uint64(sum[:]))
}

// ID returns the rule's ID.
func (r *Rule) ID() RuleID { return IDOf(r.Name) }

// Names reports whether the port is among the rule's.
func (r *Rule) Names(protocol Protocol, port uint16) bool { return r.Ports.Contains(protocol, port) }

// Limits reports whether the rule can drop or audit a source for its rate.
func (r *Rule) Limits() bool { return r.Rate != Rate{} && len(r.Ports) > 0 }

// Guards reports whether the rule can drop or audit a source for who it is.
func (r *Rule) Guards() bool { return !r.Public && len(r.Ports) > 0 }

// Enforces reports whether the rule can drop a source for who it is.
func (r *Rule) Enforces() bool { return r.Mode == Enforce && r.Guards() }

// Audits reports whether any rule can audit a packet.
func (rs *Ruleset) Audits() bool {
	return rs.Mode == Audit || slices.ContainsFunc(rs.Rules, func(r Rule) bool { return (r.Guards() || r.Limits()) && r.Mode == Audit })
}

// Default returns the rule that decides what no other names, or nil if that passes.
func (rs *Ruleset) Default() *Rule {
	if last := len(rs.Rules) - 1; last >= 0 && rs.Rules[last].Name == DefaultRule {
		return &rs.Rules[last]
	}
	return nil
}

func (rs *Ruleset) guardsNothing() bool { return rs == nil || rs.Mode == Disabled }

func (rs *Ruleset) rules() []Rule {
	if rs.guardsNothing() {
		return nil
	}
	return rs.Rules
}

// NamesInterface reports whether a pattern in Interfaces matches the name.
func (rs *Ruleset) NamesInterface(name string) bool {
	return slices.ContainsFunc(rs.Interfaces, func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // The policy reader has checked the pattern.
		return matched
	})
}

// Counted returns the rules under which packets are counted: Rules, those that judge only pods here, and Block.
func (rs *Ruleset) Counted() []Rule {
	counted := slices.Clone(rs.Rules)
	for _, r := range rs.PodGuard.Rules {
		if r.Guards() && !slices.ContainsFunc(rs.Rules, func(here Rule) bool { return here.Name == r.Name }) {
			counted = append(counted, r.Rule)
		}
	}
	if rs.Block != nil {
		counted = append(counted, *rs.Block)
	}
	return counted
}

// WantsMembers reports whether any rule gives way because Kubernetes has not answered.
func (rs *Ruleset) WantsMembers() bool {
	return slices.ContainsFunc(rs.Counted(), func(r Rule) bool { return r.AuditReason != "" }) ||
		slices.ContainsFunc(rs.PodGuard.Rules, func(r PodRule) bool { return r.AuditReason != "" })
}

// RuleNames maps the ID of every rule that is counted, and of HiddenPorts and BannedRule, to its name.
func (rs *Ruleset) RuleNames() map[RuleID]string {
	names := map[RuleID]string{IDOf(HiddenPorts): HiddenPorts, IDOf(BannedRule): BannedRule}
	for _, rule := range rs.Counted() {
		names[rule.ID()] = rule.Name
	}
	return names
}

// Digest identifies everything in the Ruleset that the kernel is told.
func (rs *Ruleset) Digest() string {
	text := fmt.Appendf(nil, "%s %s %s %q\n", rs.Mode, rs.FastPath, rs.Fallback, rs.Interfaces)
	for _, set := range rs.IPSets {
		text = fmt.Appendf(text, "source %q %q %x\n", set.Name, set.Via, set.Members.Digest())
	}
	for _, rule := range rs.Rules {
		text = fmt.Appendf(text, "rule %q %s %d %t %d\n", rule.Name, rule.Mode, rule.Ports, rule.Public, rule.IPSets)
		if rule.Scoped() || rule.Limits() || rule.Reject {
			text = fmt.Appendf(text, "with %q %q %t\n", rule.Where(), rule.Rate, rule.Reject)
		}
	}
	if rs.Block != nil {
		text = fmt.Appendf(text, "block %s %d\n", rs.Block.Mode, rs.Block.IPSets)
	}
	text = fmt.Appendf(text, "cluster %d alone %d addresses %x\n", rs.Cluster, rs.NamedAlone, rs.Addresses.Digest())
	for _, rule := range rs.PodGuard.Rules {
		text = fmt.Appendf(text, "pods %q %s %d %t %x %x %x\n", rule.Name, rule.Mode, rule.Ports, rule.Public,
			rs.PodGuard.Pods.Digest(), rule.Nodes.Digest(), rule.Admitted.Digest())
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:16])
}
