package nft

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// The base chains. Each hook costs every packet, so each chain lets an unguarded one go after one lookup.
const (
	// arrivalChain sees packets as the fast path does: before reassembly (priority -400), conntrack and DNAT.
	arrivalChain    = "before_reassembly"
	arrivalPriority = -450
	// departureChain sees the ports that source NAT (priority 100) has picked.
	departureChain    = "after_source_nat"
	departurePriority = 300
	// deliveryChain exists only under br_netfilter.
	deliveryChain = "bridged_broadcasts"
)

var portProtocols = [...]policy.Protocol{policy.TCP, policy.UDP, policy.SCTP}

// guardedPorts holds, by protocol, the ports that a rule guards. A protocol without ports has one entry.
type guardedPorts map[policy.Protocol][]portBranch

func guardedBy(rs *policy.Ruleset) guardedPorts {
	guarded := guardedPorts{}
	for _, r := range rs.Rules {
		for _, ports := range r.Ports {
			if r.Guards() {
				guarded[ports.Protocol] = append(guarded[ports.Protocol], portBranch{ports, r.Name})
			}
		}
	}
	return guarded
}

func (g guardedPorts) has(protocol policy.Protocol) bool { return len(g[protocol]) > 0 }

func (g guardedPorts) protocols() []policy.Protocol { return slices.Sorted(maps.Keys(g)) }

func (g guardedPorts) portless() []policy.Protocol {
	return slices.DeleteFunc(g.protocols(), policy.Protocol.HasPorts)
}

// numbers returns the set of the port numbers, whatever their protocols.
func (g guardedPorts) numbers() *set {
	var ports []portBranch
	for _, protocol := range portProtocols {
		ports = append(ports, g[protocol]...)
	}
	slices.SortFunc(ports, func(a, b portBranch) int { return cmp.Compare(a.First, b.First) })
	var ranges []addrset.Range
	for _, r := range ports {
		first, last := uint64(r.First), uint64(r.Last)
		if n := len(ranges) - 1; n >= 0 && first <= ranges[n].Last.Lo+1 {
			ranges[n].Last.Lo = max(ranges[n].Last.Lo, last)
		} else {
			ranges = append(ranges, addrset.Range{First: addrset.Addr{Lo: first}, Last: addrset.Addr{Lo: last}})
		}
	}
	// Enough for the NodePort range. The time to fill a bitmap grows with the square of its size.
	const fewPorts = 4096
	return rangeSet("guarded_ports", portsKey, ranges, fewPorts)
}

// addArrivals sends each packet for a guarded port to the chain of its rule.
func (l *layout) addArrivals(in inputs) {
	c := l.baseChain(arrivalChain, unix.NF_INET_PRE_ROUTING, arrivalPriority)
	for _, protocol := range l.guarded.portless() {
		below := l.chain(arriving.searchChain(protocol))
		passLaterFragments(below)
		leaveBroadcastsToDelivery(below, in, nil)
		below.add("", goTo(arriving.ruleChain(l.guarded[protocol][0].rule)))
		c.add("", isProtocol(protocol), goTo(below.name))
	}
	c.add("an unguarded port", arriving.localPort(), notIn(l.use(l.guarded.numbers())), accept())
	passLaterFragments(c)
	leaveBroadcastsToDelivery(c, in, isProtocol(policy.UDP))
	for _, protocol := range portProtocols {
		if l.guarded.has(protocol) {
			c.add("", isProtocol(protocol), jump(l.portSearch(arriving, protocol)))
		}
	}
	if hidden := arriving.ruleChain(policy.HiddenPorts); l.named[hidden] {
		c.add("shows its ports", arriving.localPort(), compare(expr.CmpOpLte, portKey(math.MaxUint16)...), accept())
		for _, protocol := range portProtocols {
			c.add("", isProtocol(protocol), goTo(hidden))
		}
		c.add("has no ports", meta(expr.MetaKeyL4PROTO), compare(expr.CmpOpLte, math.MaxUint8), accept())
		c.add("its headers cannot be followed", goTo(hidden))
	}
	if in.bridgeNetfilter {
		l.addDeliveries()
	}
}

func passLaterFragments(c *chain) {
	nonZero := compare(expr.CmpOpNeq, 0, 0)
	fragmentHeader := &expr.Exthdr{DestRegister: register, Type: unix.IPPROTO_FRAGMENT, Offset: 2, Len: 2, Op: expr.ExthdrOpIpv6}
	c.add("a later fragment", ipv4.field(6, 2), masked(0x1f, 0xff), nonZero, accept())
	c.add("a later fragment", ipv6.matches(), encode(fragmentHeader), masked(0xff, 0xf8), nonZero, accept())
}

func floodedOnABridge() code {
	return join(meta(expr.MetaKeyPKTTYPE), compare(expr.CmpOpNeq, unix.PACKET_HOST), arrivesOnKind("bridge"))
}

// leaveBroadcastsToDelivery is for br_netfilter, which runs prerouting before the bridge copies a frame
// to its other ports. A drop there would be theirs too.
func leaveBroadcastsToDelivery(c *chain, in inputs, protocol code) {
	for _, kind := range []uint32{unix.RTN_BROADCAST, unix.RTN_MULTICAST} {
		if in.bridgeNetfilter {
			c.add("judged in "+deliveryChain, floodedOnABridge(), protocol, routeType(expr.Fib{FlagDADDR: true, FlagIIF: true}), equals(hostOrder(kind)...), accept())
		}
	}
}

// addDeliveries judges the node's own copy of what leaveBroadcastsToDelivery let by.
func (l *layout) addDeliveries() {
	c := l.baseChain(deliveryChain, unix.NF_INET_LOCAL_IN, arrivalPriority)
	c.add("", meta(expr.MetaKeyPKTTYPE), equals(unix.PACKET_HOST), accept())
	passLaterFragments(c)
	for _, protocol := range l.guarded.portless() {
		c.add("", floodedOnABridge(), isProtocol(protocol), goTo(arriving.ruleChain(l.guarded[protocol][0].rule)))
	}
	if l.guarded.has(policy.UDP) {
		c.add("", floodedOnABridge(), isProtocol(policy.UDP), goTo(l.portSearch(arriving, policy.UDP)))
	}
}

// addDepartures sends what may open a flow from a guarded port to the chain of its rule, and follows connections.
func (l *layout) addDepartures() {
	c := l.baseChain(departureChain, unix.NF_INET_POST_ROUTING, departurePriority)
	for _, protocol := range l.guarded.portless() {
		c.add("", opensFlow(protocol), goTo(leaving.ruleChain(l.guarded[protocol][0].rule)))
	}
	below := l.chain("from_guarded_port")
	c.add("", leaving.localPort(), isIn(l.use(l.guarded.numbers())), goTo(below.name))
	for _, protocol := range portProtocols {
		if l.guarded.has(protocol) {
			below.add("", opensFlow(protocol), goTo(l.portSearch(leaving, protocol)))
		}
	}
	l.followConnections(below)
}
