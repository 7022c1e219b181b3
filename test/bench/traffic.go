package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
)

// The workloads' names.
const (
	synFlood  = "syn"
	udpFlood  = "udp"
	allowed   = "members"
	unguarded = "unguarded"
	outgoing  = "outgoing"
	answers   = "answers"
	ownFlows  = "own-flows"
)

// workload is a kind of traffic.
type workload struct {
	name, title string
	// port is the node's.
	port                     uint16
	members, dropped, leaves bool
	// sources narrows a flood from members to so many.
	sources int
}

var (
	outsidersSYNs = workload{name: synFlood, title: "Outsiders' SYNs, dropped", port: kubeletPort, dropped: true}
	outsidersUDP  = workload{name: udpFlood, title: "Outsiders' UDP, dropped", port: overlayPort, dropped: true}
	membersUDP    = workload{name: allowed, title: "Members' UDP to a guarded port", port: overlayPort, members: true}

	workloads = []workload{
		outsidersSYNs, outsidersUDP, membersUDP,
		{name: unguarded, title: "UDP to an unguarded port", port: openPort},
		{name: outgoing, title: "UDP from an unguarded port", port: openPort, leaves: true},
		{name: answers, title: "UDP from a guarded port to members", port: overlayPort, members: true, leaves: true},
		{name: ownFlows, title: "UDP from a guarded port to outsiders", port: overlayPort, leaves: true},
	}
)

// peers returns the other end of each packet. What passes has only one round's worth,
// so that every round but the first finds its flows known.
func (w workload) peers(z *zone, perRound int) []addrset.Addr {
	switch {
	case w.dropped && w.members:
		return z.someMembers[:cmp.Or(w.sources, poolSize)]
	case w.dropped:
		return z.outsiders
	case w.members:
		return z.someMembers[:perRound]
	}
	return z.outsiders[:perRound]
}

// frames returns what the peers send.
func (w workload) frames(z *zone, perRound int) ([][]byte, error) {
	sources := w.peers(z, perRound)
	frames := make([][]byte, len(sources))
	buffer := gopacket.NewSerializeBuffer()
	for i, source := range sources {
		if err := w.serialize(buffer, z, source); err != nil {
			return nil, err
		}
		frames[i] = slices.Clone(buffer.Bytes())
	}
	return frames, nil
}

func (w workload) serialize(buffer gopacket.SerializeBuffer, z *zone, source addrset.Addr) error {
	const sourcePort, frameSize = 40000, 80
	var transport interface {
		gopacket.SerializableLayer
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	} = &layers.UDP{SrcPort: sourcePort, DstPort: layers.UDPPort(w.port)}
	protocol, headers := layers.IPProtocolUDP, byFamily(z.family, 14+20+8, 14+40+8)
	if w.port == kubeletPort {
		transport = &layers.TCP{SrcPort: sourcePort, DstPort: layers.TCPPort(w.port), SYN: true, Window: 65535}
		protocol, headers = layers.IPProtocolTCP, headers+12
	}
	from, to := net.IP(source.IP(z.family).AsSlice()), net.IP(z.nodeAddress().AsSlice())
	var network interface {
		gopacket.SerializableLayer
		gopacket.NetworkLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: from, DstIP: to}
	if z.family == addrset.IPv6 {
		network = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: protocol, SrcIP: from, DstIP: to}
	}
	if err := transport.SetNetworkLayerForChecksum(network); err != nil {
		return err
	}
	ethernet := &layers.Ethernet{SrcMAC: routerMAC, DstMAC: nodeMAC, EthernetType: byFamily(z.family, layers.EthernetTypeIPv4, layers.EthernetTypeIPv6)}
	return gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true},
		ethernet, network, transport, gopacket.Payload(make([]byte, frameSize-headers)))
}

// inject writes count frames to the tap, from first on and round again.
func (n *node) inject(frames [][]byte, first, count int) error {
	return rawly(n.tap, func(fd uintptr) error {
		for i := range count {
			frame := frames[(first+i)%len(frames)]
			if _, _, errno := unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&frame[0])), uintptr(len(frame))); errno != 0 {
				return errno
			}
		}
		return nil
	})
}

// rawly lends out a descriptor, for calls that never wait. That keeps Go's scheduler out of a figure.
func rawly(file syscall.Conn, use func(fd uintptr) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = use(fd) })
	return errors.Join(closed, err)
}

// receive injects count frames, checks that all or none were delivered, and returns the nanoseconds of CPU for one.
func (n *node) receive(f addrset.Family, frames [][]byte, first, count int, deliver bool) (float64, error) {
	before, err := n.delivered(f)
	if err != nil {
		return 0, err
	}
	spent, err := cpuSpent(unix.CLOCK_THREAD_CPUTIME_ID, func() error { return n.inject(frames, first, count) })
	if err != nil {
		return 0, err
	}
	want := 0
	if deliver {
		want = count
	}
	after, err := n.delivered(f)
	if err == nil && after-before != want {
		err = fmt.Errorf("wrong verdicts: %d of %d packets were delivered, want %d", after-before, count, want)
	}
	return float64(spent) / float64(count), err
}

// transmit sends a datagram to each peer, checks that all left, and returns the nanoseconds of CPU for one.
func (n *node) transmit(f addrset.Family, port uint16, peers []addrset.Addr) (float64, error) {
	// No peer sends from this port, so these flows let none of the other workloads in.
	const peerPort = 53
	destinations := make([]unix.SockaddrInet6, len(peers))
	for i, peer := range peers {
		destinations[i] = unix.SockaddrInet6{Addr: peer.IP(f).As16(), Port: peerPort}
	}
	payload := []byte("thirty-two bytes sent by a node.")
	n.drain(nil)
	var total time.Duration
	// The tap is emptied often, as a NIC would be: a long queue would push the packets out of the cache.
	for batch := range slices.Chunk(destinations, 100) {
		spent, err := cpuSpent(unix.CLOCK_THREAD_CPUTIME_ID, func() error {
			return rawly(n.sockets[port], func(fd uintptr) (err error) {
				for i := 0; i < len(batch) && err == nil; i++ {
					err = unix.Sendto(int(fd), payload, 0, &batch[i])
				}
				return err
			})
		})
		if err != nil {
			return 0, err
		}
		if left := n.drain(payload); left != len(batch) {
			return 0, fmt.Errorf("wrong verdicts: %d of %d packets left", left, len(batch))
		}
		total += spent
	}
	return float64(total) / float64(len(peers)), nil
}

// drain reads what the node has sent, and counts the frames that end in payload.
func (n *node) drain(payload []byte) (count int) {
	_ = rawly(n.tap, func(fd uintptr) error {
		for frame := make([]byte, 2048); ; {
			size, err := unix.Read(int(fd), frame)
			if err != nil {
				return err
			}
			if bytes.HasSuffix(frame[:size], payload) {
				count++
			}
		}
	})
	return count
}
