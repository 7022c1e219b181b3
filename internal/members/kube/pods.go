package kube

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/members/kube/publication"
)

// stray is an address of a pod that lies in no range of the API's.
type stray struct {
	pod     *record
	address netip.Prefix
}

// countPods makes up the zone pods. A published range is no proof that pods live in it: some network
// plugins ignore it. So the pods outside the ranges are members too, and the zone waits for their list.
func (c *Cluster) countPods(found *census) {
	v := &c.view
	ranges := c.podRanges()
	ranges.Complete = v.complete(nodes, calicoPools, ciliumNodes) && (v[calicoV3Pools] == nil || v.complete(calicoV3Pools))
	switch {
	case ranges.Complete && v.complete(allPods):
		strays := c.podsOutside(setOf(ranges), found)
		found.lists[podAddressList] = list{Groups: c.cover(strays), Complete: true}
		c.nameUnlistedPods(found, len(ranges.Groups) > 0, strays)
	case !ranges.Complete || v.awaits(allPods) || c.options.Publishing:
		ranges.Complete = false
		found.lists[podAddressList] = list{}
	case len(ranges.Groups) == 0 && !c.needs.ListsPods && !c.needs.ListsCluster:
		// Nothing replaces the addresses from a time when pods could be listed, so they stay.
		found.lists[podAddressList] = list{}
	}
	// With no range found the zone is empty, which makes a policy wait. A list that is in doubt must not end that wait.
	if !ranges.Complete && len(c.held[podRangeList]) == 0 && !c.options.Publishing {
		ranges.Groups = nil
	}
	found.lists[podRangeList] = ranges

	switch {
	case !v.forbids(allPods, namespaces):
	case c.options.Publishing || len(c.needs.FromPods) > 0:
		found.notef(NotePodsUnread, "pods or namespaces may not be listed, so the zones that need them are not followed; grant list and watch on both")
	case !c.needs.ListsPods:
		found.notef(NotePodsUnread, "pods may not be listed, so nothing shows that they are in the ranges that Kubernetes names; "+
			"run the controller, grant list and watch on pods, or list the pod network under `zones.pods`")
	}
}

func (c *Cluster) podRanges() (ranges list) {
	for r := range c.view.records(podRangeKinds...) {
		if len(r.ranges) > 0 && (!r.doubtful || c.hasPods(r.ranges[0])) {
			ranges.Groups = append(ranges.Groups, group{Owner: r.name, Members: r.ranges})
		}
	}
	return ranges
}

// hasPods reports whether a pod is seen in the pool. Where pods are not listed, a pool that had them is taken to keep them.
func (c *Cluster) hasPods(pool netip.Prefix) bool {
	for pod := range c.view.records(allPods) {
		if slices.ContainsFunc(pod.addresses, pool.Overlaps) {
			return true
		}
	}
	return !c.view.complete(allPods) && slices.Contains(c.held[podRangeList], pool)
}

func setOf(l list) addrset.Set {
	var b addrset.Builder
	for _, g := range l.Groups {
		for _, prefix := range g.Members {
			b.AddPrefix(prefix)
		}
	}
	return b.Set()
}

func (c *Cluster) podsOutside(ranges addrset.Set, found *census) (strays []stray) {
	var outside []*record
	for pod := range c.candidatePods(podAddressList, c.census.podRanges.Without(ranges).IsEmpty()) {
		before := len(strays)
		for _, address := range pod.addresses {
			if !ranges.Contains(address.Addr()) {
				strays = append(strays, stray{pod, address})
			}
		}
		if len(strays) > before {
			outside = append(outside, pod)
		}
	}
	found.pods[podAddressList], found.podRanges = outside, ranges
	return strays
}

// cover returns members that hold every stray. Where the file lists a range for one, that stands
// in for it, so that such pods come and go without a change on every node.
func (c *Cluster) cover(strays []stray) (groups []group) {
	var listed []netip.Prefix
	if len(strays) > 0 {
		listed = slices.Collect(c.needs.Pods.Prefixes())
	}
	used := map[netip.Prefix]bool{}
	for _, s := range strays {
		i, found := slices.BinarySearchFunc(listed, s.address.Addr(), func(p netip.Prefix, ip netip.Addr) int {
			if p.Contains(ip) {
				return 0
			}
			return p.Addr().Compare(ip)
		})
		switch {
		case !found || !publication.Admits(listed[i]):
			groups = append(groups, group{Owner: s.pod.node, Members: []netip.Prefix{s.address}})
		case !used[listed[i]]:
			used[listed[i]] = true
			groups = append(groups, group{Members: listed[i : i+1]})
		}
	}
	return groups
}

// nameUnlistedPods speaks where the file says who the pods are, and leaves out some of this node's.
func (c *Cluster) nameUnlistedPods(found *census, hasRanges bool, strays []stray) {
	n := &c.needs
	clusterStandsIn := n.ListsCluster && !hasRanges && !n.ListsPods
	if c.options.Publishing || !n.ListsPods && !clusterStandsIn {
		return
	}
	strays = slices.DeleteFunc(strays, func(s stray) bool {
		ip := s.address.Addr()
		return s.pod.node != c.options.NodeName || n.Pods.Contains(ip) || n.NotPods.Contains(ip) || clusterStandsIn && n.Cluster.Contains(ip)
	})
	if len(strays) > 0 {
		found.notes = append(found.notes, strayNote(strays))
	}
}

// strayNote names the pods, and the /24 and /64 networks that would hold them.
func strayNote(strays []stray) Note {
	var pods, networks []string
	for _, s := range strays {
		ip := s.address.Addr()
		pods = append(pods, fmt.Sprintf("%s (%s)", s.pod.name, ip))
		network := netip.PrefixFrom(ip, 24)
		if ip.Is6() {
			network = netip.PrefixFrom(ip, 64)
		}
		networks = append(networks, fmt.Sprintf("%q", network.Masked()))
	}
	slices.Sort(pods)
	slices.Sort(networks)
	return notef(NotePodsOutside, "outside the ranges of the zone pods: %s; such a pod is dropped until the API lists it, so add "+
		"the network plugin's whole range to the policy file, or for these pods alone set zones: {pods: [%s]}", firstFew(slices.Compact(pods)), strings.Join(slices.Compact(networks), ", "))
}
