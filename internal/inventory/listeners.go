package inventory

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// Origin is what makes a port answer.
type Origin string

// The origins.
const (
	FromSocket Origin = "socket"
	FromDNAT   Origin = "dnat"
	FromIPVS   Origin = "ipvs"
)

// Listener is a port on which the node answers.
type Listener struct {
	Origin Origin
	// Ports is a single port, except for DNAT.
	Ports policy.PortRange
	// Addresses is sorted. 0.0.0.0 and :: each stand for all of the node's addresses of that version.
	Addresses []netip.Addr
	// Routed stands in place of Addresses for destinations that no interface has, such as a load balancer's.
	// No rule guards those unless the policy's `addresses` lists them.
	Routed addrset.Set
	// AnyAddress is set if DNAT takes the port whatever the destination, even one that is only routed here.
	AnyAddress bool
	// Interface names the device to which the socket is bound, if it is.
	Interface string
	// LocalOnly is set if it listens on loopback alone.
	LocalOnly bool
	// Process is the zero value if it is unknown, or the kernel itself listens.
	Process host.Process
	// ForwardsTo holds where DNAT or Docker's proxy sends the traffic, as far as is known.
	ForwardsTo []string
}

// Listeners lists, by port, the listening sockets and the ports that DNAT and IPVS publish.
// One program's sockets on one port make one Listener.
func Listeners(h *host.Snapshot) ([]Listener, Notes, error) {
	var notes Notes
	sockets, err := notes.sockets()
	if err != nil {
		return nil, nil, err
	}
	sockets = slices.DeleteFunc(sockets, func(s host.Socket) bool { return !s.Listens() })
	owners := notes.owners(sockets)
	var listeners []Listener
	for _, socket := range sockets {
		listeners = append(listeners, socketListener(h, socket, owners[socket.Inode]))
	}
	return merge(append(listeners, notes.published(h)...)), notes, nil
}

// Published lists, by port, only what DNAT and IPVS publish.
func Published(h *host.Snapshot) ([]Listener, Notes) {
	var notes Notes
	listeners := notes.published(h)
	return merge(listeners), notes
}

func (n *Notes) published(h *host.Snapshot) (listeners []Listener) {
	forwarded, err := findDNAT(h)
	n.missed("ports published by DNAT", err)
	for _, p := range forwarded {
		l := listenerOn(FromDNAT, p.Ports, p.Address)
		if l.AnyAddress = p.AnyAddress; p.Routed.IsValid() {
			l.Addresses, l.Routed = nil, setOf(p.Routed)
		}
		if p.To != "" {
			l.ForwardsTo = []string{p.To}
		}
		listeners = append(listeners, l)
	}
	nodePorts, err := h.NodePorts()
	n.missed("ports published by IPVS", err)
	for _, service := range nodePorts {
		listeners = append(listeners, listenerOn(FromIPVS, onePort(service.Protocol, service.Port), service.Addr))
	}
	return append(listeners, loadBalancersOfIPVS(h)...)
}

// loadBalancersOfIPVS leaves out what looks like a ClusterIP: a private address outside the node's subnets.
func loadBalancersOfIPVS(h *host.Snapshot) (listeners []Listener) {
	var subnets addrset.Builder
	for _, link := range h.Interfaces {
		for _, prefix := range link.Addresses {
			if link.Name != host.ServiceLink {
				subnets.AddPrefix(prefix.Masked())
			}
		}
	}
	onLink := subnets.Set()
	for _, service := range h.Forwarded {
		if addr := service.Addr; addrset.IsPublic(addr) || onLink.Contains(addr) {
			listeners = append(listeners, Listener{Origin: FromIPVS, Ports: onePort(service.Protocol, service.Port), Routed: setOf(netipx.IPRangeFrom(addr, addr))})
		}
	}
	return listeners
}

func onePort(protocol policy.Protocol, port uint16) policy.PortRange {
	return policy.PortRange{Protocol: protocol, First: port, Last: port}
}

func listenerOn(origin Origin, ports policy.PortRange, addr netip.Addr) Listener {
	return Listener{Origin: origin, Ports: ports, Addresses: []netip.Addr{addr}, LocalOnly: addr.IsLoopback()}
}

func socketListener(h *host.Snapshot, socket host.Socket, owner host.Process) Listener {
	l := listenerOn(FromSocket, onePort(socket.Protocol, socket.Local.Port()), socket.Local.Addr())
	l.Process = owner
	if socket.DualStack {
		l.Addresses = append(l.Addresses, netip.IPv4Unspecified())
	}
	if link := h.Interface(socket.Interface); link != nil && link.Loopback {
		l.LocalOnly = true
	} else if link != nil && link.Kind != "vrf" {
		l.Interface = link.Name
	}
	if owner.Name == "docker-proxy" {
		l.ForwardsTo = proxyTarget(owner.Arguments())
	}
	return l
}

func proxyTarget(arguments []string) []string {
	value := func(flag string) string {
		if i := slices.Index(arguments, flag); i >= 0 && i+1 < len(arguments) {
			return arguments[i+1]
		}
		return ""
	}
	target, err := netip.ParseAddrPort(net.JoinHostPort(value("-container-ip"), value("-container-port")))
	if err != nil {
		return nil
	}
	return []string{target.String()}
}

func merge(listeners []Listener) []Listener {
	order := func(a, b Listener) int {
		return cmp.Or(cmp.Compare(a.Ports.First, b.Ports.First), cmp.Compare(a.Ports.Last, b.Ports.Last),
			cmp.Compare(a.Ports.Protocol, b.Ports.Protocol), cmp.Compare(b.Origin, a.Origin), cmp.Compare(a.Process.Name, b.Process.Name),
			cmp.Compare(a.Interface, b.Interface), cmp.Compare(min(a.Routed.Len(), 1), min(b.Routed.Len(), 1)))
	}
	slices.SortStableFunc(listeners, order)
	var merged []Listener
	for _, l := range listeners {
		if len(merged) == 0 || order(merged[len(merged)-1], l) != 0 {
			merged = append(merged, l)
			continue
		}
		last := &merged[len(merged)-1]
		last.Addresses = append(last.Addresses, l.Addresses...)
		last.ForwardsTo = append(last.ForwardsTo, l.ForwardsTo...)
		last.Routed = last.Routed.Union(l.Routed)
		last.LocalOnly, last.AnyAddress = last.LocalOnly && l.LocalOnly, last.AnyAddress || l.AnyAddress
	}
	for i := range merged {
		l := &merged[i]
		slices.SortFunc(l.Addresses, netip.Addr.Compare)
		slices.Sort(l.ForwardsTo)
		l.Addresses, l.ForwardsTo = slices.Compact(l.Addresses), slices.Compact(l.ForwardsTo)
	}
	return merged
}
