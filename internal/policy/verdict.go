package policy

import (
	"net/netip"
	"slices"
)

// Packet is what a verdict depends on, for a packet addressed to this node that is not a reply.
type Packet struct {
	Source netip.Addr
	// Destination is the address before DNAT. If it is not set, no rule with `to` applies.
	Destination netip.Addr
	Protocol    Protocol
	// Port is the destination port, or the type of an ICMP message.
	Port, SourcePort uint16
	// Banned is set if a ban holds Source.
	Banned bool
	// Interface is where IP receives the packet. If it is empty, no zone with `via` counts.
	Interface string
	// Parent names the device under Interface, if that is a macvlan or ipvlan, and VRF the VRF that it is in.
	// `via` may name any of the three.
	Parent, VRF string
	// Forged is set if Source is private, Interface has only public addresses of its family,
	// and the route back leaves by another. Then only a zone with `via` counts.
	Forged bool
	// PortsHidden is set for a packet that may carry any port and shows none.
	PortsHidden bool
}

// Action is what becomes of a packet.
type Action string

// The actions. An audited packet is counted and reported, and passes.
const (
	Pass    Action = "pass"
	Drop    Action = "drop"
	Audited Action = "audit"
)

// Verdict is an action and what led to it.
type Verdict struct {
	Action Action
	// Rule is the rule that decided, or nil if none names the port.
	// For hidden ports it is the first enforced rule that does not allow the source.
	Rule *Rule
	// IPSet is what let the packet pass or had it blocked, or nil.
	IPSet *IPSet
	// Essential is what let the packet pass although a rule, `block` or a ban would not have, or nil.
	Essential *Essential
}

// Loopback is the interface on which nothing is guarded.
const Loopback = "lo"

// Judge is the reference verdict, against which both kernel layers are tested. It leaves out what a Rate does
// to a packet that passes, and a rejected packet counts as dropped.
func (rs *Ruleset) Judge(p Packet) Verdict {
	if rs.Mode == Disabled || p.Interface == Loopback {
		return Verdict{Action: Pass}
	}
	verdict := rs.judgeSource(p)
	if verdict.Action == Pass && (verdict.Rule == nil || !verdict.Rule.Limits()) || p.PortsHidden {
		return verdict
	}
	if essential := rs.essentialFor(p); essential != nil {
		return Verdict{Action: Pass, Essential: essential}
	}
	return verdict
}

func (rs *Ruleset) judgeSource(p Packet) Verdict {
	if rule, set := rs.barring(p); rule != nil {
		return Verdict{Action: rule.refusal(), Rule: rule, IPSet: set}
	}
	if p.PortsHidden {
		for i := range rs.Rules {
			if rule := &rs.Rules[i]; rule.Enforces() && rs.firstHolding(rule.IPSets, p) == nil {
				return Verdict{Action: Drop, Rule: rule}
			}
		}
		return Verdict{Action: Pass}
	}
	rule := rs.RuleFor(p)
	if rule == nil || rule.Public {
		return Verdict{Action: Pass, Rule: rule}
	}
	if source := rs.firstHolding(rule.IPSets, p); source != nil {
		return Verdict{Action: Pass, Rule: rule, IPSet: source}
	}
	return Verdict{Action: rule.refusal(), Rule: rule}
}

func (r *Rule) refusal() Action {
	if r.Mode == Audit {
		return Audited
	}
	return Drop
}

// RuleFor returns the rule that decides a packet's port, at its destination and on its interface, or nil.
func (rs *Ruleset) RuleFor(p Packet) *Rule {
	for i := range rs.Rules {
		if rs.Rules[i].Names(p.Protocol, p.Port) && rs.Rules[i].Holds(p) {
			return &rs.Rules[i]
		}
	}
	return nil
}

func (rs *Ruleset) firstHolding(sets []int, p Packet) *IPSet {
	for _, i := range sets {
		if set := &rs.IPSets[i]; set.countsFor(p) && set.Members.Contains(p.Source) {
			return set
		}
	}
	return nil
}

func (s *IPSet) countsFor(p Packet) bool {
	if len(s.Via) == 0 {
		return !p.Forged
	}
	return p.arrivesVia(s.Via)
}

func (p Packet) arrivesVia(patterns []string) bool {
	return slices.ContainsFunc([]string{p.Interface, p.Parent, p.VRF}, func(name string) bool { return name != "" && MatchesVia(patterns, name) })
}
