package nft

import (
	"crypto/sha256"

	"portguard/internal/addrset"
)

// A zone of up to largestPiece spans, such as a cluster of 5,000 nodes, is one set: that is quickest for packets.
// A larger one is cut into pieces, a set each, so that a change rewrites one piece, and because the time to
// list a set grows with the square of its size.
const (
	smallestPiece = 2048
	largestPiece  = 6144
)

// piece is the set of a zone's members after the piece before it, up to last.
type piece struct {
	last []byte
	set  *set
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
	for len(spans) > 0 {
		end := len(spans)
		if end > largestPiece {
			for end = smallestPiece; end < largestPiece && !startsPiece(spans[end].First); {
				end++
			}
		}
		// An interval takes two elements, so listing up to that many addresses for each costs no more.
		members := spanSet(label, f.key, spans[:end], 2*end)
		pieces = append(pieces, piece{f.key.append(nil, spans[end-1].Last), members})
		spans = spans[end:]
	}
	return pieces
}

// startsPiece is true of one address in 512, however regular the addresses are.
func startsPiece(a addrset.Addr) bool {
	const goldenRatio = 0x9e3779b97f4a7c15
	mixed := (a.Hi*goldenRatio ^ a.Lo) * goldenRatio
	return (mixed^mixed>>32)*goldenRatio>>55 == 0
}
