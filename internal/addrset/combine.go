package addrset

import (
	"net/netip"
	"slices"
)

// Builder collects addresses in any order, with any overlap. The zero value is ready.
type Builder struct{ ranges [2][]Range }

// Grow makes room for n more entries of a family.
func (b *Builder) Grow(f Family, n int) { b.ranges[f] = slices.Grow(b.ranges[f], n) }

// AddAddr adds one address.
func (b *Builder) AddAddr(ip netip.Addr) { b.AddRange(ip, ip) }

// AddPrefix adds a valid prefix; host bits are ignored.
func (b *Builder) AddPrefix(p netip.Prefix) {
	first, family := Number(p.Masked().Addr())
	b.ranges[family] = append(b.ranges[family], Range{first, first.withLowBits(p.Addr().BitLen() - p.Bits())})
}

// AddRange adds first to last, which are of one family and in order.
func (b *Builder) AddRange(first, last netip.Addr) {
	from, family := Number(first)
	to, _ := Number(last)
	b.ranges[family] = append(b.ranges[family], Range{from, to})
}

// Set returns what was added and empties the builder.
func (b *Builder) Set() Set {
	var merged [2][]Range
	for family, ranges := range b.ranges {
		slices.SortFunc(ranges, func(x, y Range) int { return x.First.Compare(y.First) })
		merged[family] = ranges[:0]
		for _, r := range ranges {
			merged[family] = appendMerged(merged[family], r)
		}
	}
	*b = Builder{}
	return newSet(merged)
}

// appendMerged adds a range that starts no earlier than the last one.
func appendMerged(ranges []Range, next Range) []Range {
	if len(ranges) == 0 {
		return append(ranges, next)
	}
	last := &ranges[len(ranges)-1].Last
	if last.Less(next.First) && last.Next() != next.First {
		return append(ranges, next)
	}
	if last.Less(next.Last) {
		*last = next.Last
	}
	return ranges
}

// Union returns the addresses that are in either set.
func (s Set) Union(other Set) Set {
	switch {
	case other.IsEmpty():
		return s
	case s.IsEmpty():
		return other
	}
	var merged [2][]Range
	for family := range merged {
		a, b := s.ranges[family], other.ranges[family]
		out := make([]Range, 0, len(a)+len(b))
		for len(a)+len(b) > 0 {
			if len(a) == 0 || len(b) > 0 && b[0].First.Less(a[0].First) {
				a, b = b, a
			}
			out, a = appendMerged(out, a[0]), a[1:]
		}
		merged[family] = out
	}
	return newSet(merged)
}

// Without returns the addresses of s that are not in other.
func (s Set) Without(other Set) Set {
	if other.IsEmpty() {
		return s
	}
	return newSet([2][]Range{
		IPv4: subtract(s.ranges[IPv4], other.ranges[IPv4]),
		IPv6: subtract(s.ranges[IPv6], other.ranges[IPv6]),
	})
}

// Intersect returns the addresses that are in both sets.
func (s Set) Intersect(other Set) Set {
	return newSet([2][]Range{
		IPv4: intersect(s.ranges[IPv4], other.ranges[IPv4]),
		IPv6: intersect(s.ranges[IPv6], other.ranges[IPv6]),
	})
}

func intersect(a, b []Range) (out []Range) {
	for len(a) > 0 && len(b) > 0 {
		if b[0].Last.Less(a[0].Last) {
			a, b = b, a
		}
		// a's range ends first, so no later one of b's can meet it.
		if common := a[0]; !common.Last.Less(b[0].First) {
			if common.First.Less(b[0].First) {
				common.First = b[0].First
			}
			out = appendDoubling(out, common)
		}
		a = a[1:]
	}
	return out
}

// appendDoubling leaves less than half the garbage that append does, which grows a long slice by a quarter.
func appendDoubling(ranges []Range, next Range) []Range {
	if len(ranges) == cap(ranges) {
		ranges = slices.Grow(ranges, len(ranges))
	}
	return append(ranges, next)
}

func subtract(ranges, holes []Range) []Range {
	if len(holes) == 0 {
		return ranges
	}
	var out []Range
nextRange:
	for _, r := range ranges {
		for ; len(holes) > 0 && !r.Last.Less(holes[0].First); holes = holes[1:] {
			hole := holes[0]
			if hole.Last.Less(r.First) {
				continue
			}
			if r.First.Less(hole.First) {
				out = appendDoubling(out, Range{r.First, hole.First.Prev()})
			}
			if !hole.Last.Less(r.Last) {
				continue nextRange // the same hole may reach into the next range
			}
			r.First = hole.Last.Next()
		}
		out = appendDoubling(out, r)
	}
	return out
}
