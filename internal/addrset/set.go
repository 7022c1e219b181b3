// Package addrset holds sets of IP addresses as sorted, disjoint spans: the one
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

// Span is a run of addresses that includes both ends.
type Span struct{ First, Last Addr }

// Set is an immutable set of addresses. The zero value is empty.
type Set struct {
	spans  [2][]Span
	digest func() [sha256.Size]byte
}

func newSet(spans [2][]Span) Set {
	return Set{spans: spans, digest: sync.OnceValue(func() [sha256.Size]byte { return digestOf(spans) })}
}

// Of returns the set of the given prefixes.
func Of(prefixes ...netip.Prefix) Set {
	var b Builder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	return b.Set()
}

// Spans returns one family's spans in ascending order. No two touch. Callers must not change them.
func (s Set) Spans(f Family) []Span { return s.spans[f] }

// Len returns the number of spans in both families.
func (s Set) Len() int { return len(s.spans[IPv4]) + len(s.spans[IPv6]) }

// IsEmpty reports whether the set has no address.
func (s Set) IsEmpty() bool { return s.Len() == 0 }

// Contains reports whether ip is in the set. An IPv4-mapped address gains nothing from IPv4 members.
func (s Set) Contains(ip netip.Addr) bool {
	if !ip.IsValid() {
		return false
	}
	addr, family := Number(ip)
	spans := s.spans[family]
	i := sort.Search(len(spans), func(i int) bool { return !spans[i].Last.Less(addr) })
	return i < len(spans) && !addr.Less(spans[i].First)
}

// Equal reports whether both sets hold the same addresses.
func (s Set) Equal(other Set) bool {
	return slices.Equal(s.spans[IPv4], other.spans[IPv4]) && slices.Equal(s.spans[IPv6], other.spans[IPv6])
}

// Ranges yields the first and last address of each span, IPv4 first.
func (s Set) Ranges() iter.Seq2[netip.Addr, netip.Addr] {
	return func(yield func(first, last netip.Addr) bool) {
		for _, family := range Families {
			for _, span := range s.spans[family] {
				if !yield(span.First.IP(family), span.Last.IP(family)) {
					return
				}
			}
		}
	}
}

// Prefixes yields the fewest prefixes that make up the set, IPv4 first.
func (s Set) Prefixes() iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		for first, last := range s.Ranges() {
			for _, prefix := range netipx.IPRangeFrom(first, last).Prefixes() {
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
		return digestOf(s.spans)
	}
	return s.digest()
}

func digestOf(families [2][]Span) [sha256.Size]byte {
	const spansPerWrite = 512
	hash := sha256.New()
	var buf []byte
	for _, spans := range families {
		hash.Write(binary.BigEndian.AppendUint64(nil, uint64(len(spans))))
		for chunk := range slices.Chunk(spans, spansPerWrite) {
			buf = buf[:0]
			for _, span := range chunk {
				for _, word := range [...]uint64{span.First.Hi, span.First.Lo, span.Last.Hi, span.Last.Lo} {
					buf = binary.BigEndian.AppendUint64(buf, word)
				}
			}
			hash.Write(buf)
		}
	}
	return [sha256.Size]byte(hash.Sum(nil))
}
