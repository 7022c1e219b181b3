package config

import (
	"cmp"
	"slices"

	"go.yaml.in/yaml/v4"

	"portguard/internal/policy"
)

// defaultRule returns nil if what no rule names is allowed.
func (r *reader) defaultRule(n *yaml.Node) *policy.RuleSpec {
	if n == nil {
		return nil
	}
	ru := &policy.RuleSpec{Name: policy.DefaultRule, At: r.at(n), Mode: policy.Enforce, Ports: policy.DefaultPorts}
	if n.Kind != yaml.MappingNode {
		switch value(r, n, "default", "allow", func(text string) (string, error) { return parseChoice("default", text, "allow", "audit", "drop") }) {
		case "allow":
			return nil
		case "audit":
			ru.Mode = policy.Audit
		}
		return ru
	}
	fields := r.fields(n, "default", "allow", "mode")
	if isNull(fields["allow"]) {
		r.Failf(ru.At, "`default` has no `allow`: list zones or addresses, or write [] for nobody")
	}
	ru.Mode = value(r, fields["mode"], "mode", policy.Enforce, parseRuleMode)
	if r.allow(ru, r.words(fields["allow"], "allow")); ru.Public {
		return nil
	}
	return ru
}

// block returns nil if no file blocks anyone.
func (r *reader) block(parts []part) *policy.RuleSpec {
	var entries []word
	r.each(parts, "block", func(n *yaml.Node) { entries = append(entries, r.words(n, "block")...) })
	for _, w := range entries {
		if w.text == policy.ZoneAny {
			r.Failf(w.at, "`block` cannot hold %q, which would close the host: use `default: drop`", w.text)
		} else if slices.Contains(policy.WellKnownZones, w.text) {
			r.Failf(w.at, "`block` never applies to a member of %q, so it cannot hold %q: take those addresses out with the zone's `except`", policy.ZoneCluster, w.text)
		}
	}
	if len(entries) == 0 {
		return nil
	}
	ru := &policy.RuleSpec{Name: policy.BlockedRule, At: entries[0].at}
	r.allow(ru, entries)
	return ru
}

func (r *reader) kubernetes(p *policy.Policy, n *yaml.Node) {
	fields := map[string]*yaml.Node{}
	switch {
	case isNull(n):
	case n.Kind == yaml.ScalarNode:
		fields["enabled"] = n
	default:
		fields = r.fields(n, "kubernetes", "enabled", "guardPods", "loadBalancers", "nodePorts")
	}
	r.nodePorts = value(r, fields["nodePorts"], "nodePorts", policy.PortRange{}, parseNodePorts)
	p.NodePorts = cmp.Or(r.nodePorts, policy.UsualNodePorts)
	p.Kubernetes = value(r, fields["enabled"], "enabled", false, parseBool)
	p.GuardPods = value(r, fields["guardPods"], "guardPods", true, parseBool) && p.Kubernetes
	if p.LoadBalancers = value(r, fields["loadBalancers"], "loadBalancers", false, parseBool); p.LoadBalancers && !p.Kubernetes {
		r.Failf(r.at(fields["loadBalancers"]), "`loadBalancers` needs the Kubernetes API: add `enabled: true`, or list them under `addresses`")
	}
}
