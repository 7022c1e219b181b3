package nft

import (
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
)

const (
	exemptChain   = "exempt"
	loopbackIndex = 1
)

// addExemptions adds the chain that accepts what no rule applies to. Members never get this far.
func (l *layout) addExemptions(in inputs) {
	c := l.chain(exemptChain)
	c.add("", meta(expr.MetaKeyIIF), equals(hostOrder(loopbackIndex)...), accept())
	l.acceptReplies(c)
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
	c.add("routed or bridged on", accept())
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
