package policy

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"path"
	"slices"
	"strings"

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
	// IPSets holds what the rules allow. Each is used by at least one rule.
	IPSets []IPSet
	// Rules holds the rules that apply on this node, in order.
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
	return len(s.Via) == 0 || slices.ContainsFunc(s.Via, func(pattern string) bool {
		prefix, wild := strings.CutSuffix(pattern, "*")
		return iface == pattern || wild && strings.HasPrefix(iface, prefix)
	})
}

// Rule names ports and who may reach them.
type Rule struct {
	// Name is unique in the Ruleset. It is the user's text: quote it.
	Name string
	// Mode is Enforce or Audit, with the policy's own mode already applied.
	Mode Mode
	// Ports holds only what this rule decides: what an earlier rule names is taken out,
	// so no two rules overlap. The ranges are sorted and disjoint, and there may be none.
	Ports []PortRange
	// Public is set when the rule allows every source on every interface.
	Public bool
	// IPSets indexes Ruleset.IPSets. One match lets a packet pass.
	IPSets []int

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

// HiddenPorts is the name under which packets that hide their ports are counted. No rule may have it.
const HiddenPorts = "(hidden-ports)"

// IDOf returns the ID of the rule with that name.
func IDOf(name string) RuleID {
	sum := sha256.Sum256([]byte(name))
	return RuleID(binary.BigEndian.Uint64(sum[:]))
}

// ID returns the rule's ID.
func (r *Rule) ID() RuleID { return IDOf(r.Name) }

// Names reports whether the port is among the rule's.
func (r *Rule) Names(protocol Protocol, port uint16) bool {
	return slices.ContainsFunc(r.Ports, func(ports PortRange) bool { return ports.Contains(protocol, port) })
}

// Guards reports whether the rule can drop or audit anything.
func (r *Rule) Guards() bool { return !r.Public && len(r.Ports) > 0 }

// Enforces reports whether the rule can drop anything.
func (r *Rule) Enforces() bool { return r.Mode == Enforce && r.Guards() }

// Audits reports whether any rule can audit a packet.
func (rs *Ruleset) Audits() bool {
	return slices.ContainsFunc(rs.Rules, func(r Rule) bool { return r.Guards() && !r.Enforces() })
}

// NamesInterface reports whether a pattern in Interfaces matches the name.
func (rs *Ruleset) NamesInterface(name string) bool {
	return slices.ContainsFunc(rs.Interfaces, func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // The policy reader has checked the pattern.
		return matched
	})
}

// Counted returns the rules under which packets are counted: Rules, and then those that judge only pods here.
func (rs *Ruleset) Counted() []Rule {
	counted := slices.Clone(rs.Rules)
	for _, r := range rs.PodGuard.Rules {
		if r.Guards() && !slices.ContainsFunc(rs.Rules, func(here Rule) bool { return here.Name == r.Name }) {
			counted = append(counted, r.Rule)
		}
	}
	return counted
}

// WantsMembers reports whether any rule gives way because Kubernetes has not answered.
func (rs *Ruleset) WantsMembers() bool {
	return slices.ContainsFunc(rs.Rules, func(r Rule) bool { return r.AuditReason != "" }) ||
		slices.ContainsFunc(rs.PodGuard.Rules, func(r PodRule) bool { return r.AuditReason != "" })
}

// RuleNames maps the ID of every rule that is counted, and of HiddenPorts, to its name.
func (rs *Ruleset) RuleNames() map[RuleID]string {
	names := map[RuleID]string{IDOf(HiddenPorts): HiddenPorts}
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
	}
	for _, rule := range rs.PodGuard.Rules {
		text = fmt.Appendf(text, "pods %q %s %d %t %x %x %x\n", rule.Name, rule.Mode, rule.Ports, rule.Public,
			rs.PodGuard.Pods.Digest(), rule.Nodes.Digest(), rule.Admitted.Digest())
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:16])
}
