package nft

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// code is a run of encoded expressions: a match, a statement or a whole rule.
// Each is spelled as nft would spell it, so that nft can list it.
type code = attrs

const register = unix.NFT_REG_1

func encode(expressions ...expr.Any) code {
	var out code
	for _, e := range expressions {
		data, err := expr.Marshal(unix.NFPROTO_INET, e)
		if err != nil {
			panic(err) // Only a value of 64 KiB or more fails, and none is longer than a name.
		}
		out = out.Nest(unix.NFTA_LIST_ELEM, data)
	}
	return out
}

// expression encodes what the library spells otherwise than the kernel reports it.
func expression(name string, data attrs) code {
	return code{}.Nest(unix.NFTA_LIST_ELEM, attrs{}.Text(unix.NFTA_EXPR_NAME, name).Nest(unix.NFTA_EXPR_DATA, data))
}

func join(parts ...code) code { return slices.Concat(parts...) }

func meta(key expr.MetaKey) code { return encode(&expr.Meta{Key: key, Register: register}) }

func payload(base expr.PayloadBase, offset, size uint32) code {
	return encode(&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: size})
}

func compare(op expr.CmpOp, value ...byte) code {
	return encode(&expr.Cmp{Op: op, Register: register, Data: value})
}

func equals(value ...byte) code { return compare(expr.CmpOpEq, value...) }

func between(first, last []byte) code {
	if bytes.Equal(first, last) {
		return equals(first...)
	}
	return join(compare(expr.CmpOpGte, first...), compare(expr.CmpOpLte, last...))
}

func masked(mask ...byte) code {
	return encode(&expr.Bitwise{
		SourceRegister: register, DestRegister: register,
		Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask)),
	})
}

// in states its flags, so that an inverted lookup does not read back as the same.
func in(set string) code {
	return expression("lookup", attrs{}.Text(unix.NFTA_LOOKUP_SET, set).
		Uint32(unix.NFTA_LOOKUP_SREG, register).Uint32(unix.NFTA_LOOKUP_FLAGS, 0))
}

func count(counter string) code {
	return expression("objref", attrs{}.Uint32(unix.NFTA_OBJREF_IMM_TYPE, unix.NFT_OBJECT_COUNTER).
		Text(unix.NFTA_OBJREF_IMM_NAME, counter))
}

func verdict(kind expr.VerdictKind, chain string) code {
	return encode(&expr.Verdict{Kind: kind, Chain: chain})
}

func accept() code           { return verdict(expr.VerdictAccept, "") }
func drop() code             { return verdict(expr.VerdictDrop, "") }
func goBack() code           { return verdict(expr.VerdictReturn, "") }
func jump(chain string) code { return verdict(expr.VerdictJump, chain) }
func goTo(chain string) code { return verdict(expr.VerdictGoto, chain) }

func hostOrder(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }
func portKey(n uint16) []byte   { return binary.BigEndian.AppendUint16(nil, n) }

func isProtocol(p policy.Protocol) code { return join(meta(expr.MetaKeyL4PROTO), equals(byte(p))) }

func destinationPort() code { return payload(expr.PayloadBaseTransportHeader, 2, 2) }

// arrivesOn matches an interface's exact name.
func arrivesOn(name string) code {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return join(meta(expr.MetaKeyIIFNAME), equals(padded...))
}

// arrivesVia returns one match for each pattern that an interface's name can fit.
func arrivesVia(patterns []string) []code {
	if len(patterns) == 0 || slices.Contains(patterns, "*") {
		return []code{nil}
	}
	var matches []code
	for _, pattern := range patterns {
		switch prefix, wild := strings.CutSuffix(pattern, "*"); {
		case len(prefix) >= unix.IFNAMSIZ:
		case wild:
			matches = append(matches, join(meta(expr.MetaKeyIIFNAME), equals([]byte(prefix)...)))
		default:
			matches = append(matches, arrivesOn(pattern))
		}
	}
	return matches
}

// family is an IP version as nftables sees it.
type family struct {
	addrset.Family
	suffix       string
	number       byte
	key          keyType
	sourceOffset uint32
}

var (
	ipv4     = family{addrset.IPv4, "4", unix.NFPROTO_IPV4, ipv4Key, 12}
	ipv6     = family{addrset.IPv6, "6", unix.NFPROTO_IPV6, ipv6Key, 8}
	families = [...]family{ipv4, ipv6}
)

func (f family) matches() code { return join(meta(expr.MetaKeyNFPROTO), equals(f.number)) }

func (f family) field(offset, size uint32) code {
	return join(f.matches(), payload(expr.PayloadBaseNetworkHeader, offset, size))
}

func (f family) source() code { return join(f.matches(), f.loadSource()) }

// loadSource is for a rule that has matched the family already.
func (f family) loadSource() code {
	return payload(expr.PayloadBaseNetworkHeader, f.sourceOffset, f.key.size)
}

// destination loads the leading bytes of the destination address.
func (f family) destination(size uint32) code { return f.field(f.sourceOffset+f.key.size, size) }
