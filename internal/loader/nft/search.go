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

// portBranch is a range of ports, and the rule that decides it.
type portBranch struct {
	policy.PortRange
	rule string
}

// portSearch returns the top of a tree of chains that goes to the rule for the node's port, or else returns.
func (l *layout) portSearch(d direction, protocol policy.Protocol) string {
	name, branches := d.searchChain(protocol), l.guarded[protocol]
	if !l.named[name] {
		slices.SortFunc(branches, func(a, b portBranch) int { return cmp.Compare(a.First, b.First) })
		l.addPortSearch(name, d, branches)
	}
	return name
}

func (l *layout) addPortSearch(name string, d direction, branches []portBranch) {
	c := l.chain(name)
	if len(branches) <= portFanOut {
		for _, b := range branches {
			c.add(b.rule, d.localPort(), between(portKey(b.First), portKey(b.Last)), goTo(d.ruleChain(b.rule)))
		}
		return
	}
	parts := min(portFanOut, (len(branches)+portFanOut-1)/portFanOut)
	for i := range parts {
		part := branches[i*len(branches)/parts : (i+1)*len(branches)/parts]
		below := fmt.Sprintf("%s_%d", name, i)
		c.add("", d.localPort(), compare(expr.CmpOpLte, portKey(part[len(part)-1].Last)...), goTo(below))
		l.addPortSearch(below, d, part)
	}
}

// addShardSearch adds to c, and to a tree of chains below it, the rules that look an address up in the one shard
// that can hold it. Each rule parts off a third of the shards: halves would save few comparisons, and nest too deep.
func (l *layout) addShardSearch(c *chain, name string, address code, shards []shard, action code) {
	for i := 0; len(shards) > 1; i++ {
		part := shards[:max(len(shards)/3, 1)]
		below := l.chain(fmt.Sprintf("%s_%d", name, i))
		c.add("", address, compare(expr.CmpOpLte, part[len(part)-1].last...), goTo(below.name))
		l.addShardSearch(below, below.name, address, part, action)
		shards = shards[len(part):]
	}
	c.add("", address, isIn(l.use(shards[0].set)), action)
}
