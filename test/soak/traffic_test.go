//go:build soak

package soak

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const (
	guardedRule = "kubelet"
	guardedPort = 10255
	// replyPort is guarded too, and the node sends from it.
	replyPort = 10256
)

// tally counts packets. Nothing is sent twice, so one that is missing stays missing.
type tally struct{ Allowed, Lost, Forbidden, Leaked uint64 }

// traffic sends rounds of packets over both IP versions.
type traffic struct {
	t   *testing.T
	net *lab.Topology
	// allowed holds UDP sockets that expect an echo: the member's to the node, and the node's to the outsider.
	allowed []net.Conn
	// forbidden holds the outsider's UDP sockets.
	forbidden []net.Conn

	sent           tally
	leaked, rounds atomic.Uint64
}

func newTraffic(t *testing.T, topology *lab.Topology) *traffic {
	f := &traffic{t: t, net: topology}
	const echoPort = 7
	labtest.Echo(t, topology.Node.Namespace, "udp", guardedPort)
	labtest.Echo(t, topology.Outsider.Namespace, "udp", echoPort)
	dial := func(h *lab.Host, from, to netip.AddrPort) net.Conn {
		return labtest.Keep(t, func() (net.Conn, error) { return h.DialFrom(t.Context(), "udp", from, to) })
	}
	for i, node := range topology.Node.Addrs() {
		guarded, outsider := netip.AddrPortFrom(node, guardedPort), topology.Outsider.Addrs()[i]
		f.allowed = append(f.allowed, dial(topology.Member, netip.AddrPort{}, guarded),
			dial(topology.Node, netip.AddrPortFrom(node, replyPort), netip.AddrPortFrom(outsider, echoPort)))
		f.forbidden = append(f.forbidden, dial(topology.Outsider, netip.AddrPort{}, guarded))
		for _, protocol := range []string{"tcp", "udp"} {
			f.watch([]string{"ip4:", "ip6:"}[i]+protocol, outsider)
		}
	}
	return f
}

// watch counts the outsider's packets for the guarded port that get as far as the node's transport layer.
func (f *traffic) watch(network string, outsider netip.Addr) {
	raw := labtest.Keep(f.t, func() (*net.IPConn, error) {
		return lab.Get(f.net.Node.Namespace, func() (*net.IPConn, error) { return net.ListenIP(network, nil) })
	})
	go func() {
		segment := make([]byte, 1500)
		for {
			size, from, err := raw.ReadFromIP(segment)
			if err != nil {
				return
			}
			if size >= 4 && from.IP.Equal(outsider.AsSlice()) && binary.BigEndian.Uint16(segment[2:]) == guardedPort {
				f.leaked.Add(1)
			}
		}
	}()
}

// syn sends one SYN from the outsider, by giving up on a connection at once.
func (f *traffic) syn(to netip.Addr) error {
	return f.net.Outsider.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		if err = unix.Connect(fd, &unix.SockaddrInet6{Addr: to.As16(), Port: guardedPort}); errors.Is(err, unix.EINPROGRESS) {
			err = nil
		}
		return errors.Join(err, unix.Close(fd))
	})
}

func (f *traffic) round() {
	for i, conn := range f.forbidden {
		_, err := conn.Write([]byte("forbidden"))
		if err = errors.Join(err, f.syn(f.net.Node.Addrs()[i])); err != nil {
			f.t.Error(err)
		}
		f.sent.Forbidden += 2
	}
	for _, conn := range f.allowed {
		f.sent.Allowed++
		if err := lab.Exchange(conn, lab.Patience); err != nil {
			f.t.Errorf("%s to %s: %v", conn.LocalAddr(), conn.RemoteAddr(), err)
			f.sent.Lost++
		}
	}
	f.rounds.Add(1)
}

// checkUnguarded shows that every forbidden packet would be noticed, and starts the count afresh.
func (f *traffic) checkUnguarded() {
	f.round()
	labtest.Eventually(f.t, func() error {
		if seen := f.leaked.Load(); seen != f.sent.Forbidden {
			return fmt.Errorf("unguarded, %d of the outsider's %d packets were seen", seen, f.sent.Forbidden)
		}
		return nil
	})
	f.sent = tally{}
	f.leaked.Store(0)
}

// start sends rounds until stop is called.
func (f *traffic) start() (stop func() tally) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var sender sync.WaitGroup
	sender.Go(func() {
		for ctx.Err() == nil {
			f.round()
			time.Sleep(100 * time.Microsecond)
		}
	})
	f.t.Cleanup(sender.Wait)
	return func() tally {
		cancel()
		sender.Wait()
		f.sent.Leaked = f.leaked.Load()
		return f.sent
	}
}

// awaitRound returns when a whole round has been sent.
func (f *traffic) awaitRound() {
	whole := f.rounds.Load() + 2
	labtest.Eventually(f.t, func() error {
		if f.rounds.Load() < whole {
			return errors.New("the traffic has stalled")
		}
		return nil
	})
}
