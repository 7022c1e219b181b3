package addrset

import (
	"cmp"
	"encoding/binary"
	"math"
	"math/bits"
	"net/netip"
)

// Addr is an address as a number; an IPv4 address uses the low 32 bits.
// Unlike netip.Addr it holds no pointer, so the collector skips a million of them.
type Addr struct{ Hi, Lo uint64 }

// Family is an IP version.
type Family int

// The address families.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists both families, for loops.
var Families = [...]Family{IPv4, IPv6}

// Max returns the family's highest address.
func (f Family) Max() Addr {
	if f == IPv4 {
		return Addr{Lo: math.MaxUint32}
	}
	return Addr{math.MaxUint64, math.MaxUint64}
}

// Number converts ip. An IPv4-mapped IPv6 address stays IPv6.
func Number(ip netip.Addr) (Addr, Family) {
	if ip.Is4() {
		b := ip.As4()
		return Addr{Lo: uint64(binary.BigEndian.Uint32(b[:]))}, IPv4
	}
	b := ip.As16()
	return Addr{binary.BigEndian.Uint64(b[:8]), binary.BigEndian.Uint64(b[8:])}, IPv6
}

// IP is the inverse of Number.
func (a Addr) IP(f Family) netip.Addr {
	var b [16]byte
	binary.BigEndian.PutUint64(b[:8], a.Hi)
	binary.BigEndian.PutUint64(b[8:], a.Lo)
	if f == IPv4 {
		return netip.AddrFrom4([4]byte(b[12:]))
	}
	return netip.AddrFrom16(b)
}

// Compare returns -1, 0 or 1 as a is below, equal to or above b.
func (a Addr) Compare(b Addr) int {
	if a.Hi != b.Hi {
		return cmp.Compare(a.Hi, b.Hi)
	}
	return cmp.Compare(a.Lo, b.Lo)
}

// Less reports whether a is below b.
func (a Addr) Less(b Addr) bool { return a.Hi < b.Hi || a.Hi == b.Hi && a.Lo < b.Lo }

// Next returns a+1. Callers check for the family's Max first.
func (a Addr) Next() Addr {
	lo, carry := bits.Add64(a.Lo, 1, 0)
	return Addr{a.Hi + carry, lo}
}

// Prev returns a-1.
func (a Addr) Prev() Addr { return a.Minus(Addr{Lo: 1}) }

// Minus returns a-b.
func (a Addr) Minus(b Addr) Addr {
	lo, borrow := bits.Sub64(a.Lo, b.Lo, 0)
	return Addr{a.Hi - b.Hi - borrow, lo}
}

// withLowBits returns a with its n lowest bits set.
func (a Addr) withLowBits(n int) Addr {
	if n > 64 {
		return Addr{a.Hi | (1<<(n-64) - 1), math.MaxUint64}
	}
	return Addr{a.Hi, a.Lo | (1<<n - 1)}
}
