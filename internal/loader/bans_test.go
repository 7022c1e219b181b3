package loader_test

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"portguard/internal/loader"
	"portguard/internal/policy"
)

func TestFlatteningKeepsEachAddressesEnd(t *testing.T) {
	address := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(i)}) }
	holds := func(bans []policy.Ban, addr netip.Addr, now time.Time) bool {
		return slices.ContainsFunc(bans, func(ban policy.Ban) bool { return ban.Prefix.Contains(addr) && ban.LastsBeyond(now) })
	}
	ends := []time.Time{{}, time.Unix(1, 0), time.Unix(2, 0), time.Unix(3, 0)}
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		var bans []policy.Ban
		for range 8 {
			prefix := netip.PrefixFrom(address(random.IntN(32)), 27+random.IntN(6)).Masked()
			bans = append(bans, policy.Ban{Prefix: prefix, Until: ends[random.IntN(len(ends))]})
		}
		slices.SortFunc(bans, func(a, b policy.Ban) int { return a.Prefix.Compare(b.Prefix) })
		bans = slices.CompactFunc(bans, func(a, b policy.Ban) bool { return a.Prefix == b.Prefix })
		flat := loader.Flatten(bans)
		for i, ban := range flat {
			if slices.ContainsFunc(flat[:i], func(other policy.Ban) bool {
				return other.Prefix.Overlaps(ban.Prefix) && other.Prefix.IsSingleIP() == ban.Prefix.IsSingleIP()
			}) {
				t.Fatalf("%v gives %v, in which %v overlaps another", bans, flat, ban)
			}
		}
		for i := range 32 {
			for _, now := range ends {
				if holds(flat, address(i), now) != holds(bans, address(i), now) {
					t.Fatalf("%v gives %v, which differs for %v at %v", bans, flat, address(i), now)
				}
			}
		}
	}
}
