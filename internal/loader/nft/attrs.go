package nft

import (
	"bytes"
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// attrs is a run of netlink attributes. It is built by appending and read in place,
// because a large zone is millions of them and the library's codec allocates for each.
type attrs []byte

const attrFlags = unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER

func aligned(n int) int { return (n + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }

func (a attrs) header(kind uint16, size int) attrs {
	a = binary.NativeEndian.AppendUint16(a, uint16(unix.NLA_HDRLEN+size))
	return binary.NativeEndian.AppendUint16(a, kind)
}

func (a attrs) bytes(kind uint16, value []byte) attrs {
	var padding [unix.NLA_ALIGNTO]byte
	a = append(a.header(kind, len(value)), value...)
	return append(a, padding[:aligned(len(value))-len(value)]...)
}

func (a attrs) nest(kind uint16, inner attrs) attrs { return a.bytes(kind|unix.NLA_F_NESTED, inner) }

func (a attrs) text(kind uint16, value string) attrs { return a.bytes(kind, []byte(value+"\x00")) }

func (a attrs) uint32(kind uint16, value uint32) attrs {
	return binary.BigEndian.AppendUint32(a.header(kind, 4), value)
}

func (a attrs) uint64(kind uint16, value uint64) attrs {
	return binary.BigEndian.AppendUint64(a.header(kind, 8), value)
}

// all yields each attribute's type, with its flags, and value. It stops at a malformed one.
func (a attrs) all() iter.Seq2[uint16, attrs] {
	return func(yield func(uint16, attrs) bool) {
		for rest := a; len(rest) >= unix.NLA_HDRLEN; {
			size := int(binary.NativeEndian.Uint16(rest))
			if size < unix.NLA_HDRLEN || size > len(rest) {
				return
			}
			if !yield(binary.NativeEndian.Uint16(rest[2:]), rest[unix.NLA_HDRLEN:size]) {
				return
			}
			rest = rest[min(aligned(size), len(rest)):]
		}
	}
}

// get returns the value of the first attribute of that type, or nil.
func (a attrs) get(kind uint16) attrs {
	for found, value := range a.all() {
		if found&^attrFlags == kind {
			return value
		}
	}
	return nil
}

func (a attrs) name(kind uint16) string { return string(withoutZeros(a.get(kind))) }

// number reads a big-endian value of any width. An absent one is zero.
func (a attrs) number(kind uint16) uint64 {
	var n uint64
	for _, b := range a.get(kind) {
		n = n<<8 | uint64(b)
	}
	return n
}

// has reports whether a holds all that wanted does. The kernel adds attributes of its own,
// leaves out those that are zero, and does not mark nested ones.
func (a attrs) has(wanted attrs) bool {
	for kind, value := range wanted.all() {
		found := a.get(kind &^ attrFlags)
		switch {
		case kind&unix.NLA_F_NESTED != 0:
			if !found.has(value) {
				return false
			}
		case found == nil:
			if len(withoutZeros(value)) > 0 {
				return false
			}
		case !bytes.Equal(found, value):
			return false
		}
	}
	return true
}

func withoutZeros(value []byte) []byte { return bytes.TrimRight(value, "\x00") }
