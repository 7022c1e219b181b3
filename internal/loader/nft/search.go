package nft

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/google/nftables/expr"

	"portguard/internal/addrset"
)

// The most rules in one chain of a search. The kernel nests 16 chains; with these,
// the most ports (4 levels) and the largest zone (6) stay within that.
const (
	portFanOut    = 16
	addressFanOut = 4
)

// branch is what to do when a field lies between first and last.
type branch struct {
	first, last []byte
	action      code
	comment     string
}

// addSearch adds a tree of chains that finds the one branch for a field. The branches are disjoint.
func (l *layout) addSearch(name string, field code, fanOut int, branches []branch) {
	slices.SortFunc(branches, func(a, b branch) int { return bytes.Compare(a.first, b.first) })
	c := l.chain(name)
	if len(branches) <= fanOut {
		for _, b := range branches {
			c.add(b.comment, field, between(b.first, b.last), b.action)
		}
		return
	}
	parts := min(fanOut, (len(branches)+fanOut-1)/fanOut)
	for i := range parts {
		part := branches[i*len(branches)/parts : (i+1)*len(branches)/parts]
		below := fmt.Sprintf("%s_%d", name, i)
		c.add("", field, compare(expr.CmpOpLte, part[len(part)-1].last...), goTo(below))
		l.addSearch(below, field, fanOut, part)
	}
}

// A zone of up to largestUncut spans, such as a cluster of 5,000 nodes, is one set: that is quickest for packets.
// A larger one is cut into pieces, a set each, so that a change rewrites one piece, and because the time to
// list a set grows with the square of its size.
const (
	largestUncut  = 6144
	smallestPiece = 512
	largestPiece  = 2048
)

// piece is the set of a zone's members from first to last.
type piece struct {
	first, last []byte
	set         *set
}

// zoneKey stands for the pieces of one family of a zone.
type zoneKey struct {
	label   string
	members [sha256.Size]byte
}

// cutZone cuts spans where their own addresses say so, not at fixed counts:
// a member that comes or goes then moves no cut but its own.
func cutZone(label string, f family, spans []addrset.Span) []piece {
	var pieces []piece
	for cut := len(spans) > largestUncut; len(spans) > 0; {
		end := len(spans)
		if cut && end > largestPiece {
			for end = smallestPiece; end < largestPiece && !startsPiece(spans[end].First); {
				end++
			}
		}
		// An interval takes two elements, so listing up to that many addresses for each costs no more.
		members := spanSet(label, f.key, spans[:end], 2*end)
		pieces = append(pieces, piece{f.key.append(nil, spans[0].First), f.key.append(nil, spans[end-1].Last), members})
		spans = spans[end:]
	}
	return pieces
}

// startsPiece is true of one address in 256, however regular the addresses are.
func startsPiece(a addrset.Addr) bool {
	const goldenRatio = 0x9e3779b97f4a7c15
	mixed := (a.Hi*goldenRatio ^ a.Lo) * goldenRatio
	return (mixed^mixed>>32)*goldenRatio>>56 == 0
}
