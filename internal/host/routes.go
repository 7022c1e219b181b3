package host

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Route is a unicast or blackhole route of the main table.
type Route struct {
	To netip.Prefix
	// Interface is the index of the device that the route leaves by: the first, if there are several.
	Interface int
	// Blackhole is set for a route that discards, as Calico gives to a node's own block of pod addresses.
	Blackhole bool
}

// Routes lists the main table, which can be large.
func Routes() ([]Route, error) {
	all, err := RetryDump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the routes: %w", err)
	}
	var routes []Route
	for _, route := range all {
		if route.Dst == nil || route.Type != unix.RTN_UNICAST && route.Type != unix.RTN_BLACKHOLE {
			continue
		}
		if len(route.MultiPath) > 0 {
			route.LinkIndex = route.MultiPath[0].LinkIndex
		}
		if to, ok := netipx.FromStdIPNet(route.Dst); ok {
			routes = append(routes, Route{To: to, Interface: route.LinkIndex, Blackhole: route.Type == unix.RTN_BLACKHOLE})
		}
	}
	return routes, nil
}

// Towards returns the interface by which the node answers a peer, or nil if it has no route. Unless routing
// is asymmetric, that is where the peer's packets arrive. local is the address that the peer uses, if known.
func (s *Snapshot) Towards(peer, local netip.Addr) *Interface {
	// The source picks the table on a multi-homed node. The kernel refuses some, such as a broadcast address.
	routes, err := netlink.RouteGetWithOptions(peer.AsSlice(), &netlink.RouteGetOptions{SrcAddr: local.AsSlice()})
	if err != nil {
		routes, err = netlink.RouteGet(peer.AsSlice())
	}
	if err != nil || len(routes) == 0 {
		return nil
	}
	return s.Interface(routes[0].LinkIndex)
}
