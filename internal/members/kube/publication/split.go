package publication

import (
	"fmt"
	"hash/crc32"
	"hash/maphash"
	"iter"
	"slices"

	"portguard/internal/addrset"
)

// Splitter deals lists out to the shards by owner, so that a Node that joins changes one shard. The zero value is ready.
type Splitter struct {
	shards [Shards]Encoded
	// sums stands for each shard's members, in whatever order they come.
	sums [Shards]uint64
}

var sumSeed = maphash.MakeSeed()

// Split returns the shards. It sorts and packs only those that differ from the last call's.
func (s *Splitter) Split(lists map[string]List) ([Shards]Encoded, error) {
	var sums [Shards]uint64
	for name, list := range lists {
		ofList := maphash.String(sumSeed, fmt.Sprint(list.Named, name))
		for number, group := range list.dealt() {
			ofOwner := maphash.String(sumSeed, group.Owner)
			for _, member := range group.Members {
				addr, _ := addrset.Number(member.Addr())
				sums[number] += maphash.Comparable(sumSeed, [...]uint64{ofList, ofOwner, addr.Hi, addr.Lo, uint64(member.Addr().BitLen()), uint64(member.Bits())})
			}
		}
	}
	changed := map[uint32]Shard{}
	for number := range uint32(Shards) {
		if sums[number] != s.sums[number] || s.shards[number].Data == nil {
			changed[number] = Shard{}
		}
	}
	if len(changed) == 0 {
		return s.shards, nil
	}
	fill(changed, lists)
	for number, shard := range changed {
		encoded, err := Encode(shard)
		if err != nil {
			return s.shards, err
		}
		s.shards[number], s.sums[number] = encoded, sums[number]
	}
	return s.shards, nil
}

// dealt yields each group that has members, with the number of its shard.
func (l List) dealt() iter.Seq2[uint32, Group] {
	return func(yield func(uint32, Group) bool) {
		var owner []byte
		for _, group := range l.Groups {
			owner = append(owner[:0], group.Owner...)
			if len(group.Members) > 0 && !yield(crc32.ChecksumIEEE(owner)%Shards, group) {
				return
			}
		}
	}
}

func fill(shards map[uint32]Shard, lists map[string]List) {
	for name, list := range lists {
		for number, group := range list.dealt() {
			if shard := shards[number]; shard != nil {
				shard[name] = append(shard[name], group.Members...)
				if list.Named {
					shard[OwnerList+group.Owner] = append(shard[OwnerList+group.Owner], group.Members...)
				}
			}
		}
	}
	for _, shard := range shards {
		for name, prefixes := range shard {
			slices.SortFunc(prefixes, Compare)
			shard[name] = slices.Compact(prefixes)
		}
	}
}
