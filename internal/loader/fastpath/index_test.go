package fastpath

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"portguard/internal/addrset"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// scatter returns a set of random prefixes inside `within`, the shortest with `spread` host bits.
func scatter(rng *rand.Rand, within string, count, spread int) addrset.Set {
	prefix := netip.MustParsePrefix(within)
	var b addrset.Builder
	for range count {
		bytes := prefix.Addr().AsSlice()
		for bit := prefix.Bits(); bit < 8*len(bytes); bit++ {
			bytes[bit/8] |= byte(rng.IntN(2)) << (7 - bit%8)
		}
		ip, _ := netip.AddrFromSlice(bytes)
		b.AddPrefix(netip.PrefixFrom(ip, ip.BitLen()-rng.IntN(spread+1)))
	}
	return b.Set()
}

const manyRanges = 1 << 14

func largeZone() addrset.Set {
	rng := rand.New(rand.NewPCG(5, 5))
	return scatter(rng, "64.0.0.0/4", manyRanges, 0).Union(scatter(rng, "2000::/12", manyRanges, 0))
}

func zoneShapes() map[string][]addrset.Set {
	rng := rand.New(rand.NewPCG(3, 3))
	return map[string][]addrset.Set{
		"empty":      {{}},
		"everything": {setOf("0.0.0.0/0", "::/0")},
		"extremes":   {setOf("0.0.0.0/32", "255.255.255.255/32", "::/128", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128", "0:0:0:1::/128")},
		"scattered":  {scatter(rng, "0.0.0.0/0", 3000, 12), scatter(rng, "::/0", 3000, 100)},
		"large":      {scatter(rng, "64.0.0.0/2", manyRanges, 6), scatter(rng, "2000::/12", manyRanges, 96), setOf("100.0.0.0/8", "ff00::/8")},
		"single addresses": {
			scatter(rng, "64.0.0.0/2", manyRanges/2, 0), scatter(rng, "2000::/12", manyRanges/2, 0), setOf("64.0.0.0/4", "2000::/14"),
			scatter(rng, "10.0.0.0/20", 2000, 0), scatter(rng, "10.0.0.0/20", 2000, 0), scatter(rng, "::/116", 2000, 0), scatter(rng, "::/116", 2000, 1),
		},
		"packed with outliers": {
			scatter(rng, "10.1.0.0/16", 5000, 0), scatter(rng, "fd00::/112", 5000, 0),
			setOf("1.0.0.0/8", "192.168.0.0/16", "2001:db8::/32", "fe80::/10"),
		},
		"overlapping islands": {
			scatter(rng, "10.0.0.0/18", 1000, 4), scatter(rng, "10.0.0.0/20", 500, 2), scatter(rng, "172.16.0.0/20", 1000, 0),
			scatter(rng, "fd00::/64", 1000, 0), scatter(rng, "fd00::/114", 1000, 2), scatter(rng, "2001:db8::/60", 1000, 0),
		},
	}
}

func ipSetsOf(sets []addrset.Set) (sources []policy.IPSet) {
	for _, set := range sets {
		sources = append(sources, policy.IPSet{Members: set})
	}
	return sources
}

func TestProgramFindsMembersAtEveryEdge(t *testing.T) {
	f := newFixture(t, labtest.Namespace(t))
	for name, sets := range zoneShapes() {
		// Every other source is allowed, so that a wrong membership shows as well as a wrong range.
		for firstAllowed := range min(len(sets), 2) {
			rs := guarding(policy.TC, addrset.Set{})
			rs.IPSets, rs.Rules[0].IPSets = ipSetsOf(sets), nil
			for i := firstAllowed; i < len(sets); i += 2 {
				rs.Rules[0].IPSets = append(rs.Rules[0].IPSets, i)
			}
			run := f.judge(t, rs)
			for _, set := range append(sets, setOf("0.0.0.0/1", "8000::/1")) {
				for _, ip := range edgesOf(set, effort(100)) {
					want := rs.Judge(policy.Packet{Source: ip, Protocol: policy.UDP, Port: guardedPort}).Action == policy.Drop
					if got, err := run(policy.TC, udpFrame(ip, 0)); err != nil || got != want {
						t.Fatalf("%s: %v dropped = %v (%v), want %v", name, ip, got, err, want)
					}
				}
			}
		}
	}
}

// edgesOf returns the addresses on both sides of both ends of about so many of the set's ranges.
func edgesOf(set addrset.Set, ranges int) (edges []netip.Addr) {
	n := 0
	for first, last := range set.Ranges() {
		if n++; n%max(set.Len()/ranges, 1) == 0 || n == 1 || n == set.Len() {
			edges = append(edges, first.Prev(), first, last, last.Next())
		}
	}
	return slices.DeleteFunc(edges, func(ip netip.Addr) bool { return !ip.IsValid() })
}

func TestIndexLeavesFewRangesToSearch(t *testing.T) {
	for name, sets := range zoneShapes() {
		sources, numbering := ipSetsOf(sets), newMemberships()
		ipv4, ipv6 := partitionOf(sources, addrset.IPv4, numbering), partitionOf(sources, addrset.IPv6, numbering)
		ix := newIndex(ipv4, ipv6)
		for _, slot := range ix.slots {
			if slot.Count > maxSearched {
				t.Errorf("%s: a slot holds %d ranges", name, slot.Count)
			}
		}
		if ranges := len(ipv4.starts) + len(ipv6.starts); len(ix.slots) > 3*ranges {
			t.Errorf("%s: %d slots for %d ranges", name, len(ix.slots), ranges)
		}
	}
}
