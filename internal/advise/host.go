package advise

import (
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/inventory"
)

// Host is a machine and what listens on it.
type Host struct {
	*host.Snapshot
	Listeners []inventory.Listener
	// Gateways names the interfaces by which the Internet is reached.
	Gateways []string
	// SSHPorts holds the ports on which someone is logged in. Only a draft needs them.
	SSHPorts []uint16
}

// farAway holds addresses that no site uses, so that only a default route leads to them. Nothing is sent.
var farAway = []netip.Addr{netip.MustParseAddr("192.88.99.1"), netip.MustParseAddr("3fff::1")}

// ReadHost looks at the calling thread's network namespace.
func ReadHost(snapshot *host.Snapshot) (*Host, inventory.Notes, error) {
	listeners, notes, err := inventory.Listeners(snapshot)
	h := &Host{Snapshot: snapshot, Listeners: listeners}
	for _, addr := range farAway {
		if link := snapshot.Towards(addr, netip.Addr{}); link != nil {
			h.Gateways = append(h.Gateways, link.Name)
		}
	}
	return h, notes, err
}

// links returns the interfaces on which IP receives packets from other machines or from containers.
func (h *Host) links() (links []*host.Interface) {
	for i := range h.Interfaces {
		if link := &h.Interfaces[i]; !link.Loopback && link.Name != host.ServiceLink && h.Receiver(link) == link {
			links = append(links, link)
		}
	}
	return links
}

// facesOutward reports whether outsiders may arrive on the link. With no default route, there is no telling.
func (h *Host) facesOutward(link *host.Interface) bool {
	return slices.Contains(h.Gateways, link.Name) || !carriesPods(link) && (len(h.Gateways) == 0 || isPublic(link))
}

func isPublic(link *host.Interface) bool {
	return slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return addrset.IsPublic(p.Addr()) })
}

// linkOf returns the interface that has the address, or nil.
func (h *Host) linkOf(addr netip.Addr) *host.Interface {
	for _, link := range h.links() {
		if slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return p.Addr() == addr }) {
			return link
		}
	}
	return nil
}

// podLinks holds the starts of the names of the bridges and tunnels that carry pods', containers' and guests' traffic.
var podLinks = []string{
	"cni", "cbr", "flannel", "cilium_", "cali", "vxlan.calico", "vxlan-v6.calico", "wireguard.cali", "tunl", "tun-",
	"weave", "kube-bridge", "ovn-k8s-mp", "antrea-gw", "docker", "podman", "virbr", "lxcbr", "lxdbr", "incusbr",
}

func carriesPods(link *host.Interface) bool {
	return link.PerPod || startsWithAny(link.Name, podLinks) || isDockerNetwork(link.Name)
}

func isDockerNetwork(name string) bool {
	return len(name) == len("br-0123456789ab") && startsWithAny(name, []string{"br-"})
}
