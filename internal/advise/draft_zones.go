package advise

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// network is a network and how the host knows of it.
type network struct {
	prefix netip.Prefix
	reason string
}

func (d *Draft) proposeZones(h *Host, routes []host.Route) {
	var nodes, own, shared, pods, routed []network
	var nodeLinks, podLinks []string
	for _, link := range h.links() {
		if carriesPods(link) {
			podLinks = union(podLinks, []string{h.patternFor(link)})
		}
		for _, prefix := range link.Addresses {
			addr, name := prefix.Addr(), asciiQuote(link.Name)
			_, besidePublic := publicAddress(*link, addrset.Of(prefix.Masked()))
			switch {
			case !addr.IsGlobalUnicast():
			case carriesPods(link):
				pods = append(pods, network{prefix.Masked(), "the subnet of " + name})
			case addrset.IsPublic(addr): // At a hosting company, the neighbours are strangers.
				own = append(own, network{netip.PrefixFrom(addr, addr.BitLen()),
					"this host alone: the subnet of " + name + " is public, so add each other node"})
			case besidePublic:
				shared = append(shared, network{prefix.Masked(), "on the public interface " + name + ", where it can be forged"})
			case prefix.IsSingleIP():
				nodes, nodeLinks = append(nodes, network{prefix, "this host alone: " + name + " shows no subnet, so add the other machines"}), union(nodeLinks, []string{link.Name})
			default:
				nodes, nodeLinks = append(nodes, network{prefix.Masked(), "the subnet of " + name}), union(nodeLinks, []string{link.Name})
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
	pods = summarize(pods)

	d.NodesZone, d.PodsZone = DraftZone{zoneLAN, []string{}}, DraftZone{zoneContainers, []string{}}
	if d.inCluster() {
		d.NodesZone.Name, d.PodsZone.Name = policy.ZoneNodes, policy.ZonePods
		podLinks = union(podLinks, nodeLinks) // With no overlay, other nodes' pods arrive as the nodes do.
	}
	if d.needsVia(h, nodes) {
		d.NodesZone.Via = nodeLinks
	} else if d.inCluster() {
		if len(nodes) == 0 { // Then that is how the nodes reach each other.
			nodes, shared = shared, nil
		}
		nodes = append(nodes, own...)
	}
	if d.needsVia(h, pods) {
		d.PodsZone.Via = podLinks
	}
	var taken addrset.Set
	d.Nodes, taken = itemsOf(nodes, taken)
	d.Pods, taken = itemsOf(pods, taken)
	d.Routed, _ = itemsOf(append(shared, routed...), taken)
}

// needsVia ties a cluster's zone only if it could be forged otherwise, since one host does not show all the ways that members come.
func (d *Draft) needsVia(h *Host, networks []network) bool {
	var members addrset.Builder
	for _, n := range networks {
		members.AddPrefix(n.prefix)
	}
	private := members.Set().Intersect(addrset.PrivateRanges)
	return !private.IsEmpty() && slices.ContainsFunc(h.links(), func(link *host.Interface) bool {
		_, forgeable := publicAddress(*link, private.Without(h.Forged(link)))
		return !carriesPods(link) && (forgeable || isPublic(link) && !d.inCluster())
	})
}

var hashInName = regexp.MustCompile(`[0-9a-f]{7,}$`)

// patternFor names a link for `via`, and with it those that the same runtime will make later, if no other link fits that.
func (h *Host) patternFor(link *host.Interface) string {
	start := hashInName.ReplaceAllString(link.Name, "")
	if start == link.Name || slices.ContainsFunc(h.links(), func(other *host.Interface) bool {
		return strings.HasPrefix(other.Name, start) && !carriesPods(other)
	}) {
		return link.Name
	}
	return start + "*"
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
