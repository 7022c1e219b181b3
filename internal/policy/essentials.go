package policy

import (
	"slices"

	"portguard/internal/addrset"
)

// Essential is traffic without which a host drops off its network. It passes before `block`, bans and rules.
type Essential struct {
	Name     string
	Family   addrset.Family
	Protocol Protocol
	// Ports holds destination ports, or ICMP types. If it is empty, the whole protocol is meant.
	Ports []uint16
	// SourcePort is zero if any will do.
	SourcePort uint16
}

var essentials = []Essential{
	{"ICMP errors and path MTU", addrset.IPv4, ICMP, []uint16{3, 11, 12}, 0},
	{"ICMPv6 errors and path MTU", addrset.IPv6, ICMPv6, []uint16{1, 2, 3, 4}, 0},
	{"neighbour and router discovery", addrset.IPv6, ICMPv6, []uint16{133, 134, 135, 136, 137}, 0},
	{"MLD", addrset.IPv6, ICMPv6, []uint16{130, 131, 132, 143}, 0},
	{"IGMP", addrset.IPv4, IGMP, nil, 0},
	{"DHCP answers", addrset.IPv4, UDP, []uint16{68}, 67},
	// RFC 8415 lets a server answer from any port.
	{"DHCPv6 answers", addrset.IPv6, UDP, []uint16{546}, 0},
}

// EssentialPorts is what a rule takes from the essentials by naming it alone, not within a range.
var EssentialPorts = PortSet{{Protocol: IGMP}, {UDP, 68, 68}, {UDP, 546, 546}}

// Essentials returns those that no rule has taken.
func (rs *Ruleset) Essentials() []Essential {
	return slices.DeleteFunc(slices.Clone(essentials), func(e Essential) bool {
		return slices.ContainsFunc(rs.NamedAlone, func(alone PortRange) bool { return e.names(alone.Protocol, alone.First) })
	})
}

func (e Essential) names(protocol Protocol, port uint16) bool {
	return e.Protocol == protocol && (len(e.Ports) == 0 || slices.Contains(e.Ports, port))
}

func (rs *Ruleset) essentialFor(p Packet) *Essential {
	_, family := addrset.Number(p.Source)
	for i, e := range essentials {
		if e.Family == family && e.names(p.Protocol, p.Port) && (e.SourcePort == 0 || e.SourcePort == p.SourcePort) &&
			!rs.NamedAlone.Contains(p.Protocol, p.Port) {
			return &essentials[i]
		}
	}
	return nil
}

// portsBeside returns the rule's ports, less the essential ones that only other rules name alone.
func (ru *RuleSpec) portsBeside(namedAlone PortSet) PortSet {
	return ru.Ports.Without(namedAlone.Without(ru.NamedAlone))
}
