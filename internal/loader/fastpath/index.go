package fastpath

import (
	"math/bits"

	"portguard/internal/addrset"
)

const (
	maxIndexDepth  = int(bpfConstantMAX_INDEX_DEPTH)
	maxSearchSteps = int(bpfConstantMAX_SEARCH_STEPS)
	// maxSlotBits keeps one node's slots within 2 MiB.
	maxSlotBits = 18
	// maxSearched is the most ranges left to the binary search while the index can go deeper.
	maxSearched = 32
	// A prefilter has at least prefilterSlotsPerRange slots for each range, and takes from 8 KiB to 2 MiB.
	prefilterSlotsPerRange = 8
	minPrefilterBits       = 16
	maxPrefilterBits       = 24
	// outlierShare is the share of ranges, at each end, that a node leaves to its end slots.
	outlierShare = 32
	maxOutliers  = 128
)

// index narrows an address down to a few ranges. Each node divides only the range in which its
// ranges lie, so a cluster packed into one /16 or /64 is found as fast as a scattered one.
// bpf/ipsets.h searches it.
type index struct {
	nodes         []bpfIndexNode
	slots         []bpfIndexSlot
	prefilterBits []uint64
	// depth and mostSearched are the most levels, and the most ranges in a slot, that a lookup meets.
	depth        int
	mostSearched uint32
}

func newIndex(ipv4, ipv6 partition) *index {
	ix := &index{}
	ix.nodes = []bpfIndexNode{{}, {}, ix.addPrefilter(ipv4), ix.addPrefilter(ipv6)}
	for root, p := range []partition{ipv4, ipv6} {
		ix.fill(root, p.starts, 0, len(p.starts), 1)
	}
	return ix
}

// addPrefilter marks the slots of a fine node in which a member lies.
func (ix *index) addPrefilter(p partition) bpfIndexNode {
	prefilter := nodeFor(p.starts[1:], min(max(bits.Len(uint(len(p.starts)*prefilterSlotsPerRange)), minPrefilterBits), maxPrefilterBits))
	prefilter.FirstSlot = uint32(64 * len(ix.prefilterBits))
	words := make([]uint64, prefilter.LastSlot/64+1)
	for i, membership := range p.membership {
		if membership == 0 {
			continue
		}
		last := prefilter.LastSlot
		if i+1 < len(p.starts) {
			last = prefilter.slotOf(p.starts[i+1].Prev())
		}
		for slot := prefilter.slotOf(p.starts[i]); slot <= last; slot++ {
			words[slot/64] |= 1 << (slot % 64)
		}
	}
	ix.prefilterBits = append(ix.prefilterBits, words...)
	return prefilter
}

// fill makes a node for the addresses in the ranges from first up to, but not including, end.
func (ix *index) fill(node int, starts []addrset.Addr, first, end, depth int) {
	// About two ranges start in each slot.
	n := nodeFor(starts[first+1:end], min(bits.Len(uint(end-first)/2), maxSlotBits))
	n.FirstSlot = uint32(len(ix.slots))
	ix.nodes[node], ix.depth = n, max(ix.depth, depth)
	ix.slots = append(ix.slots, make([]bpfIndexSlot, n.LastSlot+1)...)

	// A slot holds the range that reaches into it, and those that start in it.
	next := first + 1
	for slot := range n.LastSlot + 1 {
		from := next - 1
		for next < end && n.slotOf(starts[next]) == slot {
			next++
		}
		entry := bpfIndexSlot{First: uint32(from), Count: uint32(next - from)}
		if entry.Count > maxSearched && depth < maxIndexDepth {
			entry = bpfIndexSlot{First: uint32(len(ix.nodes))}
			ix.nodes = append(ix.nodes, bpfIndexNode{})
			ix.fill(int(entry.First), starts, from, next, depth+1)
		}
		ix.slots[n.FirstSlot+slot], ix.mostSearched = entry, max(ix.mostSearched, entry.Count)
	}
}

// nodeFor spreads the starts over at most 2^slotBits slots. It ignores outliers, or one far address
// would squeeze all the others into a single slot.
func nodeFor(starts []addrset.Addr, slotBits int) bpfIndexNode {
	if len(starts) == 0 {
		return bpfIndexNode{}
	}
	outliers := min(len(starts)/outlierShare, maxOutliers)
	base, top := starts[outliers], starts[len(starts)-1-outliers]
	width := top.Minus(base)
	if width.Hi != 0 {
		// With a low half of zero, the program's subtraction never borrows, which the processor can predict.
		shift := max(bits.Len64(top.Hi-base.Hi)-slotBits, 0)
		return bpfIndexNode{BaseHigh: base.Hi, Shift: uint32(64 + shift), LastSlot: uint32((top.Hi - base.Hi) >> shift)}
	}
	shift := max(bits.Len64(width.Lo)-slotBits, 0)
	return bpfIndexNode{BaseHigh: base.Hi, BaseLow: base.Lo, Shift: uint32(shift), LastSlot: uint32(width.Lo >> shift)}
}

// slotOf is slot_in of bpf/ipsets.h, counted from the node's first slot.
func (n *bpfIndexNode) slotOf(addr addrset.Addr) uint32 {
	base := addrset.Addr{Hi: n.BaseHigh, Lo: n.BaseLow}
	if addr.Less(base) {
		return 0
	}
	offset, slot := addr.Minus(base), uint64(n.LastSlot)
	if n.Shift >= 64 {
		slot = offset.Hi >> (n.Shift & 63)
	} else if offset.Hi == 0 {
		slot = offset.Lo >> n.Shift
	}
	return uint32(min(slot, uint64(n.LastSlot)))
}
