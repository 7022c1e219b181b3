package nft

import (
	"fmt"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

const (
	fastPathChain = "audited_by_fast_path"
	// rejectsPerSecond, which is also the burst, holds for all rules together.
	rejectsPerSecond = 200
)

// addRules adds each rule's counters, and a chain in each direction for each that can drop or audit.
func (l *layout) addRules(in inputs) {
	if len(in.fastPathAudits) > 0 {
		counted := l.chain(fastPathChain)
		for _, match := range in.fastPathAudits {
			counted.add("", match, accept())
		}
	}
	for _, r := range append(in.ruleset.Counted(), policy.Rule{Name: policy.BannedRule}) {
		l.counters = append(l.counters, ruleItem(droppedCounter, r.Name), ruleItem(auditedCounter, r.Name))
		l.keepAuditedSources(r.Name)
	}
	var enforced [][]int
	for _, r := range in.rules {
		if judges(&r) {
			l.addRule(in, &r)
			l.addLeavingRule(in, &r)
		}
		if r.Enforces() {
			enforced = append(enforced, r.IPSets)
		}
	}
	l.counters = append(l.counters, ruleItem(droppedCounter, policy.HiddenPorts))
	if len(enforced) > 0 {
		c := l.chain(arriving.ruleChain(policy.HiddenPorts))
		c.rules = l.admitToEveryRule(in, enforced)
		c.add("", l.exempt(in))
		countDropped(c, policy.HiddenPorts, drop())
	}
}

// admission is what happens to a member's packet, and the name of the chains that lead there.
type admission struct {
	kind   string
	action code
}

var admitted = admission{arriving.ipSetKind, accept()}

func (l *layout) addRule(in inputs, r *policy.Rule) {
	c := l.chain(arriving.ruleChain(r.Name))
	admit := func(match code, how admission) {
		if r.Public {
			c.add("", match, how.action)
			return
		}
		for _, i := range r.IPSets {
			c.add("", match, l.admit(in, in.ipSets[i], len(in.ipSets[i].Via) == 0, how))
		}
	}
	if r.Limits() {
		admit(mayBeReply(policy.TCP), admitted)
		c.add("", l.exempt(in))
		limit := l.addRateLimit(r)
		admit(nil, admission{limit, goTo(limit)})
	} else {
		admit(nil, admitted)
		c.add("", l.exempt(in))
	}
	if r.Reject {
		l.refuse(c, r, goTo(l.shared("answer", l.addRejection)))
	} else {
		l.refuse(c, r, drop())
	}
}

// admit returns a jump that admits what arrives from the members.
func (l *layout) admit(in inputs, s policy.IPSet, mayBeForged bool, how admission) code {
	action := how.action
	if mayBeForged && forgeable(s.Members) {
		action = goTo(l.shared(how.kind+"_unless_forged", func(c *chain) { l.addForgeryCheck(c, in.publicLinks, how.action, goBack()) }))
	}
	return l.searchIPSet(how.kind, arriving, arriving.peer, s, action)
}

// addLeavingRule has a flow recorded if the rule would drop its replies, or count them against a rate.
func (l *layout) addLeavingRule(in inputs, r *policy.Rule) {
	c := l.chain(leaving.ruleChain(r.Name))
	if r.Limits() {
		c.add("", isNotProtocol(policy.TCP), goTo(toOutsiderChain))
	}
	if r.Public {
		c.add("", accept())
		return
	}
	for _, i := range r.IPSets {
		c.add("", l.searchIPSet(leaving.ipSetKind, leaving, leaving.peer, in.ipSets[i], accept()))
	}
	c.add("", goTo(toOutsiderChain))
}

// refuse ends c by counting the packet under the rule, which may only audit it.
func (l *layout) refuse(c *chain, r *policy.Rule, end code) {
	if r.Mode != policy.Audit {
		countDropped(c, r.Name, end)
		return
	}
	l.markInbound(c, r.Ports)
	if l.named[fastPathChain] {
		c.add("", jump(fastPathChain))
	}
	l.countAudited(c, r.Name)
}

func countDropped(c *chain, name string, end code) {
	c.add("", report(policy.Drop, policy.IDOf(name)))
	c.add(name, count(ruleItem(droppedCounter, name)), end)
}

// countAudited gives each record a rule of its own, since a full set or a spent limit ends a rule.
func (l *layout) countAudited(c *chain, name string) {
	c.add("", jump(l.recordAuditedSource(name)))
	c.add("", report(policy.Audited, policy.IDOf(name)))
	c.add(name, count(ruleItem(auditedCounter, name)), accept())
}

// addRateLimit returns the chain that accepts a source's packets up to the rule's rate.
// A source is forgotten once its bucket would be full again.
func (l *layout) addRateLimit(r *policy.Rule) string {
	c := l.chain(ruleItem("rate", r.Name))
	l.markInbound(c, r.Ports)
	for _, f := range families {
		name := ruleItem(fmt.Sprintf("rated%s_%d_in_%.0fs", f.suffix, r.Rate.Count, r.Rate.Per.Seconds()), r.Name)
		buckets := dynamicSet(name, f.key, policy.MaxRatedSources, r.Rate.Per).with(within(r.Rate).Get(unix.NFTA_LIST_ELEM))
		const bitsOfASource = 64
		source := f.network(arriving.peer, bitsOfASource)
		c.add("", keyedSet{l.use(buckets), source}.update(0), accept())
		c.add("the set is full", source, notIn(name), accept())
	}
	l.refuse(c, r, drop())
	return c.name
}

// addRejection adds to c the rules that drop a packet, and tell its sender. No such answer opens a flow.
func (l *layout) addRejection(c *chain) {
	c.add("", meta(expr.MetaKeyPKTTYPE), compare(expr.CmpOpNeq, unix.PACKET_HOST), drop())
	many := l.use(plainSet("group_routes", routeTypeKey, [][]byte{hostOrder(unix.RTN_BROADCAST), hostOrder(unix.RTN_MULTICAST)}))
	c.add("", routeType(expr.Fib{FlagDADDR: true, FlagIIF: true}), isIn(many), drop())
	c.add("", routeType(expr.Fib{FlagDADDR: true}), isIn(many), drop())
	c.add("even with no route", ipv6.field(arriving.local(ipv6).offset, 1), equals(0xff), drop())

	send := l.chain("send_answer")
	c.add("", within(policy.Rate{Count: rejectsPerSecond, Per: time.Second}), goTo(send.name))
	c.add("", drop())
	send.add("", isProtocol(policy.TCP), encode(&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}))
	send.add("", encode(&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}))
}
