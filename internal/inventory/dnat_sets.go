package inventory

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// element is a run of keys that includes both ends, and the value to which a map takes them.
type element struct{ first, last, value []byte }

// elementsOf joins the halves of each interval: the kernel keeps its start, and the key after its end.
func elementsOf(raw []nftables.SetElement, interval bool) []element {
	raw = slices.DeleteFunc(raw, func(e nftables.SetElement) bool { return len(e.Key) == 0 })
	slices.SortFunc(raw, func(a, b nftables.SetElement) int { return bytes.Compare(a.Key, b.Key) })
	var elements []element
	for i, e := range raw {
		if e.IntervalEnd {
			continue
		}
		last := e.Key
		if e.KeyEnd != nil {
			last = e.KeyEnd
		} else if interval {
			last = bytes.Repeat([]byte{0xff}, len(e.Key))
			if next := slices.IndexFunc(raw[i:], func(n nftables.SetElement) bool { return !bytes.Equal(n.Key, e.Key) }); next >= 0 {
				last = keyBefore(raw[i+next].Key)
			}
		}
		elements = append(elements, element{e.Key, last, e.Val})
	}
	return elements
}

func keyBefore(key []byte) []byte {
	key = slices.Clone(key)
	for i := range slices.Backward(key) {
		if key[i]--; key[i] != 0xff {
			break
		}
	}
	return key
}

// verdictOf reads a verdict map's value.
func verdictOf(value []byte) *expr.Verdict {
	verdict := &expr.Verdict{Kind: expr.VerdictContinue}
	attrs, _ := netlink.UnmarshalAttributes(value)
	for _, attr := range attrs {
		if attr.Type == unix.NFTA_VERDICT_CHAIN {
			verdict.Chain = unix.ByteSliceToString(attr.Data)
		} else if attr.Type == unix.NFTA_VERDICT_CODE && len(attr.Data) == 4 {
			verdict.Kind = expr.VerdictKind(int32(binary.BigEndian.Uint32(attr.Data)))
		}
	}
	return verdict
}
