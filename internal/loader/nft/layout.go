package nft

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// The chains that every table has.
const (
	// earlyChain sees packets as the fast path does, before reassembly (priority -400).
	earlyChain    = "before_reassembly"
	earlyPriority = -450
	// mainChain runs after conntrack (-200) and before DNAT (-100).
	mainChain    = "after_conntrack"
	mainPriority = -190

	portsChain  = "by_port"
	exemptChain = "exempt"
)

var portProtocols = [...]policy.Protocol{policy.TCP, policy.UDP, policy.SCTP}

// layout is the table as it should be.
//
// It has no verdict map. Deleting one empties it at once, while packets are still on
// their way through the old rules, and those would be let in.
type layout struct {
	chains   []*chain
	sets     []*set
	counters []string
	// kept names the sets that may stay though no rule uses them.
	kept map[string]bool
	// named holds the names of the chains and sets so far.
	named map[string]bool
	// zones spares the next layout the cutting and hashing of those that have not changed.
	zones, earlierZones map[zoneKey][]shard
}

type chain struct {
	name string
	// base is the hook, type and policy of a base chain.
	base  attrs
	rules []rule
}

type rule struct {
	code    code
	comment string
}

func (c *chain) add(comment string, parts ...code) {
	c.rules = append(c.rules, rule{join(parts...), comment})
}

func (l *layout) chain(name string) *chain {
	c := &chain{name: name}
	l.chains, l.named[name] = append(l.chains, c), true
	return c
}

func (l *layout) baseChain(name string, priority int32) *chain {
	c := l.chain(name)
	hook := attrs{}.Uint32(unix.NFTA_HOOK_HOOKNUM, unix.NF_INET_PRE_ROUTING).Uint32(unix.NFTA_HOOK_PRIORITY, uint32(priority))
	c.base = attrs{}.Nest(unix.NFTA_CHAIN_HOOK, hook).Text(unix.NFTA_CHAIN_TYPE, "filter").
		Uint32(unix.NFTA_CHAIN_POLICY, uint32(expr.VerdictAccept))
	return c
}

// use adds the set unless it is there, and returns its name.
func (l *layout) use(s *set) string {
	if !l.named[s.name] {
		l.sets, l.named[s.name] = append(l.sets, s), true
	}
	return s.name
}

// inputs is all that a layout depends on.
type inputs struct {
	ruleset *policy.Ruleset
	// forwarded holds only services on guarded ports, so that the others come and go freely.
	forwarded []host.Service
	// fastPathAudits matches each interface on which the fast path counts audits.
	fastPathAudits []code
}

func inputsOf(want layer.Want) inputs {
	in := inputs{ruleset: want.Ruleset}
	snapshot := cmp.Or(want.Host, &host.Snapshot{})
	for _, service := range snapshot.Forwarded {
		if r := want.Ruleset.RuleFor(service.Protocol, service.Port); r != nil && r.Guards() {
			in.forwarded = append(in.forwarded, service)
		}
	}
	if !want.Ruleset.Audits() {
		return in
	}
	for _, index := range want.FastPathAudits {
		match := join(meta(expr.MetaKeyIIF), equals(hostOrder(uint32(index))...))
		// By name where it is known: nft refuses a whole saved ruleset that has the index of an absent interface.
		if i := slices.IndexFunc(snapshot.Interfaces, func(i host.Interface) bool { return i.Index == index }); i >= 0 {
			match = arrivesOn(snapshot.Interfaces[i].Name)
		}
		in.fastPathAudits = append(in.fastPathAudits, match)
	}
	return in
}

func (in inputs) identity() string {
	return fmt.Sprintf("%s %v %x", in.ruleset.Digest(), in.forwarded, in.fastPathAudits)
}

// newLayout takes what it can from earlier, which may be nil.
func newLayout(in inputs, earlier *layout) *layout {
	l := &layout{kept: map[string]bool{}, named: map[string]bool{}, zones: map[zoneKey][]shard{}}
	if earlier != nil {
		l.earlierZones = earlier.zones
	}
	rs := in.ruleset
	l.chain(digestPrefix + rs.Digest())
	early, main := l.baseChain(earlyChain, earlyPriority), l.baseChain(mainChain, mainPriority)
	l.addDispatch(main, rs)
	if slices.ContainsFunc(rs.Rules, func(r policy.Rule) bool { return r.Enforces() }) {
		l.addEarlyRules(early, rs)
	}
	l.addExemptions(in.forwarded)
	l.addRules(in)
	l.earlierZones = nil
	return l
}

// directPorts is how many single UDP ports get a rule ahead of the search. Such a port is usually an overlay's,
// with all the pods' traffic. The kernel compares a port inline, so other packets pay next to nothing.
const directPorts = 4

// addDispatch sends each guarded port to the chain of its rule. Other packets leave after one lookup.
func (l *layout) addDispatch(main *chain, rs *policy.Ruleset) {
	direct := 0
	var guarded []policy.PortRange
	branches := map[policy.Protocol][]portBranch{}
	for _, r := range rs.Rules {
		if !r.Guards() {
			continue
		}
		decide := goTo(ruleItem(ruleChain, r.Name))
		for _, ports := range r.Ports {
			if !ports.Protocol.HasPorts() {
				main.add(r.Name, isProtocol(ports.Protocol), decide)
				continue
			}
			if ports.Protocol == policy.UDP && ports.First == ports.Last && direct < directPorts {
				main.add(r.Name, destinationPort(), equals(portKey(ports.First)...), isProtocol(policy.UDP), decide)
				direct++
				continue
			}
			guarded = append(guarded, ports)
			branches[ports.Protocol] = append(branches[ports.Protocol], portBranch{ports, decide, r.Name})
		}
	}
	if len(guarded) == 0 {
		return
	}
	main.add("", destinationPort(), in(l.use(portSet("guarded_ports", guarded))), goTo(portsChain))
	byPort := l.chain(portsChain)
	for _, protocol := range portProtocols {
		if len(branches[protocol]) > 0 {
			byPort.add("", isProtocol(protocol), goTo(portsOf(protocol)))
			l.addPortSearch(portsOf(protocol), branches[protocol])
		}
	}
}

func portsOf(protocol policy.Protocol) string { return "ports_" + protocol.String() }

// portSet returns the set of the port numbers, whatever their protocols.
func portSet(label string, ports []policy.PortRange) *set {
	slices.SortFunc(ports, func(a, b policy.PortRange) int { return cmp.Compare(a.First, b.First) })
	var ranges []addrset.Span
	for _, r := range ports {
		first, last := uint64(r.First), uint64(r.Last)
		if n := len(ranges) - 1; n >= 0 && first <= ranges[n].Last.Lo+1 {
			ranges[n].Last.Lo = max(ranges[n].Last.Lo, last)
		} else {
			ranges = append(ranges, addrset.Span{First: addrset.Addr{Lo: first}, Last: addrset.Addr{Lo: last}})
		}
	}
	const fewPorts = 256
	return rangeSet(label, portsKey, ranges, fewPorts)
}

// addEarlyRules judges what cannot wait: a bare SYN, so that a flood costs conntrack nothing,
// and a packet that hides its ports, which reassembly would swallow uncounted.
func (l *layout) addEarlyRules(early *chain, rs *policy.Ruleset) {
	const flagsOffset, syn, ack = 13, 0x02, 0x10
	var enforced []policy.PortRange
	for _, r := range rs.Rules {
		for _, ports := range r.Ports {
			if r.Enforces() && ports.Protocol == policy.TCP {
				enforced = append(enforced, ports)
			}
		}
	}
	// Most packets leave here. The rule names no protocol, so the kernel runs all of its test inline.
	flags := join(payload(expr.PayloadBaseTransportHeader, flagsOffset, 1), masked(syn|ack))
	early.add("shows its ports, and is no bare SYN", flags, compare(expr.CmpOpNeq, syn), accept())

	nonZero := compare(expr.CmpOpNeq, 0, 0)
	fragmentHeader := &expr.Exthdr{DestRegister: register, Type: unix.IPPROTO_FRAGMENT, Offset: 2, Len: 2, Op: expr.ExthdrOpIpv6}
	early.add("a later fragment", ipv4.field(6, 2), masked(0x1f, 0xff), nonZero, accept())
	early.add("a later fragment", ipv6.matches(), encode(fragmentHeader), masked(0xff, 0xf8), nonZero, accept())

	if len(enforced) > 0 {
		early.add("a bare SYN is no reply", isProtocol(policy.TCP), flags, equals(syn),
			destinationPort(), in(l.use(portSet("enforced_tcp_ports", enforced))), goTo(portsOf(policy.TCP)))
	}
	early.add("shows its ports", destinationPort(), compare(expr.CmpOpLte, portKey(math.MaxUint16)...), accept())
	hidden := goTo(ruleItem(ruleChain, policy.HiddenPorts))
	for _, protocol := range portProtocols {
		early.add("", isProtocol(protocol), hidden)
	}
	early.add("has no ports", meta(expr.MetaKeyL4PROTO), compare(expr.CmpOpLte, math.MaxUint8), accept())
	early.add("its headers cannot be followed", hidden)
}

// addExemptions adds the chain that accepts what no rule applies to. Members never get this far.
func (l *layout) addExemptions(forwarded []host.Service) {
	const loopbackIndex, replyDirection = 1, 1
	exempt := l.chain(exemptChain)
	exempt.add("", meta(expr.MetaKeyIIF), equals(hostOrder(loopbackIndex)...), accept())
	exempt.add("", encode(&expr.Ct{Key: expr.CtKeyDIRECTION, Register: register}), equals(replyDirection), accept())

	for _, f := range families {
		l.addForwarded(exempt, f, forwarded)
	}

	local := plainSet("local_routes", routeTypeKey, [][]byte{
		hostOrder(unix.RTN_LOCAL), hostOrder(unix.RTN_BROADCAST), hostOrder(unix.RTN_ANYCAST), hostOrder(unix.RTN_MULTICAST),
	})
	route := expr.Fib{Register: register, ResultADDRTYPE: true, FlagDADDR: true}
	exempt.add("for this node, the usual way", encode(&route), equals(hostOrder(unix.RTN_LOCAL)...), goBack())
	exempt.add("for this node", encode(&route), in(l.use(local)), goBack())
	route.FlagIIF = true
	exempt.add("for this node, in a VRF", encode(&route), in(local.name), goBack())
	exempt.add("even with no route", ipv4.destination(1), equals(127), goBack())
	exempt.add("even with no route", ipv6.destination(1), equals(0xff), goBack())
	exempt.add("routed or bridged on", accept())
}

func (l *layout) addForwarded(exempt *chain, f family, forwarded []host.Service) {
	var keys [][]byte
	for _, service := range forwarded {
		if addr, version := addrset.Number(service.Addr); version == f.Family {
			keys = append(keys, slices.Concat(f.key.append(nil, addr), []byte{byte(service.Protocol), 0, 0, 0}, portKey(service.Port), []byte{0, 0}))
		}
	}
	if len(keys) == 0 {
		return
	}
	// The kernel reports a 32-bit register that starts a 128-bit one under the latter's number.
	protocolRegister, portRegister := uint32(unix.NFT_REG32_01), uint32(unix.NFT_REG32_02)
	if f == ipv6 {
		protocolRegister, portRegister = unix.NFT_REG_2, unix.NFT_REG32_05
	}
	services := plainSet("ipvs_services"+f.suffix, f.key.then(protocolKey).then(portsKey), keys)
	exempt.add("forwarded by IPVS", f.destination(f.key.size), encode(
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: protocolRegister},
		&expr.Payload{DestRegister: portRegister, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
	), in(l.use(services)), accept())
}
