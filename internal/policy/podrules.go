package policy

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"portguard/internal/addrset"
)

// APIServerRule names the PodRule that lets every pod reach the API server.
const APIServerRule = "(api-server)"

// apiServerPorts are where the distributions put the API server.
var apiServerPorts = PortSet{{TCP, 443, 443}, {TCP, 6443, 6443}}

// podCompiler works out what the other nodes would do with a pod's own address. It takes them to have the same policy.
type podCompiler struct {
	*compiler
	pods, nodes addrset.Set
	// within remembers the pods in each IPSet, which many rules may allow.
	within map[string]addrset.Set
}

// guardPods takes the profiles' rules with their ports as shared among them, which is the same on every node.
func (c *compiler) guardPods(ofProfiles []*claim) (g PodGuard) {
	pc := podCompiler{compiler: c, within: map[string]addrset.Set{}}
	// The API's addresses alone: a subnet that the file lists may hold machines that are no nodes.
	pc.nodes = c.zones.listed[ZoneNodes].Union(c.zones.listed[ZoneControlPlane])
	// A pod that the zone excepts is still a pod.
	pc.pods = c.zones.listed[ZonePods].Union(c.zones.zone(ZonePods).Members).Without(pc.nodes)
	if pc.nodes.IsEmpty() || pc.pods.IsEmpty() {
		return g
	}
	rules := []PodRule{pc.apiServerRule()}
	for _, spec := range c.policy.Rules {
		if spec.Profile == "" {
			rules = append(rules, pc.podRule(spec, spec.Ports))
		}
	}
	for _, cl := range ofProfiles {
		rules = append(rules, pc.podRule(cl.spec, cl.Ports))
	}
	if spec := c.policy.Default; spec != nil && c.admitsANode(spec, pc.nodes) {
		rules = append(rules, pc.podRule(spec, spec.Ports))
	}
	if g.Rules = withoutIdle(rules); len(g.Rules) > 0 {
		g.Pods = pc.pods
	}
	return g
}

// admitsANode reports whether a pod could gain by passing for its node.
func (c *compiler) admitsANode(spec *RuleSpec, nodes addrset.Set) bool {
	return slices.ContainsFunc(c.zones.named(spec).parts, func(p part) bool { return nodes.Intersects(p.Members) })
}

// apiServerRule is for a policy that keeps the API server for nodes, and works because pods are masqueraded.
// Only a rule that picks pods shows that its author means to keep the others out.
func (c *podCompiler) apiServerRule() PodRule {
	ports := apiServerPorts
	for _, spec := range c.policy.Rules {
		if slices.ContainsFunc(spec.Zones, func(ref ZoneRef) bool { return c.zones.zone(ref.Name).FromPods != nil }) {
			ports = ports.Without(spec.Ports)
		}
	}
	return PodRule{Rule: Rule{Name: APIServerRule, Mode: Enforce, Ports: ports, Public: true}, Nodes: c.zones.listed[ZoneControlPlane]}
}

func (c *podCompiler) podRule(spec *RuleSpec, ports PortSet) PodRule {
	r := PodRule{Rule: ruleOf(spec), Nodes: c.nodes}
	r.Ports, r.Scope, r.Rate, r.Reject = ports, Scope{}, Rate{}, false
	// The private ranges are for joining machines, and the sender cannot know where `via` holds.
	allowed := c.zones.named(spec)
	for _, p := range allowed.parts {
		r.Admitted = r.Admitted.Union(c.podsIn(p.IPSet))
	}
	if r.Public = r.Public || r.Admitted.Equal(c.pods); r.Public {
		r.Admitted = addrset.Set{}
	}
	if len(allowed.missing) > 0 && r.Enforces() {
		r.Mode, r.AuditReason = Audit, notKnownYet(allowed.missing)
	}
	if len(spec.Via) > 0 && !r.Public {
		r.Public, r.Admitted, r.Mode, r.AuditReason = true, addrset.Set{}, spec.Mode, ""
		c.Warnf(spec.At, "pods pass for their node on %s, since their node cannot know where the `via` of the rule %q holds: use `to` instead", spec.Ports, spec.Name)
	}
	if spec.OnNodes != nil {
		c.limitToSelected(&r, spec)
	}
	if !spec.To.IsEmpty() {
		r.Nodes = r.Nodes.Intersect(spec.To)
	}
	if c.policy.Mode == Audit {
		r.Mode, r.AuditReason = Audit, ""
	}
	return r
}

func (c *podCompiler) podsIn(set IPSet) addrset.Set {
	if _, done := c.within[set.Name]; !done {
		c.within[set.Name] = c.policy.derived.get("pods in "+set.Name, []addrset.Set{c.pods, set.Members}, func() addrset.Set {
			return c.pods.Intersect(set.Members)
		})
	}
	return c.within[set.Name]
}

// limitToSelected leaves the rule to the nodes that its `onNodes` picks. If there is no telling which, no pod is dropped on its ports.
func (c *podCompiler) limitToSelected(r *PodRule, spec *RuleSpec) {
	selected, known := c.zones.facts.FromNodes[r.OnNodes]
	switch key := c.policy.ownLabelIn(spec.OnNodes); {
	case key != "":
		r.Public, r.Admitted, r.Mode, r.AuditReason = true, addrset.Set{}, spec.Mode, ""
		c.Warnf(spec.At, "pods pass for their node on %s, since the rule %q depends on the label %q, which `labels` sets for this node alone: label the Nodes instead",
			spec.Ports, spec.Name, key)
	case !known:
		r.Mode, r.AuditReason = Audit, fmt.Sprintf("the Nodes that match %q are not known yet", r.OnNodes)
	default:
		r.Nodes = setOfFacts(selected)
	}
}

// ownLabelIn returns a label that the selector tests and the file sets, or "".
func (p *Policy) ownLabelIn(selector labels.Selector) string {
	requirements, _ := selector.Requirements()
	for _, requirement := range requirements {
		if _, set := p.Labels[requirement.Key()]; set {
			return requirement.Key()
		}
	}
	return ""
}

// withoutIdle leaves out the rules that refuse no pod, and shield none from a rule below.
func withoutIdle(rules []PodRule) (kept []PodRule) {
	var guardedBelow PortSet
	for _, r := range slices.Backward(rules) {
		if r.Public {
			r.Ports = guardedBelow.Intersect(r.Ports)
		}
		if len(r.Ports) > 0 && !r.Nodes.IsEmpty() {
			kept, guardedBelow = append(kept, r), NewPortSet(guardedBelow, r.Ports)
		}
	}
	slices.Reverse(kept)
	return kept
}
