package fastpath

import (
	"fmt"
	"net/netip"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

const (
	// amendedSpans is the size from which a policy is amended. A smaller one is cheap to build again,
	// and its packets are spared the look for amendments.
	amendedSpans = 1 << 13
	// maxAmendments keeps that look short. It is below the map's size: some kernels replace no entry of a full trie.
	maxAmendments = 512
	// endings is ENDINGS in bpf/sources.h.
	endings = 64 * shortcutSlots / len(addrset.Families)
)

func isWorthAmending(rs *policy.Ruleset) bool {
	spans := 0
	for i := range rs.IPSets {
		spans += rs.IPSets[i].Members.Len()
	}
	return spans >= amendedSpans
}

// amendment changes the sources of a few addresses in a running generation: no program is loaded,
// and no array is filled.
//
// Its entries are written one by one, so it needs the fallback. From begin to finish the fast path
// admits whom either Ruleset admits, and the table's transaction decides between them.
type amendment struct {
	generation           *generation
	oldDigest, newDigest string
	moves                map[bpfSourcePrefix]move
	endings              shortcut[uint64]
}

// move is the sources that hold an address before a change and after it.
type move struct{ from, to bpfSourceMask }

// planAmendment returns nil if it takes a new generation to get from the Ruleset that g holds to the wanted one.
func planAmendment(g *generation, held, wanted *policy.Ruleset) *amendment {
	if !g.TakesAmendments || held == nil || held.Digest() != g.Ruleset || !held.SameButForMembers(wanted) {
		return nil
	}
	moves, few := movesBetween(held.IPSets, wanted.IPSets)
	if !few {
		return nil
	}
	earlier, err := readMap[bpfSourcePrefix, bpfSourceMask](g, bpfMapAmendments)
	if err != nil || len(earlier)+len(moves) > maxAmendments {
		return nil
	}
	a := &amendment{generation: g, oldDigest: g.Ruleset, newDigest: wanted.Digest(), moves: map[bpfSourcePrefix]move{}}
	for prefix, m := range moves {
		a.moves[sourcePrefixOf(prefix)] = m
		a.addEndings(prefix)
	}
	for key := range earlier {
		inner := key.prefix()
		a.addEndings(inner)
		// The longest prefix wins, so one from an earlier amendment has to move with those around it.
		for outer, m := range moves {
			if outer.Bits() < inner.Bits() && outer.Contains(inner.Addr()) {
				a.moves[key] = m
			}
		}
	}
	return a
}

// movesBetween returns disjoint prefixes for the addresses whose sources differ, if they are few.
func movesBetween(before, after []policy.IPSet) (_ map[netip.Prefix]move, few bool) {
	var moved addrset.Set
	for i := range before {
		if was, is := before[i].Members, after[i].Members; was.Digest() != is.Digest() {
			if moved = moved.Union(was.Without(is)).Union(is.Without(was)); moved.Len() > maxAmendments {
				return nil, false
			}
		}
	}
	groups := groups{{addresses: moved}}
	for i := range before {
		groups.split(moved.Intersect(before[i].Members), func(m *move) { m.from.add(i) })
		groups.split(moved.Intersect(after[i].Members), func(m *move) { m.to.add(i) })
	}
	moves := map[netip.Prefix]move{}
	for _, group := range groups {
		for prefix := range group.addresses.Prefixes() {
			if moves[prefix] = group.move; len(moves) > maxAmendments {
				return nil, false
			}
		}
	}
	return moves, true
}

// groups sorts addresses by the move that they make.
type groups []group

type group struct {
	addresses addrset.Set
	move
}

// split parts the members from the other addresses of each group, and marks their move.
func (gs *groups) split(members addrset.Set, mark func(*move)) {
	if members.IsEmpty() {
		return
	}
	for i, whole := range *gs {
		inside := group{whole.addresses.Intersect(members), whole.move}
		if inside.addresses.IsEmpty() {
			continue
		}
		mark(&inside.move)
		(*gs)[i] = inside
		if outside := whole.addresses.Without(members); !outside.IsEmpty() {
			*gs = append(*gs, group{outside, whole.move})
		}
	}
}

func (a *amendment) addEndings(prefix netip.Prefix) {
	number, family := addrset.Number(prefix.Addr())
	first := int(family)*endings + int(number.Lo%uint64(endings))
	count := min(1<<min(prefix.Addr().BitLen()-prefix.Bits(), 16), endings)
	for bit := first; bit < first+count; bit += 64 {
		a.endings[bit/64] |= (1<<min(count, 64) - 1) << (bit % 64)
	}
}

func (a *amendment) begin() error {
	if err := a.relabel(a.oldDigest, true); err != nil {
		return err
	}
	if err := a.endings.write(a.generation, bpfMapAmendedEndings); err != nil {
		return err
	}
	return a.write(func(m move) bpfSourceMask {
		m.from.merge(m.to)
		return m.from
	})
}

func (a *amendment) finish() error {
	return a.settle(a.newDigest, func(m move) bpfSourceMask { return m.to })
}

func (a *amendment) undo() error {
	return a.settle(a.oldDigest, func(m move) bpfSourceMask { return m.from })
}

func (a *amendment) settle(digest string, sources func(move) bpfSourceMask) error {
	if err := a.write(sources); err != nil {
		return err
	}
	return a.relabel(digest, false)
}

func (a *amendment) relabel(digest string, amending bool) error {
	a.generation.Ruleset, a.generation.Amending = digest, amending
	return a.generation.writeLabel()
}

func (a *amendment) write(sources func(move) bpfSourceMask) error {
	trie, err := a.generation.openMap(bpfMapAmendments)
	if err != nil {
		return err
	}
	defer trie.Close()
	for key, m := range a.moves {
		if err := trie.Put(key, sources(m)); err != nil {
			return fmt.Errorf("amend the sources of %s: %w", key.prefix(), err)
		}
	}
	return nil
}

func sourcePrefixOf(prefix netip.Prefix) bpfSourcePrefix {
	words, version := wordsOf(prefix.Addr())
	key := bpfSourcePrefix{PrefixBits: uint32(versionBits + prefix.Bits()), IpVersion: uint32(version)}
	key.Address.Words = words
	return key
}

func (key bpfSourcePrefix) prefix() netip.Prefix {
	return netip.PrefixFrom(addrFrom(key.Address.Words, uint8(key.IpVersion)), int(key.PrefixBits)-versionBits)
}
