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

// holdsPods is false for a pool of load-balancer addresses, and for a bare disabled pool, which is how
// Calico is told of an outside network that needs no NAT. A disabled pool with NAT or a tunnel is
// being migrated from, and still has pods.
func (p *calicoPool) holdsPods() bool {
	if len(p.AllowedUses) > 0 && !slices.Contains(p.AllowedUses, "Workload") {
		return false
	}
	tunnels := func(mode string) bool { return mode != "" && mode != "Never" }
	return !p.Disabled || p.NATOutgoing || tunnels(p.IPIPMode) || tunnels(p.VXLANMode)
}

// ciliumNode is the spec of Cilium's CiliumNode.
type ciliumNode struct {
	Addresses []struct {
		Type string `json:"type"`
		IP   string `json:"ip"`
	} `json:"addresses"`
	IPAM struct {
		PodCIDRs []string `json:"podCIDRs"`
		Pools    struct {
			Allocated []struct {
				CIDRs []string `json:"cidrs"`
			} `json:"allocated"`
		} `json:"pools"`
	} `json:"ipam"`
}
