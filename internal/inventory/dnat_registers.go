package inventory

import (
	"bytes"
	"encoding/binary"
	"math"
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

const (
	verdictRegister = unix.NFT_REG_VERDICT
	wordSize        = 4
)

// field is a part of a packet that a register may hold.
type field int

const (
	untracked field = iota
	familyField
	protocolField
	portField
	addressField
	addressTypeField
)

// word is what is known of the value that starts at one 32-bit register.
type word struct {
	field field
	// skip is where the field starts: nft loads a source and a destination at once if it tests both.
	skip int
	// mask has a set bit for each bit of an address that the rule looks at.
	mask []byte
	// constant is the value, from this word to its end, if the rule itself supplied it.
	constant []byte
}

// registers stands for nftables' registers while a rule is followed.
type registers [16]word

// from returns the words from a register on. Registers 1 to 4 are old names for every fourth word.
func (r *registers) from(register uint32) []word {
	switch {
	case register >= unix.NFT_REG_1 && register <= unix.NFT_REG_4:
		return r[(register-unix.NFT_REG_1)*4:]
	case register >= unix.NFT_REG32_00 && register <= unix.NFT_REG32_15:
		return r[register-unix.NFT_REG32_00:]
	}
	return make([]word, 1)
}

// set fills a register, and forgets those after it: a concatenation is loaded from left to right.
func (r *registers) set(register uint32, w word) {
	words := r.from(register)
	clear(words)
	words[0] = w
}

func (r *registers) store(register uint32, constant []byte) {
	words := r.from(register)
	for i := 0; i < len(words) && i*wordSize < len(constant); i++ {
		words[i] = word{constant: constant[i*wordSize:]}
	}
}

// load follows an expression that writes to a register.
func (r *registers) load(e expr.Any, p packets) {
	switch e := e.(type) {
	case *expr.Immediate:
		r.store(e.Register, e.Data)
	case *expr.Meta:
		fields := map[expr.MetaKey]field{expr.MetaKeyNFPROTO: familyField, expr.MetaKeyL4PROTO: protocolField}
		r.set(e.Register, word{field: fields[e.Key]})
	case *expr.Payload:
		r.set(e.DestRegister, payloadWord(e, p.family))
	case *expr.Bitwise:
		var masked word
		if source := r.from(e.SourceRegister)[0]; source.field == addressField && source.skip == 0 {
			masked = word{field: addressField, mask: padded(e.Mask, len(source.mask))}
		}
		r.set(e.DestRegister, masked)
	case *expr.Fib:
		r.set(e.Register, word{})
		if e.ResultADDRTYPE && e.FlagDADDR {
			r.set(e.Register, word{field: addressTypeField})
		}
	case *expr.Ct:
		r.set(e.Register, word{})
	case *expr.Numgen:
		r.set(e.Register, word{})
	case *expr.Hash:
		r.set(e.DestRegister, word{})
	}
}

func payloadWord(e *expr.Payload, family byte) word {
	network := e.Base == expr.PayloadBaseNetworkHeader
	v4, v6 := network && family == unix.NFPROTO_IPV4, network && family == unix.NFPROTO_IPV6
	// For a prefix of whole bytes, only those are loaded.
	loaded := bytes.Repeat([]byte{0xff}, int(e.Len))
	switch {
	case e.Base == expr.PayloadBaseTransportHeader && e.Offset == 2 && e.Len == 2:
		return word{field: portField}
	case e.Base == expr.PayloadBaseTransportHeader && e.Offset == 0 && e.Len == 4:
		return word{field: portField, skip: 2}
	case v4 && e.Offset == 12 && e.Len > 4:
		return word{field: addressField, skip: 4, mask: padded(loaded[4:], 4)}
	case e.Len == 1 && (v4 && e.Offset == 9 || v6 && e.Offset == 6):
		return word{field: protocolField}
	case v4 && e.Offset == 16:
		return word{field: addressField, mask: padded(loaded, 4)}
	case v6 && e.Offset == 24:
		return word{field: addressField, mask: padded(loaded, 16)}
	}
	return word{}
}

func padded(value []byte, size int) []byte {
	whole := make([]byte, size)
	copy(whole, value)
	return whole
}

// tracked reports whether a value that starts at the register may hold a field of the packet.
func (r *registers) tracked(register uint32) bool {
	for _, w := range r.from(register) {
		if w.field != untracked {
			return true
		}
	}
	return false
}

func (r *registers) compare(p packets, e *expr.Cmp) packets {
	if e.Op == expr.CmpOpEq {
		// The library hides the expressions that it does not know, and one of them may load the register next.
		defer r.set(e.Register, word{})
		return r.narrow(p, e.Register, e.Data, e.Data)
	}
	if r.from(e.Register)[0].field != portField || len(e.Data) != 2 {
		return p
	}
	switch port := binary.BigEndian.Uint16(e.Data); e.Op {
	case expr.CmpOpGte:
		return p.toPorts(port, math.MaxUint16)
	case expr.CmpOpGt:
		return p.toPorts(max(port, port+1), math.MaxUint16)
	case expr.CmpOpLte:
		return p.toPorts(0, port)
	case expr.CmpOpLt:
		return p.toPorts(0, min(port, port-1))
	}
	return p
}

// narrow keeps the packets for which each field, from the register on, lies between its parts of first and last.
func (r *registers) narrow(p packets, register uint32, first, last []byte) packets {
	for i, w := range r.from(register) {
		at := i*wordSize + w.skip
		if at >= len(first) || len(last) != len(first) {
			break
		}
		low, high := padded(first[at:], 16), padded(last[at:], 16)
		switch {
		case w.field == familyField && low[0] == high[0]:
			p = p.ofFamily(low[0])
		case w.field == protocolField && low[0] == high[0]:
			p = p.ofProtocol(policy.Protocol(low[0]))
		case w.field == addressTypeField:
			p.local = p.local || binary.NativeEndian.Uint32(low) == unix.RTN_LOCAL
		case w.field == portField:
			p = p.toPorts(binary.BigEndian.Uint16(low), binary.BigEndian.Uint16(high))
		case w.field == addressField:
			for j, bits := range w.mask {
				high[j] |= ^bits
			}
			firstAddr, _ := netip.AddrFromSlice(low[:len(w.mask)])
			lastAddr, _ := netip.AddrFromSlice(high[:len(w.mask)])
			p = p.toAddresses(firstAddr, lastAddr)
		}
	}
	return p
}

// address returns the constant in a register, or the zero value.
func (r *registers) address(register uint32, family byte) netip.Addr {
	constant, size := r.from(register)[0].constant, 16
	if family == unix.NFPROTO_IPV4 {
		size = 4
	}
	if len(constant) < size {
		return netip.Addr{}
	}
	addr, _ := netip.AddrFromSlice(constant[:size])
	return addr
}

// port returns the constant in a register, or zero.
func (r *registers) port(register uint32) uint16 {
	return binary.BigEndian.Uint16(padded(r.from(register)[0].constant, 2))
}
