package advise

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// Answer is a verdict with what led to it.
type Answer struct {
	Verdict   policy.Action `json:"verdict"`
	From      netip.Addr    `json:"from"`
	To        netip.Addr    `json:"to,omitzero"`
	Port      string        `json:"port"`
	Interface string        `json:"interface"`
	// Rule is empty if none names the port. Zone is empty unless a zone let the packet pass.
	Rule string `json:"rule"`
	Zone string `json:"zone"`
	// PassesVia lists the interfaces on which a packet that is not allowed here would be.
	PassesVia []string `json:"passesVia"`
	Reason    string   `json:"reason"`
	Notes     []string `json:"notes"`
}

// Explain judges a packet that is addressed to this node and is not a reply. The host adds what it knows of the interface.
func Explain(rs *policy.Ruleset, h *host.Snapshot, p policy.Packet) Answer {
	p = h.Packet(p.Source, p.Protocol, p.Port, p.Interface)
	verdict := rs.Judge(p)
	a := newAnswer(p, verdict)
	switch {
	case rs.Mode == policy.Disabled:
		a.Reason = "the mode is disabled"
	case p.Interface == policy.Loopback:
		a.Reason = "nothing is guarded on loopback"
	case verdict.Rule == nil:
		a.Reason = "no rule names " + a.Port
	case verdict.Rule.Public:
		a.Reason = fmt.Sprintf("rule %q opens %s to anyone", a.Rule, a.Port)
	case verdict.IPSet != nil && verdict.IPSet.Zone == "":
		a.Reason = fmt.Sprintf("rule %q guards %s, and lists %s", a.Rule, a.Port, a.From)
	case verdict.IPSet != nil && verdict.IPSet.Name == policy.PrivateRangesSet:
		a.Zone = verdict.IPSet.Zone
		a.Reason = fmt.Sprintf("rule %q guards %s, and %s is in the same private range as a machine", a.Rule, a.Port, a.From)
		a.notef("That lets a machine join. To narrow it, list the machines' subnet under `zones.nodes`")
	case verdict.IPSet != nil:
		a.Zone = verdict.IPSet.Zone
		a.Reason = fmt.Sprintf("rule %q guards %s, and %s is in its zone %q", a.Rule, a.Port, a.From, a.Zone)
	default:
		a.explainRefusal(rs, verdict.Rule, p)
	}
	if verdict.IPSet != nil {
		a.explainInterface(rs, h, verdict.IPSet, p)
	}
	if verdict.Rule != nil && verdict.Rule.Description != "" {
		a.notef("The rule is described as %q", verdict.Rule.Description)
	}
	for _, rule := range rs.Elsewhere {
		if rule.Names(p.Protocol, p.Port) {
			a.notef("Rule %q names %s too, but applies only on nodes that match %q", rule.Name, a.Port, rule.OnNodes)
		}
	}
	if rs.PodGuard.Pods.Contains(p.Source) {
		a.notef("For what this pod sends to another node, add --to with that node's address")
	}
	return a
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
func (a *Answer) explainInterface(rs *policy.Ruleset, h *host.Snapshot, set *policy.IPSet, p policy.Packet) {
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
		if h.Forged(link).Contains(p.Source) && rs.Judge(h.Packet(p.Source, p.Protocol, p.Port, link.Name)).Action != policy.Pass {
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
	case allowed == "":
		a.Reason = fmt.Sprintf("rule %q keeps %s for localhost", a.Rule, a.Port)
	case forged:
		a.Reason = fmt.Sprintf("rule %q allows %s to reach %s, but on %q that address counts as forged", a.Rule, a.From, a.Port, a.Interface)
		a.notef("It is private, the interface has only public addresses, and the route back does not leave by it")
		a.notef("If members do arrive there, name %q under `via` in their zone", a.Interface)
	case len(a.PassesVia) == 0:
		a.Reason = fmt.Sprintf("rule %q keeps %s for %s, and %s is not among them", a.Rule, a.Port, allowed, a.From)
	case a.Interface == "":
		a.Reason = fmt.Sprintf("rule %q allows %s to reach %s only on some interfaces", a.Rule, a.From, a.Port)
		a.notef("So the answer depends on the interface; name it with --interface")
	default:
		a.Reason = fmt.Sprintf("rule %q does not allow %s to reach %s on %q", a.Rule, a.From, a.Port, a.Interface)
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
