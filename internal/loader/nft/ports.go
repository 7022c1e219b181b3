package nft

import (
	"slices"

	"github.com/google/nftables/expr"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

var (
	portProtocols = [...]policy.Protocol{policy.TCP, policy.UDP, policy.SCTP}
	everyPort     = policy.NewPortSet(policy.DefaultPorts, policy.Ping)
)

func only(ports policy.PortSet, protocol policy.Protocol) policy.PortSet {
	return slices.DeleteFunc(slices.Clone(ports), func(r policy.PortRange) bool { return r.Protocol != protocol })
}

func protocolsOf(ports policy.PortSet, havePorts bool) (protocols []policy.Protocol) {
	for _, r := range ports {
		if r.Protocol.HasPorts() == havePorts && !slices.Contains(protocols, r.Protocol) {
			protocols = append(protocols, r.Protocol)
		}
	}
	return protocols
}

func withPorts(ports policy.PortSet) []policy.Protocol { return protocolsOf(ports, true) }
func portless(ports policy.PortSet) []policy.Protocol  { return protocolsOf(ports, false) }

func without(protocols []policy.Protocol, some ...policy.Protocol) []policy.Protocol {
	return slices.DeleteFunc(slices.Clone(protocols), func(p policy.Protocol) bool { return slices.Contains(some, p) })
}

func withoutPing(protocols []policy.Protocol) []policy.Protocol {
	return without(protocols, policy.Ping4, policy.Ping6)
}

func withoutICMP(protocols []policy.Protocol) []policy.Protocol {
	return without(withoutPing(protocols), policy.ICMP, policy.ICMPv6)
}

// onTheWire replaces ping by the protocols that carry it.
func onTheWire(protocols []policy.Protocol) []policy.Protocol {
	for _, f := range families {
		if slices.Contains(protocols, f.ping) {
			protocols = append(without(protocols, f.ping, f.icmp), f.icmp)
		}
	}
	return protocols
}

func (l *layout) isOneOf(protocols []policy.Protocol) code {
	if len(protocols) == 1 {
		return isProtocol(protocols[0])
	}
	var numbers []policy.PortRange
	for _, p := range protocols {
		numbers = append(numbers, policy.PortRange{First: uint16(p), Last: uint16(p)})
	}
	const fewProtocols = 8
	return join(meta(expr.MetaKeyL4PROTO), isIn(l.use(rangeSet("protocols", protocolKey, merged(numbers), fewProtocols))))
}

// portSet returns the set of the port numbers, whatever their protocols.
func portSet(label string, ports policy.PortSet, few int) *set {
	var numbers []policy.PortRange
	for _, r := range ports {
		if r.Protocol.HasPorts() {
			numbers = append(numbers, policy.PortRange{First: r.First, Last: r.Last})
		}
	}
	return rangeSet(label, portsKey, merged(numbers), few)
}

func merged(numbers []policy.PortRange) (ranges []addrset.Range) {
	for _, r := range policy.NewPortSet(numbers) {
		ranges = append(ranges, addrset.Range{First: addrset.Addr{Lo: uint64(r.First)}, Last: addrset.Addr{Lo: uint64(r.Last)}})
	}
	return ranges
}
