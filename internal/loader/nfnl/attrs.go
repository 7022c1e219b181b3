package nfnl

import (
	"bytes"
	"encoding/binary"
	"iter"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Attrs is a run of netlink attributes, with numbers in network order. It is built by appending,
// because a large zone is millions of them and the library's encoder allocates for each.
type Attrs []byte

// Aligned rounds a size up to whole 32-bit words.
func Aligned(n int) int { return (n + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }

func (a Attrs) header(kind uint16, size int) Attrs {
	a = binary.NativeEndian.AppendUint16(a, uint16(unix.NLA_HDRLEN+size))
	return binary.NativeEndian.AppendUint16(a, kind)
}

// Bytes appends an attribute, which must be shorter than 64 KiB.
func (a Attrs) Bytes(kind uint16, value []byte) Attrs {
	var padding [unix.NLA_ALIGNTO]byte
	a = append(a.header(kind, len(value)), value...)
	return append(a, padding[:Aligned(len(value))-len(value)]...)
}

// Nest appends an attribute that holds others.
func (a Attrs) Nest(kind uint16, inner Attrs) Attrs { return a.Bytes(kind|unix.NLA_F_NESTED, inner) }

// Text appends a string.
func (a Attrs) Text(kind uint16, value string) Attrs { return a.Bytes(kind, []byte(value+"\x00")) }

// Uint32 appends a number.
func (a Attrs) Uint32(kind uint16, value uint32) Attrs {
	return binary.BigEndian.AppendUint32(a.header(kind, 4), value)
}

// Uint64 appends a number.
func (a Attrs) Uint64(kind uint16, value uint64) Attrs {
	return binary.BigEndian.AppendUint64(a.header(kind, 8), value)
}

const typeFlags = unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER

// All yields each attribute's type, with its flags, and value. A malformed run has none.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		decoder, err := netlink.NewAttributeDecoder(a)
		for more := err == nil; more && decoder.Next(); {
			decoder.Do(func(value []byte) error {
				more = yield(decoder.Type()|decoder.TypeFlags(), value)
				return nil
			})
		}
	}
}

// Get returns the value of the first attribute of that type, or nil.
func (a Attrs) Get(kind uint16) Attrs {
	for found, value := range a.All() {
		if found&^typeFlags == kind {
			return value
		}
	}
	return nil
}

// Name reads a string.
func (a Attrs) Name(kind uint16) string { return string(bytes.TrimRight(a.Get(kind), "\x00")) }

// Number reads a value of any width. An absent one is zero.
func (a Attrs) Number(kind uint16) uint64 {
	var n uint64
	for _, b := range a.Get(kind) {
		n = n<<8 | uint64(b)
	}
	return n
}

// Has reports whether a holds all that wanted does. The kernel adds attributes of its own,
// leaves out those that are zero, and does not mark nested ones.
func (a Attrs) Has(wanted Attrs) bool {
	for kind, value := range wanted.All() {
		found := a.Get(kind &^ typeFlags)
		switch {
		case kind&unix.NLA_F_NESTED != 0:
			if !found.Has(value) {
				return false
			}
		case found == nil:
			if !IsZero(value) {
				return false
			}
		case !bytes.Equal(found, value):
			return false
		}
	}
	return true
}

// IsZero reports whether a value has no bit set.
func IsZero(value []byte) bool { return len(bytes.TrimRight(value, "\x00")) == 0 }
