package policy

import (
	"net/netip"
	"slices"

	"portguard/internal/addrset"
)

// PodGuard judges the flows that pods open to other nodes, on the node that forwards them: after the
// masquerade, the destination could not tell a pod from this node. The zero value judges nothing.
type PodGuard struct {
	// Pods holds the sources that are judged. It leaves out the nodes' tunnel addresses.
	Pods addrset.Set
	// Rules may overlap. The first that names a flow's port and destination decides.
	Rules []PodRule
}

// PodRule is a rule as other nodes apply it. It has no IPSets, Scope, Rate or Reject, and is Public if it admits every pod.
type PodRule struct {
	Rule
	// Nodes holds the addresses of the nodes on which the rule applies, and Admitted the pods that it allows there.
	Nodes, Admitted addrset.Set
}

// PodFlow is the first packet of a flow that this node forwards, after any DNAT and before the masquerade.
type PodFlow struct {
	Source, Destination netip.Addr
	Protocol            Protocol
	Port                uint16
}

// Judge is the reference verdict for a forwarded flow. It names no IPSet.
func (g *PodGuard) Judge(f PodFlow) Verdict {
	i := slices.IndexFunc(g.Rules, func(r PodRule) bool { return r.Names(f.Protocol, f.Port) && r.Nodes.Contains(f.Destination) })
	if i < 0 || !g.Pods.Contains(f.Source) {
		return Verdict{Action: Pass}
	}
	rule := &g.Rules[i]
	if rule.Public || rule.Admitted.Contains(f.Source) {
		return Verdict{Action: Pass, Rule: &rule.Rule}
	}
	return Verdict{Action: rule.refusal(), Rule: &rule.Rule}
}

// Refuses reports whether the named rule drops or audits what the pod sends.
func (g *PodGuard) Refuses(rule string, pod netip.Addr) bool {
	return g.Pods.Contains(pod) && slices.ContainsFunc(g.Rules, func(r PodRule) bool { return r.Name == rule && !r.Public && !r.Admitted.Contains(pod) })
}

// refused returns the pods that the rule, which may be nil, drops or audits.
func (g *PodGuard) refused(rule *PodRule) addrset.Set {
	if rule == nil || rule.Public {
		return addrset.Set{}
	}
	return g.Pods.Without(rule.Admitted)
}

// dropped returns the pods that the rule, which may be nil, drops.
func (g *PodGuard) dropped(rule *PodRule) addrset.Set {
	if rule == nil || !rule.Enforces() {
		return addrset.Set{}
	}
	return g.refused(rule)
}

// divide visits each part of some ports on some nodes with the rule that decides it, or with nil.
func divide(rules []PodRule, ports PortSet, nodes addrset.Set, visit func(*PodRule, PortSet, addrset.Set)) {
	for i := 0; i < len(rules) && !nodes.IsEmpty(); i++ {
		rule := &rules[i]
		named := ports.Intersect(rule.Ports)
		if len(named) == 0 {
			continue
		}
		if within := nodes.Intersect(rule.Nodes); !within.IsEmpty() {
			visit(rule, named, within)
			divide(rules[i+1:], named, nodes.Without(within), visit)
			ports = ports.Without(named)
		}
	}
	if len(ports) > 0 && !nodes.IsEmpty() {
		visit(nil, ports, nodes)
	}
}

// podOverlap is the ports that, on some node, one rule decides before a change and one after it.
type podOverlap struct {
	ports         PortSet
	before, after *PodRule
}

func podOverlaps(before, after *PodGuard) (all []podOverlap) {
	divide(before.Rules, everyPort, everyone, func(old *PodRule, ports PortSet, nodes addrset.Set) {
		divide(after.Rules, ports, nodes, func(next *PodRule, ports PortSet, _ addrset.Set) {
			if i := slices.IndexFunc(all, func(o podOverlap) bool { return o.before == old && o.after == next }); i >= 0 {
				all[i].ports = NewPortSet(all[i].ports, ports)
			} else if old != nil || next != nil {
				all = append(all, podOverlap{ports, old, next})
			}
		})
	})
	return all
}

func (r *PodRule) rule() *Rule {
	if r == nil {
		return nil
	}
	return &r.Rule
}

func (rs *Ruleset) podGuard() *PodGuard {
	if rs == nil {
		return &PodGuard{}
	}
	return &rs.PodGuard
}

func openedToPods(before, after *PodGuard) (opened []Opening) {
	for _, o := range podOverlaps(before, after) {
		if !before.dropped(o.before).Without(after.dropped(o.after)).IsEmpty() {
			opened = append(opened, Opening{o.ports, o.before.rule(), o.after.rule(), true})
		}
	}
	return opened
}

func changesForPods(before, after *PodGuard) (changes []Change) {
	for _, o := range podOverlaps(before, after) {
		old, next := []IPSet{{Members: before.refused(o.before)}}, []IPSet{{Members: after.refused(o.after)}}
		// Whoever is no longer refused has gained.
		if change, differs := changeOf(Opening{o.ports, o.before.rule(), o.after.rule(), true}, next, old); differs {
			changes = append(changes, change)
		}
	}
	return changes
}
