package nft

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/loader/nfnl"
)

// keyType is one of nft's data types. The kernel only stores its number, for nft to list the keys by.
type keyType struct {
	number, size uint32
	hostOrder    bool
}

var (
	ipv4Key      = keyType{number: 7, size: 4}
	ipv6Key      = keyType{number: 8, size: 16}
	protocolKey  = keyType{number: 12, size: 1}
	portsKey     = keyType{number: 13, size: 2}
	routeTypeKey = keyType{number: 38, size: 4, hostOrder: true}
)

// then returns the type of a concatenation, in which each part fills whole registers.
func (k keyType) then(next keyType) keyType {
	const bitsPerType = 6
	return keyType{number: k.number<<bitsPerType | next.number, size: k.size + uint32(nfnl.Aligned(int(next.size)))}
}

// append adds the key that stands for n.
func (k keyType) append(to []byte, n addrset.Addr) []byte {
	var whole [16]byte
	binary.BigEndian.PutUint64(whole[:8], n.Hi)
	binary.BigEndian.PutUint64(whole[8:], n.Lo)
	return append(to, whole[len(whole)-int(k.size):]...)
}

// set is a named set. All but the sets that packets fill are constant and named after their contents:
// the kernel refuses edits while a rule uses them, and a change is a switch to another set.
type set struct {
	name string
	// digest stands for the elements of a constant set.
	digest string
	key    keyType
	flags  uint32
	// extra holds the attributes that only some sets have.
	extra attrs
	// elements yields the keys in ascending order, each with whether it ends an interval.
	// A key is valid until the next. It is nil for a set that packets fill.
	elements iter.Seq2[[]byte, bool]
}

// rangeSet returns a set of the ranges' numbers. Where they are few it lists each one,
// since the kernel then uses a hash table or a bitmap, which is several times faster than its intervals.
func rangeSet(label string, key keyType, ranges []addrset.Range, few int) *set {
	size := 0
	for _, r := range ranges {
		width := r.Last.Minus(r.First)
		if width.Hi > 0 || width.Lo >= uint64(few-size) {
			return intervalSet(label, key, ranges)
		}
		size += int(width.Lo) + 1
	}
	return constantSet(label, key, 0, func(yield func([]byte, bool) bool) {
		buf := make([]byte, 0, key.size)
		for _, r := range ranges {
			for n, end := r.First, r.Last.Next(); n != end; n = n.Next() {
				if !yield(key.append(buf, n), false) {
					return
				}
			}
		}
	})
}

func intervalSet(label string, key keyType, ranges []addrset.Range) *set {
	elements := func(yield func([]byte, bool) bool) {
		buf := make([]byte, 0, key.size)
		for _, r := range ranges {
			if !yield(key.append(buf, r.First), false) {
				return
			}
			// An interval that reaches the top has no end.
			if end := key.append(buf, r.Last.Next()); !nfnl.IsZero(end) && !yield(end, true) {
				return
			}
		}
	}
	return constantSet(label, key, unix.NFT_SET_INTERVAL, elements)
}

func plainSet(label string, key keyType, keys [][]byte) *set {
	slices.SortFunc(keys, bytes.Compare)
	keys = slices.CompactFunc(keys, bytes.Equal)
	return constantSet(label, key, 0, eachKey(keys))
}

func eachKey(keys [][]byte) iter.Seq2[[]byte, bool] {
	return func(yield func([]byte, bool) bool) {
		for _, k := range keys {
			if !yield(k, false) {
				return
			}
		}
	}
}

// dynamicSet returns a set that packets fill. An element that has expired takes room until it is collected.
func dynamicSet(name string, key keyType, size int, timeout time.Duration) *set {
	collection := time.Minute
	if size > mostAudited {
		collection = 10 * time.Second
	}
	return &set{
		name: name, key: key, flags: unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL,
		extra: join(sized(size).Uint64(unix.NFTA_SET_TIMEOUT, uint64(timeout.Milliseconds())), collectedEvery(collection)),
	}
}

func collectedEvery(interval time.Duration) attrs {
	return attrs{}.Uint32(unix.NFTA_SET_GC_INTERVAL, uint32(interval.Milliseconds()))
}

func sized(elements int) attrs {
	return attrs{}.Nest(unix.NFTA_SET_DESC, attrs{}.Uint32(unix.NFTA_SET_DESC_SIZE, uint32(elements)))
}

func constantSet(label string, key keyType, flags uint32, elements iter.Seq2[[]byte, bool]) *set {
	hash, size := sha256.New(), 0
	hash.Write([]byte{byte(flags)})
	for k := range elements {
		hash.Write(k)
		size++
	}
	s := &set{key: key, flags: flags | unix.NFT_SET_CONSTANT, elements: elements, digest: fmt.Sprintf("%x", hash.Sum(nil)[:10])}
	s.name = label + "_" + s.digest
	if flags&unix.NFT_SET_INTERVAL == 0 {
		s.extra = sized(size) // A known size gets the faster, fixed hash table.
	}
	return s
}

// declaredAs reports whether the kernel's set of this name is of the right kind.
func (s *set) declaredAs(found attrs) bool {
	const hasExpressions = 0x80 // NFT_SET_EXPR, a hint that nft adds when it loads a listing
	return uint32(found.Number(unix.NFTA_SET_FLAGS))&^hasExpressions == s.flags &&
		uint32(found.Number(unix.NFTA_SET_KEY_LEN)) == s.key.size &&
		(s.elements != nil || found.Has(s.extra))
}

func (s *set) create(b *nfnl.Batch) {
	body := append(inTable().Text(unix.NFTA_SET_NAME, s.name).
		Uint32(unix.NFTA_SET_ID, uint32(b.Size())).Uint32(unix.NFTA_SET_FLAGS, s.flags).
		Uint32(unix.NFTA_SET_KEY_TYPE, s.key.number).Uint32(unix.NFTA_SET_KEY_LEN, s.key.size), s.extra...)
	if s.key.hostOrder {
		const hostEndian = 1
		body = body.Bytes(unix.NFTA_SET_USERDATA, userdata.Append(nil, userdata.NFTNL_UDATA_SET_KEYBYTEORDER, hostOrder(hostEndian)))
	}
	b.Add("add set "+s.name, unix.NFT_MSG_NEWSET, netlink.Create|netlink.Excl, body)
	if s.elements != nil {
		fill(b, s.name, s.elements)
	}
}

func fill(b *nfnl.Batch, set string, elements iter.Seq2[[]byte, bool]) {
	// The list is one attribute, whose 16-bit length would wrap with no error and leave the set open-ended.
	const longestList = 60_000
	var list, value, element attrs
	send := func() {
		b.Add("fill set "+set, unix.NFT_MSG_NEWSETELEM, netlink.Create, elementsOf(set).Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list))
		list = list[:0]
	}
	for key, ends := range elements {
		// Both ends of an interval go in one message, as nft sends them.
		if !ends && len(list) > longestList {
			send()
		}
		value = value[:0].Bytes(unix.NFTA_DATA_VALUE, key)
		element = element[:0].Nest(unix.NFTA_SET_ELEM_KEY, value)
		if ends {
			element = element.Uint32(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)
		}
		list = list.Nest(unix.NFTA_LIST_ELEM, element)
	}
	if len(list) > 0 {
		send()
	}
}

func elementsOf(set string) attrs { return inTable().Text(unix.NFTA_SET_ELEM_LIST_SET, set) }

func (c *conn) elements(set string) ([]attrs, error) {
	lists, err := c.list(unix.NFT_MSG_GETSETELEM, elementsOf(set))
	var elements []attrs
	for _, list := range lists {
		for _, element := range list.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			elements = append(elements, element)
		}
	}
	return elements, err
}

func keyOf(element attrs) []byte {
	return element.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE)
}

// holdsExactly reports whether the elements that the kernel lists, in any order, are the set's.
func (s *set) holdsExactly(listed []attrs) bool {
	type element struct {
		key  []byte
		ends bool
	}
	found := make([]element, 0, len(listed))
	for _, raw := range slices.Backward(listed) { // Intervals come in descending order.
		e := element{keyOf(raw), raw.Number(unix.NFTA_SET_ELEM_FLAGS)&unix.NFT_SET_ELEM_INTERVAL_END != 0}
		// nft starts a set with an end at zero, which changes nothing.
		if !e.ends || !nfnl.IsZero(e.key) {
			found = append(found, e)
		}
	}
	slices.SortFunc(found, func(a, b element) int { return bytes.Compare(a.key, b.key) })
	for key, ends := range s.elements {
		if len(found) == 0 || found[0].ends != ends || !bytes.Equal(found[0].key, key) {
			return false
		}
		found = found[1:]
	}
	return len(found) == 0
}
