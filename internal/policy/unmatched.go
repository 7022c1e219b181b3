package policy

import (
	"maps"
	"slices"
)

// warnOfUnmatched catches a misspelt selector, which would leave a port open or a zone empty unnoticed.
func (c *compiler) warnOfUnmatched() {
	facts := c.zones.facts
	for _, name := range slices.Sorted(maps.Keys(c.policy.Zones)) {
		z := c.policy.Zones[name]
		if slices.Contains(facts.Unmatched, z.FromNodes) {
			c.Warnf(z.At, "`fromNodes` of the zone %q matches no Node: compare %q with `kubectl get nodes --show-labels`", name, z.FromNodes)
		}
		if z.FromPods == nil {
			continue
		}
		if hosts, known := facts.PodHosts[z.FromPods.String()]; known && len(hosts)+len(facts.FromPods[z.FromPods.String()]) == 0 {
			c.Warnf(z.At, "`fromPods` of the zone %q matches no running pod: compare %s with `kubectl get namespaces,pods -A --show-labels`", name, z.FromPods)
		}
	}
	for _, ru := range c.policy.Rules {
		if ru.OnNodes != nil && slices.Contains(facts.Unmatched, ru.OnNodes.String()) && c.policy.ownLabelIn(ru.OnNodes) == "" {
			c.Warnf(ru.At, "`onNodes` of the rule %q matches no Node, so it applies nowhere: compare %q with `kubectl get nodes --show-labels`", ru.Name, ru.OnNodes)
		}
	}
}

// warnOfUnknownPods speaks where no rule waits for a pod range that is missing, as when an entry under cluster has ended the wait.
func (c *compiler) warnOfUnknownPods() {
	if !c.zones.hasListed(ZonePods) || c.zones.given(ZonePods) {
		return
	}
	const fix = "list the pod network under `zones.pods`"
	if cluster := c.zones.zone(ZoneCluster); cluster.Listed {
		c.Warnf(cluster.At, "Kubernetes names no pod range, so the entries of %q are taken to hold the pods, and a pod outside them is an outsider: %s", ZoneCluster, fix)
	} else if c.policy.GuardPods && len(c.ruleset.Waiting) == 0 {
		c.Warnf(c.policy.Start, "Kubernetes names no pod range, so a pod that is masqueraded passes for its node: %s", fix)
	}
}
