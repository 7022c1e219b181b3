package advise

import (
	"fmt"
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
)

// podLinks holds the starts of the names of the bridges and tunnels that carry pods' and containers' traffic.
var podLinks = []string{
	"cni", "cbr", "flannel", "cilium_", "cali", "vxlan.calico", "vxlan-v6.calico", "wireguard.cali", "tunl", "tun-",
	"weave", "kube-bridge", "ovn-k8s-mp", "antrea-gw", "docker", "podman",
}

// network is a network and how the host knows of it.
type network struct {
	prefix netip.Prefix
	reason string
}

func (d *Draft) proposeZones(h *host.Snapshot, routes []host.Route) {
	var nodes, pods, routed []network
	for _, link := range h.Interfaces {
		if link.Loopback || link.Name == host.ServiceLink {
			continue
		}
		for _, prefix := range link.Addresses {
			addr, name := prefix.Addr(), asciiQuote(link.Name)
			switch {
			case !addr.IsGlobalUnicast():
			case carriesPods(&link):
				pods = append(pods, network{prefix.Masked(), "the subnet of " + name})
			case addrset.IsPublic(addr): // At a hosting company, the neighbours are strangers.
				nodes = append(nodes, network{netip.PrefixFrom(addr, addr.BitLen()),
					"this host alone: the subnet of " + name + " is public, so add each other node"})
			case prefix.IsSingleIP():
				nodes = append(nodes, network{prefix, "this host alone: " + name + " shows no subnet, so add the other nodes"})
			default:
				nodes = append(nodes, network{prefix.Masked(), "the subnet of " + name})
			}
		}
	}
	for _, route := range routes {
		link := h.Interface(route.Interface)
		switch {
		case !addrset.Of(route.To).Without(addrset.PrivateRanges).IsEmpty():
		case route.Blackhole:
			routed = append(routed, network{route.To, "a blackhole route"})
		case link != nil && carriesPods(link):
			pods = append(pods, network{route.To, "routed through " + asciiQuote(link.Name)})
		case link != nil:
			routed = append(routed, network{route.To, "through " + asciiQuote(link.Name)})
		}
	}
	var taken addrset.Set
	d.Nodes, taken = itemsOf(nodes, taken)
	d.Pods, taken = itemsOf(summarize(pods), taken)
	d.Routed, _ = itemsOf(routed, taken)
}

func carriesPods(link *host.Interface) bool {
	const dockerNetwork = len("br-0123456789ab")
	return link.PerPod || startsWithAny(link.Name, podLinks) ||
		len(link.Name) == dockerNetwork && startsWithAny(link.Name, []string{"br-"})
}

// itemsOf sorts the networks, and leaves out those that lie in another one or in taken.
func itemsOf(networks []network, taken addrset.Set) ([]Item, addrset.Set) {
	slices.SortStableFunc(networks, func(a, b network) int { return a.prefix.Compare(b.prefix) })
	items := []Item{}
	var kept []netip.Prefix
	for _, n := range networks {
		nested := len(kept) > 0 && kept[len(kept)-1].Contains(n.prefix.Addr())
		if !nested && !addrset.Of(n.prefix).Without(taken).IsEmpty() {
			kept = append(kept, n.prefix)
			items = append(items, Item{n.prefix.String(), n.reason})
		}
	}
	return items, taken.Union(addrset.Of(kept...))
}

// summarize replaces the many networks of one private range, such as a route to each node's pods, with one.
func summarize(networks []network) []network {
	const many = 8
	for private := range addrset.PrivateRanges.Prefixes() {
		inRange := func(n network) bool { return private.Contains(n.prefix.Addr()) }
		var cover netip.Prefix
		count := 0
		for _, n := range networks {
			if inRange(n) {
				cover = covering(cover, n.prefix)
				count++
			}
		}
		if count > many {
			reason := fmt.Sprintf("the smallest range around %d pod subnets and routes, and wider than they are", count)
			networks = append(slices.DeleteFunc(networks, inRange), network{cover, reason})
		}
	}
	return networks
}

func covering(a, b netip.Prefix) netip.Prefix {
	for a.IsValid() && (b.Bits() > a.Bits() || !b.Contains(a.Addr())) {
		b = netip.PrefixFrom(b.Addr(), b.Bits()-1).Masked()
	}
	return b
}
