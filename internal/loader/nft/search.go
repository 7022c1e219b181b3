package nft

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/google/nftables/expr"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// The kernel nests 16 chains. These keep the search for a port to 4 levels, and that for an address to 6.
const (
	portFanOut   = 16
	mostInBranch = 161
)

// portBranch is a range of ports, and the rule that decides it.
type portBranch struct {
	policy.PortRange
	rule string
}

// portSearch returns the top of a tree of chains that goes to the rule for the node's port, or else returns.
func (l *layout) portSearch(in inputs, d direction, protocol policy.Protocol) string {
	return l.shared(d.searchChain(protocol.String()), func(c *chain) {
		judged := only(l.judged, protocol)
		var branches []portBranch
		for _, r := range in.rules {
			switch ports := only(r.Ports, protocol); {
			case r.Scoped():
				// No rule without a scope comes before it on these ports.
				if ports = ports.Intersect(judged); len(ports) > 0 {
					c.add(r.Name, d.localPort(), isIn(l.use(portSet("scoped_ports", ports, 0))), l.decideBy(d, &r))
				}
			case judges(&r):
				for _, run := range ports {
					branches = append(branches, portBranch{run, r.Name})
				}
			}
		}
		slices.SortFunc(branches, func(a, b portBranch) int { return cmp.Compare(a.First, b.First) })
		l.addPortSearch(c, d, branches)
	})
}

// addPortless adds to c the rule that takes what arrives in a guarded protocol without ports, and the chain that decides it.
func (l *layout) addPortless(c *chain, in inputs, name string, match code, before func(*chain)) {
	protocols := onTheWire(portless(l.judged))
	if len(protocols) == 0 {
		return
	}
	below := l.chain(name)
	c.add("", match, l.isOneOf(protocols), goTo(below.name))
	before(below)
	for _, f := range families {
		if slices.Contains(protocols, f.icmp) {
			below.add("", f.icmpIs(f.echoRequest), goTo(l.pingSearch(in, f)))
		}
	}
	l.addProtocolSearch(below, in, arriving, protocols)
	below.add("", accept())
}

func (l *layout) pingSearch(in inputs, f family) string {
	return l.shared(arriving.searchChain("ping"+f.suffix), func(c *chain) {
		for _, r := range in.rules {
			if r.Names(f.ping, 0) {
				c.add(r.Name, l.decideBy(arriving, &r))
			}
		}
		c.add("", accept())
	})
}

// addProtocolSearch adds to c, which gets only packets of the known protocols if there are any, the rules that go
// to the rule for a protocol without ports. A ping that leaves goes by the rule for ICMP, as its answer will.
func (l *layout) addProtocolSearch(c *chain, in inputs, d direction, known []policy.Protocol) {
	for _, r := range in.rules {
		switch named := withoutPing(portless(r.Ports.Intersect(l.judged))); {
		case len(named) == 0:
		case slices.Equal(named, known):
			c.add(r.Name, l.decideBy(d, &r))
		default:
			c.add(r.Name, l.isOneOf(named), l.decideBy(d, &r))
		}
	}
}

// decideBy leaves a packet to the rule, unless it lies outside the rule's scope.
func (l *layout) decideBy(d direction, r *policy.Rule) code {
	decide := accept()
	if judges(r) {
		decide = goTo(d.ruleChain(r.Name))
	}
	if !r.Scoped() {
		return decide
	}
	scope := policy.IPSet{Name: r.Name, Members: r.To, Via: r.Via}
	if r.To.IsEmpty() {
		scope.Members = anyAddress
	}
	return l.searchIPSet(d.ruleKind+"_scope", d, d.local, scope, decide)
}

var anyAddress = addrset.MustParse("0.0.0.0/0", "::/0")

func (l *layout) addPortSearch(c *chain, d direction, branches []portBranch) {
	if len(branches) <= portFanOut {
		for _, b := range branches {
			c.add(b.rule, d.localPort(), between(portKey(b.First), portKey(b.Last)), goTo(d.ruleChain(b.rule)))
		}
		return
	}
	parts := min(portFanOut, (len(branches)+portFanOut-1)/portFanOut)
	for i := range parts {
		part := branches[i*len(branches)/parts : (i+1)*len(branches)/parts]
		below := l.chain(fmt.Sprintf("%s_%d", c.name, i))
		c.add("", d.localPort(), compare(expr.CmpOpLte, portKey(part[len(part)-1].Last)...), goTo(below.name))
		l.addPortSearch(below, d, part)
	}
}

// searchIPSet returns a jump that takes an action if one of the packet's addresses is in the set. The set has chains
// of its own for each kind of action, so that the table grows with the policy's text, and a member's change rewrites no rule's chain.
func (l *layout) searchIPSet(kind string, d direction, address func(family) field, s policy.IPSet, action code) code {
	unique := sha256.Sum256([]byte(s.Name))
	return jump(l.shared(fmt.Sprintf("%s_%s_%x", kind, cmp.Or(identifier(s.Name), "set"), unique[:8]), func(c *chain) {
		if matches, everywhere := matchVia(d, s.Via); !everywhere {
			via := l.chain(c.name + "_via")
			for _, match := range matches {
				via.add("", match, action)
			}
			action = goTo(via.name)
		}
		for _, f := range families {
			if shards := l.shardsOf(s, f); len(shards) > 0 {
				l.addShardSearch(c, c.name+"_v"+f.suffix, f.load(address), shards, action)
			}
		}
	}))
}

// whereIn tries the shards one by one, in c itself. It is for where a search could nest too deep, and few packets come.
func (l *layout) whereIn(c *chain, address func(family) field, s policy.IPSet, action code) {
	for _, f := range families {
		for _, part := range l.shardsOf(s, f) {
			c.add("", f.load(address), isIn(l.use(part.set)), action)
		}
	}
}

// addShardSearch adds to c, and to a tree of chains below it, the rules that look an address up in the one shard
// that can hold it. Each rule parts off a third of the shards: halves would save few comparisons, and nest too deep.
func (l *layout) addShardSearch(c *chain, name string, address code, shards []shard, action code) {
	for i := 0; len(shards) > 1; i++ {
		part := shards[:min(max(len(shards)/3, 1), mostInBranch)]
		below := l.chain(fmt.Sprintf("%s_%d", name, i))
		c.add("", address, compare(expr.CmpOpLte, part[len(part)-1].last...), goTo(below.name))
		l.addShardSearch(below, below.name, address, part, action)
		shards = shards[len(part):]
	}
	c.add("", address, isIn(l.use(shards[0].set)), action)
}
