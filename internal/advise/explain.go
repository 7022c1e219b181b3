package advise

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/policy"
	"portguard/internal/state"
	"portguard/internal/wording"
)

// Question is a packet that is no reply. Its Destination and Interface may be unset.
type Question struct {
	policy.Packet
	// Ban is nil unless one holds the source.
	Ban *state.Ban
	// Published holds the ways in that NAT makes, if they are known.
	Published []inventory.Listener
}

// Answer is a verdict with what led to it.
type Answer struct {
	Verdict   policy.Action `json:"verdict"`
	From      netip.Addr    `json:"from"`
	To        netip.Addr    `json:"to,omitzero"`
	Port      string        `json:"port"`
	Interface string        `json:"interface"`
	// Rule is empty if none names the port. Zone is empty unless a zone let the packet pass, or had it blocked.
	Rule      string `json:"rule"`
	Zone      string `json:"zone"`
	Essential string `json:"essential,omitempty"`
	// Rate bounds a packet that passes, and Reject is set for a dropped one that is answered.
	Rate   string `json:"rate,omitempty"`
	Reject bool   `json:"reject,omitempty"`
	// PassesVia lists the interfaces on which a packet that is not allowed here would be.
	PassesVia []string `json:"passesVia"`
	Reason    string   `json:"reason"`
	Notes     []string `json:"notes"`
}

// Explain judges a packet. One with a destination that is not this node's is forwarded.
func Explain(rs *policy.Ruleset, h *host.Snapshot, q Question) (a Answer) {
	unjudged := q.unjudgedNAT(rs)
	switch to := q.Destination; {
	case !to.IsValid() || to.IsMulticast() || inventory.Judges(h, rs.Addresses, host.Service{Addr: to, Protocol: q.Protocol, Port: q.Port}):
		a = explainInput(rs, h, q)
		if texts := policy.AddressTexts(unjudged); len(texts) > 0 && !to.IsValid() && a.Verdict != policy.Pass {
			a.notef("At %s NAT takes the port in, and no rule sees it; see --to and `portguard scan`", wording.Abridge(texts, len(texts), 3, ""))
		}
	case unjudged.Contains(to) && !rs.PodGuard.Pods.Contains(q.Source):
		a = newAnswer(q.Packet, policy.Verdict{Action: policy.Pass})
		a.Reason = fmt.Sprintf("NAT takes in %s at %s, which no interface has, so no rule sees the packet", a.Port, to)
		a.notef("For the rules to apply there, list %s under `addresses`", to)
	default:
		a = explainForwarded(rs, h, q.Packet, to)
	}
	a.To = q.Destination
	return a
}

func explainInput(rs *policy.Ruleset, h *host.Snapshot, q Question) Answer {
	p := q.arrivingOn(h, q.Interface)
	verdict := rs.Judge(p)
	a := newAnswer(p, verdict)
	switch {
	case rs.Mode == policy.Disabled:
		a.Reason = "the mode is disabled"
	case p.Interface == policy.Loopback:
		a.Reason = "nothing is guarded on loopback"
	case verdict.Essential != nil:
		a.explainEssential(verdict.Essential)
	case a.Rule == policy.BannedRule:
		a.explainBan(q)
		a.explainAudit(verdict.Rule)
	case a.Rule == policy.BlockedRule:
		a.explainBlock(verdict.IPSet)
		a.explainAudit(verdict.Rule)
	default:
		a.explainRule(rs, verdict, p)
		if verdict.IPSet != nil {
			a.explainInterface(rs, h, verdict.IPSet, q)
		}
		a.explainOtherRules(rs, p)
	}
	return a
}

// arrivingOn adds what the host knows of the interface.
func (q Question) arrivingOn(h *host.Snapshot, link string) policy.Packet {
	p := h.Packet(q.Source, q.Protocol, q.Port, link)
	p.Destination, p.SourcePort, p.Banned = cmp.Or(q.Destination, p.Destination), q.SourcePort, q.Ban != nil
	return p
}

// subject words the deciding rule.
func (a *Answer) subject() string {
	if a.Rule == policy.DefaultRule {
		return fmt.Sprintf("no rule names %s, so `default`", a.Port)
	}
	return fmt.Sprintf("rule %q", a.Rule)
}

// object words the port, after subject.
func (a *Answer) object() string {
	if a.Rule == policy.DefaultRule {
		return "it"
	}
	return a.Port
}

func (a *Answer) explainRule(rs *policy.Ruleset, verdict policy.Verdict, p policy.Packet) {
	switch {
	case verdict.Rule == nil && rs.Default() != nil:
		a.Reason = "no rule names " + a.Port + ", and `default` leaves it alone"
	case verdict.Rule == nil:
		a.Reason = "no rule names " + a.Port
	case verdict.Rule.Public:
		a.Reason = fmt.Sprintf("%s opens %s to anyone", a.subject(), a.object())
	case verdict.IPSet != nil && verdict.IPSet.Zone == "":
		a.Reason = fmt.Sprintf("%s guards %s, and lists %s", a.subject(), a.object(), a.From)
	case verdict.IPSet != nil && verdict.IPSet.Name == policy.PrivateRangesSet:
		a.Zone = verdict.IPSet.Zone
		a.Reason = fmt.Sprintf("%s guards %s, and %s is in the same private range as a machine", a.subject(), a.object(), a.From)
		a.notef("That lets a machine join. To narrow it, list the machines' subnet under `zones.nodes`")
	case verdict.IPSet != nil:
		a.Zone = verdict.IPSet.Zone
		a.Reason = fmt.Sprintf("%s guards %s, and %s is in its zone %q", a.subject(), a.object(), a.From, a.Zone)
	default:
		a.explainRefusal(rs, verdict.Rule, p)
	}
	if verdict.Rule != nil {
		a.explainLimits(verdict.Rule, p)
		if verdict.Rule.Description != "" {
			a.notef("The rule is described as %q", verdict.Rule.Description)
		}
	}
}

func (a *Answer) explainOtherRules(rs *policy.Ruleset, p policy.Packet) {
	a.explainSpared(rs, p)
	a.explainScopes(rs, p)
	for _, rule := range rs.Elsewhere {
		if rule.Names(p.Protocol, p.Port) {
			a.notef("Rule %q names %s too, but applies only on nodes that match %q", rule.Name, a.Port, rule.OnNodes)
		}
	}
	if rs.PodGuard.Pods.Contains(p.Source) {
		a.notef("For what this pod sends to another node, add --to with that node's address")
	}
}

func newAnswer(p policy.Packet, verdict policy.Verdict) Answer {
	a := Answer{
		Verdict: verdict.Action, From: p.Source, Interface: p.Interface, PassesVia: []string{}, Notes: []string{},
		Port: policy.PortRange{Protocol: p.Protocol, First: p.Port, Last: p.Port}.String(),
	}
	if verdict.Rule != nil {
		a.Rule = verdict.Rule.Name
	}
	return a
}

func (a *Answer) notef(format string, args ...any) {
	a.Notes = append(a.Notes, fmt.Sprintf(format, args...))
}

// explainInterface says how the interface bears on a packet that set lets pass.
func (a *Answer) explainInterface(rs *policy.Ruleset, h *host.Snapshot, set *policy.IPSet, q Question) {
	p := q.arrivingOn(h, q.Interface)
	if !set.CountsOn(p.Interface) {
		if p.Parent != "" && set.CountsOn(p.Parent) {
			a.notef("%q sits on %q, which the zone's `via` names", p.Interface, p.Parent)
		} else {
			a.notef("%q is in the VRF %q, which the zone's `via` names", p.Interface, p.VRF)
		}
	}
	if p.Forged {
		a.notef("The route back does not leave by the public interface %q, but the zone's `via` trusts it there", p.Interface)
	}
	if p.Interface != "" {
		return
	}
	for i := range h.Interfaces {
		link := &h.Interfaces[i]
		if h.Forged(link).Contains(p.Source) && rs.Judge(q.arrivingOn(h, link.Name)).Action != policy.Pass {
			a.notef("On %q it would count as forged; see --interface %[1]s", link.Name)
		}
	}
}

func (a *Answer) explainRefusal(rs *policy.Ruleset, rule *policy.Rule, p policy.Packet) {
	forged := false
	for _, i := range rule.IPSets {
		switch set := &rs.IPSets[i]; {
		case !set.Members.Contains(a.From):
		case len(set.Via) == 0:
			forged = true
		default:
			a.PassesVia = append(a.PassesVia, set.Via...)
			a.notef("It is in zone %q, which counts only via %s", set.Zone, strings.Join(set.Via, ", "))
		}
	}
	slices.Sort(a.PassesVia)
	a.PassesVia = slices.Compact(a.PassesVia)

	allowed := strings.Join(rule.Allow, ", ")
	switch {
	case allowed == "" && a.Rule == policy.DefaultRule:
		a.Reason = a.subject() + " drops it"
	case allowed == "":
		a.Reason = fmt.Sprintf("%s keeps %s for localhost", a.subject(), a.object())
	case forged:
		a.Reason = fmt.Sprintf("%s allows %s to reach %s, but on %q that address counts as forged", a.subject(), a.From, a.object(), a.Interface)
		a.notef("It is private, the interface has only public addresses, and the route back does not leave by it")
		a.notef("If members do arrive there, name %q under `via` in their zone", a.Interface)
	case len(a.PassesVia) == 0:
		a.Reason = fmt.Sprintf("%s keeps %s for %s, and %s is not among them", a.subject(), a.object(), allowed, a.From)
	case a.Interface == "":
		a.Reason = fmt.Sprintf("%s allows %s to reach %s only on some interfaces", a.subject(), a.From, a.object())
		a.notef("So the answer depends on the interface; name it with --interface")
	default:
		a.Reason = fmt.Sprintf("%s does not allow %s to reach %s on %q", a.subject(), a.From, a.object(), a.Interface)
	}
	if a.From.Is4In6() {
		a.notef("An IPv4-mapped source is IPv6, and gains nothing from IPv4 members; for an IPv4 packet use --from %s", a.From.Unmap())
	}
	if a.From.IsLoopback() {
		a.notef("No source is trusted for looking local; this node's own packets arrive on --interface %s, and pass", policy.Loopback)
	}
	if a.Verdict == policy.Drop && p.Protocol == policy.TCP {
		a.notef("A connection that it opened earlier is cut too; one that this node opened goes on")
	}
	a.explainAudit(rule)
}

func (a *Answer) explainAudit(rule *policy.Rule) {
	if a.Verdict == policy.Audited {
		a.notef("The rule only audits, so the packet is counted and passes")
		if rule.AuditReason != "" {
			a.notef("It audits because %s", rule.AuditReason)
		}
	}
}
