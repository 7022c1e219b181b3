// Package advise answers the operator's questions: what is exposed (scan), what a first policy could be (init),
// what a change would do (plan), whom to admit (suggest), and why a packet fares as it does (explain).
// It never changes the kernel.
package advise

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// SettingChanges describes the changes that bear on no port in particular.
func SettingChanges(before, after *policy.Ruleset) []string {
	settings := []string{}
	if before.Mode == policy.Disabled || after.Mode == policy.Disabled {
		return settings
	}
	interfaces := func(rs *policy.Ruleset) string { return cmp.Or(strings.Join(rs.Interfaces, ", "), "the default") }
	for _, s := range [][3]string{
		{"fastPath", string(before.FastPath), string(after.FastPath)},
		{"fallback", string(before.Fallback), string(after.Fallback)},
		{"interfaces", interfaces(before), interfaces(after)},
	} {
		if s[1] != s[2] {
			settings = append(settings, fmt.Sprintf("%s: %s -> %s", s[0], s[1], s[2]))
		}
	}
	return settings
}

// ViaWarnings warns of each zone whose private addresses count on an interface with a public address
// of the same IP version. Anyone who can send to that interface can claim to be one of them.
func ViaWarnings(rs *policy.Ruleset, h *host.Snapshot) []policy.Problem {
	if rs.Mode == policy.Disabled {
		return nil
	}
	var warnings []policy.Problem
	for i := range rs.IPSets {
		set := &rs.IPSets[i]
		trusted := set.Members.Intersect(addrset.PrivateRanges)
		var public, private []string
		for _, link := range h.Interfaces {
			if link.Loopback || link.PerPod || link.Name == host.ServiceLink || !set.CountsOn(link.Name) {
				continue
			}
			forgeable := trusted
			if len(set.Via) == 0 {
				forgeable = trusted.Without(h.Forged(&link)) // The layers drop these.
			}
			if addr, ok := publicAddress(link, forgeable); ok {
				public = append(public, fmt.Sprintf("%q (%s)", link.Name, addr))
			} else if slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return trusted.Intersects(addrset.Of(p)) }) {
				private = append(private, fmt.Sprintf("%q", link.Name))
			}
		}
		if len(public) == 0 {
			continue
		}
		fix := "if they arrive on other interfaces, list those under `via` in their zone"
		if len(private) > 0 {
			fix = fmt.Sprintf("give their zone `via: [%s]`, with any other interface on which they arrive", strings.Join(private, ", "))
		}
		warning := policy.Problem{Message: fmt.Sprintf(
			"the private addresses of %q are trusted on the public interface %s, where they can be forged; %s",
			cmp.Or(set.Zone, set.Name), strings.Join(public, " and "), fix)}
		if !slices.Contains(warnings, warning) { // A zone can have several IPSets.
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

// publicAddress finds a public address on the link, of an IP version that trusted has.
func publicAddress(link host.Interface, trusted addrset.Set) (netip.Addr, bool) {
	for _, prefix := range link.Addresses {
		if _, family := addrset.Number(prefix.Addr()); addrset.IsPublic(prefix.Addr()) && len(trusted.RangesOf(family)) > 0 {
			return prefix.Addr(), true
		}
	}
	return netip.Addr{}, false
}
