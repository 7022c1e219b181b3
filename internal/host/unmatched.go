package host

import (
	"cmp"
	"fmt"
	"slices"

	"portguard/internal/policy"
)

// UnmatchedVia warns of each `via` that matches nothing here. That is no mistake,
// as the interface may come later, but a typo cuts members off.
func (s *Snapshot) UnmatchedVia(rs *policy.Ruleset) []string {
	var warnings []string
	for _, source := range rs.IPSets {
		if len(source.Via) == 0 || s.hasInterface(source.CountsOn) {
			continue
		}
		warning := fmt.Sprintf("zone %q: via %q matches no interface of this host, so its members count as outsiders; see `ip link` for the names",
			cmp.Or(source.Zone, source.Name), source.Via)
		if !slices.Contains(warnings, warning) {
			warnings = append(warnings, warning)
		}
	}
	return warnings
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
