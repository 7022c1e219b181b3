package nft

import (
	"crypto/sha256"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// A zone of up to largestShard ranges, such as a cluster of 5,000 nodes, is one set: that is quickest for packets.
// A larger one is cut into shards, a set each, so that a change rewrites one shard, and because the time to
// list a set grows with the square of its size.
const (
	smallestShard = 2048
	largestShard  = 6144
)

// The pods change far more often than they reach a guarded port. So their sets are cut finer,
// at up to 300 ns a packet, unless that would make too many.
const finerBy, mostToCutFiner = 4, 16_384

func followsPods(s policy.IPSet) bool {
	return s.Zone == policy.ZonePods || s.Name == policy.PrivateRangesSet
}

// shard is the set of a zone's members after the shard before it, up to last.
type shard struct {
	last []byte
	set  *set
}

// zoneKey stands for the shards of one family of a zone.
type zoneKey struct {
	label   string
	members [sha256.Size]byte
	finer   bool
}

// cutZone cuts ranges where their own addresses say so, not at fixed counts:
// a member that comes or goes then moves no cut but its own.
func cutZone(label string, f family, ranges []addrset.Range, finer bool) []shard {
	smallest, largest := smallestShard, largestShard
	if finer && len(ranges) <= mostToCutFiner {
		smallest, largest = smallest/finerBy, largest/finerBy
	}
	var shards []shard
	for len(ranges) > 0 {
		end := len(ranges)
		if end > largest {
			for end = smallest; end < largest && !startsShard(ranges[end].First); {
				end++
			}
		}
		// An interval takes two elements, so listing up to that many addresses for each costs no more.
		members := rangeSet(label, f.key, ranges[:end], 2*end)
		shards = append(shards, shard{f.key.append(nil, ranges[end-1].Last), members})
		ranges = ranges[end:]
	}
	return shards
}

// startsShard is true of one address in 512, however regular the addresses are.
func startsShard(a addrset.Addr) bool {
	const goldenRatio = 0x9e3779b97f4a7c15
	mixed := (a.Hi*goldenRatio ^ a.Lo) * goldenRatio
	return (mixed^mixed>>32)*goldenRatio>>55 == 0
}

func (l *layout) shardsOf(s policy.IPSet, f family) []shard {
	key := zoneKey{"from" + f.suffix + "_" + identifier(s.Name), s.Members.Digest(), followsPods(s)}
	if l.zones[key] == nil {
		l.zones[key] = l.earlierZones[key]
	}
	if l.zones[key] == nil {
		l.zones[key] = cutZone(key.label, f, s.Members.RangesOf(f.Family), key.finer)
	}
	return l.zones[key]
}
