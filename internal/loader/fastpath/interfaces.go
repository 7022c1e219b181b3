package fastpath

import (
	"fmt"
	"slices"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// selection is the interfaces on which a Ruleset wants the fast path.
type selection struct {
	rules      *policy.Ruleset
	interfaces []*host.Interface
	// uppers holds, by index, the devices that may take a packet over from an interface.
	uppers map[int][]*host.Interface
}

func selectInterfaces(rs *policy.Ruleset, h *host.Snapshot) *selection {
	s := &selection{rules: rs, uppers: map[int][]*host.Interface{}}
	if rs == nil || rs.FastPath == policy.NoFastPath {
		return s
	}
	for i := range h.Interfaces {
		iface := &h.Interfaces[i]
		if iface.Parent != 0 {
			s.uppers[iface.Parent] = append(s.uppers[iface.Parent], iface)
		}
		if master := h.Interface(iface.Master); master != nil {
			s.uppers[iface.Index] = append(s.uppers[iface.Index], master)
		}
	}
	for i := range h.Interfaces {
		if iface := &h.Interfaces[i]; isNamed(rs, iface) {
			s.add(iface)
		}
	}
	slices.SortFunc(s.interfaces, func(a, b *host.Interface) int { return a.Index - b.Index })
	return s
}

func isNamed(rs *policy.Ruleset, iface *host.Interface) bool {
	if iface.Loopback || len(rs.Interfaces) == 0 {
		return !iface.Loopback && !iface.PerPod
	}
	return rs.NamesInterface(iface.Name)
}

// unmatched describes an `interfaces` list that names nothing, or returns "".
// That is no error, because at boot the guard comes before the NICs.
func (s *selection) unmatched() string {
	if len(s.interfaces) > 0 || len(s.rules.Interfaces) == 0 {
		return ""
	}
	return fmt.Sprintf("no interface matches `interfaces` %q, so the fast path guards nothing", s.rules.Interfaces)
}

func (s *selection) has(ifindex int) bool {
	return slices.ContainsFunc(s.interfaces, func(iface *host.Interface) bool { return iface.Index == ifindex })
}

func (s *selection) add(iface *host.Interface) {
	if s.has(iface.Index) {
		return
	}
	s.interfaces = append(s.interfaces, iface)
	// A lower device leaves the last word on `via`, and on what a bridge may pass on, to those above it.
	for _, upper := range s.uppers[iface.Index] {
		if usesVia(s.rules) || upper.Kind == "bridge" {
			s.add(upper)
		}
	}
}

// countsOn returns the sets that count on the named interface.
func (s *selection) countsOn(name string) (mask bpfIpSetMask) {
	for i := range s.rules.IPSets {
		if set := &s.rules.IPSets[i]; len(set.Via) == 0 || name != "" && set.CountsOn(name) {
			mask.add(i)
		}
	}
	return mask
}

// entryFor tells the program about an interface.
func (s *selection) entryFor(iface *host.Interface, audits bool) bpfInterface {
	here := s.countsOn(iface.Name)
	entry := bpfInterface{CountsHere: here, CountsHereOrAbove: here, Audits: audits}
	for _, upper := range s.uppers[iface.Index] {
		above := s.entryFor(upper, audits)
		entry.CountsHereOrAbove.merge(above.CountsHereOrAbove)
		// A master takes every packet, and nothing in a frame shows that an ipvlan will take it.
		if upper.Index == iface.Master || upper.Kind == "ipvlan" {
			entry.CountsHere.merge(above.CountsHereOrAbove)
		}
		if upper.Kind == "bridge" || above.BelowBridge && upper.Index == iface.Master {
			entry.BelowBridge = true
		}
	}
	return entry
}

// whyNotXDP says why XDP would be wrong on an interface, whatever its driver can do.
func (s *selection) whyNotXDP(iface *host.Interface) string {
	switch {
	case !iface.Ethernet:
		return "XDP needs an Ethernet header"
	case iface.Kind == "bond":
		return "XDP runs on the bond's ports"
	case s.entryFor(iface, false).BelowBridge:
		return "XDP cannot tell which frames the bridge above passes on"
	case usesVia(s.rules) && slices.ContainsFunc(s.uppers[iface.Index], func(u *host.Interface) bool { return u.Parent == iface.Index }):
		return "`via` needs to know which device above takes a packet, and XDP cannot tell"
	}
	return ""
}
