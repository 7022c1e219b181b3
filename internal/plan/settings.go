// Package plan says what a policy would do to this node, before it is enforced. It changes nothing.
package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"portguard/internal/policy"
)

// Settings describes the changes that bear on no port in particular.
func Settings(before, after *policy.Ruleset) []string {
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

// SplitByRule cuts a range wherever a rule's ports start or end in any of the Rulesets, which may be nil.
func SplitByRule(ports policy.PortRange, rulesets ...*policy.Ruleset) []policy.PortRange {
	var starts []uint16
	for _, rs := range rulesets {
		if rs == nil {
			continue
		}
		for _, rule := range rs.Rules {
			for _, named := range rule.Ports {
				if named.Protocol == ports.Protocol {
					starts = append(starts, named.First, named.Last+1) // After 65535 comes 0, which cuts nothing.
				}
			}
		}
	}
	slices.Sort(starts)
	var parts []policy.PortRange
	for _, start := range starts {
		if ports.First < start && start <= ports.Last {
			parts = append(parts, policy.PortRange{Protocol: ports.Protocol, First: ports.First, Last: start - 1})
			ports.First = start
		}
	}
	return append(parts, ports)
}
