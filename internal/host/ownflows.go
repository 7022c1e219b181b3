package host

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// Flow is a conversation as the wire shows it, after any NAT. For a protocol without ports, they are zero.
type Flow struct {
	Protocol    policy.Protocol
	Local, Peer netip.AddrPort
}

// OwnFlows lists the live flows that a local socket or a masqueraded pod opened from a guarded port,
// on an address of the node or one of alsoLocal.
// It never switches connection tracking on. With an error, it returns those that it could find.
//
// Only TCP leaves proof of who opened a connection. For other protocols it is whoever conntrack heard
// first or, failing that, this side if the socket is connected and nothing listens on its port.
func OwnFlows(ports policy.PortSet, alsoLocal addrset.Set) ([]Flow, error) {
	guarded := func(protocol policy.Protocol, port uint16) bool { return holdsPort(ports, protocol, port) }
	own := map[Flow]bool{}
	var failures error
	for _, protocol := range []policy.Protocol{policy.TCP, policy.UDP, policy.SCTP} {
		failures = errors.Join(failures, addOpenedSockets(own, protocol, rangesOf(ports, protocol)))
	}
	failures = errors.Join(failures, addTrackedFlows(own, guarded))
	if len(own) == 0 {
		return nil, failures
	}

	local, err := readLocal()
	if err != nil {
		return nil, errors.Join(failures, err)
	}
	maps.DeleteFunc(own, func(f Flow, _ bool) bool {
		fromHere := local.Contains(f.Local.Addr()) || alsoLocal.Contains(f.Local.Addr())
		return !guarded(f.Protocol, f.Local.Port()) || !fromHere || local.Contains(f.Peer.Addr())
	})
	return slices.SortedFunc(maps.Keys(own), func(a, b Flow) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), a.Local.Compare(b.Local), a.Peer.Compare(b.Peer))
	}), failures
}

func readLocal() (addrset.Set, error) {
	socket, err := openRouteSocket()
	if err != nil {
		return addrset.Set{}, err
	}
	defer socket.close()
	s, err := readLinksAndLocal(socket)
	if err != nil {
		return addrset.Set{}, err
	}
	return addrset.Of(s.Local...), nil
}

func addOpenedSockets(own map[Flow]bool, protocol policy.Protocol, ports []policy.PortRange) error {
	if len(ports) == 0 {
		return nil
	}
	type witnessed struct {
		Socket
		opener opener
	}
	query := socketQuery{protocol: protocol, states: 1<<stateEstablished | 1<<listeningState(protocol), filter: portFilter(ports)}
	if protocol == policy.TCP {
		query.states |= 1<<stateSynSent | 1<<stateFinWait1 | 1<<stateFinWait2 | 1<<stateCloseWait
		query.extensions = 1 << (diagInfo - 1)
	}
	sockets, err := dumpSockets(query, func(message []byte, attrs attributes) (sockets []witnessed) {
		opener := probablyThisSide
		if protocol == policy.TCP {
			opener = tcpOpener(message, attrs.value(diagInfo))
		}
		for _, socket := range parseSocket(protocol, message, attrs) {
			if socket.Listens() || opener != thePeer {
				sockets = append(sockets, witnessed{socket, opener})
			}
		}
		return sockets
	})
	if err != nil {
		return err
	}

	listeners := map[uint16][]Socket{}
	for _, s := range sockets {
		if s.Listens() {
			listeners[s.Local.Port()] = append(listeners[s.Local.Port()], s.Socket)
		}
	}
	ephemeral, err := ephemeralPorts()
	for _, s := range sockets {
		if s.Listens() {
			continue
		}
		served := slices.ContainsFunc(listeners[s.Local.Port()], func(l Socket) bool { return l.Accepts(s.Local) })
		likely := s.opener == probablyThisSide || ephemeral.Contains(protocol, s.Local.Port())
		if s.opener == thisSide || likely && !served {
			own[Flow{protocol, s.Local, s.Peer}] = true
		}
	}
	return err
}

// ephemeralPorts returns the ports that the kernel gives to a TCP client that asks for none.
func ephemeralPorts() (policy.PortRange, error) {
	ports := policy.PortRange{Protocol: policy.TCP}
	text, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	if err == nil {
		_, err = fmt.Sscan(string(text), &ports.First, &ports.Last)
	}
	return ports, err
}

func addTrackedFlows(own map[Flow]bool, guarded func(policy.Protocol, uint16) bool) error {
	tracked, err := trackedFlows(func(protocol policy.Protocol, reply Tuple) bool {
		return guarded(protocol, reply.To.Port()) || protocol == policy.UDP && own[Flow{protocol, reply.From, reply.To}]
	})
	for _, t := range tracked {
		if t.Protocol == policy.UDP { // A server may connect its socket to whoever spoke to it.
			delete(own, Flow{t.Protocol, t.Reply.From, t.Reply.To})
		}
	}
	for _, t := range tracked {
		// Conntrack adopts SCTP at a heartbeat and leaves no sign of that, so a socket's word stands.
		localSCTP := t.Protocol == policy.SCTP && t.Original.From == t.Reply.To
		if (t.Live || t.halfOpen) && !t.Adopted && !localSCTP {
			own[Flow{t.Protocol, t.Reply.To, t.Reply.From}] = true
		}
	}
	return err
}
