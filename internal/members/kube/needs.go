package kube

import (
	"reflect"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

// Needs is what policies ask of the cluster, and what they say of it themselves.
type Needs struct {
	// OwnNodeOnly is set if no policy takes members from the API.
	OwnNodeOnly bool
	publication.Selectors

	// Pods holds what the files list under pods, and NotPods what they except there.
	Pods, NotPods addrset.Set
	// Cluster holds what they list under cluster, and Machines that together with nodes and control-plane.
	Cluster, Machines addrset.Set
	// Services holds what they list under services, and Addresses what they count as this node's.
	Services, Addresses addrset.Set
	// ListsPods and ListsCluster are set if a file says who is in that zone, even if it says "nobody".
	ListsPods, ListsCluster bool
}

// NeedsOf returns what the policies need together.
func NeedsOf(policies ...*policy.Policy) Needs {
	n := Needs{OwnNodeOnly: true}
	for _, p := range policies {
		if !p.Kubernetes || p.Mode == policy.Disabled {
			continue
		}
		own := publication.Selectors{FromNodes: p.NodeSelectors(), FromPods: p.PodSelectors(), LoadBalancers: p.LoadBalancers}
		for _, rule := range p.Rules {
			if rule.OnNodes != nil {
				own.OnNodes = append(own.OnNodes, rule.OnNodes.String())
			}
		}
		n.OwnNodeOnly, n.Selectors = false, n.Union(own)
		n.Addresses = n.Addresses.Union(p.Addresses)
		for name, zone := range p.Zones {
			switch name {
			case policy.ZonePods:
				n.Pods, n.NotPods, n.ListsPods = n.Pods.Union(zone.Members), n.NotPods.Union(zone.Except), n.ListsPods || zone.Listed
			case policy.ZoneServices:
				n.Services = n.Services.Union(zone.Members)
			case policy.ZoneCluster:
				n.Cluster, n.ListsCluster = n.Cluster.Union(zone.Members), n.ListsCluster || zone.Listed
				fallthrough
			case policy.ZoneNodes, policy.ZoneControlPlane:
				n.Machines = n.Machines.Union(zone.Members)
			}
		}
	}
	return n
}

func (n *Needs) equal(other *Needs) bool {
	return n.OwnNodeOnly == other.OwnNodeOnly && reflect.DeepEqual(n.Selectors, other.Selectors) &&
		n.Pods.Equal(other.Pods) && n.NotPods.Equal(other.NotPods) && n.Cluster.Equal(other.Cluster) &&
		n.Machines.Equal(other.Machines) && n.Services.Equal(other.Services) && n.Addresses.Equal(other.Addresses) &&
		n.ListsPods == other.ListsPods && n.ListsCluster == other.ListsCluster
}

// follows reports whether a kind is needed now. The caller holds mu.
func (c *Cluster) follows(k kind) bool {
	o, n := &c.options, &c.needs
	switch {
	case k == ownNode:
		return !o.Publishing
	case n.OwnNodeOnly:
		return false
	case k == publishedParts:
		return o.Publishing || o.Members == Published
	case o.Members == Published:
		return false
	}
	switch k {
	case calicoV3Pools:
		// Beside pools in the older group, this one only shows them again, through a pod that may be down.
		return c.view.complete(calicoPools) && len(c.view[calicoPools].records) == 0
	case services:
		return n.LoadBalancers
	case namespaces:
		return slices.ContainsFunc(n.FromPods, func(s policy.PodSelector) bool { return s.Namespaces != "" })
	default:
		return true
	}
}
