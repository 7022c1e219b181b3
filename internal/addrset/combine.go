package addrset

import (
	"net/netip"
	"slices"
)

// Builder collects addresses in any order, with any overlap. The zero value is ready.
type Builder struct{ spans [2][]Span }

// Grow makes room for n more entries of a family.
func (b *Builder) Grow(f Family, n int) { b.spans[f] = slices.Grow(b.spans[f], n) }

// AddAddr adds one address.
func (b *Builder) AddAddr(ip netip.Addr) { b.AddRange(ip, ip) }

// AddPrefix adds a valid prefix; host bits are ignored.
func (b *Builder) AddPrefix(p netip.Prefix) {
	first, family := Number(p.Masked().Addr())
	b.spans[family] = append(b.spans[family], Span{first, first.withLowBits(p.Addr().BitLen() - p.Bits())})
}

// AddRange adds first to last, which are of one family and in order.
func (b *Builder) AddRange(first, last netip.Addr) {
	from, family := Number(first)
	to, _ := Number(last)
	b.spans[family] = append(b.spans[family], Span{from, to})
}

// Set returns what was added and empties the builder.
func (b *Builder) Set() Set {
	var merged [2][]Span
	for family, spans := range b.spans {
		slices.SortFunc(spans, func(x, y Span) int { return x.First.Compare(y.First) })
		merged[family] = spans[:0]
		for _, span := range spans {
			merged[family] = appendMerged(merged[family], span)
		}
	}
	*b = Builder{}
	return newSet(merged)
}

// appendMerged adds a span that starts no earlier than the last one.
func appendMerged(spans []Span, next Span) []Span {
	if len(spans) == 0 {
		return append(spans, next)
	}
	last := &spans[len(spans)-1].Last
	if last.Less(next.First) && last.Next() != next.First {
		return append(spans, next)
	}
	if last.Less(next.Last) {
		*last = next.Last
	}
	return spans
}

// Union returns the addresses that are in either set.
func (s Set) Union(other Set) Set {
	switch {
	case other.IsEmpty():
		return s
	case s.IsEmpty():
		return other
	}
	var merged [2][]Span
	for family := range merged {
		a, b := s.spans[family], other.spans[family]
		out := make([]Span, 0, len(a)+len(b))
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
	return newSet([2][]Span{
		IPv4: subtract(s.spans[IPv4], other.spans[IPv4]),
		IPv6: subtract(s.spans[IPv6], other.spans[IPv6]),
	})
}

// Intersect returns the addresses that are in both sets.
func (s Set) Intersect(other Set) Set { return s.Without(s.Without(other)) }

func subtract(spans, holes []Span) []Span {
	var out []Span
nextSpan:
	for _, span := range spans {
		for ; len(holes) > 0 && !span.Last.Less(holes[0].First); holes = holes[1:] {
			hole := holes[0]
			if hole.Last.Less(span.First) {
				continue
			}
			if span.First.Less(hole.First) {
				out = append(out, Span{span.First, hole.First.Prev()})
			}
			if !hole.Last.Less(span.Last) {
				continue nextSpan // the same hole may reach into the next span
			}
			span.First = hole.Last.Next()
		}
		out = append(out, span)
	}
	return out
}
