package lab

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"
)

// Listen opens a TCP listener in the namespace. An address such as ":10255" takes both IP versions.
func (ns *Namespace) Listen(address string) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1} // A slow test would find the probes and their answers in its counts.
	config.SetMultipathTCP(false)
	return Get(ns, func() (net.Listener, error) { return config.Listen(context.Background(), "tcp", address) })
}

// ListenUDP opens a UDP socket in the namespace. Port 0 picks a free one.
func (ns *Namespace) ListenUDP(port uint16) (*net.UDPConn, error) {
	return Get(ns, func() (*net.UDPConn, error) { return net.ListenUDP("udp", &net.UDPAddr{Port: int(port)}) })
}

// Echo serves a "tcp" or "udp" port on every address, and sends back what it gets.
// Closing it leaves accepted connections open until their peers close them.
func (ns *Namespace) Echo(network string, port uint16) (io.Closer, error) {
	if network == "udp" {
		conn, err := ns.ListenUDP(port)
		if err != nil {
			return nil, err
		}
		go echoDatagrams(conn)
		return conn, nil
	}
	listener, err := ns.Listen(fmt.Sprintf(":%d", port))
	if err != nil {
		return nil, err
	}
	go echoStreams(listener)
	return listener, nil
}

func echoDatagrams(conn *net.UDPConn) {
	buffer := make([]byte, 1<<16)
	for {
		n, peer, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return
		}
		_, _ = conn.WriteToUDPAddrPort(buffer[:n], peer)
	}
}

func echoStreams(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			// Hiding the type keeps io.Copy from splicing, whose pooled pipes would look like leaked descriptors.
			_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
			_ = conn.Close()
		}()
	}
}

// DialContext connects from the namespace to a numeric address. It suits http.Transport.
func (ns *Namespace) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	to, err := netip.ParseAddrPort(address)
	if err != nil {
		// A name would be resolved, and perhaps dialled, on goroutines outside the namespace.
		return nil, fmt.Errorf("dial %s: the address must be numeric: %w", address, err)
	}
	return ns.DialFrom(ctx, network, netip.AddrPort{}, to)
}

// DialFrom connects from a chosen source. The kernel picks what from leaves zero: address, port or both.
func (ns *Namespace) DialFrom(ctx context.Context, network string, from, to netip.AddrPort) (net.Conn, error) {
	dialer := net.Dialer{KeepAlive: -1}
	if strings.HasPrefix(network, "udp") {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(from)
	} else {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(from)
	}
	return Get(ns, func() (net.Conn, error) { return dialer.DialContext(ctx, network, to.String()) })
}

// HTTPClient returns a client that opens a new connection from the namespace for each request.
func (ns *Namespace) HTTPClient() *http.Client {
	return &http.Client{Timeout: Patience, Transport: &http.Transport{DialContext: ns.DialContext, DisableKeepAlives: true}}
}

// Reach connects to an Echo server and exchanges a message with it, all within the timeout.
func (ns *Namespace) Reach(network string, to netip.AddrPort, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	conn, err := ns.DialFrom(ctx, network, netip.AddrPort{}, to)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	deadline, _ := ctx.Deadline()
	return Exchange(conn, time.Until(deadline))
}

// Exchange sends a message to an Echo server and checks that it comes back within the timeout.
func Exchange(conn net.Conn, timeout time.Duration) error {
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	sent := rand.Text()
	if _, err := io.WriteString(conn, sent); err != nil {
		return err
	}
	got := make([]byte, len(sent))
	if _, err := io.ReadFull(conn, got); err != nil {
		return err
	}
	if string(got) != sent {
		return fmt.Errorf("sent %q and got %q back", sent, got)
	}
	return nil
}

// Send sends one datagram and waits for nothing. Reach with a short timeout may give up before it has sent.
func (ns *Namespace) Send(to netip.AddrPort) error {
	conn, err := ns.DialContext(context.Background(), "udp", to.String())
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Write([]byte("?"))
	return err
}
