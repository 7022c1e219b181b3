package conformance

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

var (
	at       = netip.AddrPortFrom
	networks = []string{"tcp", "udp"}
)

// dials returns a probe that arrives when an echo server answers a real socket.
func dials(h *lab.Host, network string, to netip.AddrPort) probe {
	return dialsFrom(h, network, netip.AddrPort{}, to)
}

// fromPort is a source whose address the kernel picks.
func fromPort(port uint16) netip.AddrPort { return at(netip.Addr{}, port) }

func dialsFrom(h *lab.Host, network string, from, to netip.AddrPort) probe {
	name := fmt.Sprintf("%s socket of %s (%s, port %d) to %s", network, h.V4, from.Addr(), from.Port(), to)
	return inBackground(name, func(ctx context.Context) error {
		conn, err := h.DialFrom(ctx, network, from, to)
		if err != nil {
			return err
		}
		defer abort(conn)
		defer context.AfterFunc(ctx, func() { abort(conn) })()
		return lab.Exchange(conn, lab.Patience)
	})
}

// inBackground returns a probe that arrives when attempt succeeds. The attempt must end with its context.
func inBackground(name string, attempt func(context.Context) error) probe {
	return probe{name: name, send: func() (func() bool, func()) {
		ctx, cancel := context.WithCancel(context.Background())
		var arrived atomic.Bool
		done := make(chan struct{})
		go func() {
			defer close(done)
			arrived.Store(attempt(ctx) == nil)
		}()
		return arrived.Load, func() { cancel(); <-done }
	}}
}

// abort closes a socket so that it sends nothing later, and its port is free at once.
func abort(conn net.Conn) {
	if stream, ok := conn.(*net.TCPConn); ok {
		_ = stream.SetLinger(0)
	}
	_ = conn.Close()
}

// echo serves TCP and UDP ports.
func (n *node) echo(h *lab.Host, ports ...uint16) {
	n.t.Helper()
	for _, network := range networks {
		labtest.Echo(n.t, h.Namespace, network, ports...)
	}
}

// stream is both ends of an established TCP connection.
type stream struct{ client, server net.Conn }

func (n *node) listen(h *lab.Host, port uint16) net.Listener {
	n.t.Helper()
	return labtest.Keep(n.t, func() (net.Listener, error) { return h.Listen(fmt.Sprintf(":%d", port)) })
}

func (n *node) connect(client *lab.Host, from, to netip.AddrPort, listener net.Listener) stream {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(n.t.Context(), lab.Patience)
	defer cancel()
	var s stream
	var err error
	s.client, err = client.DialFrom(ctx, "tcp", from, to)
	n.must(err, listener.(*net.TCPListener).SetDeadline(time.Now().Add(lab.Patience)))
	s.server, err = listener.Accept()
	n.must(err)
	n.t.Cleanup(func() { abort(s.client); abort(s.server) })
	return s
}

func (s stream) upward() probe   { return speaks(s.client, s.server) }
func (s stream) downward() probe { return speaks(s.server, s.client) }

// speaks returns a probe that arrives when a byte written to one socket is read from the other.
func speaks(from, to net.Conn) probe {
	return inBackground(fmt.Sprintf("data from %s to %s", from.LocalAddr(), to.LocalAddr()), func(ctx context.Context) error {
		if err := to.SetReadDeadline(time.Time{}); err != nil {
			return err
		}
		defer context.AfterFunc(ctx, func() { _ = to.SetReadDeadline(time.Now()) })()
		if _, err := from.Write([]byte{1}); err != nil {
			return err
		}
		_, err := to.Read(make([]byte, 1))
		return err
	})
}

// asks returns a probe that arrives when an echo server answers a socket that is not connected, as a DNS or NTP client's.
func asks(h *lab.Host, from uint16, to netip.AddrPort) probe {
	return inBackground(fmt.Sprintf("query from port %d to %s", from, to), func(ctx context.Context) error {
		socket, err := h.ListenUDP(from)
		if err != nil {
			return err
		}
		defer socket.Close()
		defer context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Now()) })()
		// Both ways it takes several fragments.
		query := make([]byte, 4000)
		if _, err = socket.WriteToUDPAddrPort(query, to); err == nil {
			_, err = socket.Read(query)
		}
		return err
	})
}
