package fastpath

import (
	"container/heap"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

func (m *bpfIpSetMask) toggle(set int) { m.Words[set/64] ^= 1 << (set % 64) }

func (m *bpfIpSetMask) add(set int) { m.Words[set/64] |= 1 << (set % 64) }

func maskOf(rs *policy.Ruleset, holds func(*policy.IPSet) bool) (mask bpfIpSetMask) {
	for i := range rs.IPSets {
		if holds(&rs.IPSets[i]) {
			mask.add(i)
		}
	}
	return mask
}

// memberships numbers each combination of sets that some address has. Zero is the empty one.
type memberships struct {
	masks   []bpfIpSetMask
	numbers map[bpfIpSetMask]uint32
	// lastToggle holds, for each set, the two memberships between which it last switched.
	// A big zone mostly switches between the same two, which spares the map.
	lastToggle [policy.MaxIPSets][2]uint32
}

func newMemberships() *memberships {
	return &memberships{masks: []bpfIpSetMask{{}}, numbers: map[bpfIpSetMask]uint32{{}: 0}}
}

// toggle returns the membership that differs from the given one in just that set.
func (m *memberships) toggle(from uint32, set int) uint32 {
	if pair := m.lastToggle[set]; pair[0] != pair[1] && (from == pair[0] || from == pair[1]) {
		return pair[0] ^ pair[1] ^ from
	}
	mask := m.masks[from]
	mask.toggle(set)
	to, known := m.numbers[mask]
	if !known {
		to = uint32(len(m.masks))
		m.masks = append(m.masks, mask)
		m.numbers[mask] = to
	}
	m.lastToggle[set] = [2]uint32{from, to}
	return to
}

// partition cuts a family's whole address space into ranges, each running up to the next one's start.
type partition struct {
	starts     []addrset.Addr
	membership []uint32
}

// partitionOf sweeps over the edges of all sets in order.
func partitionOf(sets []policy.IPSet, family addrset.Family, numbering *memberships) partition {
	var edges edgeQueue
	size := 1
	for i := range sets {
		if ranges := sets[i].Members.RangesOf(family); len(ranges) > 0 {
			edges = append(edges, &edge{set: i, at: ranges[0].First, ranges: ranges})
			size += 2 * len(ranges)
		}
	}
	heap.Init(&edges)

	p := partition{make([]addrset.Addr, 1, size), make([]uint32, 1, size)}
	for len(edges) > 0 {
		next, last := edges[0], len(p.starts)-1
		membership := numbering.toggle(p.membership[last], next.set)
		if p.starts[last] == next.at {
			p.membership[last] = membership
		} else {
			p.starts, p.membership = append(p.starts, next.at), append(p.membership, membership)
		}
		if !next.advance(family) {
			heap.Pop(&edges)
		} else if len(edges) > 1 {
			heap.Fix(&edges, 0)
		}
	}
	return p
}

// edge is the next address at which a set starts or stops holding addresses.
type edge struct {
	set    int
	at     addrset.Addr
	ranges []addrset.Range
	stops  bool
}

func (e *edge) advance(family addrset.Family) bool {
	if e.stops = !e.stops; e.stops {
		e.at = e.ranges[0].Last.Next()
		return e.ranges[0].Last != family.Max()
	}
	if e.ranges = e.ranges[1:]; len(e.ranges) == 0 {
		return false
	}
	e.at = e.ranges[0].First
	return true
}

type edgeQueue []*edge

func (q edgeQueue) Len() int           { return len(q) }
func (q edgeQueue) Less(i, j int) bool { return q[i].at.Less(q[j].at) }
func (q edgeQueue) Swap(i, j int)      { q[i], q[j] = q[j], q[i] }
func (q *edgeQueue) Push(e any)        { *q = append(*q, e.(*edge)) }

func (q *edgeQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}
