package policy

import (
	"net/netip"
	"slices"
	"time"

	"portguard/internal/addrset"
)

// MaxBans bounds the addresses and CIDRs that are banned at one time.
const MaxBans = 250_000

// Ban drops an address or a network on every port, unless it is a member of the cluster.
type Ban struct {
	Prefix netip.Prefix
	// Until is zero for a ban that never ends.
	Until time.Time
}

// LastsBeyond reports whether the ban ends after a time.
func (b Ban) LastsBeyond(t time.Time) bool { return b.Until.IsZero() || b.Until.After(t) }

// Outlasts reports whether the ban ends after another.
func (b Ban) Outlasts(other Ban) bool { return !other.Until.IsZero() && b.LastsBeyond(other.Until) }

// addBlock resolves `block`, and the cluster, which neither that nor a ban may cut off.
func (c *compiler) addBlock() {
	rs, cluster := c.ruleset, c.zones.resolve(ZoneCluster)
	for _, p := range cluster.parts {
		rs.Cluster = append(rs.Cluster, c.ipSetIndex(p.IPSet))
	}
	spec := c.policy.Block
	if spec == nil {
		return
	}
	rs.Block = &Rule{Name: BlockedRule, Mode: rs.Mode, Ports: everyPort, Allow: spec.Allow}
	if c.policy.Kubernetes && len(cluster.missing) > 0 && rs.Mode == Enforce { // Public lists hold the private ranges.
		rs.Block.Mode, rs.Block.AuditReason = Audit, notKnownYet(cluster.missing)
		c.waitFor(cluster.missing)
		c.warnUntilKnown(spec.At, "`block` drops nobody: %s", rs.Block.AuditReason)
		return
	}
	for _, p := range c.zones.named(spec).parts {
		rs.Block.IPSets = append(rs.Block.IPSets, c.ipSetIndex(p.IPSet))
	}
}

// barring returns the rule that stands for `block` or the bans, if either applies to the packet, and the set that lists it.
func (rs *Ruleset) barring(p Packet) (*Rule, *IPSet) {
	if rs.firstHolding(rs.Cluster, p) != nil {
		return nil, nil
	}
	if p.Banned {
		return new(rs.banRule()), nil
	}
	if p.Forged = false; rs.Block != nil { // A forger gains nothing.
		if set := rs.firstHolding(rs.Block.IPSets, p); set != nil {
			return rs.Block, set
		}
	}
	return nil, nil
}

func (rs *Ruleset) banRule() Rule { return Rule{Name: BannedRule, Mode: rs.Mode, Ports: everyPort} }

// blocked returns whom `block` names, less the members that count everywhere.
func (rs *Ruleset) blocked() []IPSet {
	if rs.guardsNothing() || rs.Block == nil {
		return nil
	}
	var members addrset.Set
	for _, i := range rs.Cluster {
		if len(rs.IPSets[i].Via) == 0 {
			members = members.Union(rs.IPSets[i].Members)
		}
	}
	sets := rs.setsOf(rs.Block)
	for i := range sets {
		sets[i].Members = sets[i].Members.Without(members)
	}
	return sets
}

func (rs *Ruleset) blockRule() *Rule {
	if rs.guardsNothing() {
		return nil
	}
	return rs.Block
}

func openedByBlock(before, after *Ruleset) []Opening {
	old, next := before.blockRule(), after.blockRule()
	if old == nil || !old.Enforces() {
		return nil
	}
	var still []IPSet
	if next != nil && next.Enforces() {
		still = after.blocked()
	}
	if len(onlyIn(before.blocked(), still)) == 0 {
		return nil
	}
	return []Opening{{Ports: everyPort, Before: old, After: next}}
}

// changesOfBlock counts whoever is no longer blocked as having gained.
func changesOfBlock(before, after *Ruleset) []Change {
	old, next := before.blocked(), after.blocked()
	change := Change{
		Ports: everyPort.Texts(), Before: accessOf(before.blockRule()), After: accessOf(after.blockRule()),
		Gained: sourcesOf(onlyIn(old, next)), Lost: sourcesOf(onlyIn(next, old)),
	}
	return slices.DeleteFunc([]Change{change}, func(c Change) bool { return !c.differs() })
}
