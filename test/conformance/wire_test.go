package conformance

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// wire is the far end of one of the node's devices. The kernel receives a packet within the write
// that sends it, so no test has to wait to know that one was dropped.
type wire struct {
	*lab.Tap
	n    *node
	name string
}

// uplink gives the node its eth0, with the default routes.
func (n *node) uplink() *wire {
	n.t.Helper()
	eth0 := n.tap("eth0", nodeAddresses...)
	link, err := n.Link("eth0")
	// Nobody answers ARP on a wire, so what the node sends would never leave.
	n.must(err, n.Netlink.LinkSetARPOff(link), n.Route("eth0", "", "0.0.0.0/0", "::/0"))
	return eth0
}

func (n *node) tap(name string, addresses ...string) *wire {
	n.t.Helper()
	return n.device(name, unix.IFF_TAP, addresses)
}

func (n *node) tun(name string, addresses ...string) *wire {
	n.t.Helper()
	return n.device(name, unix.IFF_TUN, addresses)
}

func (n *node) device(name string, kind uint16, addresses []string) *wire {
	n.t.Helper()
	tap := labtest.Keep(n.t, func() (*lab.Tap, error) { return n.TapWithFlags(name, kind|unix.IFF_VNET_HDR, addresses...) })
	return &wire{Tap: tap, n: n, name: name}
}

// toward returns the same wire with its frames addressed to a device above it, such as a bridge.
func (w *wire) toward(name string) *wire {
	w.n.t.Helper()
	link, err := w.n.Link(name)
	w.n.must(err)
	tap := *w.Tap
	tap.MAC = link.Attrs().HardwareAddr
	return &wire{Tap: &tap, n: w.n, name: w.name + " toward " + name}
}

// virtioHeader asks that only 14 bytes be linear, which the driver heeds in a packet longer than a page.
var virtioHeader = append(binary.NativeEndian.AppendUint16([]byte{0, 0}, 14), make([]byte, 6)...)

func (w *wire) inject(data []byte) {
	if _, err := w.Write(append(bytes.Clone(virtioHeader), data...)); err != nil {
		w.n.t.Errorf("inject on %s: %v", w.name, err)
	}
}

// encode builds a packet anew. It returns what to inject, and the part that the transport layer should get.
func (w *wire) encode(p packet) (frames [][]byte, segment []byte) {
	plain := p.datagram()
	datagrams := []datagram{plain}
	if p.shape != nil {
		datagrams = p.shape(plain)
	}
	if p.mac == nil {
		p.mac = w.MAC
	}
	for _, d := range datagrams {
		data := d.bytes()
		if len(w.MAC) > 0 {
			data = frame(p.mac, p.tags, etherType(d.from), data)
		}
		frames = append(frames, data)
	}
	return frames, plain.body
}

// carries returns a probe that arrives when the node's transport layer gets the packet, unchanged.
func (w *wire) carries(p packet) probe {
	w.n.t.Helper()
	socket := w.n.rawSocket(p.to.Is6(), p.protocol)
	return w.carriesTo(p, func(segment []byte) bool { return received(socket, segment) })
}

// forwards returns a probe that arrives when the packet leaves the node by another wire.
func (w *wire) forwards(p packet, out *wire) probe {
	w.n.t.Helper()
	p.note += "for " + out.name
	return w.carriesTo(p, out.emitted)
}

func (w *wire) carriesTo(p packet, found func(segment []byte) bool) probe {
	return probe{name: fmt.Sprintf("%s on %s", p, w.name), instant: true, send: func() (func() bool, func()) {
		frames, segment := w.encode(p)
		for _, data := range frames {
			w.inject(data)
		}
		return settled(found(segment))
	}}
}

// settled is what send returns for an attempt that is over.
func settled(arrived bool) (func() bool, func()) { return func() bool { return arrived }, func() {} }

// emitted reads all that the node has sent on the wire, and reports whether some of it held the bytes.
func (w *wire) emitted(part []byte) (found bool) {
	conn, err := w.SyscallConn()
	if err == nil {
		err = conn.Control(func(fd uintptr) { found = received(int(fd), part) })
	}
	if err != nil {
		w.n.t.Errorf("read %s: %v", w.name, err)
	}
	return found
}

// received empties a descriptor that does not block, and reports whether a packet held the bytes.
func received(fd int, part []byte) (found bool) {
	var buffer [8192]byte
	for {
		size, err := unix.Read(fd, buffer[:])
		if err != nil {
			return found
		}
		found = found || bytes.Contains(buffer[:size], part)
	}
}

type rawKind struct {
	ipv6     bool
	protocol policy.Protocol
}

// rawSocket returns a socket that gets each packet of a protocol that has passed every hook and has been
// reassembled. So it sees all that a listener could, and also what the transport layer would refuse.
func (n *node) rawSocket(ipv6 bool, protocol policy.Protocol) int {
	n.t.Helper()
	kind, domain := rawKind{ipv6, protocol}, unix.AF_INET
	if ipv6 {
		domain = unix.AF_INET6
	}
	if _, found := n.sockets[kind]; !found {
		n.sockets[kind] = n.socket(n.Namespace, domain, unix.SOCK_RAW, int(protocol))
	}
	return n.sockets[kind]
}

// socket opens a socket that does not block and lasts as long as the test.
func (n *node) socket(ns *lab.Namespace, domain, kind, protocol int) int {
	n.t.Helper()
	fd, err := lab.Get(ns, func() (int, error) {
		return unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	})
	n.must(err)
	n.t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

// basics is what the standard policy does to plain packets that are addressed to the node.
func (w *wire) basics() []want {
	w.n.t.Helper()
	return dualStack(func(f family) []want {
		return []want{
			w.carries(tcp(f.outsider, f.node, 10255)).droppedBy("kubelet"),
			w.carries(udp(f.outsider, f.node, 8472)).droppedBy("overlay"),
			w.carries(tcp(f.member, f.node, 10255)).passes(),
			w.carries(udp(f.member, f.node, 8472)).passes(),
			w.carries(tcp(f.outsider, f.node, openPort)).passes(),
		}
	})
}

// sends makes the node send a packet of any protocol.
func (n *node) sends(p packet) {
	n.t.Helper()
	n.must(unix.Sendto(n.rawSocket(p.to.Is6(), unix.IPPROTO_RAW), p.datagram().bytes(), 0, inFamily(at(p.to, 0))))
}

// inFamily is sockaddr for a socket of the address's own family.
func inFamily(to netip.AddrPort) unix.Sockaddr {
	if to.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	return sockaddr(to)
}
