package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
)

const (
	routeGroups = unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE
	linkGroups  = unix.RTMGRP_LINK | unix.RTMGRP_TC | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	ruleGroups  = 1<<(unix.RTNLGRP_IPV4_RULE-1) | 1<<(unix.RTNLGRP_IPV6_RULE-1) | 1<<(unix.RTNLGRP_NEXTHOP-1)

	// routeInterval is the least time between two signals for routes, of which a CNI may change thousands.
	routeInterval = time.Second
)

// Watch signals when a link, an address, a local route, a qdisc or a tc filter may have changed, and on a
// host with a PublicOnly interface, any route or routing rule. Changes that come faster than they are
// received share one signal. The channel is closed when ctx ends or the watch fails.
func Watch(ctx context.Context) (<-chan struct{}, error) {
	filter := withoutOrdinaryRoutes()
	links, linksErr := subscribe(linkGroups|routeGroups, filter[:])
	routes, routesErr := subscribe(routeGroups|ruleGroups, nil)
	// The goroutines may run in another namespace, so their socket is opened here.
	reader, readerErr := openRouteSocket()
	closeAll := func() {
		_, _ = links.Close(), routes.Close()
		if reader != nil {
			reader.close()
		}
	}
	if err := errors.Join(linksErr, routesErr, readerErr); err != nil {
		closeAll()
		return nil, fmt.Errorf("watch the interfaces: %w", err)
	}

	changed := make(chan struct{}, 1)
	signal := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, func() { _, _ = links.Close(), routes.Close() })
	group.Go(func() error {
		for {
			if err := awaitMessage(links); err != nil {
				return err
			}
			signal()
		}
	})
	group.Go(func() error { return watchRoutes(ctx, routes, reader, signal) })
	go func() {
		_ = group.Wait()
		closeAll()
		close(changed)
	}()
	return changed, nil
}

// watchRoutes leaves its socket unread between signals, so the kernel discards most of a storm.
func watchRoutes(ctx context.Context, routes *os.File, reader *routeSocket, signal func()) error {
	const drainTime = 10 * time.Millisecond
	for {
		if err := errors.Join(routes.SetReadDeadline(time.Time{}), awaitMessage(routes)); err != nil {
			return err
		}
		for err := routes.SetReadDeadline(time.Now().Add(drainTime)); err == nil; {
			err = awaitMessage(routes)
		}
		if s, err := readLinksAndLocal(reader); err != nil || s.hasPublicOnly(addrset.IPv4) || s.hasPublicOnly(addrset.IPv6) {
			signal()
		}
		select {
		case <-ctx.Done():
		case <-time.After(routeInterval):
		}
	}
}

// awaitMessage lets the kernel cut the message short, since that one came is all that matters.
func awaitMessage(socket *os.File) error {
	var start [unix.SizeofNlMsghdr]byte
	// ENOBUFS says that messages were lost, which is as good as one.
	if _, err := socket.Read(start[:]); !errors.Is(err, unix.ENOBUFS) {
		return err
	}
	return nil
}

func subscribe(groups uint32, filter []unix.SockFilter) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	if filter != nil {
		err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER,
			&unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
	}
	if err == nil {
		err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups})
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
