package policy

import (
	"net/netip"
	"slices"
)

// Packet is what a verdict depends on, for a packet addressed to this node that is not a reply.
type Packet struct {
	Source   netip.Addr
	Protocol Protocol
	Port     uint16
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
	// IPSet is what let the packet pass, or nil.
	IPSet *IPSet
}

// Loopback is the interface on which nothing is guarded.
const Loopback = "lo"

// Judge is the reference verdict, against which both kernel layers are tested.
func (rs *Ruleset) Judge(p Packet) Verdict {
	if rs.Mode == Disabled || p.Interface == Loopback {
		return Verdict{Action: Pass}
	}
	if p.PortsHidden {
		for i := range rs.Rules {
			if rule := &rs.Rules[i]; rule.Enforces() && rs.admitting(rule, p) == nil {
				return Verdict{Action: Drop, Rule: rule}
			}
		}
		return Verdict{Action: Pass}
	}
	rule := rs.RuleFor(p.Protocol, p.Port)
	if rule == nil || rule.Public {
		return Verdict{Action: Pass, Rule: rule}
	}
	if source := rs.admitting(rule, p); source != nil {
		return Verdict{Action: Pass, Rule: rule, IPSet: source}
	}
	if rule.Mode == Audit {
		return Verdict{Action: Audited, Rule: rule}
	}
	return Verdict{Action: Drop, Rule: rule}
}

// RuleFor returns the rule that decides a port, or nil.
func (rs *Ruleset) RuleFor(protocol Protocol, port uint16) *Rule {
	for i := range rs.Rules {
		if rs.Rules[i].Names(protocol, port) {
			return &rs.Rules[i]
		}
	}
	return nil
}

func (rs *Ruleset) admitting(rule *Rule, p Packet) *IPSet {
	for _, i := range rule.IPSets {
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
	return slices.ContainsFunc([]string{p.Interface, p.Parent, p.VRF}, func(name string) bool { return name != "" && s.CountsOn(name) })
}
