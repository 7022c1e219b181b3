package nft

import (
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

const loopbackIndex = 1

// exempt returns a jump that accepts what no rule applies to. Members never get this far.
func (l *layout) exempt(in inputs) code {
	return jump(l.shared("exempt", func(c *chain) { l.addExemptions(c, in, l.judged) }))
}

// addExemptions leaves out what cannot arrive for those ports.
func (l *layout) addExemptions(c *chain, in inputs, ports policy.PortSet) {
	c.add("", meta(expr.MetaKeyIIF), equals(hostOrder(loopbackIndex)...), accept())
	l.acceptReplies(c, ports)
	l.acceptEssentials(c, in.ruleset.Essentials(), ports)
	if in.helpers {
		const related, expected = 1 << 2, 1 << 0
		c.add("", conntrackHas(expr.CtKeySTATE, related), accept())
		c.add("the rest of a related flow", conntrackHas(expr.CtKeySTATUS, expected), accept())
	}
	l.acceptForwarded(c, arriving, in.forwarded)

	// Prerouting runs again on a VRF's device, which is also where the VRF's local traffic comes in.
	onVRF, onInterface := arrivesOnKind("vrf"), routeType(expr.Fib{FlagDADDR: true, FlagIIF: true})
	c.add("judged on the VRF's interface", onVRF, onInterface, compare(expr.CmpOpNeq, hostOrder(unix.RTN_LOCAL)...), accept())
	for _, inVRF := range l.inSet("vrf_addresses", in.inVRF, arriving.local) {
		c.add("judged on the VRF's interface, or local", onVRF, inVRF, accept())
		c.add("for this node, in a VRF", inVRF, goBack())
	}

	local := l.use(plainSet("local_routes", routeTypeKey, [][]byte{
		hostOrder(unix.RTN_LOCAL), hostOrder(unix.RTN_BROADCAST), hostOrder(unix.RTN_ANYCAST), hostOrder(unix.RTN_MULTICAST),
	}))
	anywhere := routeType(expr.Fib{FlagDADDR: true})
	c.add("for this node, the usual way", anywhere, equals(hostOrder(unix.RTN_LOCAL)...), goBack())
	c.add("for this node", anywhere, isIn(local), goBack())
	c.add("for this interface, in a VRF", onInterface, isIn(local), goBack())
	c.add("even with no route", ipv4.field(arriving.local(ipv4).offset, 1), equals(127), goBack())
	c.add("even with no route", ipv6.field(arriving.local(ipv6).offset, 1), equals(0xff), goBack())
	for _, listed := range l.inSet("addresses", in.ruleset.Addresses, arriving.local) {
		c.add("listed as this node's", listed, goBack())
	}
	c.add("routed or bridged on", accept())
}

func conntrackHas(key expr.CtKey, flag uint32) code {
	return join(encode(&expr.Ct{Register: register, Key: key}), masked(hostOrder(flag)...), compare(expr.CmpOpNeq, hostOrder(0)...))
}

func (l *layout) acceptEssentials(c *chain, essentials []policy.Essential, ports policy.PortSet) {
	if !slices.ContainsFunc(essentials, func(e policy.Essential) bool {
		return ports.Contains(e.Protocol, 0) || slices.ContainsFunc(e.Ports, func(port uint16) bool { return ports.Contains(e.Protocol, port) })
	}) {
		return
	}
	c.add("", isNotProtocol(policy.TCP), jump(l.shared("essentials", func(c *chain) {
		for _, e := range essentials {
			for _, match := range matchEssential(e) {
				c.add(e.Name, match, accept())
			}
		}
	})))
}

func matchEssential(e policy.Essential) (matches []code) {
	f := families[e.Family]
	protocol := join(f.matches(), isProtocol(e.Protocol))
	if len(e.Ports) == 0 {
		return []code{protocol}
	}
	for _, port := range e.Ports {
		switch {
		case !e.Protocol.HasPorts():
			matches = append(matches, f.icmpIs(byte(port)))
		case e.SourcePort == 0:
			matches = append(matches, join(protocol, arriving.localPort(), equals(portKey(port)...)))
		default:
			matches = append(matches, join(protocol, payload(expr.PayloadBaseTransportHeader, 0, 4), equals(join(portKey(e.SourcePort), portKey(port))...)))
		}
	}
	return matches
}

// acceptForwarded accepts the traffic of IPVS services, whose addresses only look local.
func (l *layout) acceptForwarded(c *chain, d direction, forwarded []host.Service) {
	for _, f := range families {
		var keys [][]byte
		for _, service := range forwarded {
			if _, version := addrset.Number(service.Addr); version == f.Family {
				keys = append(keys, slices.Concat(service.Addr.AsSlice(), word(byte(service.Protocol)), word(portKey(service.Port)...)))
			}
		}
		if len(keys) > 0 {
			key := tuple{d.local(f), protocolField, d.localPortField()}
			c.add("forwarded by IPVS", f.matches(), key.load(), isIn(l.use(plainSet("ipvs_services"+f.suffix, key.keyType(), keys))), accept())
		}
	}
}

// inSet returns a match for each family of which a small set has addresses.
func (l *layout) inSet(label string, addresses addrset.Set, address func(family) field) (matches []code) {
	for _, f := range families {
		if len(addresses.RangesOf(f.Family)) > 0 {
			matches = append(matches, join(f.load(address), isIn(l.addressSet(label, f, addresses))))
		}
	}
	return matches
}

func (l *layout) addressSet(label string, f family, addresses addrset.Set) string {
	ranges := addresses.RangesOf(f.Family)
	return l.use(rangeSet(label+f.suffix, f.key, ranges, len(ranges)))
}
