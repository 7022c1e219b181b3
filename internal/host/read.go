package host

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// alwaysLocal can be delivered locally whatever the addresses and routes say.
var alwaysLocal = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/32"), // From 0.0.0.0 too, it is delivered as a broadcast.
	netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("224.0.0.0/4"),
	netip.MustParsePrefix("255.255.255.255/32"),
	netip.MustParsePrefix("::1/128"),
	netip.MustParsePrefix("ff00::/8"),
}

// Read takes a snapshot. It needs no privileges, except to fill Forwarded and ConntrackHelpers.
func Read() (*Snapshot, error) {
	socket, err := openRouteSocket()
	if err != nil {
		return nil, err
	}
	defer socket.close()

	s, err := readLinksAndLocal(socket)
	if err != nil {
		return nil, err
	}
	if s.Forwarded, err = s.readForwarded(); err != nil {
		return nil, fmt.Errorf("list the IPVS services: %w", err)
	}
	s.BridgeNetfilter, s.ConntrackHelpers = s.readBridgeNetfilter(), usesConntrackHelpers()
	if err := s.readForged(socket); err != nil {
		return nil, fmt.Errorf("look up the routes to private addresses: %w", err)
	}
	return s, nil
}

// readLinksAndLocal fills only Interfaces and Local.
func readLinksAndLocal(socket *routeSocket) (s *Snapshot, err error) {
	s = &Snapshot{Local: slices.Clone(alwaysLocal)}
	if s.Interfaces, err = readLinks(socket); err != nil {
		return nil, fmt.Errorf("list the interfaces: %w", err)
	}
	if err := s.readAddresses(socket); err != nil {
		return nil, fmt.Errorf("list the addresses: %w", err)
	}
	for _, family := range addressFamilies {
		if err := s.readLocalRoutes(socket, family); err != nil {
			return nil, fmt.Errorf("list the local routes: %w", err)
		}
	}
	slices.SortFunc(s.Local, netip.Prefix.Compare)
	s.Local = slices.Compact(s.Local)
	return s, nil
}

func (s *Snapshot) readAddresses(socket *routeSocket) error {
	messages, err := socket.dump(unix.RTM_GETADDR, nl.NewIfAddrmsg(unix.AF_UNSPEC))
	if err != nil {
		return err
	}
	for _, message := range messages {
		header := nl.DeserializeIfAddrmsg(message)
		// IFA_ADDRESS is the peer's address whenever IFA_LOCAL is there too.
		addr := parseAttributes(message[unix.SizeofIfAddrmsg:]).address(unix.IFA_LOCAL, unix.IFA_ADDRESS)
		if !addr.IsValid() {
			continue
		}
		s.Local = append(s.Local, netip.PrefixFrom(addr, addr.BitLen()))
		if link := s.Interface(int(header.Index)); link != nil {
			link.Addresses = append(link.Addresses, netip.PrefixFrom(addr, int(header.Prefixlen)))
		}
	}
	return nil
}

// readLocalRoutes reads the local table alone. Local routes in other tables serve transparent
// proxies: they cover every address, but only for marked packets.
func (s *Snapshot) readLocalRoutes(socket *routeSocket, family uint8) error {
	filter := &nl.RtMsg{RtMsg: unix.RtMsg{Family: family, Table: unix.RT_TABLE_LOCAL}}
	messages, err := socket.dump(unix.RTM_GETROUTE, filter)
	if errors.Is(err, unix.ENOENT) { // The table is made with its first route.
		return nil
	} else if err != nil {
		return err
	}
	for _, message := range messages {
		header := nl.DeserializeRtMsg(message)
		delivers := header.Type == unix.RTN_LOCAL || header.Type == unix.RTN_BROADCAST || header.Type == unix.RTN_ANYCAST
		if !delivers || header.Family != family || header.Table != unix.RT_TABLE_LOCAL {
			continue
		}
		addr := cmp.Or(parseAttributes(message[unix.SizeofRtMsg:]).address(unix.RTA_DST), unspecified(family))
		s.Local = append(s.Local, netip.PrefixFrom(addr, int(header.Dst_len)).Masked())
	}
	return nil
}

func (s *Snapshot) readBridgeNetfilter() bool {
	ipv4, err := os.ReadFile("/proc/sys/net/bridge/bridge-nf-call-iptables")
	if err != nil { // The module is not loaded.
		return false
	}
	ipv6, _ := os.ReadFile("/proc/sys/net/bridge/bridge-nf-call-ip6tables")
	everyBridge := string(ipv4) != "0\n" || string(ipv6) != "0\n"
	return slices.ContainsFunc(s.Interfaces, func(port Interface) bool {
		master := s.Interface(port.Master)
		return master != nil && master.Kind == "bridge" && (everyBridge || master.CallsNetfilter)
	})
}

func unspecified(family uint8) netip.Addr {
	if family == unix.AF_INET {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}
