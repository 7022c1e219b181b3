package nft

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/google/nftables/expr"

	"portguard/internal/policy"
)

// portFanOut is the most rules in one chain of a search. The kernel nests 16 chains; the most ports
// take 4 levels of search, and the largest zone at most 7.
const portFanOut = 16

// portBranch is what to do with a range of ports.
type portBranch struct {
	policy.PortRange
	action  code
	comment string
}

// addPortSearch adds a tree of chains that finds the one branch for a port. The branches are disjoint.
func (l *layout) addPortSearch(name string, branches []portBranch) {
	slices.SortFunc(branches, func(a, b portBranch) int { return cmp.Compare(a.First, b.First) })
	c := l.chain(name)
	if len(branches) <= portFanOut {
		for _, b := range branches {
			c.add(b.comment, destinationPort(), between(portKey(b.First), portKey(b.Last)), b.action)
		}
		return
	}
	parts := min(portFanOut, (len(branches)+portFanOut-1)/portFanOut)
	for i := range parts {
		part := branches[i*len(branches)/parts : (i+1)*len(branches)/parts]
		below := fmt.Sprintf("%s_%d", name, i)
		c.add("", destinationPort(), compare(expr.CmpOpLte, portKey(part[len(part)-1].Last)...), goTo(below))
		l.addPortSearch(below, part)
	}
}

// addShardSearch adds a tree of chains that looks the source up in the one shard that can hold it.
// Each rule parts off a third of the shards: halves would save few comparisons, and nest too deep.
func (l *layout) addShardSearch(name string, f family, shards []shard) {
	c := l.chain(name)
	for len(shards) > 1 {
		part := shards[:max(len(shards)/3, 1)]
		below := fmt.Sprintf("%s_%d", name, len(c.rules))
		c.add("", f.source(), compare(expr.CmpOpLte, part[len(part)-1].last...), goTo(below))
		l.addShardSearch(below, f, part)
		shards = shards[len(part):]
	}
	c.add("", l.admit(f, shards[0]))
}

func (l *layout) admit(f family, p shard) code { return join(f.source(), in(l.use(p.set)), accept()) }
