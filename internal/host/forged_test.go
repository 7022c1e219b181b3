package host_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// withTwoNICs returns a namespace with a public wan, which has the default routes, and a private lan.
func withTwoNICs(t *testing.T) *lab.Namespace {
	t.Helper()
	ns := labtest.Namespace(t)
	labtest.Keep(t, func() (*lab.Tap, error) { return ns.Tap("wan", "198.51.100.5/24", "2001:db8::5/64") })
	labtest.Keep(t, func() (*lab.Tap, error) { return ns.Tap("lan", "10.0.0.5/24", "fd00::5/64") })
	labtest.Check(t, ns.Route("wan", "198.51.100.1", "0.0.0.0/0"), ns.Route("wan", "2001:db8::1", "::/0"))
	return ns
}

func checkForged(t *testing.T, s *host.Snapshot, name, prefixes string) {
	t.Helper()
	var want addrset.Builder
	for text := range strings.FieldsSeq(prefixes) {
		want.AddPrefix(netip.MustParsePrefix(text))
	}
	// The kernel routes the node's own addresses in ways that differ by version, and takes none of them as a source.
	own := addrset.Of(s.Local...)
	if got := s.Forged(s.Named(name)).Without(own); !got.Equal(want.Set().Without(own)) {
		t.Errorf("forged on %s: got %v, want %s", name, slices.Collect(got.Prefixes()), prefixes)
	}
}

func TestForgedFollowsTheRouteBack(t *testing.T) {
	const lan = "10.0.0.0/24 fd00::/64 "
	for name, c := range map[string]struct {
		setup  []string
		forged string
	}{
		"the private subnet":                     {nil, lan},
		"a private address on it, in one family": {[]string{"ip addr add 192.168.0.5/24 dev wan"}, "fd00::/64"},
		"a link-local address on it":             {[]string{"ip addr add 169.254.0.5/16 dev wan"}, lan},
		"the longest prefix": {[]string{
			"ip route add 10.8.0.0/15 dev lan", "ip route add 10.9.0.0/16 dev wan", "ip route add fd08::/16 dev lan",
		}, lan + "10.8.0.0/16 fd08::/16"},
		"the best metric": {[]string{
			"ip route add 10.8.0.0/16 dev lan metric 1", "ip route add 10.8.0.0/16 dev wan metric 2",
		}, lan + "10.8.0.0/16"},
		"a route wider than a private range": {[]string{"ip route add 172.0.0.0/8 dev lan"}, lan + "172.16.0.0/12"},
		"no route back": {[]string{
			"ip route add blackhole 10.8.0.0/16", "ip route add unreachable 10.9.0.0/16", "ip route add prohibit fd08::/16", "ip route add blackhole fd09::/16",
		}, lan + "10.8.0.0/15 fd08::/15"},
		"multipath": {[]string{
			"ip route add 10.8.0.0/16 nexthop via 10.0.0.1 weight 200 nexthop via 198.51.100.1",
			"ip route add 10.9.0.0/16 nexthop via 10.0.0.1 nexthop via 10.0.0.2",
			"ip route add fd08::/16 nexthop via fd00::1 weight 200 nexthop via 2001:db8::1",
		}, lan + "10.9.0.0/16"},
		"a table for the public address": {[]string{
			"ip route add default dev wan table 7", "ip rule add from 198.51.100.5 table 7",
		}, "fd00::/64"},
		"a table for marked packets": {[]string{"ip route add default dev wan table 7", "ip rule add fwmark 1 table 7"}, lan},
		"a VPN's table":              {[]string{"ip route add 100.64.0.7 dev lan table 52", "ip rule add table 52"}, lan + "100.64.0.7/32"},
		"a rule by destination": {[]string{
			"ip route add default dev lan table 7", "ip rule add to 10.8.0.0/16 table 7",
		}, lan + "10.8.0.0/16"},
		"a private macvlan on it": {[]string{"ip link add mv0 up link wan type macvlan", "ip addr add 10.8.0.5/24 dev mv0"}, lan},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ns := withTwoNICs(t)
			run(t, ns, c.setup...)
			s := in(t, ns, host.Read)
			checkForged(t, s, "wan", c.forged)
			checkForged(t, s, "lan", "")
		})
	}
}

func TestForgedInAVRF(t *testing.T) {
	needVM(t)
	ns := withTwoNICs(t)
	run(t, ns, "ip link add red up type vrf table 7", "ip link set wan master red",
		"ip route add default dev wan table 7", "ip route add blackhole 10.8.0.0/16 table 7")
	s := in(t, ns, host.Read)
	checkForged(t, s, "wan", "10.8.0.0/16")
	if names := s.ViaNames(s.Named("wan")); !slices.Equal(names, []string{"wan", "red"}) {
		t.Errorf("via can name it as %q", names)
	}
}

func TestNothingIsForgedWhereNoStrangerSends(t *testing.T) {
	ns := withTwoNICs(t)
	run(t, ns, "ip addr add 192.0.2.1/32 dev lo",
		"ip link add veth1a2b3c4 up type veth peer name bare", "ip link set bare up", "ip addr add 192.0.2.2/32 dev veth1a2b3c4",
		"ip link add down0 type bridge", "ip addr add 192.0.2.3/32 dev down0")
	s := in(t, ns, host.Read)
	for _, name := range []string{"lo", "veth1a2b3c4", "bare", "down0"} {
		checkForged(t, s, name, "")
	}
}

func TestPacketCarriesTheHostsFacts(t *testing.T) {
	ns := withTwoNICs(t)
	labtest.Keep(t, func() (*lab.Tap, error) { return ns.Tap("port") })
	labtest.Check(t, ns.Bridge("br0", "port"), ns.Address("br0", "203.0.113.5/24"))
	run(t, ns, "ip link add vrrp.1 up link lan type macvlan", "ip addr add 192.0.2.80/32 dev vrrp.1", "ip link add idle link lan type macvlan")
	s, member := in(t, ns, host.Read), netip.MustParseAddr("10.0.0.6")
	for arrivesOn, want := range map[string]policy.Packet{
		"lan":    {Interface: "lan"},
		"wan":    {Interface: "wan", Forged: true},
		"port":   {Interface: "br0", Forged: true},
		"vrrp.1": {Interface: "vrrp.1", Parent: "lan"},
		"idle":   {Interface: "idle"},
		"absent": {Interface: "absent"},
		"":       {},
	} {
		if link := s.Named(want.Interface); link != nil && arrivesOn != "idle" {
			want.Destination = link.Addresses[0].Addr()
		}
		want.Source, want.Protocol, want.Port = member, policy.UDP, 8472
		if got := s.Packet(member, policy.UDP, 8472, arrivesOn); got != want {
			t.Errorf("on %q: got %+v, want %+v", arrivesOn, got, want)
		}
	}
}
