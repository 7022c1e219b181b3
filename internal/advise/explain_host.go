package advise

import (
	"fmt"
	"slices"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

func (a *Answer) explainEssential(essential *policy.Essential) {
	a.Essential = essential.Name
	a.Reason = fmt.Sprintf("%s is among the essentials (%s), which pass before `block`, bans and rules", a.Port, essential.Name)
	if essential.SourcePort != 0 {
		a.notef("That holds only for packets from port %d", essential.SourcePort)
	}
	a.notef("A rule that names %s outside a range would decide it instead", a.Port)
}

func (a *Answer) explainBlock(set *policy.IPSet) {
	a.Reason = fmt.Sprintf("`block` lists %s, for every port", a.From)
	if a.Zone = set.Zone; a.Zone != "" {
		a.Reason = fmt.Sprintf("%s is in the zone %q, which `block` lists for every port", a.From, a.Zone)
	}
}

func (a *Answer) explainBan(q Question) {
	ban, end := policy.AddressTexts(addrset.Of(q.Ban.Prefix))[0], "for ever"
	if !q.Ban.Until.IsZero() {
		end = "until " + q.Ban.Until.Local().Format(time.DateTime)
	}
	a.Reason = fmt.Sprintf("%s is banned from every port, %s", ban, end)
	if q.Ban.Reason != "" {
		a.notef("The reason given is %q", q.Ban.Reason)
	}
	a.notef("`portguard unban %s` lifts the ban", ban)
}

// explainSpared is for a packet that neither `block` nor a ban has met.
func (a *Answer) explainSpared(rs *policy.Ruleset, p policy.Packet) {
	if p.Banned || rs.Block != nil && slices.ContainsFunc(rs.Block.IPSets, func(i int) bool {
		return rs.IPSets[i].CountsOn(p.Interface) && rs.IPSets[i].Members.Contains(p.Source)
	}) {
		a.notef("It is blocked or banned, but neither applies to a member of `cluster`")
	}
}

// explainLimits says what else the deciding rule does to the packet.
func (a *Answer) explainLimits(rule *policy.Rule, p policy.Packet) {
	if a.Reject = rule.Reject && a.Verdict == policy.Drop; a.Reject {
		a.notef("The rule rejects it: the sender is told at once")
	}
	if a.Verdict != policy.Pass || !rule.Limits() {
		return
	}
	what, excess := "packets", "dropped"
	if p.Protocol == policy.TCP {
		what = "new connections"
	}
	if rule.Mode == policy.Audit {
		excess = "audited"
	}
	a.Rate = rule.Rate.String()
	a.notef("A source's %s beyond %s are %s", what, a.Rate, excess)
}

// explainScopes names the rules that would have decided, had the packet come another way.
func (a *Answer) explainScopes(rs *policy.Ruleset, p policy.Packet) {
	for _, rule := range rs.Rules {
		switch {
		case !rule.Names(p.Protocol, p.Port):
		case !rule.Holds(p):
			a.notef("Rule %q decides %s instead for packets %s; see --to and --interface", rule.Name, a.Port, rule.Where())
		case rule.Scoped():
			a.notef("The rule names only packets %s", rule.Where())
			return
		default:
			return
		}
	}
}

// unjudgedNAT returns the addresses at which NAT takes the port in, and that no rule sees.
func (q Question) unjudgedNAT(rs *policy.Ruleset) (unjudged addrset.Set) {
	for _, l := range q.Published {
		if l.Ports.Contains(q.Protocol, q.Port) {
			unjudged = unjudged.Union(l.Routed.Without(rs.Addresses))
		}
	}
	return unjudged
}
