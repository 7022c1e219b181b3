package advise

import (
	"fmt"
	"net/netip"
	"strings"

	"portguard/internal/host"
	"portguard/internal/policy"
)

func explainForwarded(rs *policy.Ruleset, h *host.Snapshot, p policy.Packet, to netip.Addr) Answer {
	verdict := rs.PodGuard.Judge(policy.PodFlow{Source: p.Source, Destination: to, Protocol: p.Protocol, Port: p.Port})
	a := newAnswer(p, verdict)
	switch rule := verdict.Rule; {
	case len(rs.PodGuard.Rules) > 0 && !rs.PodGuard.Pods.Contains(p.Source):
		a.Reason = fmt.Sprintf("%s is no address of this node, and %s is no pod", to, a.From)
	case rule == nil:
		a.Reason = fmt.Sprintf("%s is no address of this node, and no rule here keeps pods from %s there", to, a.Port)
	case rule.Name == policy.APIServerRule:
		a.Rule, a.Reason = "", "every pod may reach the API server"
	case verdict.Action == policy.Pass:
		a.Reason = fmt.Sprintf("rule %q does not keep the pod %s from %s on the node %s", a.Rule, a.From, a.Port, to)
	default:
		allowed := "localhost"
		if len(rule.Allow) > 0 {
			allowed = strings.Join(rule.Allow, ", ")
		}
		a.Reason = fmt.Sprintf("rule %q keeps %s on the node %s for %s, and the pod %s is not among them", a.Rule, a.Port, to, allowed, a.From)
		a.explainAudit(rule)
		a.explainPodBypass(rs, h)
		return a
	}
	a.notef("A guard at %s judges the packet too, by the source that it sees", to)
	return a
}

func (a *Answer) explainPodBypass(rs *policy.Ruleset, h *host.Snapshot) {
	if rs.Fallback == policy.NoFallback {
		a.Verdict, a.Reason = policy.Pass, a.Reason+"; but only the fallback judges that, and it is off"
	} else if plugin := h.DatapathOutsideNetfilter(); plugin != "" {
		a.notef("%s may forward it past netfilter, unjudged", plugin)
	}
}
