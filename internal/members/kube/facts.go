package kube

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

// keyedLists returns each map of the facts, by how the names of its lists start.
func keyedLists(f *policy.Facts) map[string]*map[string][]netip.Prefix {
	return map[string]*map[string][]netip.Prefix{zoneList: &f.Zones, fromNodesList: &f.FromNodes, fromPodsList: &f.FromPods, podHostsList: &f.PodHosts}
}

// listsIn returns the known lists of the facts, by name.
func listsIn(f policy.Facts) map[string][]netip.Prefix {
	lists := map[string][]netip.Prefix{}
	for start, keyed := range keyedLists(&f) {
		for key, members := range *keyed {
			lists[start+key] = members
		}
	}
	if f.PodsListed {
		lists[podAddressList] = f.PodAddresses
	}
	if f.LoadBalancersKnown {
		lists[ingressList], lists[externalIPList] = f.LoadBalancers, nil
	}
	return lists
}

// neededLists names the lists without which a policy cannot be enforced.
func (n *Needs) neededLists() (names []string) {
	for _, zone := range policy.WellKnownZones[1:] {
		names = append(names, zoneList+zone)
	}
	for _, text := range n.FromNodes {
		names = append(names, fromNodesList+text)
	}
	for _, selector := range n.FromPods {
		names = append(names, fromPodsList+selector.String(), podHostsList+selector.String())
	}
	return names
}

// deriveFacts reconciles the census with what was known. It also reports whether
// the census answered everything by itself. The caller holds mu.
func (c *Cluster) deriveFacts() (facts policy.Facts, complete bool) {
	facts, c.ambiguous = c.facts, nil
	if !c.needs.OwnNodeOnly {
		facts, complete = c.settleLists()
	}
	facts.Labels, facts.LabelsKnown = nil, false
	if self := c.view.record(ownNode, c.options.NodeName); self != nil {
		facts.Labels, facts.LabelsKnown = self.labels.asMap(), true
	} else if !c.view.complete(ownNode) {
		facts.Labels, facts.LabelsKnown = c.facts.Labels, c.facts.LabelsKnown
	}
	return facts, complete && c.view.complete(ownNode) && !c.view.awaits(services)
}

func (c *Cluster) settleLists() (facts policy.Facts, complete bool) {
	settled := map[string][]netip.Prefix{}
	complete = true
	for _, name := range c.needs.neededLists() {
		c.settle(settled, name)
		complete = complete && c.census.lists[name].Complete
	}
	if _, counted := c.census.lists[podAddressList]; counted {
		c.settle(settled, podAddressList)
	} else {
		delete(c.held, podAddressList)
	}
	if addresses, known := settled[podAddressList]; known {
		facts.PodAddresses, facts.PodsListed = addresses, true
	}
	if c.needs.LoadBalancers {
		c.settle(settled, ingressList)
		c.settle(settled, externalIPList)
		if facts.LoadBalancers, facts.LoadBalancersKnown, c.ambiguous = c.needs.loadBalancersIn(settled); !facts.LoadBalancersKnown {
			facts.LoadBalancers, facts.LoadBalancersKnown = c.facts.LoadBalancers, c.facts.LoadBalancersKnown
		}
	}
	for start, keyed := range keyedLists(&facts) {
		*keyed = map[string][]netip.Prefix{}
		for name, members := range settled {
			if key, found := strings.CutPrefix(name, start); found {
				(*keyed)[key] = members
			}
		}
	}
	facts.Unmatched = slices.DeleteFunc(slices.Clone(c.census.unmatched), func(text string) bool {
		return !slices.Contains(c.needs.FromNodes, text) && !slices.Contains(c.needs.OnNodes, text)
	})
	// Until now a saved list was kept even if it was not needed, for a policy that had yet to be read.
	if complete {
		c.held = settled
	} else {
		maps.Copy(c.held, settled)
	}
	return facts, complete
}

// settle decides one list. Unless it is complete, what is seen only adds to
// what was known; with nothing known, it stays unknown.
func (c *Cluster) settle(settled map[string][]netip.Prefix, name string) {
	seen := c.census.lists[name]
	held, known := c.held[name]
	if !seen.Complete && !known {
		return
	}
	parts := make([][]netip.Prefix, 0, len(seen.Groups)+1)
	for _, g := range seen.Groups {
		parts = append(parts, g.Members)
	}
	if !seen.Complete {
		parts = append(parts, held)
	}
	if settled[name] = sorted(parts...); known && slices.Equal(settled[name], held) && held != nil {
		settled[name] = held // one copy serves every version of the facts
	}
}

// sorted never returns nil, so that a list that is known to be empty is saved as such.
func sorted(parts ...[]netip.Prefix) []netip.Prefix {
	members := slices.Concat(parts...)
	mergeSort(members, make([]netip.Prefix, len(members)/2))
	return append([]netip.Prefix{}, slices.Compact(members)...)
}

// mergeSort gains from the order that each shard has already, which slices.SortFunc does not.
func mergeSort(members, spare []netip.Prefix) {
	if slices.IsSortedFunc(members, publication.Compare) {
		return
	}
	left, right := members[:len(members)/2], members[len(members)/2:]
	mergeSort(left, spare)
	mergeSort(right, spare)
	left = append(spare[:0], left...)
	for i := 0; len(left) > 0; i++ {
		if len(right) > 0 && publication.Compare(right[0], left[0]) < 0 {
			members[i], right = right[0], right[1:]
		} else {
			members[i], left = left[0], left[1:]
		}
	}
}
