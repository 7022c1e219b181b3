package policy

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// appliesWherever reports whether the rule is sure to apply on every node on which other does.
func (ru *RuleSpec) appliesWherever(other *RuleSpec) bool {
	if ru.OnNodes == nil || other.OnNodes == nil {
		return ru.OnNodes == nil
	}
	needed, valid := ru.OnNodes.Requirements()
	given, _ := other.OnNodes.Requirements()
	return valid && !slices.ContainsFunc(needed, func(r labels.Requirement) bool { return !slices.ContainsFunc(given, r.Equal) })
}
