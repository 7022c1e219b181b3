package policy

import (
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/labels"
)

// appliesWherever reports whether the rule is sure to apply on every node, and to every packet, to which other does.
func (ru *RuleSpec) appliesWherever(other *RuleSpec) bool {
	if !ru.covers(other.Scope) {
		return false
	}
	if ru.OnNodes == nil || other.OnNodes == nil {
		return ru.OnNodes == nil
	}
	needed, valid := ru.OnNodes.Requirements()
	given, _ := other.OnNodes.Requirements()
	return valid && !slices.ContainsFunc(needed, func(r labels.Requirement) bool { return !slices.ContainsFunc(given, r.Equal) })
}

// Satisfiable reports whether some node could match. Keys are independent, and for each key only
// the values that the selector mentions, their neighbours, and one that it does not, can differ.
func Satisfiable(selector labels.Selector) bool {
	requirements, _ := selector.Requirements()
	byKey := map[string]labels.Requirements{}
	for _, requirement := range requirements {
		byKey[requirement.Key()] = append(byKey[requirement.Key()], requirement)
	}
	for key, group := range byKey {
		candidates := []labels.Set{{}, {key: "(any other value)"}}
		for _, requirement := range group {
			for _, value := range requirement.ValuesUnsorted() {
				candidates = append(candidates, labels.Set{key: value})
				if number, err := strconv.Atoi(value); err == nil {
					candidates = append(candidates, labels.Set{key: strconv.Itoa(number - 1)}, labels.Set{key: strconv.Itoa(number + 1)})
				}
			}
		}
		all := labels.NewSelector().Add(group...)
		if !slices.ContainsFunc(candidates, func(set labels.Set) bool { return all.Matches(set) }) {
			return false
		}
	}
	return true
}

// excludes reports whether no node can match the selectors of both rules.
func (ru *RuleSpec) excludes(other *RuleSpec) bool {
	if ru.OnNodes == nil || other.OnNodes == nil {
		return false
	}
	requirements, _ := other.OnNodes.Requirements()
	return !Satisfiable(ru.OnNodes.Add(requirements...))
}

// applies reports whether the rule can apply on this node, and whether the labels that are known make that certain.
func (c *compiler) applies(ru *RuleSpec) (possible, certain bool) {
	if ru.OnNodes == nil {
		return true, true
	}
	facts := c.zones.facts
	allKnown, known := facts.LabelsKnown || !c.policy.Kubernetes, labels.Merge(facts.Labels, c.policy.Labels)
	requirements, _ := ru.OnNodes.Requirements()
	certain = true
	for _, requirement := range requirements {
		if _, inFile := c.policy.Labels[requirement.Key()]; !allKnown && !inFile {
			certain = false
		} else if !requirement.Matches(known) {
			return false, true
		}
	}
	return true, certain
}
