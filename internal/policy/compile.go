package policy

import (
	"fmt"
	"maps"
	"slices"

	"portguard/internal/wording"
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
	c.checkLayers(p, Position{})
	c.checkZonesResolve(p)
	c.checkNoLockOut(p)
	// A profile's rule with no port left would only clutter reports.
	claims := slices.DeleteFunc(c.sharePorts(), func(cl *claim) bool { return cl.Profile != "" && len(cl.Ports) == 0 })
	for _, cl := range claims {
		c.addRule(cl)
	}
	c.addBlock()
	c.addAddresses()
	if len(rs.Rules) > MaxRules {
		c.Failf(p.Start, "while this node's labels are not known, its `onNodes` rules need more than the limit of %d rules: set the labels under `labels`", MaxRules)
	}
	if len(rs.IPSets) > MaxIPSets {
		c.Failf(p.Start, "the rules allow %d separate sets of addresses, more than the limit of %d: move addresses from `allow` into zones",
			len(rs.IPSets), MaxIPSets)
	}
	if err := c.Err(); err != nil {
		return nil, err
	}
	c.addZones()
	c.hintAtListing(claims)
	c.warnOfAuditing(claims)
	c.warnOfAuditingPods()
	c.warnOfUnmatched()
	c.warnOfUnknownPods()
	c.warnOfFeeds()
	rs.Warnings = slices.Concat(p.Warnings, c.warnings)
	return rs, nil
}

type compiler struct {
	Findings
	policy     *Policy
	zones      *resolver
	ruleset    *Ruleset
	jointNames []string
}

func (c *compiler) addRule(cl *claim) {
	rule := cl.Rule
	if rule.Guards() {
		for _, set := range cl.sets {
			rule.IPSets = append(rule.IPSets, c.ipSetIndex(set))
		}
		c.waitFor(cl.missing)
	}
	if c.policy.Mode == Audit {
		rule.Mode, rule.AuditReason = Audit, ""
	} else if !rule.Guards() {
		rule.Mode, rule.AuditReason = cl.spec.Mode, ""
	}
	c.ruleset.Rules = append(c.ruleset.Rules, rule)
}

func (c *compiler) ipSetIndex(set IPSet) int {
	rs := c.ruleset
	if i := slices.IndexFunc(rs.IPSets, func(s IPSet) bool { return s.Name == set.Name }); i >= 0 {
		return i
	}
	rs.IPSets = append(rs.IPSets, set)
	return len(rs.IPSets) - 1
}

func (c *compiler) addAddresses() {
	c.ruleset.Addresses = c.policy.Addresses
	if c.policy.LoadBalancers {
		c.ruleset.Addresses = c.policy.Addresses.Union(setOfFacts(c.zones.facts.LoadBalancers))
		if !c.zones.facts.LoadBalancersKnown {
			c.warnUntilKnown(c.policy.Start, "Kubernetes has not listed the Services yet, so their addresses are not guarded")
		}
	}
}

func (c *compiler) waitFor(zones []string) {
	for _, zone := range zones {
		if waiting := c.waitingFor(zone); !slices.Contains(c.ruleset.Waiting, waiting) {
			c.ruleset.Waiting = append(c.ruleset.Waiting, waiting)
		}
	}
}

func (c *compiler) waitingFor(zone string) string {
	switch {
	case zone == ZonePods && c.zones.hasListed(zone) && c.zones.lacksDefault(zone):
		return "Kubernetes names no pod range: list the pod network under `zones.pods`"
	case zone == ZoneNodes && len(c.zones.own(zone).missing) == 0:
		return "Kubernetes names no machine yet: list their addresses or subnet under `zones.nodes`"
	}
	return fmt.Sprintf("Kubernetes has not listed the zone %q yet: check that `portguard run` can reach the API and has its RBAC role; `status` has the cause under gaps", zone)
}

// warnOfAuditing gives one warning for each reason, since a zone that is not known holds back many rules.
func (c *compiler) warnOfAuditing(claims []*claim) {
	names := map[string][]string{}
	for _, rule := range c.ruleset.Rules {
		if rule.AuditReason != "" {
			names[rule.AuditReason] = append(names[rule.AuditReason], wording.Quote(rule.Name))
		}
	}
	for i, rule := range c.ruleset.Rules {
		if rules := names[rule.AuditReason]; len(rules) == 1 {
			c.warnUntilKnown(claims[i].spec.At, "the rule %s only audits: %s", rules[0], rule.AuditReason)
		} else if len(rules) > 1 {
			c.warnUntilKnown(claims[i].spec.At, "the rules %s only audit: %s", wording.Enumerate(rules, "and"), rule.AuditReason)
		}
		delete(names, rule.AuditReason)
	}
}

// warnOfAuditingPods adds the rules that warnOfAuditing has not named.
func (c *compiler) warnOfAuditingPods() {
	for _, rule := range c.ruleset.PodGuard.Rules {
		named := slices.ContainsFunc(c.ruleset.Rules, func(here Rule) bool { return here.Name == rule.Name && here.AuditReason != "" })
		if rule.AuditReason != "" && !named {
			specs := c.policy.specs()
			spec := specs[slices.IndexFunc(specs, func(ru *RuleSpec) bool { return ru.Name == rule.Name })]
			c.warnUntilKnown(spec.At, "no pod is dropped on its way to %s of another node: %s", rule.Ports, rule.AuditReason)
		}
	}
}

// addZones reports the zones that the file defines, that a rule names, or that Kubernetes fills.
func (c *compiler) addZones() {
	names := slices.Collect(maps.Keys(c.policy.Zones))
	for _, ru := range c.policy.specs() {
		for _, ref := range ru.Zones {
			names = append(names, ref.Name)
		}
	}
	if c.policy.Kubernetes {
		names = append(names, WellKnownZones...)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		z := c.zones.zone(name)
		from := wording.Strings(z.Feeds)
		for _, ref := range z.Zones {
			from = append(from, "zone "+ref.Name)
		}
		c.ruleset.Zones = append(c.ruleset.Zones, ResolvedZone{name, z.Description, c.zones.members(name), z.Via, from})
	}
}
