package policy

import (
	"fmt"
	"maps"
	"slices"

	"portguard/internal/wording"

	"k8s.io/apimachinery/pkg/labels"
)

// Compile resolves a policy for this node. It changes neither argument. The error is Problems.
func Compile(p *Policy, facts Facts) (*Ruleset, error) {
	rs := &Ruleset{Mode: p.Mode, FastPath: p.FastPath, Fallback: p.Fallback, Interfaces: p.Interfaces}
	if p.Mode == Disabled {
		rs.Warnings = p.Warnings
		return rs, nil
	}
	c := compiler{policy: p, zones: newResolver(p, facts), ruleset: rs}
	c.checkHasRules(p)
	c.checkHasLayer(p, Position{})
	c.checkZonesResolve(p)
	var decided PortSet
	for _, ru := range p.Rules {
		if !c.applies(ru) {
			continue
		}
		// A profile's rule with no port left would only clutter reports.
		if ports := ru.Ports.Without(decided); len(ports) > 0 || ru.Profile == "" {
			c.addRule(ru, ports)
			decided = NewPortSet(decided, ports)
		}
	}
	if len(rs.IPSets) > MaxIPSets {
		c.Failf(p.Start, "the rules allow %d separate sets of addresses, more than the limit of %d: move addresses from `allow` into zones",
			len(rs.IPSets), MaxIPSets)
	}
	if err := c.Err(); err != nil {
		return nil, err
	}
	c.addZones()
	c.warnOfHeldBack()
	rs.Warnings = slices.Concat(p.Warnings, c.warnings)
	return rs, nil
}

type compiler struct {
	Findings
	policy   *Policy
	zones    *resolver
	ruleset  *Ruleset
	heldBack []heldBack
}

// heldBack is a rule that was meant to enforce and only audits.
type heldBack struct {
	*RuleSpec
	reason string
}

// warnOfHeldBack gives one warning for each reason, since a zone that is not known holds back many rules.
func (c *compiler) warnOfHeldBack() {
	names := map[string][]string{}
	for _, held := range c.heldBack {
		names[held.reason] = append(names[held.reason], wording.Quote(held.Name))
	}
	for _, held := range c.heldBack {
		if rules := names[held.reason]; len(rules) == 1 {
			c.Warnf(held.At, "the rule %s only audits: %s", rules[0], held.reason)
		} else if len(rules) > 1 {
			c.Warnf(held.At, "the rules %s only audit: %s", wording.Enumerate(rules, "and"), held.reason)
		}
		delete(names, held.reason)
	}
}

func (c *compiler) applies(ru *RuleSpec) bool {
	facts := c.zones.facts
	if ru.OnNodes == nil || c.policy.Kubernetes && !facts.LabelsKnown {
		return true
	}
	return ru.OnNodes.Matches(labels.Merge(facts.Labels, c.policy.Labels))
}

func (c *compiler) addRule(ru *RuleSpec, ports PortSet) {
	out := Rule{Name: ru.Name, Mode: ru.Mode, Ports: ports, Public: ru.Public, Allow: ru.Allow, Profile: ru.Profile}
	if c.policy.Mode == Audit {
		out.Mode = Audit
	}
	if out.Guards() {
		allowed := c.zones.allowed(ru)
		for _, p := range allowed.parts {
			out.IPSets = append(out.IPSets, c.ipSetIndex(p.IPSet))
		}
		if reason := c.whyOnlyAudit(ru, allowed.missing); reason != "" && out.Mode == Enforce {
			out.Mode, out.AuditReason = Audit, reason
			c.heldBack = append(c.heldBack, heldBack{ru, reason})
		}
	}
	c.ruleset.Rules = append(c.ruleset.Rules, out)
}

func (c *compiler) ipSetIndex(source IPSet) int {
	rs := c.ruleset
	if i := slices.IndexFunc(rs.IPSets, func(s IPSet) bool { return s.Name == source.Name }); i >= 0 {
		return i
	}
	rs.IPSets = append(rs.IPSets, source)
	return len(rs.IPSets) - 1
}

// whyOnlyAudit says why enforcing the rule could cut off a member, or returns "". It notes what the node waits for.
func (c *compiler) whyOnlyAudit(ru *RuleSpec, missing []string) string {
	if ru.NeedsListedMembers {
		if c.zones.fileListsNodes() {
			return "" // the API may depend on this very port, so the rule does not wait for it
		}
		return "a machine needs these ports before Kubernetes can name it, and the file lists no machines: " +
			"list their addresses or subnet under `zones.nodes` or `zones.control-plane`"
	}
	for _, name := range missing {
		if waiting := c.waitingFor(name); !slices.Contains(c.ruleset.Waiting, waiting) {
			c.ruleset.Waiting = append(c.ruleset.Waiting, waiting)
		}
	}
	if len(missing) == 0 {
		return ""
	}
	return "the members of " + wording.Enumerate(missing, "and") + " are not known yet"
}

func (c *compiler) waitingFor(name string) string {
	if name == ZonePods && c.zones.hasListed(name) && c.zones.lacksDefault(name) {
		return "Kubernetes names no pod range: list the pod network under `zones.pods`"
	}
	return fmt.Sprintf("Kubernetes has not listed the zone %q yet: check that `portguard run` can reach the API and has its RBAC role", name)
}

// addZones reports the zones that the file defines, that a rule names, or that Kubernetes fills.
func (c *compiler) addZones() {
	names := slices.Collect(maps.Keys(c.policy.Zones))
	for _, ru := range c.policy.Rules {
		for _, ref := range ru.Zones {
			names = append(names, ref.Name)
		}
	}
	if c.policy.Kubernetes {
		names = append(names, WellKnownZones...)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		c.ruleset.Zones = append(c.ruleset.Zones, ResolvedZone{name, c.zones.members(name)})
	}
}
