package plugin

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"portguard/internal/addrset"
)

const (
	// podsFresh is how long a list of the pods is used.
	podsFresh = time.Minute
	// clockSkew allows for a packet and a pod's start that were timed on different nodes.
	clockSkew = 5 * time.Second
)

// directory names addresses as Nodes and pods. It lists the pods only once an address could be a pod's.
type directory struct {
	app       *app
	cluster   *cluster
	nodes     map[netip.Addr]string
	podRanges map[netip.Prefix]string

	pods     map[netip.Addr]podName
	podsRead time.Time
	warned   bool
}

type podName struct {
	name    string
	created time.Time
}

func (a *app) newDirectory(c *cluster) *directory {
	d := &directory{app: a, cluster: c, nodes: map[netip.Addr]string{}, podRanges: map[netip.Prefix]string{}}
	for _, n := range c.nodes {
		for _, address := range n.addresses {
			if addr, err := netip.ParseAddr(address.Address); err == nil {
				d.nodes[addr] = max(d.nodes[addr], "node/"+n.name)
			}
		}
		for _, text := range n.podRanges {
			if prefix, err := netip.ParsePrefix(text); err == nil {
				d.podRanges[prefix.Masked()] = "in the pod range of node/" + n.name
			}
		}
	}
	return d
}

// name says who had the address at that time, or returns "". A pod that was made later only inherited it.
func (d *directory) name(ctx context.Context, addr netip.Addr, at time.Time) string {
	if name := d.nodes[addr]; name != "" {
		return name
	}
	inRange := ""
	for bits := range addr.BitLen() + 1 {
		if name := d.podRanges[netip.PrefixFrom(addr, bits).Masked()]; name != "" {
			inRange = name
		}
	}
	if inRange == "" && addr.Is4() && addrset.IsPublic(addr) {
		return ""
	}
	if time.Since(d.podsRead) > podsFresh {
		d.readPods(ctx)
	}
	if pod, found := d.pods[addr]; found && pod.created.Before(at.Add(clockSkew)) {
		return pod.name
	}
	return inRange
}

func (d *directory) readPods(ctx context.Context) {
	d.pods = map[netip.Addr]podName{}
	live := metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed"}
	err := each(ctx, d.cluster, "pods", "", live, func(pod *corev1.Pod) {
		for _, addr := range addressesOf(pod) {
			if !pod.Spec.HostNetwork && !pod.CreationTimestamp.Time.Before(d.pods[addr].created) {
				d.pods[addr] = podName{fmt.Sprintf("pod/%s/%s", pod.Namespace, pod.Name), pod.CreationTimestamp.Time}
			}
		}
	})
	if d.podsRead = time.Now(); err != nil && !d.warned && ctx.Err() == nil {
		d.warned = true
		d.app.stderr.Warnf("sources are not named as pods: %v", err)
	}
}

func addressesOf(pod *corev1.Pod) (addresses []netip.Addr) {
	for _, ip := range pod.Status.PodIPs {
		if addr, err := netip.ParseAddr(ip.IP); err == nil {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

// internalAddresses returns those from which a node sends to the others.
func (n *node) internalAddresses() (addresses []netip.Addr) {
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range n.addresses {
			if addr, err := netip.ParseAddr(address.Address); err == nil && address.Type == kind {
				addresses = append(addresses, addr)
			}
		}
		if addresses != nil {
			break
		}
	}
	return addresses
}

// addressLike returns the node's address of the same IP version, or the zero address.
func (n *node) addressLike(other netip.Addr) netip.Addr {
	for _, addr := range n.internalAddresses() {
		if addr.Is4() == other.Is4() {
			return addr
		}
	}
	return netip.Addr{}
}
