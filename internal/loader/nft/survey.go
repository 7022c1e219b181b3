package nft

import (
	"crypto/sha256"
	"fmt"
	"math"
	"strings"

	"golang.org/x/sys/unix"
)

// Attributes and flags that x/sys lacks.
const (
	tableHandleAttr = 4
	setHandleAttr   = 16
	chainFlagsAttr  = 10
	chainIsBound    = 4
)

// survey is the table as the kernel holds it, without the elements of its sets.
type survey struct {
	generation generation
	// table is nil if there is none.
	table   attrs
	chains  map[string]attrs
	rules   map[string][]attrs
	sets    map[string]attrs
	objects map[object]attrs
	// handles differs once a table, set or rule was added or deleted: the kernel never reuses a handle.
	handles [sha256.Size]byte
}

// object identifies a stateful object, such as a counter.
type object struct {
	kind uint32
	name string
}

func counterNamed(name string) object { return object{unix.NFT_OBJECT_COUNTER, name} }

func (c *conn) survey() (*survey, error) {
	now, err := c.generation()
	if err != nil {
		return nil, err
	}
	s := &survey{generation: now, chains: map[string]attrs{}, rules: map[string][]attrs{}, sets: map[string]attrs{}}
	const noHandle = math.MaxUint16
	handles := fmt.Append(nil, now.namespace)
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
			part.keep(item)
			handles = append(handles, item.get(part.handle)...)
		}
	}
	s.handles = sha256.Sum256(handles)
	s.objects, err = c.objects()
	return s, err
}

// keepChain, like keepSet, skips what is part of a rule and goes with it.
func (s *survey) keepChain(item attrs) {
	if item.number(chainFlagsAttr)&chainIsBound == 0 {
		s.chains[item.name(unix.NFTA_CHAIN_NAME)] = item
	}
}

func (s *survey) keepSet(item attrs) {
	if item.number(unix.NFTA_SET_FLAGS)&unix.NFT_SET_ANONYMOUS == 0 {
		s.sets[item.name(unix.NFTA_SET_NAME)] = item
	}
}

func (s *survey) keepRule(item attrs) {
	chain := item.name(unix.NFTA_RULE_CHAIN)
	s.rules[chain] = append(s.rules[chain], item.get(unix.NFTA_RULE_EXPRESSIONS))
}

func (c *conn) objects() (map[object]attrs, error) {
	items, err := c.list(unix.NFT_MSG_GETOBJ, inTable())
	objects := make(map[object]attrs, len(items))
	for _, item := range items {
		objects[object{uint32(item.number(unix.NFTA_OBJ_TYPE)), item.name(unix.NFTA_OBJ_NAME)}] = item.get(unix.NFTA_OBJ_DATA)
	}
	return objects, err
}

// digest returns the digest of the Ruleset that the table was made from, or "" if it records none or several.
func (s *survey) digest() string {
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

func (s *survey) flags() uint64 { return s.table.number(unix.NFTA_TABLE_FLAGS) }
