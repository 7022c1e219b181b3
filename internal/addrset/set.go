// Package addrset holds sets of IP addresses as sorted, disjoint ranges: the one
// form from which the reference verdict and both kernel layers work.
package addrset

import (
	"crypto/sha256"
	"encoding/binary"
	"iter"
	"net/netip"
	"slices"
	"sort"
	"sync"

	"go4.org/netipx"
)

// Range is a run of addresses that includes both ends.
type Range struct{ First, Last Addr }

// Set is an immutable set of addresses. The zero value is empty.
type Set struct {
	ranges [2][]Range
	digest func() [sha256.Size]byte
}

func newSet(ranges [2][]Range) Set {
	return Set{ranges: ranges, digest: sync.OnceValue(func() [sha256.Size]byte { return digestOf(ranges) })}
}

// Of returns the set of the given prefixes.
func Of(prefixes ...netip.Prefix) Set {
	var b Builder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	return b.Set()
}

// MustParse returns the set of CIDRs that are constants of the program.
func MustParse(cidrs ...string) Set {
	var b Builder
	for _, cidr := range cidrs {
		b.AddPrefix(netip.MustParsePrefix(cidr))
	}
	return b.Set()
}

// RangesOf returns one family's ranges in ascending order. No two touch. Callers must not change them.
func (s Set) RangesOf(f Family) []Range { return s.ranges[f] }

// Len returns the number of ranges in both families.
func (s Set) Len() int { return len(s.ranges[IPv4]) + len(s.ranges[IPv6]) }

// IsEmpty reports whether the set has no address.
func (s Set) IsEmpty() bool { return s.Len() == 0 }

// Contains reports whether ip is in the set. An IPv4-mapped address gains nothing from IPv4 members.
func (s Set) Contains(ip netip.Addr) bool {
	if !ip.IsValid() {
		return false
	}
	addr, family := Number(ip)
	ranges := s.ranges[family]
	i := sort.Search(len(ranges), func(i int) bool { return !ranges[i].Last.Less(addr) })
	return i < len(ranges) && !addr.Less(ranges[i].First)
}

// Overlaps reports whether the set holds any address of a masked prefix.
func (s Set) Overlaps(p netip.Prefix) bool {
	first, family := Number(p.Addr())
	ranges := s.ranges[family]
	i := sort.Search(len(ranges), func(i int) bool { return !ranges[i].Last.Less(first) })
	return i < len(ranges) && !first.withLowBits(p.Addr().BitLen()-p.Bits()).Less(ranges[i].First)
}

// Equal reports whether both sets hold the same addresses.
func (s Set) Equal(other Set) bool {
	return slices.Equal(s.ranges[IPv4], other.ranges[IPv4]) && slices.Equal(s.ranges[IPv6], other.ranges[IPv6])
}

// Ranges yields the first and last address of each range, IPv4 first.
func (s Set) Ranges() iter.Seq2[netip.Addr, netip.Addr] {
	return func(yield func(first, last netip.Addr) bool) {
		for _, family := range Families {
			for _, r := range s.ranges[family] {
				if !yield(r.First.IP(family), r.Last.IP(family)) {
					return
				}
			}
		}
	}
}

// Prefixes yields the fewest prefixes that make up the set, IPv4 first.
func (s Set) Prefixes() iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		var prefixes []netip.Prefix
		for first, last := range s.Ranges() {
			prefixes = netipx.IPRangeFrom(first, last).AppendPrefixes(prefixes[:0])
			for _, prefix := range prefixes {
				if !yield(prefix) {
					return
				}
			}
		}
	}
}

// Digest identifies the set's contents. It is computed once.
func (s Set) Digest() [sha256.Size]byte {
	if s.digest == nil {
		return digestOf(s.ranges)
	}
	return s.digest()
}

func digestOf(families [2][]Range) [sha256.Size]byte {
	const rangesPerWrite = 512
	hash := sha256.New()
	var buf []byte
	for _, ranges := range families {
		hash.Write(binary.BigEndian.AppendUint64(nil, uint64(len(ranges))))
		for chunk := range slices.Chunk(ranges, rangesPerWrite) {
			buf = buf[:0]
			for _, r := range chunk {
				for _, word := range [...]uint64{r.First.Hi, r.First.Lo, r.Last.Hi, r.Last.Lo} {
					buf = binary.BigEndian.AppendUint64(buf, word)
				}
			}
			hash.Write(buf)
		}
	}
	return [sha256.Size]byte(hash.Sum(nil))
}
