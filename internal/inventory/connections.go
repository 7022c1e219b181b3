package inventory

import (
	"cmp"
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// SSHPort is where SSH listens unless it is told otherwise.
const SSHPort = 22

// Connection is a live connection or flow that another machine, or a pod, opened to this node.
type Connection struct {
	Protocol policy.Protocol `json:"-"`
	Peer     netip.AddrPort  `json:"peer"`
	// Local is the address and port that the peer uses, before any DNAT.
	Local netip.AddrPort `json:"local"`
	// ForwardedTo is where DNAT sends the connection, if it does.
	ForwardedTo netip.AddrPort `json:"forwardedTo,omitzero"`
	// Interface is where the peer's packets arrive, judged by the route back. It is empty if there is none.
	Interface string       `json:"interface"`
	Process   host.Process `json:"process,omitzero"`

	socket host.Socket
}

// Connections lists, by port and peer, the inbound connections to the ports that wanted picks.
func Connections(h *host.Snapshot, wanted func(policy.Protocol, uint16) bool) ([]Connection, Notes, error) {
	return connectionsTo(h, addrset.Set{}, wanted)
}

// Judges reports whether a policy with these `addresses` judges what is sent to a destination.
func Judges(h *host.Snapshot, addresses addrset.Set, to host.Service) bool {
	return addresses.Contains(to.Addr) ||
		slices.ContainsFunc(h.Local, func(local netip.Prefix) bool { return local.Contains(to.Addr) }) && !slices.Contains(h.Forwarded, to)
}

func (c Connection) service() host.Service {
	return host.Service{Addr: c.Local.Addr(), Protocol: c.Protocol, Port: c.Local.Port()}
}

// connectionsTo adds those to a policy's `addresses`.
func connectionsTo(h *host.Snapshot, addresses addrset.Set, wanted func(policy.Protocol, uint16) bool) ([]Connection, Notes, error) {
	var notes Notes
	sockets, err := notes.sockets()
	if err != nil {
		return nil, nil, err
	}
	flows, err := host.TrackedFlows()
	notes.missed("UDP flows and forwarded connections", err)
	if err == nil && len(flows) == 0 && slices.ContainsFunc(sockets, func(s host.Socket) bool {
		return s.Protocol == policy.UDP && s.Listens() && wanted(s.Protocol, s.Local.Port())
	}) {
		notes = append(notes, "no flow is tracked, so the peers of UDP ports are unknown; a spell in audit mode shows them")
	}

	local := addrset.Of(h.Local...)
	connections := slices.DeleteFunc(inbound(sockets, flows, local), func(c Connection) bool {
		return !wanted(c.Protocol, c.Local.Port()) || local.Contains(c.Peer.Addr()) || !Judges(h, addresses, c.service())
	})
	held := make([]host.Socket, len(connections))
	for i, c := range connections {
		held[i] = c.socket
	}
	owners := notes.owners(held)
	for i := range connections {
		c := &connections[i]
		c.Process = owners[c.socket.Inode]
		link := h.Interface(c.socket.Interface)
		if link == nil || link.Kind == "vrf" {
			link = h.Towards(c.Peer.Addr(), c.Local.Addr())
		}
		if link != nil {
			c.Interface = link.Name
		}
	}
	slices.SortFunc(connections, func(a, b Connection) int {
		return cmp.Or(cmp.Compare(a.Local.Port(), b.Local.Port()), cmp.Compare(a.Protocol, b.Protocol), a.Peer.Compare(b.Peer))
	})
	return connections, notes, nil
}

// inbound joins the two witnesses. Conntrack knows who opened a flow, and sees those that have no socket
// of their own. Where it is off or came late, a connection to a port that listens was accepted.
func inbound(sockets []host.Socket, flows []host.TrackedFlow, local addrset.Set) []Connection {
	table := indexSockets(sockets)
	var connections []Connection
	tracked := map[socketKey]bool{}
	for _, flow := range flows {
		opener := keyOf(flow.Protocol, flow.Original.From, flow.Original.To)
		answerer := keyOf(flow.Protocol, flow.Reply.From, flow.Reply.To)
		socket, connected := table.connected[answerer]
		forwarded := flow.Reply.From != flow.Original.To
		if !flow.Live || flow.Adopted && !forwarded {
			continue
		}
		tracked[opener], tracked[answerer] = true, true
		if flow.Protocol == policy.TCP && !connected && local.Contains(flow.Reply.From.Addr()) {
			continue // The entry has outlived its socket.
		}
		if socket.Inode == 0 {
			socket, _ = table.listener(flow.Protocol, flow.Reply.From)
		}
		c := Connection{Protocol: flow.Protocol, Peer: flow.Original.From, Local: flow.Original.To, socket: socket}
		if forwarded && !flow.Original.To.Addr().IsMulticast() {
			c.ForwardedTo = flow.Reply.From
		}
		if !local.Contains(flow.Reply.From.Addr()) {
			c.socket = host.Socket{} // A listener here on the pod's port number has nothing to do with it.
		}
		connections = append(connections, c)
	}
	for key, socket := range table.connected {
		listener, listens := table.listener(socket.Protocol, socket.Local)
		// SSH's listener may be restarting, and no client connects from its port.
		if tracked[key] || !listens && (socket.Protocol != policy.TCP || socket.Local.Port() != SSHPort) {
			continue
		}
		socket.Inode = cmp.Or(socket.Inode, listener.Inode)
		connections = append(connections, Connection{Protocol: socket.Protocol, Peer: socket.Peer, Local: socket.Local, socket: socket})
	}
	return connections
}

type socketKey struct {
	protocol    policy.Protocol
	local, peer netip.AddrPort
}

func keyOf(protocol policy.Protocol, local, peer netip.AddrPort) socketKey {
	if protocol == policy.SCTP { // An association spans all of the socket's addresses.
		local = netip.AddrPortFrom(netip.Addr{}, local.Port())
	}
	return socketKey{protocol, local, peer}
}

type socketTable struct {
	connected map[socketKey]host.Socket
	listening map[uint16][]host.Socket
}

func indexSockets(sockets []host.Socket) socketTable {
	table := socketTable{connected: map[socketKey]host.Socket{}, listening: map[uint16][]host.Socket{}}
	for _, socket := range sockets {
		if port := socket.Local.Port(); socket.Listens() {
			table.listening[port] = append(table.listening[port], socket)
		} else {
			table.connected[keyOf(socket.Protocol, socket.Local, socket.Peer)] = socket
		}
	}
	return table
}

func (t socketTable) listener(protocol policy.Protocol, at netip.AddrPort) (host.Socket, bool) {
	for _, socket := range t.listening[at.Port()] {
		if socket.Protocol == protocol && socket.Accepts(at) {
			return socket, true
		}
	}
	return host.Socket{}, false
}
