package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// Socket is a socket that listens or is connected. Its addresses are never IPv4-mapped.
type Socket struct {
	Protocol policy.Protocol
	Local    netip.AddrPort
	// Peer is the zero value for a socket that listens.
	Peer netip.AddrPort
	// DualStack is set for a socket on [::] that takes IPv4 too.
	DualStack bool
	// Interface is the index of the device to which the socket is bound, or zero.
	Interface int
	// Inode identifies the socket among processes' files. It is zero until a connection is accepted.
	Inode uint32
}

// Listens reports whether the socket waits for new peers.
func (s Socket) Listens() bool { return !s.Peer.IsValid() }

// Accepts reports whether the socket listens on that address and port.
func (s Socket) Accepts(to netip.AddrPort) bool {
	addr := s.Local.Addr()
	wildcard := addr.IsUnspecified() && (s.DualStack || addr.Is4() == to.Addr().Is4())
	return s.Listens() && s.Local.Port() == to.Port() && (wildcard || addr == to.Addr())
}

// From linux/inet_diag.h and the kernel's TCP and SCTP states.
const (
	diagRequestSize     = 56
	diagRequestBytecode = 1
	diagMessageSize     = 72
	diagInfo            = 2
	diagV6Only          = 11
	diagLocals          = 12
	diagPeers           = 13

	stateEstablished     = 1
	stateSynSent         = 2
	stateFinWait1        = 4
	stateFinWait2        = 5
	stateUnconnected     = 7
	stateCloseWait       = 8
	stateListen          = 10
	stateSCTPEstablished = 3
)

// Sockets lists a protocol's listening and established sockets. It needs no privileges.
// An SCTP socket appears once for each address that it listens on, or that its peer has.
func Sockets(protocol policy.Protocol) ([]Socket, error) {
	query := socketQuery{protocol: protocol, states: 1<<stateEstablished | 1<<listeningState(protocol)}
	return dumpSockets(query, func(message []byte, attrs attributes) []Socket { return parseSocket(protocol, message, attrs) })
}

// socketQuery is an inet_diag_req_v2.
type socketQuery struct {
	protocol policy.Protocol
	// states and extensions are bit masks.
	states     uint32
	extensions uint8
	// filter is inet_diag bytecode, or nil for every socket.
	filter []byte
}

func (q socketQuery) request(family uint8) *nl.NetlinkRequest {
	body := make([]byte, diagRequestSize)
	body[0], body[1], body[2] = family, uint8(q.protocol), q.extensions
	binary.NativeEndian.PutUint32(body[4:], q.states)
	request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
	request.AddRawData(body)
	if q.filter != nil {
		request.AddRawData(nl.NewRtAttr(diagRequestBytecode, q.filter).Serialize())
	}
	return request
}

// dumpSockets gathers what parse makes of each inet_diag_msg, in both families.
func dumpSockets[T any](q socketQuery, parse func(message []byte, attrs attributes) []T) ([]T, error) {
	all, err := RetryDump(func() (all []T, err error) {
		for _, family := range addressFamilies {
			err := q.request(family).ExecuteIter(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY, func(message []byte) bool {
				if len(message) >= diagMessageSize {
					all = append(all, parse(message, parseAttributes(message[diagMessageSize:]))...)
				}
				return true
			})
			if err != nil {
				return nil, err
			}
		}
		return all, nil
	})
	switch {
	case err == nil:
		return all, nil
	case !errors.Is(err, unix.ENOENT):
		return nil, fmt.Errorf("list the %s sockets: %w", q.protocol, err)
	case q.protocol == policy.SCTP && !hasProcFile("net/sctp"):
		return nil, nil
	}
	return nil, fmt.Errorf("the kernel cannot list %s sockets; try `modprobe %[1]s_diag`", q.protocol)
}

func hasProcFile(name string) bool {
	_, err := os.Stat("/proc/thread-self/" + name)
	return err == nil
}

func listeningState(protocol policy.Protocol) uint8 {
	if protocol == policy.UDP {
		return stateUnconnected
	}
	return stateListen
}

func parseSocket(protocol policy.Protocol, message []byte, attrs attributes) []Socket {
	family, state := uint16(message[0]), message[1]
	socket := Socket{
		Protocol:  protocol,
		Local:     endpoint(family, message[8:], message[4:]),
		Interface: int(binary.NativeEndian.Uint32(message[40:])),
		Inode:     binary.NativeEndian.Uint32(message[68:]),
	}
	v6Only := attrs.number(diagV6Only) == 1
	listensOn := func(local netip.AddrPort) Socket {
		socket.Local, socket.DualStack = local, local.Addr() == netip.IPv6Unspecified() && !v6Only
		return socket
	}
	// The header has room for one of an SCTP socket's addresses, and garbles IPv4 ones on an IPv6 socket.
	locals := socketAddresses(attrs.value(diagLocals))
	var sockets []Socket
	switch {
	case state == listeningState(protocol):
		if len(locals) == 0 {
			locals = append(locals, socket.Local)
		}
		for _, local := range locals {
			sockets = append(sockets, listensOn(local))
		}
	case protocol != policy.SCTP:
		socket.Peer = endpoint(family, message[24:], message[6:])
		sockets = append(sockets, socket)
	case state == stateSCTPEstablished:
		for _, peer := range socketAddresses(attrs.value(diagPeers)) {
			i := slices.IndexFunc(locals, func(local netip.AddrPort) bool {
				return local.Addr().Is4() == peer.Addr().Is4() && local.Addr().IsLoopback() == peer.Addr().IsLoopback()
			})
			if i >= 0 {
				socket.Local, socket.Peer = netip.AddrPortFrom(locals[i].Addr(), socket.Local.Port()), peer
				sockets = append(sockets, socket)
			}
		}
	}
	return sockets
}

func endpoint(family uint16, address, port []byte) netip.AddrPort {
	addr := netip.AddrFrom16([16]byte(address)).Unmap()
	if family == unix.AF_INET {
		addr = netip.AddrFrom4([4]byte(address))
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
}

// socketAddresses reads an array of sockaddr_storage.
func socketAddresses(data []byte) []netip.AddrPort {
	const storageSize = 128
	var addresses []netip.AddrPort
	for ; len(data) >= storageSize; data = data[storageSize:] {
		family, address := binary.NativeEndian.Uint16(data), data[8:]
		if family == unix.AF_INET {
			address = data[4:]
		}
		addresses = append(addresses, endpoint(family, address, data[2:]))
	}
	return addresses
}
