package conformance

import (
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"portguard/internal/policy"
)

var seed = flag.Uint64("seed", 1, "seed of the differential test's policies and packets")

// dice makes one random policy, and then packets that fall on its edges.
type dice struct {
	*rand.Rand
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

func (d *dice) portRange() string {
	first := uint16(pick(d, 1, 250, 10250, 65520) + d.IntN(8))
	r := policy.PortRange{Protocol: pick(d, policy.TCP, policy.TCP, policy.UDP, policy.SCTP), First: first, Last: first + uint16(d.IntN(9))}
	if d.IntN(8) == 0 {
		r = policy.PortRange{Protocol: pick[policy.Protocol](d, 4, 47, 253)}
	}
	d.ports = append(d.ports, r)
	return r.String()
}

type object = map[string]any

// policy returns a policy, without its version. If largeFile is set, most rules allow the zone in it.
func (d *dice) policy(largeFile string) string {
	zones, names := object{}, []string{}
	if largeFile != "" {
		zones["large"] = object{"files": []string{largeFile}}
	}
	for i := range 1 + d.IntN(6) {
		zone := object{"cidrs": several(d, 1, 8, d.entry)}
		if d.IntN(2) == 0 {
			zone["except"] = several(d, 1, 3, d.entry)
		}
		if d.IntN(3) == 0 {
			zone["via"] = several(d, 1, 2, func() string { return pick(d, "eth0", "eth1", "eth*", "tun0", "t*", "wan0", "absent0") })
		}
		names = append(names, fmt.Sprint("zone", i))
		zones[names[i]] = zone
	}
	var rules []object
	for i := range 1 + d.IntN(8) {
		allow := several(d, 0, 4, func() string { return pick(d, pick(d, names...), pick(d, names...), d.entry()) })
		if largeFile != "" && i%4 != 3 {
			allow = append(allow, "large")
		}
		if d.IntN(10) == 0 {
			allow = []string{"any"}
		}
		rules = append(rules, object{
			"name": fmt.Sprint("rule", i), "allow": allow, "mode": pick(d, "enforce", "enforce", "enforce", "audit"),
			// The port of its own keeps the rule from being refused as one that can never match.
			"ports": append(several(d, 1, 3, d.portRange), fmt.Sprint(5000+i)),
		})
	}
	zonesText, _ := json.Marshal(zones)
	rulesText, _ := json.Marshal(rules)
	return fmt.Sprintf("zones: %s\nrules: %s\n", zonesText, rulesText)
}

func (d *dice) packet() packet {
	from, r := pick(d, d.sources...), pick(d, d.ports...)
	p := packet{from: from, to: familyOf(from).node, protocol: r.Protocol, port: pick(d, r.First-1, r.First, r.First, r.Last, r.Last, r.Last+1)}
	if d.IntN(10) == 0 {
		p.protocol = pick(d, policy.TCP, policy.UDP, policy.SCTP)
	}
	return p
}

// judged returns a probe with the reference's verdict on it.
func judged(ruleset *policy.Ruleset, w *wire, p packet, seen policy.Packet) want {
	verdict, hidden := ruleset.Judge(seen), seen.PortsHidden
	switch {
	case hidden && verdict.Action == policy.Drop:
		return w.hiding(p).droppedBy(policy.HiddenPorts)
	case hidden:
		return w.hiding(p).passes()
	case verdict.Action == policy.Pass:
		return w.carries(p).passes()
	}
	return want{w.carries(p), verdict.Action, []string{verdict.Rule.Name}}
}

// Every layer gets the same policies and packets, so agreeing with the reference is agreeing with each other.
func TestLayersAgreeWithTheReference(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		// Some of the private sources have a route back by the public interface.
		eth1, wan0 := n.tap("eth1"), n.tap("wan0", "198.51.100.5/24", "2001:db8:5::5/64")
		n.must(n.Route("wan0", "", "10.128.0.0/10", "fd99::/24"),
			n.Add(&netlink.Macvlan{LinkAttrs: above(eth1, "mv0"), Mode: netlink.MACVLAN_MODE_BRIDGE}, "192.168.7.5/24", "fd07::5/64"))
		wires := map[string]*wire{"eth0": eth0, "eth1": eth1, "tun0": n.tun("tun0"), "wan0": wan0, "mv0": eth1.toward("mv0")}
		names, snapshot, forged := slices.Sorted(maps.Keys(wires)), n.snapshot(), 0
		texts := make([]string, effort(20, 4))
		wants := make([][]want, len(texts))
		tally := map[policy.Action]int{}
		for i := range texts {
			d := &dice{Rand: rand.New(rand.NewPCG(*seed, uint64(i)))}
			largeFile := ""
			if i%7 == 3 {
				largeFile = fmt.Sprint(i, ".txt")
				n.files[largeFile] = d.largeZone()
			}
			texts[i] = d.policy(largeFile)
			ruleset := n.compile(texts[i])
			for range effort(100, 50) {
				p := d.packet()
				name := pick(d, names...)
				seen := snapshot.Packet(p.from, p.protocol, p.port, name)
				seen.PortsHidden = p.protocol.HasPorts() && d.IntN(15) == 0
				w := judged(ruleset, wires[name], p, seen)
				if w.action == policy.Audited && name == "mv0" {
					continue // The fast path counts it on both devices.
				}
				if seen.Forged = false; ruleset.Judge(seen).Action != w.action {
					forged++
				}
				wants[i] = append(wants[i], w)
				tally[w.action]++
			}
			n.unguarded(wants[i]...)
		}
		if len(tally) != 3 || forged == 0 {
			n.t.Fatalf("the packets do not meet every verdict: %v, %d for being forged", tally, forged)
		}
		for i, text := range texts {
			n.apply(text)
			if n.expect(wants[i]...); n.t.Failed() {
				n.t.Fatalf("with -seed %d, under policy %d:\n%s", *seed, i, text)
			}
		}
		n.t.Logf("verdicts: %v, %d for being forged", tally, forged)
	}, everyLayer...)
}
