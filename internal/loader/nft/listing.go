package nft

import (
	"crypto/sha256"
	"fmt"
	"math"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"portguard/internal/loader/nfnl"
)

// Attributes and flags that x/sys lacks.
const (
	tableHandleAttr = 4
	setHandleAttr   = 16
	chainFlagsAttr  = 10
	chainIsBound    = 4
)

// listing is the table as the kernel holds it, without the elements of its sets.
type listing struct {
	generation nfnl.Generation
	// table is nil if there is none.
	table   attrs
	chains  map[string]attrs
	rules   map[string][]attrs
	sets    map[string]attrs
	objects map[object]attrs
	// bans holds the sets of bans in the order in which they were made, as their rules are.
	bans []banSet
	// handles differs once a table, set or rule was added or deleted, other than for bans: the kernel never reuses a handle.
	handles [sha256.Size]byte
}

// object identifies a stateful object, such as a counter.
type object struct {
	kind uint32
	name string
}

func counterNamed(name string) object { return object{unix.NFT_OBJECT_COUNTER, name} }

func (c *conn) listTable() (*listing, error) {
	now, err := c.Generation()
	if err != nil {
		return nil, err
	}
	s := &listing{generation: now, chains: map[string]attrs{}, rules: map[string][]attrs{}, sets: map[string]attrs{}}
	const noHandle = math.MaxUint16
	handles := fmt.Append(nil, now.Namespace)
	for _, part := range []struct {
		kind   int
		handle uint16
		keep   func(item attrs)
	}{
		{unix.NFT_MSG_GETTABLE, tableHandleAttr, func(item attrs) { s.table = item }},
		// Chains are listed for all tables at once, so another tool's commit can make the list skip one.
		{unix.NFT_MSG_GETCHAIN, noHandle, s.keepChain},
		{unix.NFT_MSG_GETRULE, unix.NFTA_RULE_HANDLE, s.keepRule},
		{unix.NFT_MSG_GETSET, setHandleAttr, s.keepSet},
	} {
		items, err := c.list(part.kind, inTable())
		if err != nil {
			return nil, err
		}
		for _, item := range items {
			if part.keep(item); !isForBans(part.kind, item) {
				handles = append(handles, item.Get(part.handle)...)
			}
		}
	}
	s.handles = sha256.Sum256(handles)
	s.objects, err = c.objects()
	return s, err
}

// keepChain, like keepSet, skips what is part of a rule and goes with it.
func (s *listing) keepChain(item attrs) {
	if item.Number(chainFlagsAttr)&chainIsBound == 0 {
		s.chains[item.Name(unix.NFTA_CHAIN_NAME)] = item
	}
}

func (s *listing) keepSet(item attrs) {
	if item.Number(unix.NFTA_SET_FLAGS)&unix.NFT_SET_ANONYMOUS == 0 {
		s.sets[item.Name(unix.NFTA_SET_NAME)] = item
	}
	if bans, ok := parseBanSet(item.Name(unix.NFTA_SET_NAME)); ok && !slices.Contains(s.bans, bans) {
		s.bans = append(s.bans, bans)
	}
}

func (s *listing) keepRule(item attrs) {
	chain := item.Name(unix.NFTA_RULE_CHAIN)
	s.rules[chain] = append(s.rules[chain], item.Get(unix.NFTA_RULE_EXPRESSIONS))
}

func (c *conn) objects() (map[object]attrs, error) {
	items, err := c.list(unix.NFT_MSG_GETOBJ, inTable())
	objects := make(map[object]attrs, len(items))
	for _, item := range items {
		objects[object{uint32(item.Number(unix.NFTA_OBJ_TYPE)), item.Name(unix.NFTA_OBJ_NAME)}] = item.Get(unix.NFTA_OBJ_DATA)
	}
	return objects, err
}

// digest returns the digest of the Ruleset that the table was made from, or "" if it records none or several.
func (s *listing) digest() string {
	var found string
	for name := range s.chains {
		if digest, ok := strings.CutPrefix(name, digestPrefix); ok {
			if found != "" {
				return ""
			}
			found = digest
		}
	}
	return found
}

func (s *listing) flags() uint64 { return s.table.Number(unix.NFTA_TABLE_FLAGS) }
