package policy

import (
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"portguard/internal/addrset"
	"portguard/internal/wording"
)

// loadBalancerZones holds the ranges from which the clouds' health checks come.
var loadBalancerZones = map[string]addrset.Set{
	ZoneGCPHealthChecks: addrset.MustParse("35.191.0.0/16", "130.211.0.0/22", "209.85.152.0/22", "209.85.204.0/22",
		"136.124.104.0/22", "136.124.108.0/22", "2600:2d00:1:b029::/64", "2600:2d00:1:1::/64",
		"2600:1901:8001::/48", "2600:1904:7::/48", "2600:1904:8::/48"),
	ZoneAzureHealthChecks: addrset.MustParse("168.63.129.16/32", "fe80::1234:5678:9abc/128"),
}

// healthPorts serve only health checks: portguard's own port, and kube-proxy's.
var healthPorts = PortSet{{TCP, 9789, 9789}, {TCP, 10256, 10256}}

// advise warns of what a valid policy does that its author may not expect.
func (f *Findings) advise(p *Policy) {
	zones := newResolver(p, Facts{})
	f.adviseOnVia(p.Zones)
	for i, ru := range p.Rules {
		f.adviseOnLoadBalancers(zones, ru)
		f.adviseOnPartialVia(zones, ru)
		if ru.Profile == "" {
			f.adviseOnLabels(p, ru)
			f.adviseOnShadows(zones, ru, p.Rules[:i], p.Rules[i+1:])
		}
	}
}

func (f *Findings) adviseOnLoadBalancers(zones *resolver, ru *RuleSpec) {
	others := ru.Ports.Without(healthPorts)
	if ru.Public || len(others) == 0 {
		return
	}
	for _, name := range []string{ZoneGCPHealthChecks, ZoneAzureHealthChecks} {
		if slices.ContainsFunc(zones.allowed(ru).parts, func(p part) bool {
			return p.Zone == name || listsRangeOf(p.Members, loadBalancerZones[name])
		}) {
			f.Warnf(ru.At, "the rule %q opens %s to a load balancer's addresses (%s), which are not the cluster's and may carry outsiders' traffic: allow them only on health ports",
				ru.Name, others, name)
		}
	}
}

// listsRangeOf reports whether members has one of the ranges as such, not as a speck of something wider.
func listsRangeOf(members, ranges addrset.Set) bool {
	for first, last := range ranges.Ranges() {
		if members.Contains(first) && members.Contains(last) && !members.Contains(first.Prev()) {
			return true
		}
	}
	return false
}

// adviseOnVia catches a zone that the cluster's own via shuts out entirely.
func (f *Findings) adviseOnVia(zones map[string]*ZoneSpec) {
	for _, name := range WellKnownZones {
		inner, cluster := zones[name], zones[ZoneCluster]
		if inner == nil || cluster == nil {
			continue
		}
		if _, anywhere := commonVia(inner.Via, cluster.Via); !anywhere {
			f.Warnf(inner.At, "the zone %q never counts as part of %q, since their `via` lists share no interface: add its interfaces to the cluster's",
				name, ZoneCluster)
		}
	}
}

// adviseOnPartialVia catches a `via` that leaves the zone's companion trusted on every interface.
func (f *Findings) adviseOnPartialVia(zones *resolver, ru *RuleSpec) {
	companions := map[string]string{ZoneControlPlane: ZoneNodes, ZoneServices: ZonePods}
	for _, p := range zones.allowed(ru).parts {
		if tied := zones.policy.Zones[companions[p.Zone]]; tied != nil && len(tied.Via) > 0 && len(p.Via) == 0 && !ru.Public {
			f.Warnf(tied.At, "the zone %q counts only via %s, but %q stays trusted on every interface: give it a `via` too",
				tied.Name, wording.Enumerate(tied.Via, "and"), p.Zone)
		}
	}
}

// adviseOnLabels catches a misspelt label, which would leave the rule's ports open unnoticed.
func (f *Findings) adviseOnLabels(p *Policy, ru *RuleSpec) {
	if p.Kubernetes || ru.OnNodes == nil || ru.OnNodes.Matches(labels.Set(p.Labels)) {
		return
	}
	requirements, _ := ru.OnNodes.Requirements()
	for _, requirement := range requirements {
		if _, set := p.Labels[requirement.Key()]; !set && !requirement.Matches(labels.Set{}) {
			f.Warnf(ru.At, "the rule %q does not apply here, since this node has no label %q: set it under `labels` if it should",
				ru.Name, requirement.Key())
		}
	}
}
