package host

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
)

// PublicOnly reports whether the interface has a public address of that family, and no private one.
// Loopback and a pod's link face no stranger, whatever their addresses.
func (link *Interface) PublicOnly(family addrset.Family) bool {
	return len(link.publicOnlyAddresses(family)) > 0
}

func (link *Interface) publicOnlyAddresses(family addrset.Family) (public []netip.Addr) {
	if link.Loopback || link.PerPod || link.Name == ServiceLink {
		return nil
	}
	for _, prefix := range link.Addresses {
		switch _, f := addrset.Number(prefix.Addr()); {
		case f != family:
		case addrset.PrivateRanges.Contains(prefix.Addr()):
			return nil
		case addrset.IsPublic(prefix.Addr()):
			public = append(public, prefix.Addr())
		}
	}
	return public
}

func (s *Snapshot) hasPublicOnly(family addrset.Family) bool {
	return slices.ContainsFunc(s.Interfaces, func(link Interface) bool { return link.PublicOnly(family) })
}

// Forged returns the private addresses that are no member's when IP receives them on link: it is
// PublicOnly in their family, and the route back to them leaves by no interface on the SameWire.
func (s *Snapshot) Forged(link *Interface) addrset.Set { return s.forged[link.Index] }

// readForged asks the kernel for one address in each range that the routes and rules treat alike.
// That spares it a copy of the kernel's policy routing.
func (s *Snapshot) readForged(socket *routeSocket) error {
	for _, family := range addrset.Families {
		if !s.hasPublicOnly(family) {
			continue
		}
		r, err := readRouting(socket, family)
		if err != nil {
			return err
		}
		for i := range s.Interfaces {
			link := &s.Interfaces[i]
			forged, err := r.forgedOn(s, link)
			if err != nil {
				return err
			}
			if !forged.IsEmpty() {
				if s.forged == nil {
					s.forged = map[int]addrset.Set{}
				}
				s.forged[link.Index] = s.forged[link.Index].Union(forged)
			}
		}
	}
	return nil
}

// routing is one family's routes and rules, as far as they bear on private addresses.
type routing struct {
	socket *routeSocket
	family addrset.Family
	// ranges covers the private addresses. No route or rule begins or ends inside one.
	ranges []netipx.IPRange
	// sources holds the prefixes by which routes and rules select a source.
	sources []netip.Prefix
	// exits holds, for each way of asking, the answer for each range.
	exits map[asker][][]int
}

// asker is what decides a route besides the destination.
type asker struct {
	// selectedBy has a byte for each of routing.sources.
	selectedBy string
	vrf        int
}

func readRouting(socket *routeSocket, family addrset.Family) (*routing, error) {
	r := &routing{socket: socket, family: family, exits: map[asker][][]int{}}
	var starts []netip.Addr
	// A rule's header, and its attributes for source and destination, are laid out as a route's.
	note := func(message []byte) bool {
		header, attrs := nl.DeserializeRtMsg(message), parseAttributes(message[unix.SizeofRtMsg:])
		if from := netip.PrefixFrom(attrs.address(unix.RTA_SRC), int(header.Src_len)); from.IsValid() && !slices.Contains(r.sources, from) {
			r.sources = append(r.sources, from)
		}
		if to := netip.PrefixFrom(attrs.address(unix.RTA_DST), int(header.Dst_len)); to.IsValid() {
			edges := []netip.Addr{to.Masked().Addr(), netipx.PrefixLastIP(to).Next()}
			starts = append(starts, slices.DeleteFunc(edges, func(a netip.Addr) bool { return !a.IsValid() || !addrset.PrivateRanges.Contains(a) })...)
		}
		return true
	}
	for _, command := range []int{unix.RTM_GETROUTE, unix.RTM_GETRULE} {
		// What an interrupted dump has noted only cuts the ranges finer.
		_, err := RetryDump(func() (struct{}, error) {
			filter := &nl.RtMsg{RtMsg: unix.RtMsg{Family: addressFamilies[family]}}
			return struct{}{}, socket.request(command, unix.NLM_F_DUMP, filter).ExecuteIter(unix.NETLINK_ROUTE, 0, note)
		})
		// A kernel may be built without rules.
		if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) && !errors.Is(err, unix.EOPNOTSUPP) {
			return nil, err
		}
	}
	slices.SortFunc(starts, netip.Addr.Compare)
	for first, last := range addrset.PrivateRanges.Ranges() {
		if _, f := addrset.Number(first); f != family {
			continue
		}
		for _, start := range starts {
			if first.Less(start) && !last.Less(start) {
				r.ranges, first = append(r.ranges, netipx.IPRangeFrom(first, start.Prev())), start
			}
		}
		r.ranges = append(r.ranges, netipx.IPRangeFrom(first, last))
	}
	return r, nil
}

// forgedOn trusts a range if the answer from any of the link's addresses would leave by its wire.
func (r *routing) forgedOn(s *Snapshot, link *Interface) (addrset.Set, error) {
	addresses := link.publicOnlyAddresses(r.family)
	if len(addresses) == 0 || !link.Up { // A link that is down has yet to get its routes.
		return addrset.Set{}, nil
	}
	wire, vrf := s.SameWire(link), cmp.Or(s.vrfOf(link), &Interface{}).Index
	onWire := func(exit int) bool {
		return exit == unknownExit || slices.ContainsFunc(wire, func(other *Interface) bool { return other.Index == exit })
	}
	trusted := make([]bool, len(r.ranges))
	for _, from := range addresses {
		exits, err := r.exitsFrom(from, vrf)
		if err != nil {
			return addrset.Set{}, err
		}
		for i := range trusted {
			trusted[i] = trusted[i] || slices.ContainsFunc(exits[i], onWire)
		}
	}
	var forged addrset.Builder
	for i, addresses := range r.ranges {
		if !trusted[i] {
			forged.AddRange(addresses.From(), addresses.To())
		}
	}
	return forged.Set(), nil
}

func (r *routing) exitsFrom(from netip.Addr, vrf int) ([][]int, error) {
	selectedBy := make([]byte, len(r.sources))
	for i, source := range r.sources {
		if source.Contains(from) {
			selectedBy[i] = 1
		}
	}
	key := asker{string(selectedBy), vrf}
	if r.exits[key] == nil {
		exits := make([][]int, len(r.ranges))
		for i, addresses := range r.ranges {
			var err error
			if exits[i], err = r.socket.exits(from, addresses.From(), vrf); err != nil {
				return nil, err
			}
		}
		r.exits[key] = exits
	}
	return r.exits[key], nil
}

// unknownExit stands for a next-hop object that the kernel does not spell out (nexthop_compat_mode=0).
const unknownExit = 0

// exits returns the index of each interface by which the route leaves: none if there is no route.
func (s *routeSocket) exits(from, to netip.Addr, vrf int) ([]int, error) {
	_, family := addrset.Number(to)
	bits := uint8(to.BitLen())
	request := s.request(unix.RTM_GETROUTE, 0,
		// RTM_F_FIB_MATCH asks for the whole route, not the next hop that one flow would take.
		&nl.RtMsg{RtMsg: unix.RtMsg{Family: addressFamilies[family], Dst_len: bits, Src_len: bits, Flags: unix.RTM_F_FIB_MATCH}},
		nl.NewRtAttr(unix.RTA_DST, to.AsSlice()), nl.NewRtAttr(unix.RTA_SRC, from.AsSlice()),
		nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(vrf))))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE)
	// These say: no route, or one of type unreachable, blackhole or prohibit.
	if errno := unix.Errno(0); errors.As(err, &errno) &&
		slices.Contains([]unix.Errno{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EINVAL, unix.EACCES}, errno) {
		return nil, nil
	} else if err != nil || len(messages) == 0 {
		return nil, err
	}
	attrs := parseAttributes(messages[0][unix.SizeofRtMsg:])
	hops := attrs.value(unix.RTA_MULTIPATH)
	if hops == nil {
		return []int{int(attrs.number(unix.RTA_OIF))}, nil
	}
	var exits []int
	for len(hops) >= unix.SizeofRtNexthop {
		hop := nl.DeserializeRtNexthop(hops)
		exits = append(exits, int(hop.Ifindex))
		hops = hops[min(max(int(hop.RtNexthop.Len), unix.SizeofRtNexthop), len(hops)):]
	}
	return exits, nil
}
