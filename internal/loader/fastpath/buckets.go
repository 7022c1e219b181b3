package fastpath

import (
	"slices"

	"portguard/internal/addrset"
)

// hashedSingles is the number of single addresses from which they go into buckets. Fewer stay in the
// processor's cache as spans.
const hashedSingles = sievedSpans / 2

// bucket is one cache line of a hash table, which finds an address with one read of memory where
// the index takes two in a row. bpf/sources.h searches it.
type bucket[B any] interface {
	*B
	// add reports whether there was room.
	add(addr addrset.Addr, membership uint32) bool
	places() int
}

func (b *bpfBucket4) places() int { return len(b.Membership) }
func (b *bpfBucket6) places() int { return len(b.Membership) }

func (b *bpfBucket4) add(addr addrset.Addr, membership uint32) bool {
	i := slices.Index(b.Membership[:], 0)
	if i >= 0 {
		b.Address[i], b.Membership[i] = uint32(addr.Lo), membership
	}
	return i >= 0
}

func (b *bpfBucket6) add(addr addrset.Addr, membership uint32) bool {
	i := slices.Index(b.Membership[:], 0)
	if i >= 0 {
		b.High[i], b.Low[i], b.Membership[i] = addr.Hi, addr.Lo, membership
	}
	return i >= 0
}

// bucketOf is bucket_of in bpf/sources.h.
func bucketOf(addr addrset.Addr, buckets int) int {
	const goldenRatio = 0x9e3779b97f4a7c15
	hash := (addr.Hi*goldenRatio ^ addr.Lo) * goldenRatio
	return int((hash >> 32) * uint64(buckets) >> 32)
}

// fillBuckets moves a partition's single members into buckets, and returns how many buckets that takes.
// An address whose bucket is full stays a span, so no choice of addresses can make this fail.
func fillBuckets[B any, P bucket[B]](t *tables, name string, p *partition) uint32 {
	singles, count := 0, 0
	for i := range p.starts {
		if p.isSingleMember(i) {
			singles++
		}
	}
	if singles >= hashedSingles {
		count = singles * 5 / 3 / P(nil).places() // Three fifths full, under a tenth of the addresses find no room.
	}
	fillArray(t, name, count, func(buckets []B) {
		if count > 0 {
			p.moveSingles(func(addr addrset.Addr, membership uint32) bool {
				return P(&buckets[bucketOf(addr, count)]).add(addr, membership)
			})
		}
	})
	return uint32(count)
}

// isSingleMember is false for the first span and the last, which anchor the others.
func (p *partition) isSingleMember(i int) bool {
	return i > 0 && i+1 < len(p.starts) && p.membership[i] != 0 && p.starts[i].Next() == p.starts[i+1]
}

// moveSingles leaves the addresses that `take` accepts to the span before them.
func (p *partition) moveSingles(take func(addrset.Addr, uint32) bool) {
	kept := 1
	for i := 1; i < len(p.starts); i++ {
		start, membership := p.starts[i], p.membership[i]
		if p.isSingleMember(i) && take(start, membership) || membership == p.membership[kept-1] {
			continue
		}
		p.starts[kept], p.membership[kept] = start, membership
		kept++
	}
	p.starts, p.membership = p.starts[:kept], p.membership[:kept]
}
