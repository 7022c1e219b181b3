package kube

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"portguard/internal/policy"
)

// view holds what is kept of each kind of object.
type view [kinds]struct {
	records map[string]*record
	// listed is set by the first complete list, and stays set: from then on only the API's word removes a record.
	listed bool
}

func newView() (v view) {
	for kind := range v {
		v[kind].records = map[string]*record{}
	}
	return v
}

func (v *view) complete(origins ...kind) bool {
	return !slices.ContainsFunc(origins, func(k kind) bool { return !v[k].listed })
}

// lists holds members record by record, to be copied once, when their number is known.
type lists = [][]netip.Prefix

// members returns the addresses and ranges of every record of these kinds.
func (v *view) members(of func(*record) []netip.Prefix, origins ...kind) (found lists) {
	for _, kind := range origins {
		found = slices.Grow(found, len(v[kind].records))
		for _, r := range v[kind].records {
			found = append(found, of(r))
		}
	}
	return found
}

func addressesOf(r *record) []netip.Prefix { return r.addresses }
func rangesOf(r *record) []netip.Prefix    { return r.ranges }

// nodeAddresses returns the addresses of the matching Nodes. A CiliumNode counts only beside the Node of its name.
func (v *view) nodeAddresses(matches func(labels.Labels) bool) (found lists) {
	for name, node := range v[nodes].records {
		if !matches(&node.labels) {
			continue
		}
		found = append(found, node.addresses)
		if twin := v[ciliumNodes].records[name]; twin != nil {
			found = append(found, twin.addresses)
		}
	}
	return found
}

func isControlPlane(l labels.Labels) bool {
	return l.Has("node-role.kubernetes.io/control-plane") || l.Has("node-role.kubernetes.io/master")
}

// deriveFacts reduces the view and the saved members to facts. The caller holds mu.
func (c *Cluster) deriveFacts() policy.Facts {
	v := &c.view
	facts := policy.Facts{Zones: map[string][]netip.Prefix{}, FromNodes: map[string][]netip.Prefix{}}
	zone := func(name string, seen lists, origins ...kind) {
		settle(facts.Zones, c.saved.Zones, name, seen, v.complete(origins...))
	}
	servers := v.members(addressesOf, apiEndpoints)
	zone(policy.ZoneNodes, append(v.nodeAddresses(labels.Everything().Matches), servers...), nodes, ciliumNodes, apiEndpoints)
	zone(policy.ZoneControlPlane, append(v.nodeAddresses(isControlPlane), servers...), nodes, ciliumNodes, apiEndpoints)
	zone(policy.ZoneServices, v.members(rangesOf, serviceCIDRs), serviceCIDRs)
	// With no range found, pods is empty, which makes the policy wait for one. A partial list must not end that wait.
	podRanges := v.members(rangesOf, podRangeKinds...)
	if !v.complete(podRangeKinds...) && len(c.saved.Zones[policy.ZonePods]) == 0 {
		podRanges = nil
	}
	zone(policy.ZonePods, podRanges, podRangeKinds...)

	for _, text := range c.selectors {
		if selector, err := labels.Parse(text); err == nil {
			settle(facts.FromNodes, c.saved.FromNodes, text, v.nodeAddresses(selector.Matches), v.complete(nodes, ciliumNodes))
		}
	}

	if self := v[nodes].records[c.nodeName]; self != nil {
		facts.Labels, facts.LabelsKnown = self.labels.asMap(), true
	} else if !v.complete(nodes) {
		facts.Labels, facts.LabelsKnown = c.saved.Labels, c.saved.LabelsKnown
	}
	return facts
}

// settle decides one zone. Until its lists are complete, what was seen only adds to
// what was saved; with nothing saved, it stays unknown.
func settle(zones, saved map[string][]netip.Prefix, name string, seen lists, complete bool) {
	if !complete {
		held, known := saved[name]
		if !known {
			return
		}
		seen = append(seen, held)
	}
	members := slices.Concat(seen...)
	if members == nil {
		members = []netip.Prefix{}
	}
	slices.SortFunc(members, netip.Prefix.Compare)
	zones[name] = slices.Compact(members)
}
