package host

import (
	"cmp"
	"fmt"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// via is one `via` of a policy.
type via struct {
	names []string
	// owner is the zone or rule that has it, and ifUnmatched what follows if no interface fits.
	owner, ifUnmatched string
}

func viasOf(rs *policy.Ruleset) (vias []via) {
	for _, set := range rs.IPSets {
		if len(set.Via) > 0 {
			vias = append(vias, via{set.Via, fmt.Sprintf("zone %q", cmp.Or(set.Zone, set.Name)), "its members count as outsiders"})
		}
	}
	for _, rule := range rs.Rules {
		if len(rule.Via) > 0 {
			vias = append(vias, via{rule.Via, fmt.Sprintf("rule %q", rule.Name), "the rule decides nothing"})
		}
	}
	return vias
}

// UnmatchedVia warns of each `via` and `to` that matches nothing here. That is no mistake,
// as the interface or address may come later, but a typo cuts members off or leaves a port open.
func (s *Snapshot) UnmatchedVia(rs *policy.Ruleset) []string {
	var warnings []string
	for _, v := range viasOf(rs) {
		if s.hasInterface(func(name string) bool { return policy.MatchesVia(v.names, name) }) {
			continue
		}
		warning := fmt.Sprintf("%s: via %q matches no interface of this host, so %s; see `ip link` for the names", v.owner, v.names, v.ifUnmatched)
		if !slices.Contains(warnings, warning) {
			warnings = append(warnings, warning)
		}
	}
	for _, rule := range rs.Rules {
		if !rule.To.IsEmpty() && !s.ownsAny(rule.To, rs) {
			warnings = append(warnings, fmt.Sprintf("rule %q: `%s` names no address of this host, so the rule decides nothing; "+
				"if NAT takes that address in, list it under `addresses`", rule.Name, policy.Scope{To: rule.To}.Where()))
		}
	}
	return warnings
}

func (s *Snapshot) ownsAny(addresses addrset.Set, rs *policy.Ruleset) bool {
	return addresses.Without(addrset.Of(s.Local...)).Without(rs.Addresses).Digest() != addresses.Digest()
}

// CheckVia refuses a `via` that names an enslaved port, on which IP never receives a packet.
func (s *Snapshot) CheckVia(rs *policy.Ruleset) error {
	var problems policy.Problems
	for _, v := range viasOf(rs) {
		for _, name := range v.names {
			link := s.Named(name)
			if link == nil || s.Receiver(link) == link {
				continue
			}
			master := s.Receiver(link)
			instead := fmt.Sprintf("%q", master.Name)
			if master.Kind == "openvswitch" { // Its one master stands for all its bridges.
				instead = "the Open vSwitch bridge that holds the address"
			}
			problems = append(problems, policy.Problem{Message: fmt.Sprintf(
				"%s: via names %q, which is a port of %q, so no packet would match; name %s instead", v.owner, name, master.Name, instead)})
		}
	}
	if len(problems) == 0 {
		return nil
	}
	return problems
}

// Check refuses what CheckVia does, and a policy whose only layer would attach to no interface.
// It is for a change that an operator asks for: at boot the interface may be yet to come.
func (s *Snapshot) Check(rs *policy.Ruleset) error {
	if rs.Fallback == policy.Nftables || !s.attachesNowhere(rs) {
		return s.CheckVia(rs)
	}
	return fmt.Errorf("`interfaces` %q matches no interface of this host and there is no fallback, so nothing would be guarded; "+
		"see `ip link` for the names, or set fallback to nftables", rs.Interfaces)
}

func (s *Snapshot) attachesNowhere(rs *policy.Ruleset) bool {
	if rs.Mode == policy.Disabled || rs.FastPath == policy.NoFastPath || len(rs.Interfaces) == 0 {
		return false
	}
	return !s.hasInterface(rs.NamesInterface)
}

func (s *Snapshot) hasInterface(matches func(name string) bool) bool {
	return slices.ContainsFunc(s.Interfaces, func(link Interface) bool { return !link.Loopback && matches(link.Name) })
}
