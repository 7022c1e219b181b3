package fastpath

import (
	"fmt"
	"net/netip"
	"slices"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// selection is the interfaces on which a Ruleset wants the fast path.
type selection struct {
	rules      *policy.Ruleset
	host       *host.Snapshot
	usesVia    bool
	interfaces []*host.Interface
	// exits holds the interfaces by which a flow may leave whose replies come in on those.
	exits []*host.Interface
	// uppers holds, by index, the devices that may take a packet over from an interface.
	uppers map[int][]*host.Interface
}

func selectInterfaces(rs *policy.Ruleset, h *host.Snapshot) *selection {
	s := &selection{rules: rs, host: h, uppers: map[int][]*host.Interface{}}
	if rs == nil || rs.FastPath == policy.NoFastPath {
		return s
	}
	s.usesVia = usesVia(rs)
	for i := range h.Interfaces {
		iface := &h.Interfaces[i]
		if iface.Parent != 0 {
			s.uppers[iface.Parent] = append(s.uppers[iface.Parent], iface)
		}
		if master := h.Interface(iface.Master); master != nil && !isLocal(master) {
			s.uppers[iface.Index] = append(s.uppers[iface.Index], master)
		}
	}
	for i := range h.Interfaces {
		if iface := &h.Interfaces[i]; isNamed(rs, iface) {
			s.add(iface)
		}
	}
	slices.SortFunc(s.interfaces, func(a, b *host.Interface) int { return a.Index - b.Index })
	for i := range h.Interfaces {
		if iface := &h.Interfaces[i]; len(s.interfaces) > 0 && !isLocal(iface) && (!iface.PerPod || s.has(iface.Index)) {
			s.exits = append(s.exits, iface)
		}
	}
	return s
}

// isLocal reports whether all that tc sees on a device is the node talking to itself.
func isLocal(iface *host.Interface) bool { return iface.Loopback || iface.Kind == "vrf" }

func isNamed(rs *policy.Ruleset, iface *host.Interface) bool {
	if isLocal(iface) || len(rs.Interfaces) == 0 {
		return !isLocal(iface) && !iface.PerPod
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
	// A lower device leaves the last word on `via`, on forged sources and on what a bridge may pass on, to those above it.
	for _, upper := range s.uppers[iface.Index] {
		if s.usesVia || upper.Kind == "bridge" || !s.host.Forged(upper).IsEmpty() {
			s.add(upper)
		}
	}
}

// whyNotXDP says why XDP would be wrong on an interface, whatever its driver can do.
func (s *selection) whyNotXDP(iface *host.Interface) string {
	switch {
	case !iface.Ethernet:
		return "XDP needs an Ethernet header"
	case iface.Kind == "bond":
		return "XDP runs on the bond's ports"
	case s.stackedEntry(iface).BelowBridge:
		return "XDP cannot tell which frames the bridge above passes on"
	case s.usesVia && slices.ContainsFunc(s.uppers[iface.Index], func(u *host.Interface) bool { return u.Parent == iface.Index }):
		return "`via` needs to know which device above takes a packet, and XDP cannot tell"
	case s.rules.Fallback == policy.NoFallback && s.carriesVLAN(iface) && !s.host.Forged(iface).IsEmpty():
		return "it is public, and XDP cannot tell a forged private source from one for the VLAN above"
	}
	return ""
}

func (s *selection) carriesVLAN(iface *host.Interface) bool {
	return slices.ContainsFunc(s.uppers[iface.Index], func(upper *host.Interface) bool { return upper.Kind == "vlan" })
}

// isConfigured reports whether whatever sets up the network is done with an interface.
func (s *selection) isConfigured(iface *host.Interface) bool {
	hasAddress := slices.ContainsFunc(iface.Addresses, func(address netip.Prefix) bool { return !address.Addr().IsLinkLocalUnicast() })
	return iface.Up && (hasAddress || slices.ContainsFunc(s.uppers[iface.Index], s.isConfigured))
}

// forgedSources gives the entries of the map of that name.
func (s *selection) forgedSources() map[bpfForgedPrefix]bool {
	const ifindexBits = 32
	entries := map[bpfForgedPrefix]bool{}
	for _, iface := range s.interfaces {
		// A NIC may take the tag off before XDP sees it.
		if s.rules.FastPath == policy.XDP && s.carriesVLAN(iface) && s.whyNotXDP(iface) == "" {
			continue
		}
		for prefix := range s.host.Forged(iface).Prefixes() {
			words, version := wordsOf(prefix.Addr())
			key := bpfForgedPrefix{PrefixBits: uint32(ifindexBits + versionBits + prefix.Bits()), Ifindex: uint32(iface.Index), IpVersion: uint32(version)}
			key.Address.Words = words
			entries[key] = true
		}
	}
	return entries
}
