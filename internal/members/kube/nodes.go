package kube

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Node is what a roll-out needs to know of one.
type Node struct {
	Labels              labels.Labels
	Ready, ControlPlane bool
	// Kubelet is where the API server dials it. It is not valid if the Node has no address.
	Kubelet netip.AddrPort
}

// Nodes is for a Cluster that is Publishing. It returns them by name, or nil while they are not all known.
func (c *Cluster) Nodes() map[string]*Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.view.complete(nodes) {
		return nil
	}
	all := make(map[string]*Node, len(c.view[nodes].records))
	for r := range c.view.records(nodes) {
		all[r.name] = &Node{Labels: r.labels, ControlPlane: r.controlPlane, Ready: r.kubelet.ready, Kubelet: r.kubelet.AddrPort}
	}
	return all
}

type kubelet struct {
	netip.AddrPort
	ready bool
}

// kubeletOf takes only an address that is among the admitted ones.
func kubeletOf(node *corev1.Node, admitted []netip.Prefix) (k kubelet) {
	const usualPort = 10250
	k.ready = slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
	port := cmp.Or(uint16(node.Status.DaemonEndpoints.KubeletEndpoint.Port), usualPort)
	for _, preferred := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range node.Status.Addresses {
			if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == preferred && holds(admitted, ip) {
				k.AddrPort = netip.AddrPortFrom(ip, port)
				return k
			}
		}
	}
	return k
}
