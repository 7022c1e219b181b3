package policy

import "net/netip"

// Facts is what Kubernetes says about the cluster, and what the feeds gave. The zero value knows nothing.
// It is saved as JSON, so that members are known while the API is down.
type Facts struct {
	// Zones holds the API's members of nodes, control-plane, pods and services, each sorted.
	// A missing key means not known yet; an empty list means known to be empty.
	Zones map[string][]netip.Prefix `json:"zones,omitempty"`
	// FromNodes holds the addresses of the Nodes that match each selector, keyed by its text.
	// A missing key means not known yet.
	FromNodes map[string][]netip.Prefix `json:"fromNodes,omitempty"`
	// FromPods holds the addresses of the pods that match each PodSelector, and PodHosts those of the Nodes
	// that run them, host-network pods included. Both are keyed by its text. A missing key means not known yet.
	FromPods map[string][]netip.Prefix `json:"fromPods,omitempty"`
	PodHosts map[string][]netip.Prefix `json:"podHosts,omitempty"`
	// PodAddresses holds the pods that lie outside the ranges in Zones, sorted. They are members of pods too.
	PodAddresses []netip.Prefix `json:"podAddresses,omitempty"`
	// PodsListed is set if every pod of the cluster was looked at, so that pods is known even with no range.
	PodsListed bool `json:"podsListed,omitempty"`
	// LoadBalancers holds the external addresses of Services, sorted, if the policy asks for them and LoadBalancersKnown.
	LoadBalancers      []netip.Prefix `json:"loadBalancers,omitempty"`
	LoadBalancersKnown bool           `json:"loadBalancersKnown,omitempty"`
	// Unmatched holds the texts of the fromNodes and onNodes selectors that are known to match no Node, sorted.
	Unmatched []string `json:"unmatched,omitempty"`
	// Feeds holds the last good copy of each feed, by its key. The state directory stores them apart.
	Feeds map[string]*FeedCopy `json:"-"`
	// Labels holds this node's labels, if LabelsKnown.
	Labels      map[string]string `json:"labels,omitempty"`
	LabelsKnown bool              `json:"labelsKnown,omitempty"`
}

// The well-known zones.
const (
	ZoneCluster      = "cluster"
	ZoneNodes        = "nodes"
	ZoneControlPlane = "control-plane"
	ZonePods         = "pods"
	ZoneServices     = "services"
)

// The built-in zones. A file may replace those of the load balancers.
const (
	ZoneAny               = "any"
	ZoneGCPHealthChecks   = "gcp-health-checks"
	ZoneAzureHealthChecks = "azure-health-checks"
)

// WellKnownZones are those that profiles use and Kubernetes fills. The first contains the others.
var WellKnownZones = []string{ZoneCluster, ZoneNodes, ZoneControlPlane, ZonePods, ZoneServices}
