package nft

import (
	"slices"

	"portguard/internal/policy"
)

// A source is barred if `block` or a ban holds it. The chains for that are in every table, so that the first ban
// needs no policy at hand, but until then no base chain leads to them.
const (
	barringChain, toBarringChain = "barring", "to_barring"
	toBarredChain                = "to_barred"
)

func (d direction) bansChain() string { return d.ipSetKind + "_bans" }

func (in inputs) bars() bool { return len(in.bans) > 0 || len(in.blocked()) > 0 }

func (in inputs) blocked() []int {
	if in.ruleset.Block == nil {
		return nil
	}
	return in.ruleset.Block.IPSets
}

// barredChain names the chain that gets a packet whose peer the rule bars.
func (d direction) barredChain(rule string) string {
	if d == leaving {
		return toBarredChain
	}
	return d.ruleChain(rule)
}

func (l *layout) addBarring(in inputs) {
	for _, d := range []direction{arriving, leaving} {
		c := l.chain(d.bansChain())
		for _, bans := range in.bans {
			l.use(bans.set())
			c.rules = append(c.rules, bans.rule(d))
		}
	}
	c := l.chain(barringChain)
	leaveBroadcastsToDelivery(c, in, nil, goBack())
	l.bar(c, in, arriving)
	l.bar(l.chain(toBarringChain), in, leaving)

	l.addBarred(in, &policy.Rule{Name: policy.BannedRule, Mode: in.ruleset.Mode, Ports: everyPort})
	if len(in.blocked()) > 0 {
		l.addBarred(in, in.ruleset.Block)
	}

	c = l.chain(toBarredChain)
	l.returnMembers(c, in, leaving, in.ruleset.Cluster)
	for _, protocol := range portProtocols {
		c.add("", opensFlow(protocol), goTo(toOutsiderChain))
	}
	c.add("", l.isOneOf(withoutPing(portless(everyPort))), goTo(toOutsiderChain))
	l.followConnections(c)
}

// bar adds to c the jumps that come back only if the packet's peer is not barred.
func (l *layout) bar(c *chain, in inputs, d direction) {
	c.add("", jump(d.bansChain()))
	for _, i := range in.blocked() {
		c.add("", l.searchIPSet(d.ruleKind+"_block", d, d.peer, in.ipSets[i], goTo(d.barredChain(policy.BlockedRule))))
	}
}

// addBarred adds the chain that refuses a listed source, and returns if that is a member of the cluster.
func (l *layout) addBarred(in inputs, r *policy.Rule) {
	c, refusal := l.chain(arriving.barredChain(r.Name)), l.chain(ruleItem("refuse", r.Name))
	hasVia := func(i int) bool { return len(in.ipSets[i].Via) > 0 }
	anywhere := slices.DeleteFunc(slices.Clone(in.ruleset.Cluster), hasVia)
	l.returnMembers(c, in, arriving, slices.DeleteFunc(slices.Clone(in.ruleset.Cluster), func(i int) bool { return !hasVia(i) }))
	if slices.ContainsFunc(anywhere, func(i int) bool { return forgeable(in.ipSets[i].Members) }) {
		check := l.chain(c.name + "_if_forged")
		l.addForgeryCheck(check, in.publicLinks, goBack(), goTo(refusal.name))
		c.add("", jump(check.name))
	}
	l.returnMembers(c, in, arriving, anywhere)
	c.add("", goTo(refusal.name))

	passLaterFragments(refusal)
	refusal.add("", jump(l.shared("exempt_on_any_port", func(c *chain) { l.addExemptions(c, in, everyPort) })))
	l.refuse(refusal, r, drop())
}

func (l *layout) returnMembers(c *chain, in inputs, d direction, ipSets []int) {
	for _, i := range ipSets {
		s := in.ipSets[i]
		matches, everywhere := matchVia(d, s.Via)
		if everywhere {
			matches = []code{nil}
		}
		for _, match := range matches {
			l.whereIn(c, d.peer, s, join(match, goBack()))
		}
	}
}
