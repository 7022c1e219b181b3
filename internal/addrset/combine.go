package addrset

import (
	"iter"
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
			if last := len(merged[family]) - 1; last < 0 || !merged[family][last].absorb(r) {
				merged[family] = append(merged[family], r)
			}
		}
	}
	*b = Builder{}
	return newSet(merged)
}

// absorb takes in a range that starts no earlier, unless there is a gap between the two.
func (r *Range) absorb(next Range) bool {
	if r.Last.Less(next.First) && r.Last.Next() != next.First {
		return false
	}
	if r.Last.Less(next.Last) {
		r.Last = next.Last
	}
	return true
}

// Union returns the addresses that are in either set.
func (s Set) Union(other Set) Set {
	switch {
	case other.IsEmpty():
		return s
	case s.IsEmpty():
		return other
	}
	return combine(s, other, unite)
}

// Without returns the addresses of s that are not in other.
func (s Set) Without(other Set) Set {
	if other.IsEmpty() {
		return s
	}
	return combine(s, other, subtract)
}

// Intersect returns the addresses that are in both sets.
func (s Set) Intersect(other Set) Set { return combine(s, other, intersect) }

// Intersects reports whether an address is in both sets.
func (s Set) Intersects(other Set) bool {
	for _, family := range Families {
		for range intersect(s.ranges[family], other.ranges[family]) {
			return true
		}
	}
	return false
}

// combine sizes its result before it makes it, and so runs the operation twice. Often the result is one of the
// operands, whose memory is then shared.
func combine(x, y Set, operation func(a, b []Range) iter.Seq[Range]) Set {
	var combined [2][]Range
	for family := range combined {
		a, b := x.ranges[family], y.ranges[family]
		size, likeA, likeB := 0, true, true
		for r := range operation(a, b) {
			likeA, likeB = likeA && size < len(a) && a[size] == r, likeB && size < len(b) && b[size] == r
			size++
		}
		switch {
		case likeA && size == len(a):
			combined[family] = a
		case likeB && size == len(b):
			combined[family] = b
		default:
			combined[family] = slices.AppendSeq(make([]Range, 0, size), operation(a, b))
		}
	}
	return newSet(combined)
}

func unite(a, b []Range) iter.Seq[Range] {
	return func(yield func(Range) bool) {
		lowest := func() Range {
			if len(a) == 0 || len(b) > 0 && b[0].First.Less(a[0].First) {
				a, b = b, a
			}
			return a[0]
		}
		for len(a)+len(b) > 0 {
			united := lowest()
			for a = a[1:]; len(a)+len(b) > 0 && united.absorb(lowest()); {
				a = a[1:]
			}
			if !yield(united) {
				return
			}
		}
	}
}

func intersect(a, b []Range) iter.Seq[Range] {
	return func(yield func(Range) bool) {
		for ; len(a) > 0 && len(b) > 0; a = a[1:] {
			if b[0].Last.Less(a[0].Last) {
				a, b = b, a
			}
			// a's range ends first, so no later one of b's can meet it.
			common := a[0]
			if common.First.Less(b[0].First) {
				common.First = b[0].First
			}
			if !common.Last.Less(common.First) && !yield(common) {
				return
			}
		}
	}
}

func subtract(ranges, holes []Range) iter.Seq[Range] {
	return func(yield func(Range) bool) {
	nextRange:
		for _, r := range ranges {
			for ; len(holes) > 0 && !r.Last.Less(holes[0].First); holes = holes[1:] {
				hole := holes[0]
				if hole.Last.Less(r.First) {
					continue
				}
				if r.First.Less(hole.First) && !yield(Range{r.First, hole.First.Prev()}) {
					return
				}
				if !hole.Last.Less(r.Last) {
					continue nextRange // the same hole may reach into the next range
				}
				r.First = hole.Last.Next()
			}
			if !yield(r) {
				return
			}
		}
	}
}
