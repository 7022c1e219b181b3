// Package explain puts the reference verdict on a packet into words.
package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/policy"
)

// Answer is a verdict with what led to it.
type Answer struct {
	Verdict   policy.Action `json:"verdict"`
	From      netip.Addr    `json:"from"`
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

// Packet judges a packet that is addressed to this node and is not a reply.
func Packet(rs *policy.Ruleset, p policy.Packet) Answer {
	verdict := rs.Judge(p)
	a := Answer{
		Verdict: verdict.Action, From: p.Source, Interface: p.Interface, PassesVia: []string{}, Notes: []string{},
		Port: policy.PortRange{Protocol: p.Protocol, First: p.Port, Last: p.Port}.String(),
	}
	if verdict.Rule != nil {
		a.Rule = verdict.Rule.Name
	}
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
	case verdict.IPSet != nil:
		a.Zone = verdict.IPSet.Zone
		a.Reason = fmt.Sprintf("rule %q guards %s, and %s is in its zone %q", a.Rule, a.Port, a.From, a.Zone)
	default:
		a.explainRefusal(rs, verdict.Rule)
	}
	return a
}

func (a *Answer) explainRefusal(rs *policy.Ruleset, rule *policy.Rule) {
	notef := func(format string, args ...any) { a.Notes = append(a.Notes, fmt.Sprintf(format, args...)) }
	for _, i := range rule.IPSets {
		if source := &rs.IPSets[i]; source.Members.Contains(a.From) {
			a.PassesVia = append(a.PassesVia, source.Via...)
			notef("It is in zone %q, which counts only via %s", source.Zone, strings.Join(source.Via, ", "))
		}
	}
	slices.Sort(a.PassesVia)
	a.PassesVia = slices.Compact(a.PassesVia)

	allowed := strings.Join(rule.Allow, ", ")
	switch {
	case allowed == "":
		a.Reason = fmt.Sprintf("rule %q keeps %s for localhost", a.Rule, a.Port)
	case len(a.PassesVia) == 0:
		a.Reason = fmt.Sprintf("rule %q keeps %s for %s, and %s is not among them", a.Rule, a.Port, allowed, a.From)
	case a.Interface == "":
		a.Reason = fmt.Sprintf("rule %q allows %s to reach %s only on some interfaces", a.Rule, a.From, a.Port)
		notef("So the answer depends on the interface; name it with --interface")
	default:
		a.Reason = fmt.Sprintf("rule %q does not allow %s to reach %s on %q", a.Rule, a.From, a.Port, a.Interface)
	}
	if a.From.Is4In6() {
		notef("An IPv4-mapped source is IPv6, and gains nothing from IPv4 members; for an IPv4 packet use --from %s", a.From.Unmap())
	}
	if a.From.IsLoopback() {
		notef("No source is trusted for looking local; this node's own packets arrive on --interface %s, and pass", policy.Loopback)
	}
	if a.Verdict == policy.Audited {
		notef("The rule only audits, so the packet is counted and passes")
		if rule.AuditReason != "" {
			notef("It audits because %s", rule.AuditReason)
		}
	}
}
