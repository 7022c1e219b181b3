package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// addressFamilies is indexed by addrset.Family.
var addressFamilies = [...]uint8{unix.AF_INET, unix.AF_INET6}

// dumpAttempts bounds the retries of one dump, to about a second of waiting in all.
const dumpAttempts = 45

// RetryDump repeats a netlink dump while the kernel marks it NLM_F_DUMP_INTR, since such a dump may skip entries.
func RetryDump[T any](dump func() (T, error)) (T, error) {
	for attempt := range dumpAttempts {
		result, err := dump()
		if !errors.Is(err, nl.ErrDumpInterrupted) {
			return result, err
		}
		time.Sleep(time.Duration(attempt) * time.Millisecond)
	}
	var none T
	return none, fmt.Errorf("it changed during each of %d readings; try again", dumpAttempts)
}

// routeSocket is an rtnetlink socket with strict checking, without which the kernel ignores a dump's filters.
type routeSocket struct {
	handle nl.SocketHandle
}

func openRouteSocket() (*routeSocket, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	// Kernels before 4.20 refuse this and send everything, so the readers filter too.
	_ = unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1)
	return &routeSocket{nl.SocketHandle{Socket: socket}}, nil
}

func (s *routeSocket) close() { s.handle.Close() }

func (s *routeSocket) request(command, flags int, parts ...nl.NetlinkRequestData) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(command, flags)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: &s.handle}
	request.Data = parts
	return request
}

func (s *routeSocket) dump(command int, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	return RetryDump(func() ([][]byte, error) {
		return s.request(command, unix.NLM_F_DUMP, parts...).Execute(unix.NETLINK_ROUTE, 0)
	})
}

// attributes is one level of a netlink message. What is missing or malformed reads as empty.
type attributes []netlink.Attribute

func parseAttributes(data []byte) attributes {
	attrs, _ := netlink.UnmarshalAttributes(data)
	return attrs
}

// value returns the first attribute of that type, or nil.
func (attrs attributes) value(kind uint16) []byte {
	for _, attr := range attrs {
		if attr.Type&nl.NLA_TYPE_MASK == kind {
			return attr.Data
		}
	}
	return nil
}

func (attrs attributes) nested(kind uint16) attributes { return parseAttributes(attrs.value(kind)) }

func (attrs attributes) text(kind uint16) string { return unix.ByteSliceToString(attrs.value(kind)) }

// number reads 8, 16 or 32 bits in the host's byte order.
func (attrs attributes) number(kind uint16) uint32 {
	switch value := attrs.value(kind); len(value) {
	case 1:
		return uint32(value[0])
	case 2:
		return uint32(binary.NativeEndian.Uint16(value))
	case 4:
		return binary.NativeEndian.Uint32(value)
	}
	return 0
}

// address reads the first of these attributes that holds one.
func (attrs attributes) address(kinds ...uint16) netip.Addr {
	for _, kind := range kinds {
		if addr, ok := netip.AddrFromSlice(attrs.value(kind)); ok {
			return addr
		}
	}
	return netip.Addr{}
}
