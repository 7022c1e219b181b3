package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const watchedGroups = unix.RTMGRP_LINK | unix.RTMGRP_TC |
	unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE

// Watch signals when a link, an address, a local route, a qdisc or a tc filter may have changed.
// Changes that come faster than they are received share one signal.
// The channel is closed when ctx ends or the watch fails.
func Watch(ctx context.Context) (<-chan struct{}, error) {
	socket, err := subscribe()
	if err != nil {
		return nil, fmt.Errorf("watch the interfaces: %w", err)
	}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	changed := make(chan struct{}, 1)
	go func() {
		defer close(changed)
		defer stop()
		defer socket.Close()
		// That a message came is all that matters, so the kernel may cut it short.
		var start [unix.SizeofNlMsghdr]byte
		for {
			// ENOBUFS says that messages were lost, which is as good as one.
			if _, err := socket.Read(start[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
			select {
			case changed <- struct{}{}:
			default:
			}
		}
	}()
	return changed, nil
}

func subscribe() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	filter := withoutOrdinaryRoutes()
	err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER,
		&unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
	if err == nil {
		err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: watchedGroups})
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "netlink"), nil
}

// withoutOrdinaryRoutes is a socket filter that discards routes outside the local table,
// so that a routing daemon's churn never leaves the kernel.
func withoutOrdinaryRoutes() [7]unix.SockFilter {
	const (
		typeOffset  = 4                       // nlmsghdr.nlmsg_type
		tableOffset = unix.SizeofNlMsghdr + 4 // rtmsg.rtm_table
		ifEqual     = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	)
	// The filter loads in network byte order what netlink wrote in the host's.
	loaded := func(n uint16) uint32 {
		return uint32(binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, n)))
	}
	return [...]unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_ABS, K: typeOffset},
		{Code: ifEqual, K: loaded(unix.RTM_NEWROUTE), Jt: 1},
		{Code: ifEqual, K: loaded(unix.RTM_DELROUTE), Jf: 2},
		{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: tableOffset},
		{Code: ifEqual, K: unix.RT_TABLE_LOCAL, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: ^uint32(0)}, // keep
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},          // discard
	}
}
