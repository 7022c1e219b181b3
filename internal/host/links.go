package host

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// skipStatistics is RTEXT_FILTER_SKIP_STATS. It spares the kernel summing each link's per-CPU IPv6 counters.
const skipStatistics = 1 << 3

// aliasKinds are further devices on their parent's own network.
var aliasKinds = []string{"macvlan", "macvtap", "ipvlan", "ipvtap"}

// stackedKinds receive what arrives on their parent. For other kinds IFLA_LINK is a peer or an underlay.
var stackedKinds = append([]string{"vlan"}, aliasKinds...)

// podLinkName matches only names with a hash in them, which nobody gives to a NIC.
var podLinkName = regexp.MustCompile(`^(` + strings.Join([]string{
	`veth(wepl)?[0-9a-f]{7,}`,            // Docker, the bridge and ptp plugins, Weave
	`(cali|lxc|eni|azv|gke)[0-9a-f]{7,}`, // Calico, Cilium, AWS, Azure, GKE
	`[0-9a-f]{15}`,                       // OVN-Kubernetes
	`[0-9a-f]{12}_h`,                     // Kube-OVN
	`[0-9a-z-]{8}-[0-9a-f]{6}`,           // Antrea
}, "|") + `)$`)

func isPerPod(kind, name string) bool {
	return (kind == "veth" || kind == "netkit") && podLinkName.MatchString(name)
}

// ReadInterfaces lists the interfaces alone, without their addresses.
func ReadInterfaces() ([]Interface, error) {
	socket, err := openRouteSocket()
	if err != nil {
		return nil, err
	}
	defer socket.close()
	return readLinks(socket)
}

// readLinks leaves out RTEXT_FILTER_VF: with it, a NIC with many virtual functions overflows a message.
func readLinks(socket *routeSocket) ([]Interface, error) {
	messages, err := socket.dump(unix.RTM_GETLINK,
		nl.NewIfInfomsg(unix.AF_UNSPEC), nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStatistics)))
	if err != nil {
		return nil, err
	}
	links := make([]Interface, len(messages))
	for i, message := range messages {
		links[i] = parseLink(message)
	}
	slices.SortFunc(links, func(a, b Interface) int { return cmp.Compare(a.Index, b.Index) })
	return links, nil
}

func parseLink(message []byte) Interface {
	header := nl.DeserializeIfInfomsg(message)
	attrs := parseAttributes(message[unix.SizeofIfInfomsg:])
	info, xdp := attrs.nested(unix.IFLA_LINKINFO), attrs.nested(unix.IFLA_XDP)
	link := Interface{
		Index:    int(header.Index),
		Name:     attrs.text(unix.IFLA_IFNAME),
		Kind:     cmp.Or(info.text(unix.IFLA_INFO_KIND), "device"),
		Up:       header.Flags&unix.IFF_UP != 0,
		MTU:      int(attrs.number(unix.IFLA_MTU)),
		Loopback: header.Flags&unix.IFF_LOOPBACK != 0,
		Ethernet: header.Type == unix.ARPHRD_ETHER || header.Type == unix.ARPHRD_LOOPBACK,
		Master:   int(attrs.number(unix.IFLA_MASTER)),
		XDP: XDPPrograms{
			Driver:  xdp.number(unix.IFLA_XDP_DRV_PROG_ID),
			Generic: xdp.number(unix.IFLA_XDP_SKB_PROG_ID),
			Offload: xdp.number(unix.IFLA_XDP_HW_PROG_ID),
		},
	}
	if parentIsHere := attrs.value(unix.IFLA_LINK_NETNSID) == nil; parentIsHere && slices.Contains(stackedKinds, link.Kind) {
		link.Parent = int(attrs.number(unix.IFLA_LINK))
	}
	if link.Kind == "bridge" {
		options := info.nested(unix.IFLA_INFO_DATA)
		link.CallsNetfilter = options.number(unix.IFLA_BR_NF_CALL_IPTABLES)|options.number(unix.IFLA_BR_NF_CALL_IP6TABLES) != 0
	}
	link.PerPod = isPerPod(link.Kind, link.Name)
	return link
}

// Interface returns the interface with that index, or nil.
func (s *Snapshot) Interface(index int) *Interface {
	i, found := slices.BinarySearchFunc(s.Interfaces, index, func(link Interface, index int) int {
		return cmp.Compare(link.Index, index)
	})
	if !found {
		return nil
	}
	return &s.Interfaces[i]
}

// Named returns the interface with that name, or nil.
func (s *Snapshot) Named(name string) *Interface {
	i := slices.IndexFunc(s.Interfaces, func(link Interface) bool { return link.Name == name })
	if i < 0 {
		return nil
	}
	return &s.Interfaces[i]
}

// Receiver returns the interface on which IP receives what arrives on link: its bond or bridge, else itself.
func (s *Snapshot) Receiver(link *Interface) *Interface {
	for {
		master := s.Interface(link.Master)
		if master == nil || master.Kind == "vrf" { // A VRF takes a packet only after IP has received it.
			return link
		}
		link = master
	}
}

// aliased returns the device under a macvlan or ipvlan, else link itself.
func (s *Snapshot) aliased(link *Interface) *Interface {
	if !slices.Contains(aliasKinds, link.Kind) {
		return link
	}
	return cmp.Or(s.Interface(link.Parent), link)
}

// SameWire returns link and the interfaces that are on its network by way of macvlan or ipvlan.
func (s *Snapshot) SameWire(link *Interface) []*Interface {
	var wire []*Interface
	for i := range s.Interfaces {
		if other := &s.Interfaces[i]; s.aliased(other).Index == s.aliased(link).Index {
			wire = append(wire, other)
		}
	}
	return wire
}

// vrfOf returns the VRF that link is in, or nil.
func (s *Snapshot) vrfOf(link *Interface) *Interface {
	if master := s.Interface(link.Master); master != nil && master.Kind == "vrf" {
		return master
	}
	return nil
}

// otherNames returns the names of the device under a macvlan or ipvlan that holds an address, and of link's VRF.
func (s *Snapshot) otherNames(link *Interface) (parent, vrf string) {
	// IPv6 gives every link a link-local address.
	holdsAddress := slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return !p.Addr().IsLinkLocalUnicast() })
	if under := s.aliased(link); under != link && holdsAddress {
		parent = under.Name
	}
	return parent, cmp.Or(s.vrfOf(link), &Interface{}).Name
}

// ViaNames returns the names by which a zone's `via` can name link: its own, that of the
// device under it if it is a macvlan or ipvlan that holds an address, and that of its VRF.
func (s *Snapshot) ViaNames(link *Interface) []string {
	parent, vrf := s.otherNames(link)
	return slices.DeleteFunc([]string{link.Name, parent, vrf}, func(name string) bool { return name == "" })
}

// Packet describes, for Ruleset.Judge, a packet that arrives on the named interface.
// A name that this host lacks, or none, is taken as it is. The destination is the address that the source would
// most likely dial there; a caller that knows it sets it afterwards.
func (s *Snapshot) Packet(source netip.Addr, protocol policy.Protocol, port uint16, arrivesOn string) policy.Packet {
	packet := policy.Packet{Source: source, Protocol: protocol, Port: port, Interface: arrivesOn}
	if link := s.Named(arrivesOn); link != nil {
		link = s.Receiver(link)
		packet.Interface, packet.Forged = link.Name, s.Forged(link).Contains(source)
		packet.Parent, packet.VRF = s.otherNames(link)
		packet.Destination = link.addressFor(source)
	}
	return packet
}

// addressFor returns the link's address on the peer's subnet, or else its first of that family and scope, if any.
func (link *Interface) addressFor(peer netip.Addr) (addr netip.Addr) {
	for _, prefix := range slices.Backward(link.Addresses) {
		if own := prefix.Addr(); own.Is4() == peer.Is4() && own.IsLinkLocalUnicast() == peer.IsLinkLocalUnicast() {
			addr = own
		}
	}
	if i := slices.IndexFunc(link.Addresses, func(subnet netip.Prefix) bool { return subnet.Contains(peer) }); i >= 0 {
		return link.Addresses[i].Addr()
	}
	return addr
}
