package nft

import (
	"math"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// The base chains. Each hook costs every packet, so each chain lets an unguarded one go after one lookup.
const (
	// arrivalChain sees packets as the fast path does: before reassembly (priority -400), conntrack and DNAT.
	arrivalChain    = "before_reassembly"
	arrivalPriority = -450
	// trackedArrivalChain takes its place where conntrack (-200) may find a packet related. DNAT (-100) comes later still.
	trackedArrivalChain    = "after_conntrack"
	trackedArrivalPriority = -190
	// departureChain sees the ports that source NAT (priority 100) has picked.
	departureChain    = "after_source_nat"
	departurePriority = 300
	// deliveryChain exists only under br_netfilter.
	deliveryChain = "bridged_broadcasts"
)

// addArrivals sends each packet for a guarded port to the chain of its rule.
func (l *layout) addArrivals(in inputs) {
	name, priority := arrivalChain, int32(arrivalPriority)
	if in.helpers {
		name, priority = trackedArrivalChain, trackedArrivalPriority
	}
	c := l.baseChain(name, unix.NF_INET_PRE_ROUTING, priority)
	if in.bars() {
		c.add("", jump(barringChain))
	}
	l.addPortless(c, in, arriving.searchChain("none"), nil, func(below *chain) {
		passLaterFragments(below)
		leaveBroadcastsToDelivery(below, in, nil, accept())
	})
	c.add("an unguarded port", arriving.localPort(), notIn(l.judgedNumbers()), accept())
	passLaterFragments(c)
	leaveBroadcastsToDelivery(c, in, isProtocol(policy.UDP), accept())
	for _, protocol := range withPorts(l.judged) {
		c.add("", isProtocol(protocol), jump(l.portSearch(in, arriving, protocol)))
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
		l.addDeliveries(in)
	}
}

// judgedNumbers returns the set of the port numbers, whatever their protocols.
func (l *layout) judgedNumbers() string {
	// Enough for the NodePort range. The time to fill a bitmap grows with the square of its size.
	const fewPorts = 4096
	return l.use(portSet("guarded_ports", l.judged, fewPorts))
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
func leaveBroadcastsToDelivery(c *chain, in inputs, protocol, leave code) {
	for _, kind := range []uint32{unix.RTN_BROADCAST, unix.RTN_MULTICAST} {
		if in.bridgeNetfilter {
			c.add("judged in "+deliveryChain, floodedOnABridge(), protocol, routeType(expr.Fib{FlagDADDR: true, FlagIIF: true}), equals(hostOrder(kind)...), leave)
		}
	}
}

// addDeliveries judges the node's own copy of what leaveBroadcastsToDelivery let by.
func (l *layout) addDeliveries(in inputs) {
	c := l.baseChain(deliveryChain, unix.NF_INET_LOCAL_IN, arrivalPriority)
	c.add("", meta(expr.MetaKeyPKTTYPE), equals(unix.PACKET_HOST), accept())
	passLaterFragments(c)
	barring := l.chain("bridged_barring")
	c.add("", floodedOnABridge(), jump(barring.name))
	l.bar(barring, in, arriving)
	if slices.Contains(withPorts(l.judged), policy.UDP) {
		c.add("", floodedOnABridge(), isProtocol(policy.UDP), goTo(l.portSearch(in, arriving, policy.UDP)))
	}
	l.addPortless(c, in, "bridged_portless", floodedOnABridge(), func(*chain) {})
}

// addDepartures sends what may open a flow from a guarded port to the chain of its rule, and follows connections.
func (l *layout) addDepartures(in inputs) {
	c := l.baseChain(departureChain, unix.NF_INET_POST_ROUTING, departurePriority)
	if in.bars() {
		c.add("", jump(toBarringChain))
	}
	l.addProtocolSearch(c, in, leaving, nil)
	below, protocols := l.chain("from_guarded_port"), withPorts(l.judged)
	c.add("", leaving.localPort(), isIn(l.judgedNumbers()), goTo(below.name))
	for _, protocol := range protocols {
		below.add("", opensFlow(protocol), goTo(l.portSearch(in, leaving, protocol)))
	}
	if len(without(protocols, policy.UDP)) > 0 {
		l.followConnections(below)
	}
}
