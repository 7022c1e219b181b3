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
// plugins ignore it. So the ranges are complete only once they have been held against real pods.
func (c *Cluster) countPods(found *census) {
	v := &c.view
	ranges := c.podRanges()
	ranges.Complete = v.complete(nodes, calicoPools, ciliumNodes) && (v[calicoV3Pools] == nil || v.complete(calicoV3Pools))
	var strays []stray
	if ranges.Complete {
		strays = v.podsOutside(setOf(ranges))
	}
	switch {
	case v.complete(allPods):
		found.lists[podAddressList] = list{Groups: c.cover(strays), Complete: ranges.Complete}
	case v.awaits(podKinds...) || c.options.Publishing:
		ranges.Complete = false
		found.lists[podAddressList] = list{}
	case ranges.Complete:
		ranges.Complete = c.checkRanges(found, !setOf(ranges).IsEmpty(), strays)
	default:
		found.lists[podAddressList] = list{}
	}
	// With no range found the zone is empty, which makes a policy wait. A list that is in doubt must not end that wait.
	if !ranges.Complete && len(c.held[podRangeList]) == 0 && !c.options.Publishing {
		ranges.Groups = nil
	}
	found.lists[podRangeList] = ranges

	switch {
	case !v.forbids(namespaces) && !v.forbids(podKinds...):
	case v[allPods] != nil:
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

// hasPods reports whether a pod is seen in the pool. Where not all pods are seen, a pool that had them is taken to keep them.
func (c *Cluster) hasPods(pool netip.Prefix) bool {
	for pod := range c.view.records(podKinds...) {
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

func (v *view) podsOutside(ranges addrset.Set) (strays []stray) {
	for pod := range v.records(podKinds...) {
		for _, address := range pod.addresses {
			if !ranges.Contains(address.Addr()) {
				strays = append(strays, stray{pod, address})
			}
		}
	}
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

// checkRanges is for a daemon that sees only some pods, and so cannot make up for ranges that leave pods out.
// It reports whether the ranges may stand for the zone.
func (c *Cluster) checkRanges(found *census, hasRanges bool, strays []stray) (sound bool) {
	n := &c.needs
	clusterStandsIn := !hasRanges && !n.ListsPods
	strays = slices.DeleteFunc(strays, func(s stray) bool {
		ip := s.address.Addr()
		// A sampled pod may have gone with its Node since.
		return n.Pods.Contains(ip) || n.NotPods.Contains(ip) || clusterStandsIn && n.Cluster.Contains(ip) || c.view.record(nodes, s.pod.node) == nil
	})
	fileHasPods := n.ListsPods || n.ListsCluster
	if len(strays) > 0 || !hasRanges && !fileHasPods {
		// Nothing replaces the addresses from a time when all pods were followed, so they stay.
		found.lists[podAddressList] = list{}
	}
	if len(strays) == 0 {
		return true
	}
	found.notes = append(found.notes, strayNote(strays))
	if !hasRanges {
		return true
	}
	// Once the zone is enforced it is too late to wait: that would stop new nodes' ranges from coming in.
	held, known := c.held[podRangeList]
	enforced := len(held) > 0 || known && fileHasPods
	for _, s := range strays {
		if enforced && c.view.record(localPods, s.pod.name) != nil {
			found.localStrays = append(found.localStrays, s.address)
		}
	}
	return enforced || !slices.ContainsFunc(strays, func(s stray) bool { return !n.Cluster.Contains(s.address.Addr()) })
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
	return notef(NotePodsOutside, "outside the ranges of the zone pods: %s; add the network plugin's whole range to the policy file, "+
		"or run the controller, or for these pods alone set zones: {pods: [%s]}", firstFew(slices.Compact(pods)), strings.Join(slices.Compact(networks), ", "))
}
