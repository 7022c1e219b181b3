package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// dumpAttempts bounds the retries of one dump, to about a second of waiting in all.
const dumpAttempts = 45

// Whole repeats a netlink dump until no concurrent change interrupts it, since such a dump may skip entries.
func Whole[T any](dump func() (T, error)) (T, error) {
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

func (s *routeSocket) dump(command int, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	return Whole(func() ([][]byte, error) {
		request := nl.NewNetlinkRequest(command, unix.NLM_F_DUMP)
		request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: &s.handle}
		request.Data = parts
		return request.Execute(unix.NETLINK_ROUTE, 0)
	})
}

// attributes yields the type and value of each netlink attribute, without allocating.
func attributes(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(data) >= unix.SizeofNlAttr {
			length := int(binary.NativeEndian.Uint16(data))
			if length < unix.SizeofNlAttr || length > len(data) {
				return
			}
			if !yield(binary.NativeEndian.Uint16(data[2:])&nl.NLA_TYPE_MASK, data[unix.SizeofNlAttr:length]) {
				return
			}
			data = data[min((length+3)&^3, len(data)):]
		}
	}
}

// attribute returns the value of the first attribute of that type, or nil.
func attribute(data []byte, want uint16) []byte {
	for kind, value := range attributes(data) {
		if kind == want {
			return value
		}
	}
	return nil
}

// number reads an attribute that holds 16 or 32 bits in the host's byte order. A missing one is zero.
func number(value []byte) uint32 {
	switch len(value) {
	case 2:
		return uint32(binary.NativeEndian.Uint16(value))
	case 4:
		return binary.NativeEndian.Uint32(value)
	}
	return 0
}
