package kube

import (
	"cmp"
	"net/netip"
	"path"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// maxServiceAddresses bounds each list of the Services' addresses. Any tenant can add to them, and a shard
// that outgrew its ConfigMap would keep new nodes out.
const maxServiceAddresses = 16384

// countLoadBalancers lists the external addresses of Services, without those that are some Service's ClusterIP.
func (v *view) countLoadBalancers(found *census) {
	if v.forbids(services) {
		found.notef(NoteLoadBalancers, "Services may not be listed, so the addresses of new ones are not guarded; grant list and watch on services")
	}
	if v[services] == nil || v.forbids(services) {
		return
	}
	// A partial list would lack ClusterIPs, and an API before 1.33 does not give their range.
	if !v.complete(services) {
		found.lists[ingressList] = list{}
		return
	}
	var b addrset.Builder
	var ingress, claimed []group
	for r := range v.records(services) {
		for _, clusterIP := range r.ranges {
			b.AddPrefix(clusterIP)
		}
		ingress, claimed = append(ingress, group{Owner: r.name, Members: r.addresses}), append(claimed, group{Owner: r.name, Members: r.claimed})
	}
	clusterIPs := b.Set()
	found.lists[ingressList] = found.bounded(ingress, clusterIPs)
	found.lists[externalIPList] = found.bounded(claimed, clusterIPs)
}

// bounded takes the namespaces with the fewest addresses first, so that one that floods the list crowds out only itself.
func (s *census) bounded(ofServices []group, except addrset.Set) list {
	inNamespace := map[string]int{}
	ofServices = slices.DeleteFunc(ofServices, func(g group) bool { return len(g.Members) == 0 })
	for _, g := range ofServices {
		inNamespace[path.Dir(g.Owner)] += len(g.Members)
	}
	slices.SortFunc(ofServices, func(a, b group) int {
		return cmp.Or(inNamespace[path.Dir(a.Owner)]-inNamespace[path.Dir(b.Owner)], cmp.Compare(a.Owner, b.Owner))
	})
	total := 0
	for i, g := range ofServices {
		if total += len(g.Members); total > maxServiceAddresses {
			s.notef(NoteLoadBalancers, "Services have more than the limit of %d addresses, so those of %s and %d more are not guarded; list their ranges under `addresses`",
				maxServiceAddresses, g.Owner, len(ofServices)-i-1)
			return list{Groups: ofServices[:i], Complete: true}
		}
		ofServices[i].Members = slices.DeleteFunc(slices.Clone(g.Members), func(p netip.Prefix) bool { return except.Contains(p.Addr()) })
	}
	return list{Groups: ofServices, Complete: true}
}

// loadBalancersIn returns the Services' addresses that count as this node's. It leaves out those of the cluster's
// own machines, pods and Services: a node would drop what it forwards to them. So it has to know who those are.
func (n *Needs) loadBalancersIn(lists map[string][]netip.Prefix) (addresses []netip.Prefix, known bool, ambiguous []string) {
	taken := n.Pods.Union(n.Services)
	for _, name := range policy.WellKnownZones[1:] {
		members, listed := lists[zoneList+name]
		if !listed {
			return nil, false, nil
		}
		taken = taken.Union(addrset.Of(members...))
	}
	strays, podsListed := lists[podAddressList]
	taken = taken.Union(addrset.Of(strays...))
	ingress, known := lists[ingressList]
	if !known || !podsListed && len(lists[podRangeList]) == 0 && !n.ListsPods && !n.ListsCluster {
		return nil, false, nil
	}
	for _, address := range sorted(ingress, lists[externalIPList]) {
		switch ip := address.Addr(); {
		case !ip.IsGlobalUnicast() || taken.Contains(ip):
		// A load balancer's pool often lies in the machines' subnet. A tenant's word for that is not enough.
		case n.Machines.Contains(ip) && !holds(ingress, ip) && !n.Addresses.Contains(ip):
			ambiguous = append(ambiguous, ip.String())
		default:
			addresses = append(addresses, address)
		}
	}
	return addresses, true, ambiguous
}

func ambiguityNotes(addresses []string) []Note {
	if len(addresses) == 0 {
		return nil
	}
	return []Note{notef(NoteLoadBalancers, "not guarded, since the policy lists them as machines of the cluster: the externalIPs %s; "+
		"list those that are no machine's under `addresses`", firstFew(addresses))}
}
