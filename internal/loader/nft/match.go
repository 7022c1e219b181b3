package nft

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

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

func isIn(set string) code  { return lookup(set, 0) }
func notIn(set string) code { return lookup(set, unix.NFT_LOOKUP_F_INV) }

// lookup states its flags, so that an inverted one does not read back as the same.
func lookup(set string, flags uint32) code {
	return expression("lookup", attrs{}.Text(unix.NFTA_LOOKUP_SET, set).
		Uint32(unix.NFTA_LOOKUP_SREG, register).Uint32(unix.NFTA_LOOKUP_FLAGS, flags))
}

// dynset changes a set from the packet's path.
func dynset(operation uint32, set string, timeout time.Duration) code {
	return encode(&expr.Dynset{SrcRegKey: register, SetName: set, Operation: operation, Timeout: timeout})
}

// routeType loads the kind of route, such as local, that one of the packet's addresses has.
func routeType(lookup expr.Fib) code {
	lookup.Register, lookup.ResultADDRTYPE = register, true
	return encode(&lookup)
}

// within matches packets up to a rate.
func within(rate policy.Rate) code {
	return encode(&expr.Limit{Type: expr.LimitTypePkts, Rate: uint64(rate.Count), Unit: expr.LimitTime(rate.Per / time.Second), Burst: rate.Count})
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

func isNotProtocol(p policy.Protocol) code {
	return join(meta(expr.MetaKeyL4PROTO), compare(expr.CmpOpNeq, byte(p)))
}

// isNamed matches an interface's exact name or kind.
func isNamed(key expr.MetaKey, name string) code {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return join(meta(key), equals(padded...))
}

func arrivesOnKind(kind string) code {
	const inputKind = 26 // NFT_META_IIFKIND
	return isNamed(inputKind, kind)
}

// matchVia returns one match for each pattern that an interface's name can fit.
func matchVia(d direction, patterns []string) (matches []code, everywhere bool) {
	if len(patterns) == 0 || slices.Contains(patterns, "*") {
		return nil, true
	}
	for _, pattern := range patterns {
		switch prefix, wild := strings.CutSuffix(pattern, "*"); {
		case len(prefix) >= unix.IFNAMSIZ:
		case wild:
			matches = append(matches, join(meta(d.interfaceName), equals([]byte(prefix)...)))
		default:
			matches = append(matches, isNamed(d.interfaceName, pattern))
		}
	}
	return matches, false
}

// keyedSet is a set that packets fill, and the packet's key in it.
type keyedSet struct {
	name string
	key  code
}

func (s keyedSet) has() code { return join(s.key, isIn(s.name)) }

// add, like update, ends the rule if the set is full. A timeout of zero is the set's own.
func (s keyedSet) add(timeout time.Duration) code {
	return join(s.key, dynset(unix.NFT_DYNSET_OP_ADD, s.name, timeout))
}

func (s keyedSet) update(timeout time.Duration) code {
	return join(s.key, dynset(unix.NFT_DYNSET_OP_UPDATE, s.name, timeout))
}

func (s keyedSet) delete() code {
	const deleteOperation = 2 // NFT_DYNSET_OP_DELETE
	return join(s.key, dynset(deleteOperation, s.name, 0))
}
