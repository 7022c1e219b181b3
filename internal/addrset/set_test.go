package addrset_test

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"portguard/internal/addrset"
)

// Windows of 256 addresses at the places where arithmetic wraps or carries.
var windows = []string{"0.0.0.0", "255.255.255.0", "::", "::ffff:ffff:ffff:ff00", "0:0:0:1::", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ff00"}

func inWindow(window string, low int) netip.Addr {
	b := netip.MustParseAddr(window).AsSlice()
	b[len(b)-1] = byte(low)
	ip, _ := netip.AddrFromSlice(b)
	return ip
}

func randomPrefixes(rng *rand.Rand) []netip.Prefix {
	prefixes := make([]netip.Prefix, rng.IntN(40))
	for i := range prefixes {
		ip := inWindow(windows[rng.IntN(len(windows))], rng.IntN(256))
		prefixes[i] = netip.PrefixFrom(ip, ip.BitLen()-rng.IntN(9))
	}
	return prefixes
}

func TestSetsAgreeWithALinearScan(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		listA, listB := randomPrefixes(rng), randomPrefixes(rng)
		a, b := addrset.Of(listA...), addrset.Of(listB...)
		union, without, both := a.Union(b), a.Without(b), a.Intersect(b)
		for _, window := range windows {
			for low := range 256 {
				ip := inWindow(window, low)
				holds := func(p netip.Prefix) bool { return p.Contains(ip) }
				inA, inB := slices.ContainsFunc(listA, holds), slices.ContainsFunc(listB, holds)
				got := [4]bool{a.Contains(ip), union.Contains(ip), without.Contains(ip), both.Contains(ip)}
				if want := [4]bool{inA, inA || inB, inA && !inB, inA && inB}; got != want {
					t.Fatalf("%v in %v and %v: a, union, without, intersect = %v, want %v", ip, listA, listB, got, want)
				}
			}
		}
		rebuilt := addrset.Of(slices.Collect(union.Prefixes())...)
		if !rebuilt.Equal(union) || rebuilt.Digest() != union.Digest() {
			t.Fatalf("the prefixes of %v and %v make another set", listA, listB)
		}
		if a.Intersects(b) == both.IsEmpty() || !a.Union(both).Equal(a) || !both.Union(b).Equal(b) || !without.Without(b).Equal(without) {
			t.Fatalf("%v and %v disagree with their intersection", listA, listB)
		}
		if a.Equal(b) != (a.Digest() == b.Digest()) {
			t.Fatalf("digests of %v and %v disagree with Equal", listA, listB)
		}
	}
}

func TestFamiliesStayApart(t *testing.T) {
	everyIPv4 := addrset.Of(netip.MustParsePrefix("0.0.0.0/0"))
	for ip, want := range map[string]bool{"10.0.0.1": true, "::ffff:10.0.0.1": false, "::10.0.0.1": false} {
		if got := everyIPv4.Contains(netip.MustParseAddr(ip)); got != want {
			t.Errorf("0.0.0.0/0 contains %s = %v", ip, got)
		}
	}
}
