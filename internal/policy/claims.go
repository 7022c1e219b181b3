package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/wording"
)

// claim is a resolved rule that competes with others for its ports. Its Mode ignores the policy's,
// so that audit mode shows what enforcing would do.
type claim struct {
	Rule
	spec *RuleSpec
	sets []IPSet
	// missing names the zones that the rule waits for.
	missing []string
	// certain is false if only labels that are not known could tell whether the rule applies.
	certain bool
}

// sharePorts returns the rules that may apply on this node, in order, with each port left to one of them.
func (c *compiler) sharePorts() []*claim {
	var own, claims []*claim
	for _, spec := range c.policy.Rules {
		if possible, _ := c.applies(spec); possible {
			c.ruleset.NamedAlone = NewPortSet(c.ruleset.NamedAlone, spec.NamedAlone)
		}
	}
	for _, spec := range c.policy.Rules {
		switch possible, certain := c.applies(spec); {
		case !possible:
			c.ruleset.Elsewhere = append(c.ruleset.Elsewhere, ruleOf(spec))
		case spec.Profile == "":
			own = append(own, c.claimOf(spec, certain))
		default:
			claims = append(claims, c.claimOf(spec, certain))
		}
	}
	takings := shareAmongProfiles(claims)
	if c.policy.GuardPods {
		c.ruleset.PodGuard = c.guardPods(claims)
	}
	if c.policy.Default != nil {
		rest := c.claimOf(c.policy.Default, true)
		for _, cl := range claims {
			rest.giveUp(cl.Ports)
		}
		claims = append(claims, rest)
	}
	for _, upper := range slices.Backward(own) {
		if !upper.certain {
			claims = slices.Concat([]*claim{upper}, c.onlyNarrow(upper, claims), claims)
			continue
		}
		for _, lower := range claims {
			if !upper.Scoped() {
				lower.giveUp(upper.Ports)
			}
		}
		claims = slices.Insert(claims, 0, upper)
	}
	for _, t := range takings {
		if kept := t.ports.Intersect(t.winner.Ports); t.winner.AuditReason+t.loser.AuditReason == "" {
			c.warnOfTaking(c.zones, t.winner.spec, t.loser.spec, kept)
		}
	}
	return claims
}

func (c *compiler) claimOf(spec *RuleSpec, certain bool) *claim {
	allowed := c.zones.allowed(spec)
	cl := &claim{Rule: ruleOf(spec), spec: spec, missing: allowed.missing, certain: certain}
	cl.Ports = spec.portsBeside(c.ruleset.NamedAlone)
	for _, p := range allowed.parts {
		cl.sets = append(cl.sets, p.IPSet)
	}
	if len(cl.missing) > 0 && cl.Enforces() { // Enforcing could cut off a member.
		cl.Mode, cl.AuditReason = Audit, notKnownYet(cl.missing)
	}
	return cl
}

func ruleOf(spec *RuleSpec) Rule {
	rule := Rule{
		Name: spec.Name, Mode: spec.Mode, Ports: spec.Ports, Scope: spec.Scope, Public: spec.Public, Rate: spec.Rate, Reject: spec.Reject,
		Allow: spec.Allow, Profile: spec.Profile, Description: spec.Description,
	}
	if spec.OnNodes != nil {
		rule.OnNodes = spec.OnNodes.String()
	}
	return rule
}

func notKnownYet(zones []string) string {
	return "the members of " + wording.Enumerate(zones, "and") + " are not known yet"
}

func (cl *claim) giveUp(ports PortSet) { cl.Ports = cl.Ports.Without(ports) }

// taking is some ports that two rules name, and of which the winner decides.
type taking struct {
	winner, loser *claim
	ports         PortSet
}

// shareAmongProfiles leaves a port to the rule that admits the fewest outsiders, or else to the first.
func shareAmongProfiles(claims []*claim) []taking {
	ranked := slices.Clone(claims)
	slices.SortStableFunc(ranked, func(a, b *claim) int { return cmp.Compare(a.exposure(), b.exposure()) })
	var takings []taking
	for i, winner := range ranked {
		for _, loser := range ranked[i+1:] {
			if taken := winner.Ports.Intersect(loser.Ports); len(taken) > 0 {
				loser.giveUp(taken)
				takings = append(takings, taking{winner, loser, taken})
			}
		}
	}
	return takings
}

// exposure ranks a profile's rule by the outsiders that it admits. Profiles name only well-known zones.
func (cl *claim) exposure() int {
	const membersOnly, privateRanges, audited, public = 0, 1, 2, 3
	switch {
	case cl.Public:
		return public
	case cl.Mode == Audit:
		return audited
	case cl.admitsPrivateRanges():
		return privateRanges
	}
	return membersOnly
}

// onlyNarrow settles the ports of a rule that may not apply. Where it or the rule below enforces, only those
// pass whom both let pass. It returns the joint rules that this needs where neither is the narrower.
func (c *compiler) onlyNarrow(upper *claim, below []*claim) (joint []*claim) {
	named := upper.Ports
	for _, lower := range below {
		if lower.Enforces() && (upper.Scoped() || lower.Scoped()) { // Which is the narrower would depend on the packet.
			upper.giveUp(lower.Ports)
		}
	}
	for _, lower := range below {
		common := upper.Ports.Intersect(lower.Ports)
		switch {
		case len(common) == 0 || upper.Scoped():
		case !lower.Enforces() && (upper.spec.Mode == Enforce && !upper.Public || lower.Public):
			lower.giveUp(common)
		case !upper.Enforces():
			upper.giveUp(common)
		case len(onlyIn(upper.sets, lower.sets)) == 0:
			lower.giveUp(common)
		case len(onlyIn(lower.sets, upper.sets)) == 0:
			upper.giveUp(common)
		default:
			joint = append(joint, c.jointClaim(upper, lower, common))
			upper.giveUp(common)
			lower.giveUp(common)
		}
	}
	if lost := named.Without(upper.Ports); len(lost) > 0 {
		c.warnUntilKnown(upper.spec.At, "this node's labels are not known, so on %s the rule %q admits nobody whom the rules below it keep out: set the labels under `labels`",
			lost, upper.Name)
	}
	return joint
}

// jointClaim admits to the ports those whom both rules allow.
func (c *compiler) jointClaim(a, b *claim, ports PortSet) *claim {
	name := a.Name + " & " + b.Name
	for slices.Contains(c.jointNames, name) || slices.ContainsFunc(c.policy.Rules, func(ru *RuleSpec) bool { return ru.Name == name }) {
		name += "'" // Names are free text, and must stay unique.
	}
	c.jointNames = append(c.jointNames, name)
	joint := &claim{Rule: Rule{Name: name, Mode: Enforce, Ports: ports}, spec: a.spec}
	joint.Allow = slices.DeleteFunc(slices.Clone(a.Allow), func(entry string) bool { return !slices.Contains(b.Allow, entry) })
	byVia := map[string]addrset.Set{}
	for _, x := range a.sets {
		for _, y := range b.sets {
			if via, anywhere := commonVia(x.Via, y.Via); anywhere {
				key := strings.Join(via, " ")
				byVia[key] = byVia[key].Union(x.Members.Intersect(y.Members))
			}
		}
	}
	for i, key := range slices.Sorted(maps.Keys(byVia)) {
		joint.sets = append(joint.sets, IPSet{Name: fmt.Sprintf("joint:%d:%s", i, joint.Name), Members: byVia[key], Via: strings.Fields(key)})
	}
	return joint
}
