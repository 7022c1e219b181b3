package conformance

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"

	"portguard/internal/policy"
)

// dice makes one random policy, and then packets that fall on its edges.
type dice struct {
	*rand.Rand
	// round goes into the rules' names, so that no rate is spent already.
	round int
	// wholeHost adds `default`, `block`, bans, scopes and rates, without which the layers take shorter ways.
	wholeHost, canReject bool
	// largeFile, if it is set, holds a zone that most rules allow.
	largeFile string

	sources []netip.Addr
	ports   []policy.PortRange
}

func pick[T any](d *dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func several[T any](d *dice, least, most int, one func() T) []T {
	items := make([]T, least+d.IntN(most-least+1))
	for i := range items {
		items[i] = one()
	}
	return items
}

// address is near others often enough for prefixes to nest, touch and share all but their last bits.
func (d *dice) address() netip.Addr {
	bytes := pick(d, ip("32.0.0.0"), ip("200.0.0.0"), ip("10.128.0.0"), ip("10.32.0.0"), ip("2001:db8::"), ip("fd99::"), ip("fc99::")).AsSlice()
	for range d.IntN(4) {
		bytes[pick(d, 1+d.IntN(len(bytes)-1), len(bytes)-1)] = pick(d, 1, 0x7f, 0x80, 0xff, byte(d.Uint32()))
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

func (d *dice) entry() string {
	addr := d.address()
	prefix, _ := addr.Prefix(pick(d, addr.BitLen(), addr.BitLen()-d.IntN(9), 8+d.IntN(addr.BitLen()-8)))
	first, last := endsOf(prefix)
	text := prefix.String()
	if d.IntN(4) == 0 {
		first, text = addr, addr.String()+"-"+last.String()
	}
	d.sources = append(d.sources, first.Prev(), first, addr, last, last.Next())
	return text
}

// largeZone returns a zone file that is long enough for a deep index and for shards.
func (d *dice) largeZone() (text []byte) {
	const perFamily, probed = 9000, 20
	for i := range 2 * perFamily {
		bytes := []netip.Addr{ip("32.0.0.0"), ip("2001:db8::")}[i%2].AsSlice()
		binary.BigEndian.PutUint32(bytes[len(bytes)-4:], binary.BigEndian.Uint32(bytes[len(bytes)-4:])|d.Uint32N(1<<24))
		addr, _ := netip.AddrFromSlice(bytes)
		prefix, _ := addr.Prefix(addr.BitLen() - pick(d, 0, 0, d.IntN(5)))
		text = fmt.Appendln(text, prefix)
		if first, last := endsOf(prefix); i < probed {
			d.sources = append(d.sources, first.Prev(), first, last, last.Next())
		}
	}
	return text
}

var aroundEssentials = slices.Concat(policy.EssentialPorts, policy.PortSet{
	{Protocol: policy.UDP, First: 66, Last: 68}, {Protocol: policy.UDP, First: 546, Last: 547}, {Protocol: policy.ICMP}, {Protocol: policy.Ping4},
})

func (d *dice) portRange() string {
	first := uint16(pick(d, 1, 250, 10250, 65520) + d.IntN(8))
	r := policy.PortRange{Protocol: pick(d, policy.TCP, policy.TCP, policy.UDP, policy.SCTP), First: first, Last: first + uint16(d.IntN(9))}
	if d.IntN(8) == 0 {
		r = policy.PortRange{Protocol: pick[policy.Protocol](d, 4, 47, 253)}
	}
	if d.wholeHost && d.IntN(4) == 0 {
		r = pick(d, aroundEssentials...)
	}
	d.ports = append(d.ports, r)
	return r.String()
}

type object = map[string]any

func (d *dice) via() []string {
	return several(d, 1, 2, func() string { return pick(d, "eth0", "eth1", "eth*", "tun0", "t*", "wan0", "absent0") })
}

func (d *dice) zone() object {
	zone := object{"cidrs": several(d, 1, 8, d.entry)}
	if d.IntN(2) == 0 {
		zone["except"] = several(d, 1, 3, d.entry)
	}
	if d.IntN(3) == 0 {
		zone["via"] = d.via()
	}
	return zone
}

func (d *dice) members(least int, zones []string) []string {
	return several(d, least, 4, func() string { return pick(d, pick(d, zones...), pick(d, zones...), d.entry()) })
}

func (d *dice) mode() string { return pick(d, "enforce", "enforce", "enforce", "audit") }

func (d *dice) rule(i int, zones []string) object {
	allow := d.members(0, zones)
	if d.largeFile != "" && i%4 != 3 {
		allow = append(allow, "large")
	}
	if d.IntN(10) == 0 {
		allow = []string{"any"}
	}
	rule := object{
		"name": fmt.Sprintf("rule%d-%d", d.round, i), "allow": allow, "mode": d.mode(),
		// The port of its own keeps the rule from being refused as one that can never match.
		"ports": append(several(d, 1, 3, d.portRange), fmt.Sprint(5000+i)),
	}
	if !d.wholeHost {
		return rule
	}
	if d.IntN(4) == 0 {
		rule["via"] = d.via()
	}
	if d.IntN(4) == 0 {
		rule["to"] = several(d, 1, 3, func() netip.Addr { return pick(d, v4.node, v4.spare, v6.node, v6.spare) })
	}
	if d.IntN(3) == 0 && len(allow) > 0 {
		rule["rate"] = fmt.Sprint(1+d.IntN(2), "/hour")
	}
	if d.IntN(4) == 0 && d.canReject && !slices.Contains(allow, "any") {
		rule["action"] = "reject"
	}
	return rule
}

// policy returns a policy, without its version.
func (d *dice) policy() (text string) {
	zones, names := object{}, []string{}
	if d.largeFile != "" {
		zones["large"] = object{"files": []string{d.largeFile}}
	}
	for i := range 1 + d.IntN(6) {
		names = append(names, fmt.Sprint("zone", i))
		zones[names[i]] = d.zone()
	}
	rules := []object{{"name": "ssh", "ports": "ssh", "allow": []string{}}}
	for i := range 1 + d.IntN(8) {
		rules = append(rules, d.rule(i, names))
	}
	keys := object{"zones": zones, "rules": rules}
	if d.wholeHost {
		cluster := d.zone()
		cluster["cidrs"] = append(cluster["cidrs"].([]string), bannedMember.String())
		zones["cluster"] = cluster
		keys["mode"] = pick(d, "enforce", d.mode())
		keys["default"] = pick[any](d, "allow", "drop", "audit", object{"allow": d.members(1, names), "mode": d.mode()})
		if d.IntN(3) > 0 {
			keys["block"] = []string{pick(d, names...), d.entry()}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		value, _ := json.Marshal(keys[key])
		text += fmt.Sprintf("%s: %s\n", key, value)
	}
	return text
}

// bans falls on addresses that the policy names, on one of the cluster's too, and makes packets from them likelier.
func (d *dice) bans() (bans []policy.Ban) {
	if !d.wholeHost || d.round%6 == 5 {
		return nil
	}
	for _, addr := range append(several(d, 1, 5, func() netip.Addr { return pick(d, d.sources...) }), bannedMember) {
		prefix, _ := addr.Prefix(addr.BitLen() - pick(d, 0, 0, d.IntN(10)))
		bans, d.sources = append(bans, policy.Ban{Prefix: prefix}), append(d.sources, addr, addr, addr)
	}
	return bans
}

var bannedMember = ip("200.1.2.3")

func (d *dice) packet() packet {
	from, r := pick(d, d.sources...), pick(d, d.ports...)
	if d.wholeHost && d.IntN(6) == 0 {
		r = pick(d, aroundEssentials...)
	}
	to := pick(d, familyOf(from).node, familyOf(from).spare)
	p := packet{from: from, to: to, protocol: r.Protocol, port: pick(d, r.First-1, r.First, r.First, r.Last, r.Last, r.Last+1)}
	switch {
	case d.IntN(10) == 0:
		p.protocol = pick(d, policy.TCP, policy.UDP, policy.SCTP)
	case r.Protocol == policy.Ping4:
		return echoRequest(from, to)
	case r.Protocol == policy.ICMP:
		return icmpMessage(from, to, pick[uint16](d, 0, 1, 3, 4, 8, 11, 13, 128, 129, 135, 139, 143))
	case r.Protocol == policy.UDP && d.IntN(2) == 0:
		return p.fromPort(67)
	}
	return p
}
