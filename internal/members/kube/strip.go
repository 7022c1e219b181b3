package kube

import (
	"encoding/json"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"portguard/internal/members/kube/publication"
)

// addressAnnotations holds the Node annotations that name an address from which the node itself sends.
var addressAnnotations = []string{
	"alpha.kubernetes.io/provided-node-ip", // --node-ip, there before a cloud provider fills in the status

	"projectcalico.org/IPv4Address", "projectcalico.org/IPv6Address",
	"projectcalico.org/IPv4IPIPTunnelAddr",
	"projectcalico.org/IPv4VXLANTunnelAddr", "projectcalico.org/IPv6VXLANTunnelAddr",
	"projectcalico.org/IPv4WireguardInterfaceAddr", "projectcalico.org/IPv6WireguardInterfaceAddr",

	"network.cilium.io/ipv4-cilium-host", "network.cilium.io/ipv6-cilium-host",
	"io.cilium.network.ipv4-cilium-host", "io.cilium.network.ipv6-cilium-host",

	"flannel.alpha.coreos.com/public-ip", "flannel.alpha.coreos.com/public-ipv6",

	"node.antrea.io/transport-addresses",
	"ovn.kubernetes.io/ip_address", // Kube-OVN's ovn0
}

const (
	flannelBackend = "flannel.alpha.coreos.com/backend-type"
	ovnSubnets     = "k8s.ovn.org/node-subnets"
)

// strip reduces an object to its record.
func strip(object metav1.Object) *record {
	r := &record{name: keyOf(object)}
	switch object := object.(type) {
	case *corev1.Node:
		r.readNode(object)
	case *corev1.Pod:
		r.readPod(object)
	case *corev1.Service:
		r.readService(object)
	case *discoveryv1.EndpointSlice:
		for _, endpoint := range object.Endpoints {
			for _, address := range endpoint.Addresses {
				r.addAddresses(address)
			}
		}
	case *networkingv1.ServiceCIDR:
		r.addRanges(clusterWide, object.Spec.CIDRs...)
	case *custom[calicoPool]:
		r.readCalicoPool(&object.Spec)
	case *custom[calicoV3Pool]:
		r.readCalicoPool(&object.Spec.calicoPool)
	case *custom[ciliumNode]:
		r.readCiliumNode(&object.Spec)
	case *corev1.Namespace:
		r.labels = newLabelSet(object.Labels)
	case *corev1.ConfigMap:
		r.part = publication.Read(object.Labels[publication.Label], object.Name, object.BinaryData[publication.Key])
	}
	return r
}

func keyOf(object metav1.Object) string {
	if object.GetNamespace() == "" {
		return object.GetName()
	}
	return object.GetNamespace() + "/" + object.GetName()
}

func (r *record) readNode(node *corev1.Node) {
	r.labels = newLabelSet(node.Labels)
	r.controlPlane = r.labels.Has("node-role.kubernetes.io/control-plane") || r.labels.Has("node-role.kubernetes.io/master")
	for _, address := range node.Status.Addresses {
		if address.Type == corev1.NodeInternalIP || address.Type == corev1.NodeExternalIP {
			r.addAddresses(address.Address)
		}
	}
	r.kubelet = kubeletOf(node, r.addresses)
	for _, key := range addressAnnotations {
		r.addAddresses(node.Annotations[key])
	}
	r.addRanges(perNode, node.Spec.PodCIDRs...)
	if node.Annotations[flannelBackend] != "" { // its tunnel device takes the first address of the pod range
		for _, podRange := range r.ranges {
			r.addAddresses(podRange.Addr().String())
		}
	}
	if subnets := node.Annotations[ovnSubnets]; subnets != "" {
		r.readOVNSubnets(subnets)
	}
}

// readOVNSubnets takes the default network's ranges, which are one text or a list. The other networks are their tenants' own.
func (r *record) readOVNSubnets(annotation string) {
	var list struct{ Default []string }
	if json.Unmarshal([]byte(annotation), &list) != nil {
		var one struct{ Default string }
		if json.Unmarshal([]byte(annotation), &one) != nil {
			r.refuse(annotation, "not OVN's subnets")
			return
		}
		list.Default = []string{one.Default}
	}
	r.addRanges(perNode, list.Default...)
}

func (r *record) readPod(pod *corev1.Pod) {
	if pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return
	}
	r.labels, r.node = newLabelSet(pod.Labels), pod.Spec.NodeName
	if pod.Spec.HostNetwork {
		return
	}
	for _, ip := range pod.Status.PodIPs {
		r.addAddresses(ip.IP)
	}
	if len(r.addresses) == 0 { // it can send nothing yet
		r.node = ""
	}
}

func (r *record) readService(service *corev1.Service) {
	for _, ip := range service.Spec.ClusterIPs {
		if ip != corev1.ClusterIPNone {
			r.admitAddress(&r.ranges, ip)
		}
	}
	for _, ip := range service.Spec.ExternalIPs {
		r.admitAddress(&r.claimed, ip)
	}
	for _, ingress := range service.Status.LoadBalancer.Ingress {
		// A proxy's address is another machine's, and no node takes it in.
		if ingress.IPMode == nil || *ingress.IPMode != corev1.LoadBalancerIPModeProxy {
			r.addAddresses(ingress.IP)
		}
	}
}

func (r *record) readCalicoPool(pool *calicoPool) {
	if !pool.isForPods() {
		return
	}
	r.addRanges(clusterWide, pool.CIDR)
	if r.doubtful = pool.isBare(); r.doubtful {
		r.refused = nil // an outside network may be as wide as it likes
	}
}

func (r *record) readCiliumNode(node *ciliumNode) {
	for _, address := range node.Addresses {
		if slices.Contains([]string{"InternalIP", "ExternalIP", "CiliumInternalIP"}, address.Type) {
			r.addAddresses(address.IP)
		}
	}
	r.addRanges(perNode, node.IPAM.PodCIDRs...)
	for _, pool := range node.IPAM.Pools.Allocated {
		r.addRanges(perNode, pool.CIDRs...)
	}
	// In the ENI and Azure modes. The subnet that these come from has other machines in it too.
	for _, pool := range []map[string]struct{}{node.IPAM.Pool, node.IPAM.IPv6Pool} {
		for _, address := range slices.Sorted(maps.Keys(pool)) {
			r.admitAddress(&r.ranges, address)
		}
	}
}
