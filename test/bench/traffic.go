package main

import (
	"fmt"
	"net"
	"slices"
	"time"
	"unsafe"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/lab"
)

// The workloads' names.
const (
	synFlood  = "syn"
	udpFlood  = "udp"
	allowed   = "members"
	unguarded = "unguarded"
	bothCores = "two-cores"
)

// workload is a kind of traffic.
type workload struct {
	name, title string
	port        uint16
	dropped     bool
	cores       int
}

var workloads = []workload{
	{synFlood, "Outsiders' SYNs, dropped", kubeletPort, true, 1},
	{udpFlood, "Outsiders' UDP, dropped", overlayPort, true, 1},
	{allowed, "Members' UDP to a guarded port, delivered", overlayPort, false, 1},
	{unguarded, "UDP to an unguarded port, delivered", openPort, false, 1},
	{bothCores, "Outsiders' SYNs on two cores at once, dropped", kubeletPort, true, 2},
}

// frames returns the workload's frames, each from another source.
// What is delivered has only one round's worth, so that every round but the first finds its flows in conntrack.
func (w workload) frames(z *zone, perRound int) ([][]byte, error) {
	sources := z.outsiders
	if w.name == allowed {
		sources = z.someMembers
	}
	if !w.dropped {
		sources = sources[:perRound]
	}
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
	if w.port == kubeletPort || w.port == etcdPort {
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

// send writes count frames, from first on and round again, and returns the CPU time that the thread spent.
func send(tap *lab.Tap, frames [][]byte, first, count int) (spent time.Duration, err error) {
	raw, err := tap.SyscallConn()
	if err != nil {
		return 0, err
	}
	if closed := raw.Control(func(fd uintptr) {
		spent, err = cpuSpent(unix.CLOCK_THREAD_CPUTIME_ID, func() error {
			for i := range count {
				// A raw call keeps Go's scheduler out of the figure. The write never waits.
				frame := frames[(first+i)%len(frames)]
				if _, _, errno := unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&frame[0])), uintptr(len(frame))); errno != 0 {
					return errno
				}
			}
			return nil
		})
	}); closed != nil {
		return 0, closed
	}
	return spent, err
}

// burst sends count frames on each of the workload's cores, checks that all or none were delivered,
// and returns the nanoseconds of CPU for one.
func (n *node) burst(w workload, f addrset.Family, frames [][]byte, first, count int, deliver bool) (float64, error) {
	before, err := n.delivered(f)
	if err != nil {
		return 0, err
	}
	var spent [2]time.Duration
	var senders errgroup.Group
	for core := range w.cores {
		senders.Go(func() error {
			return onCore(core, w.cores, func() (err error) {
				spent[core], err = send(n.tap, frames, first+core*len(frames)/2, count)
				return err
			})
		})
	}
	if err := senders.Wait(); err != nil {
		return 0, err
	}
	sent, want := count*w.cores, 0
	if deliver {
		want = sent
	}
	after, err := n.delivered(f)
	if err == nil && after-before != want {
		err = fmt.Errorf("wrong verdicts: %d of %d packets were delivered, want %d", after-before, sent, want)
	}
	return float64(spent[0]+spent[1]) / float64(sent), err
}
