package fastpath

import (
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// tables makes the arrays that hold a Ruleset. The first error sticks.
type tables struct {
	spec *ebpf.CollectionSpec
	maps map[string]*ebpf.Map
	err  error
}

func (t *tables) fillIPSets(sets []policy.IPSet, settings *bpfSettings) {
	numbering := newMemberships()
	ipv4, ipv6 := partitionOf(sets, addrset.IPv4, numbering), partitionOf(sets, addrset.IPv6, numbering)
	ix := newIndex(ipv4, ipv6)
	fillArray(t, bpfMapRanges4, len(ipv4.starts), func(ranges []bpfRange4) {
		for i, start := range ipv4.starts {
			ranges[i] = bpfRange4{Start: uint32(start.Lo), Membership: ipv4.membership[i]}
		}
	})
	fillArray(t, bpfMapRanges6, len(ipv6.starts), func(ranges []bpfRange6) {
		for i, start := range ipv6.starts {
			ranges[i] = bpfRange6{StartHigh: start.Hi, StartLow: start.Lo, Membership: ipv6.membership[i]}
		}
	})
	settings.UnusedIndexLevels, settings.UnusedSearchSteps = uint32(maxIndexDepth-ix.depth), uint32(maxSearchSteps-bits.Len32(ix.mostSearched-1))
	copyArray(t, bpfMapPrefilterBits, ix.prefilterBits)
	copyArray(t, bpfMapIndexNodes, ix.nodes)
	copyArray(t, bpfMapIndexSlots, ix.slots)
	copyArray(t, bpfMapMemberships, numbering.masks)
}

func copyArray[T any](t *tables, name string, elements []T) {
	fillArray(t, name, len(elements), func(to []T) { copy(to, elements) })
}

// fillArray writes straight into the map's memory, which is far faster than any update call.
func fillArray[T any](t *tables, name string, count int, fill func([]T)) {
	var element T
	spec, size := t.spec.Maps[name], max(count, 1)*int(unsafe.Sizeof(element))
	spec.MaxEntries = uint32(size) / spec.ValueSize
	array := t.make(name)
	if array == nil {
		return
	}

	memory, err := unix.Mmap(array.FD(), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err == nil {
		fill(unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), count))
		err = unix.Munmap(memory)
	}
	if err != nil {
		t.err = fmt.Errorf("fill the map %s: %w", name, err)
	}
}

// newMap leaves out the key's and value's types: only bpftool reads them, and loading them takes time.
func newMap(spec *ebpf.MapSpec) (*ebpf.Map, error) {
	spec.Key, spec.Value = nil, nil
	m, err := ebpf.NewMap(spec)
	if err != nil {
		return nil, fmt.Errorf("make the map %s: %w", spec.Name, err)
	}
	return m, nil
}

// make returns an empty map as the C declares it, or nil after an error.
func (t *tables) make(name string) (m *ebpf.Map) {
	if t.err == nil {
		if m, t.err = newMap(t.spec.Maps[name]); t.err == nil {
			t.maps[name] = m
		}
	}
	return m
}

func (t *tables) pinNew(name, path string) error {
	if m := t.make(name); m != nil {
		return m.Pin(path)
	}
	return t.err
}

func (t *tables) close() {
	for _, m := range t.maps {
		m.Close()
	}
}
