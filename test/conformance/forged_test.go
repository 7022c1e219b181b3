package conformance

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"portguard/internal/policy"
)

// publicSide holds, by IP version, the addresses of the tests with a public interface.
type publicSide struct {
	family
	// wan is the node's public address, and publicMember that of a member out there.
	wan, publicMember netip.Addr
	// remote is a private member whose route leads out of the public interface.
	remote netip.Addr
}

var publicSides = []publicSide{
	{v4, ip("198.51.100.5"), ip("198.51.100.6"), ip("10.9.0.4")},
	{v6, ip("2001:db8:5::5"), ip("2001:db8:5::6"), ip("fd09::4")},
}

func withVia(via string) string {
	return `
zones:
  cluster: {cidrs: [10.0.0.0/8, "fd00::/8", 198.51.100.6, "2001:db8:5::6"]` + via + `}
rules:
  - {name: guarded, ports: [10255, 8472/udp], allow: [cluster]}
  - {name: public, ports: [443], allow: [any]}
`
}

// withPublicSide gives the node a private eth0, and a public wan0 with the default routes.
func withPublicSide(t *testing.T, test func(n *node, eth0, wan0 *wire)) {
	t.Helper()
	withFrames(t, func(n *node, eth0 *wire) {
		wan0 := n.tap("wan0", "198.51.100.5/24", "2001:db8:5::5/64")
		n.must(n.Route("wan0", "", "0.0.0.0/0", "::/0"))
		test(n, eth0, wan0)
	})
}

// knocks returns, for each IP version, a SYN and a datagram for the guarded ports that should meet one fate.
func (w *wire) knocks(action policy.Action, ends func(publicSide) (from, to netip.Addr)) (wants []want) {
	for _, side := range publicSides {
		from, to := ends(side)
		for _, p := range []packet{tcp(from, to, 10255), udp(from, to, 8472)} {
			if action == policy.Pass {
				wants = append(wants, w.carries(p).passes())
			} else {
				wants = append(wants, w.carries(p).droppedBy("guarded"))
			}
		}
	}
	return wants
}

func memberToNode(s publicSide) (from, to netip.Addr)  { return s.member, s.node }
func memberToWAN(s publicSide) (from, to netip.Addr)   { return s.member, s.wan }
func memberToSpare(s publicSide) (from, to netip.Addr) { return s.member, s.spare }
func remoteToWAN(s publicSide) (from, to netip.Addr)   { return s.remote, s.wan }
func remoteToSpare(s publicSide) (from, to netip.Addr) { return s.remote, s.spare }

func TestPrivateSourcesAreForgedOnAPublicInterface(t *testing.T) {
	withPublicSide(t, func(n *node, eth0, wan0 *wire) {
		n.check(withVia(""), slices.Concat(
			wan0.knocks(policy.Drop, memberToWAN),
			wan0.knocks(policy.Drop, memberToNode),
			eth0.knocks(policy.Pass, memberToNode),
			eth0.knocks(policy.Pass, remoteToWAN),
			wan0.knocks(policy.Pass, remoteToWAN),
			wan0.knocks(policy.Pass, func(s publicSide) (from, to netip.Addr) { return s.publicMember, s.wan }),
			dualStack(func(f family) []want {
				return []want{wan0.carries(tcp(f.member, f.node, 443)).passes(), wan0.carries(udp(f.member, f.node, openPort)).passes()}
			}))...)
		n.inStep()

		// The verdict follows the routes, and then the addresses.
		n.must(n.Route("eth0", "", "10.9.0.0/16", "fd09::/16"))
		n.reapply()
		n.expect(wan0.knocks(policy.Drop, remoteToWAN)...)
		n.must(n.Address("wan0", "192.168.0.5/24", "fc00::5/64"))
		n.reapply()
		n.expect(wan0.knocks(policy.Pass, memberToWAN)...)
	})
}

func TestViaOverridesTheRouteBack(t *testing.T) {
	withPublicSide(t, func(n *node, eth0, wan0 *wire) {
		n.unguarded(wan0.knocks(policy.Drop, remoteToWAN)...)
		n.check(withVia(", via: [wan0]"), append(wan0.knocks(policy.Pass, memberToWAN), eth0.knocks(policy.Drop, memberToNode)...)...)
		n.apply(withVia(", via: [eth0]"))
		n.expect(append(wan0.knocks(policy.Drop, remoteToWAN), eth0.knocks(policy.Pass, memberToNode)...)...)
	})
}

func TestAnyPathOfTheRouteBackCounts(t *testing.T) {
	withPublicSide(t, func(n *node, eth0, wan0 *wire) {
		for to, gateways := range map[string][2]string{"10.9.0.0/16": {"10.0.0.1", "198.51.100.1"}, "fd09::/16": {"fd00::1", "2001:db8:5::1"}} {
			destination, err := netlink.ParseIPNet(to)
			n.must(err, n.Netlink.RouteAdd(&netlink.Route{Dst: destination, MultiPath: []*netlink.NexthopInfo{
				{LinkIndex: eth0.Index, Gw: ip(gateways[0]).AsSlice(), Hops: 250},
				{LinkIndex: wan0.Index, Gw: ip(gateways[1]).AsSlice()},
			}}))
		}
		n.check(withVia(""), append(wan0.knocks(policy.Pass, remoteToWAN), wan0.knocks(policy.Drop, memberToWAN)...)...)
	})
}

func TestThePublicInterfaceMayBeABridge(t *testing.T) {
	withFrames(t, func(n *node, _ *wire) {
		port := n.tap("wan0")
		n.must(n.Bridge("br0", "wan0"), n.Address("br0", "198.51.100.5/24", "2001:db8:5::5/64"), n.Route("br0", "", "0.0.0.0/0", "::/0"))
		br0 := port.toward("br0")
		n.check(withVia(""), append(br0.knocks(policy.Drop, memberToWAN), br0.knocks(policy.Pass, remoteToWAN)...)...)
	})
}

func TestAPrivateVLANOnAPublicInterface(t *testing.T) {
	needGuest(t)
	withPublicSide(t, func(n *node, _, wan0 *wire) {
		n.must(n.Add(&netlink.Vlan{LinkAttrs: above(wan0, "wan0.7"), VlanId: 7}, "10.9.0.5/16", "fd09::5/16"))
		wants := wan0.knocks(policy.Drop, remoteToWAN)
		for _, side := range publicSides {
			tagged := udp(side.remote, side.wan, 8472)
			tagged.tags = []tag{{kind: 0x8100, id: 7}}
			wants = append(wants, wan0.carries(tagged).passes())
		}
		n.check(withVia(""), wants...)
	})
}

// floating puts a public address on a macvlan with no routes of its own, as keepalived's use_vmac does.
func (w *wire) floating() *wire {
	w.n.t.Helper()
	w.n.must(w.n.Add(&netlink.Macvlan{LinkAttrs: above(w, "vrrp.1"), Mode: netlink.MACVLAN_MODE_PRIVATE}, spareAddresses...))
	return w.toward("vrrp.1")
}

func TestAFloatingAddressOnThePrivateInterface(t *testing.T) {
	withPublicSide(t, func(n *node, eth0, _ *wire) {
		vrrp := eth0.floating()
		outsiders := vrrp.knocks(policy.Drop, func(s publicSide) (from, to netip.Addr) { return s.outsider, s.spare })
		n.check(withVia(""), append(vrrp.knocks(policy.Pass, memberToSpare), outsiders...)...)
		n.apply(withVia(", via: [eth0]"))
		n.expect(append(vrrp.knocks(policy.Pass, memberToSpare), outsiders...)...)
		n.apply(withVia(", via: [wan0]"))
		n.expect(vrrp.knocks(policy.Drop, memberToSpare)...)
	})
}

func TestAFloatingAddressOnThePublicInterface(t *testing.T) {
	withPublicSide(t, func(n *node, _, wan0 *wire) {
		vrrp := wan0.floating()
		n.check(withVia(""), append(vrrp.knocks(policy.Drop, memberToSpare), vrrp.knocks(policy.Pass, remoteToSpare)...)...)
	})
}

func TestAPrivateMacvlanOnAPublicInterface(t *testing.T) {
	withPublicSide(t, func(n *node, _, wan0 *wire) {
		n.must(n.Add(&netlink.Macvlan{LinkAttrs: above(wan0, "mv0"), Mode: netlink.MACVLAN_MODE_BRIDGE}, "10.9.0.5/16", "fd09::5/16"))
		n.check(withVia(""), slices.Concat(
			wan0.toward("mv0").knocks(policy.Pass, remoteToWAN), wan0.knocks(policy.Pass, remoteToWAN), wan0.knocks(policy.Drop, memberToWAN))...)
	})
}
