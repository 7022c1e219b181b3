package conformance

import (
	"encoding/binary"
	"slices"
	"testing"

	gp "github.com/gopacket/gopacket/layers"

	"portguard/internal/policy"
)

// disguise is an unusual way to send a packet.
type disguise struct {
	name    string
	only    *family
	tags    []tag
	padding int
	shape   func(datagram) []datagram
}

func tags(count int) []tag {
	stack := make([]tag, count)
	for i := range stack {
		stack[i] = tag{kind: []gp.EthernetType{gp.EthernetTypeDot1Q, gp.EthernetTypeQinQ}[(i+count+1)%2], priority: uint8(i % 8)}
	}
	return stack
}

func behind(headers ...gp.IPProtocol) func(datagram) []datagram {
	return func(d datagram) []datagram { return []datagram{d.behind(headers...)} }
}

func destinations(count int) func(datagram) []datagram {
	return behind(slices.Repeat([]gp.IPProtocol{destination}, count)...)
}

func edited(edit func(*datagram)) func(datagram) []datagram {
	return func(d datagram) []datagram {
		edit(&d)
		return []datagram{d}
	}
}

// disguised returns the probes of a member, an outsider, and an outsider to an open port, for TCP and UDP.
func (w *wire) disguised(disguises []disguise, use func(rule string, member, outsider, open probe)) {
	w.n.t.Helper()
	for _, d := range disguises {
		for _, f := range families {
			if d.only != nil && *d.only != f {
				continue
			}
			for rule, p := range map[string]packet{"kubelet": tcp(f.member, f.node, 10255), "overlay": udp(f.member, f.node, 8472)} {
				p.note, p.tags, p.padding, p.shape = d.name, d.tags, d.padding, d.shape
				outsider := p
				outsider.from = f.outsider
				open := outsider
				open.port = openPort
				use(rule, w.carries(p), w.carries(outsider), w.carries(open))
			}
		}
	}
}

// Every kernel delivers these, so their ports must be found.
var transparent = []disguise{
	{name: "in one VLAN 0 tag", tags: tags(1)},
	{name: "in one 802.1ad tag with a priority", tags: []tag{{kind: gp.EthernetTypeQinQ, priority: 7}}},
	{name: "in two VLAN 0 tags", tags: tags(2)},
	{name: "with 40 bytes of options", only: &v4, shape: edited(func(d *datagram) {
		d.options = slices.Repeat([]gp.IPv4Option{{OptionType: 1, OptionLength: 1}}, 40)
	})},
	{name: "with the reserved flag", only: &v4, shape: edited(func(d *datagram) { d.flags = gp.IPv4EvilBit })},
	{name: "with don't-fragment", only: &v4, shape: edited(func(d *datagram) { d.flags = gp.IPv4DontFragment })},
	{name: "behind hop-by-hop options", only: &v6, shape: behind(hopByHop)},
	{name: "behind four headers", only: &v6, shape: behind(hopByHop, destination, routing, destination)},
	{name: "as an atomic fragment", only: &v6, shape: behind(atomicFragment)},
	{name: "as an atomic fragment with a header after", only: &v6, shape: behind(atomicFragment, destination)},
	{name: "in two fragments", shape: func(d datagram) []datagram { return d.split(24) }},
	{name: "in fragments, the last first", shape: func(d datagram) []datagram {
		return []datagram{d.fragment(24, 0), d.fragment(0, 24)}
	}},
	{name: "in fragments with a header inside", only: &v6, shape: func(d datagram) []datagram {
		return d.behind(destination).split(32)
	}},
	{name: "with 8 bytes in the first fragment", only: &v4, shape: func(d datagram) []datagram { return d.split(8) }},
	{name: "with its headers outside the linear part", padding: 6000},
	{name: "outside the linear part, in two tags", padding: 6000, tags: tags(2)},
	{name: "outside the linear part, behind headers", padding: 6000, only: &v6, shape: behind(hopByHop, routing)},
}

func TestPortsAreFoundInAnyDisguise(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		var wants []want
		eth0.disguised(transparent, func(rule string, member, outsider, open probe) {
			wants = append(wants, member.passes(), outsider.droppedBy(rule), open.passes())
		})
		n.check(standard, wants...)
	}, everyLayer...)
}

// A layer may stop following these, and whether the kernel delivers them depends on its version.
var murky = []disguise{
	{name: "in three tags", tags: tags(3)},
	{name: "in eight tags", tags: tags(8)},
	{name: "behind 8 headers", only: &v6, shape: destinations(8)},
	{name: "behind 12 headers", only: &v6, shape: destinations(12)},
	{name: "behind 13 headers", only: &v6, shape: destinations(13)},
	{name: "behind 100 headers", only: &v6, shape: destinations(100)},
	{name: "with hop-by-hop options second", only: &v6, shape: behind(destination, hopByHop)},
	{name: "with 8 bytes in the first fragment", only: &v6, shape: func(d datagram) []datagram { return d.split(8) }},
}

// The kernel may discard these before netfilter, or reassembly may: only the fast path is sure to see them.
var stillborn = []disguise{
	{name: "in nine tags", tags: tags(9)},
	{name: "in three hundred tags", tags: tags(300)},
	{name: "with two fragment headers", only: &v6, shape: behind(atomicFragment, atomicFragment)},
	{name: "with a total length of zero", only: &v4, shape: edited(func(d *datagram) { d.zeroLength = true })},
	{name: "in overlapping fragments", shape: func(d datagram) []datagram {
		return []datagram{d.fragment(0, 24), d.fragment(16, 0)}
	}},
}

func TestWhatTheParserCannotFollowIsDropped(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		var wants []want
		collect := func(counted bool) func(string, probe, probe, probe) {
			return func(rule string, member, outsider, _ probe) {
				member.undeliverable, outsider.undeliverable = !member.arrives(), !outsider.arrives()
				// The member may reach every guarded port, so it has nothing to hide.
				wants = append(wants, member.passes())
				if counted || !outsider.undeliverable {
					wants = append(wants, outsider.droppedBy(rule, policy.HiddenPorts))
				}
			}
		}
		eth0.disguised(murky, collect(true))
		eth0.disguised(stillborn, collect(n.hasFastPath()))
		n.check(standard, wants...)
	}, everyLayer...)
}

// These carry no port as far as the node is concerned, so a layer need not count them.
func TestWhatTheKernelRefusesStaysOut(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.basics()...)
		eth0.disguised([]disguise{
			{name: "in VLAN 5, which has no device", tags: []tag{{kind: gp.EthernetTypeDot1Q, id: 5}}},
			{name: "in a tag of type 0x9100", tags: []tag{{kind: 0x9100}}},
			{name: "behind an authentication header with no association", only: &v6, shape: behind(authentication)},
		}, func(_ string, _, outsider, _ probe) {
			if outsider.arrives() {
				n.t.Errorf("%s: arrived", outsider.name)
			}
		})
	})
}

// hiding returns a first fragment that ends before the ports. No kernel that we test reassembles it.
func (w *wire) hiding(p packet) probe {
	w.n.t.Helper()
	p.note = "in a first fragment with no ports"
	p.shape = func(d datagram) []datagram {
		if d.from.Is4() {
			return []datagram{d.fragment(0, 2)}
		}
		return []datagram{d.behind(destination).fragment(0, 8)}
	}
	hidden := w.carries(p)
	hidden.undeliverable = true
	return hidden
}

func TestHiddenPortsFailClosed(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.apply(standard)
		for _, f := range families {
			n.expect(
				eth0.hiding(udp(f.outsider, f.node, openPort)).droppedBy(policy.HiddenPorts),
				eth0.hiding(tcp(f.outsider, f.node, openPort)).droppedBy(policy.HiddenPorts),
				eth0.hiding(tcp(f.member.Next(), f.node, openPort)).droppedBy(policy.HiddenPorts), // Not allowed etcd.
				eth0.hiding(tcp(f.member, f.node, openPort)).passes(),
				eth0.hiding(tcp(f.outsider, f.pod, openPort)).passes(),
			)
		}
		if got := n.status().HiddenPorts; got != 6 {
			n.t.Errorf("status counts %d packets that hid their ports, want 6", got)
		}
		n.apply("mode: audit" + standard)
		for _, f := range families {
			n.expect(eth0.hiding(tcp(f.outsider, f.node, openPort)).passes())
		}
	})
}

func TestLaterFragmentsAreNotReadAsPorts(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(oneRule("8224/udp", "nodes"), dualStack(func(f family) []want {
			// The padding is spaces, and two of those spell 8224.
			p := udp(f.outsider, f.node, openPort)
			p.padding, p.shape = 64, func(d datagram) []datagram { return d.split(48) }
			return []want{eth0.carries(p).passes(), eth0.carries(udp(f.outsider, f.node, 8224)).droppedBy("rule")}
		})...)
	})
}

// Of two first fragments the kernel keeps the earlier, so a harmless one must not vouch for another.
func TestEveryFirstFragmentIsJudged(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		p := udp(v4.outsider, v4.node, 8472)
		p.shape = func(d datagram) []datagram {
			decoy := d.fragment(0, 24)
			decoy.body = slices.Clone(decoy.body)
			binary.BigEndian.PutUint16(decoy.body[2:], openPort)
			return []datagram{d.fragment(0, 24), decoy, d.fragment(24, 0)}
		}
		n.check(standard, eth0.carries(p).droppedBy("overlay"))
	})
}
