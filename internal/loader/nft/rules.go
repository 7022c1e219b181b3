package nft

import (
	"cmp"
	"crypto/sha256"
	"fmt"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

const fastPathChain = "audited_by_fast_path"

// addRules adds each rule's counters, and a chain in each direction for each that guards anything.
func (l *layout) addRules(in inputs) {
	if len(in.fastPathAudits) > 0 {
		counted := l.chain(fastPathChain)
		for _, match := range in.fastPathAudits {
			counted.add("", match, accept())
		}
	}
	from, to := make([]rule, len(in.ipSets)), make([]rule, len(in.ipSets))
	for i, s := range in.ipSets {
		from[i], to[i] = l.admit(in, s, len(s.Via) == 0), l.addIPSet(leaving, s, accept())
	}
	for _, r := range in.ruleset.Counted() {
		l.counters = append(l.counters, ruleItem(droppedCounter, r.Name), ruleItem(auditedCounter, r.Name))
		l.keepAuditedSources(r.Name)
	}
	var enforced [][]int
	for _, r := range in.ruleset.Rules {
		if !r.Guards() {
			continue
		}
		if c := l.addRuleChain(r.Name, pick(from, r.IPSets)); r.Enforces() {
			enforce(c, r.Name)
			enforced = append(enforced, r.IPSets)
		} else {
			l.audit(c, r.Name)
		}
		out := l.chain(leaving.ruleChain(r.Name))
		out.rules = pick(to, r.IPSets)
		out.add("", goTo(toOutsiderChain))
	}
	l.counters = append(l.counters, ruleItem(droppedCounter, policy.HiddenPorts))
	if len(enforced) > 0 {
		enforce(l.addRuleChain(policy.HiddenPorts, l.admitToEveryRule(in, from, enforced)), policy.HiddenPorts)
	}
}

func pick(all []rule, indexes []int) (rules []rule) {
	for _, i := range indexes {
		rules = append(rules, all[i])
	}
	return rules
}

func (l *layout) addRuleChain(name string, admit []rule) *chain {
	c := l.chain(arriving.ruleChain(name))
	c.rules = admit
	c.add("", jump(exemptChain))
	return c
}

func enforce(c *chain, name string) {
	c.add("", report(policy.Drop, policy.IDOf(name)))
	c.add(name, count(ruleItem(droppedCounter, name)), drop())
}

// audit gives each record a rule of its own, since a full set or a spent limit ends a rule.
func (l *layout) audit(c *chain, name string) {
	l.markInbound(c)
	if l.named[fastPathChain] {
		c.add("", jump(fastPathChain))
	}
	l.countAudited(c, name)
}

func (l *layout) countAudited(c *chain, name string) {
	c.add("", jump(l.recordAuditedSource(name)))
	c.add("", report(policy.Audited, policy.IDOf(name)))
	c.add(name, count(ruleItem(auditedCounter, name)), accept())
}

// admit returns the rule that accepts what arrives from the members.
func (l *layout) admit(in inputs, s policy.IPSet, forgeable bool) rule {
	if forgeable && !addrset.PrivateRanges.Intersect(s.Members).IsEmpty() {
		check := l.shared("unless_forged", func(c *chain) { l.acceptUnlessForged(c, in.publicLinks) })
		return l.addIPSet(arriving, s, goTo(check))
	}
	return l.addIPSet(arriving, s, accept())
}

// addIPSet returns the rule that takes an action if the packet's peer is a member. The set has chains of its
// own, so that the table grows with the policy's text, and a member's change rewrites no rule's chain.
func (l *layout) addIPSet(d direction, s policy.IPSet, action code) rule {
	unique := sha256.Sum256([]byte(s.Name))
	c := l.chain(fmt.Sprintf("%s_%s_%x", d.ipSetKind, cmp.Or(identifier(s.Name), "set"), unique[:8]))
	if matches, everywhere := matchVia(d, s.Via); !everywhere {
		via := l.chain(c.name + "_via")
		for _, match := range matches {
			via.add("", match, action)
		}
		action = goTo(via.name)
	}
	for _, f := range families {
		if shards := l.shardsOf(s, f); len(shards) > 0 {
			l.addShardSearch(c, c.name+"_v"+f.suffix, f.load(d.peer), shards, action)
		}
	}
	return rule{code: jump(c.name)}
}

func (l *layout) shardsOf(s policy.IPSet, f family) []shard {
	key := zoneKey{"from" + f.suffix + "_" + identifier(s.Name), s.Members.Digest()}
	if l.zones[key] == nil {
		l.zones[key] = l.earlierZones[key]
	}
	if l.zones[key] == nil {
		l.zones[key] = cutZone(key.label, f, s.Members.RangesOf(f.Family))
	}
	return l.zones[key]
}
