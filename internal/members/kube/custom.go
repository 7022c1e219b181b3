package kube

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// custom is a custom resource, of which only the fields in Spec are decoded.
type custom[Spec any] struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec `json:"spec"`
}

type customList[Spec any] struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []custom[Spec] `json:"items"`
}

// DeepCopyObject may share: nothing changes a decoded object.
func (c *custom[Spec]) DeepCopyObject() runtime.Object     { return new(*c) }
func (l *customList[Spec]) DeepCopyObject() runtime.Object { return new(*l) }

// calicoPool is the spec of Calico's IPPool.
type calicoPool struct {
	CIDR        string   `json:"cidr"`
	AllowedUses []string `json:"allowedUses"`
	Disabled    bool     `json:"disabled"`
	NATOutgoing bool     `json:"natOutgoing"`
	IPIPMode    string   `json:"ipipMode"`
	VXLANMode   string   `json:"vxlanMode"`
}

// calicoV3Pool is the same under the API group that newer installations use. A scheme needs a type for each.
type calicoV3Pool struct{ calicoPool }

func (p *calicoPool) isForPods() bool {
	return len(p.AllowedUses) == 0 || slices.Contains(p.AllowedUses, "Workload")
}

// isBare is true of a disabled pool with no NAT and no tunnel. That is how Calico is told of an outside
// network, and also how a routed pool looks while its pods are being moved to another.
func (p *calicoPool) isBare() bool {
	tunnels := func(mode string) bool { return mode != "" && mode != "Never" }
	return p.Disabled && !p.NATOutgoing && !tunnels(p.IPIPMode) && !tunnels(p.VXLANMode)
}

// ciliumNode is the spec of Cilium's CiliumNode.
type ciliumNode struct {
	Addresses []struct {
		Type string `json:"type"`
		IP   string `json:"ip"`
	} `json:"addresses"`
	IPAM struct {
		PodCIDRs []string `json:"podCIDRs"`
		// Pool and IPv6Pool are keyed by the addresses that the cloud has given the node for its pods.
		Pool     map[string]struct{} `json:"pool"`
		IPv6Pool map[string]struct{} `json:"ipv6-pool"`
		Pools    struct {
			Allocated []struct {
				CIDRs []string `json:"cidrs"`
			} `json:"allocated"`
		} `json:"pools"`
	} `json:"ipam"`
}
