package conformance

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/gopacket/gopacket"
	gp "github.com/gopacket/gopacket/layers"

	"portguard/internal/policy"
)

// packet describes a crafted packet. Each one that is built from it belongs to a new flow.
type packet struct {
	from, to netip.Addr
	protocol policy.Protocol
	port     uint16

	// note names what is unusual about the packet.
	note       string
	sourcePort uint16
	// flags are TCP's; the default is a bare SYN.
	flags   *gp.TCP
	padding int
	// shape turns the plain datagram into those that are sent.
	shape func(datagram) []datagram
	tags  []tag
	// mac replaces the receiving device's address.
	mac net.HardwareAddr
}

func tcp(from, to netip.Addr, port uint16) packet {
	return packet{from: from, to: to, protocol: policy.TCP, port: port}
}

func udp(from, to netip.Addr, port uint16) packet {
	return packet{from: from, to: to, protocol: policy.UDP, port: port}
}

func sctp(from, to netip.Addr, port uint16) packet {
	return packet{from: from, to: to, protocol: policy.SCTP, port: port}
}

// portless is a packet of another protocol, whose first bytes would be port 10255 if it had ports.
func portless(from, to netip.Addr, protocol policy.Protocol) packet {
	return packet{from: from, to: to, protocol: protocol, port: 10255}
}

// icmpMessage is an ICMP or ICMPv6 message, whose type stands in for a port.
func icmpMessage(from, to netip.Addr, kind uint16) packet {
	if from.Is6() {
		return packet{from: from, to: to, protocol: policy.ICMPv6, port: kind}
	}
	return packet{from: from, to: to, protocol: policy.ICMP, port: kind}
}

func echoRequest(from, to netip.Addr) packet {
	if from.Is6() {
		return icmpMessage(from, to, gp.ICMPv6TypeEchoRequest)
	}
	return icmpMessage(from, to, gp.ICMPv4TypeEchoRequest)
}

func echoReply(from, to netip.Addr) packet {
	if from.Is6() {
		return icmpMessage(from, to, gp.ICMPv6TypeEchoReply)
	}
	return icmpMessage(from, to, gp.ICMPv4TypeEchoReply)
}

func (p packet) fromPort(port uint16) packet {
	p.sourcePort, p.note = port, fmt.Sprint("from port ", port)
	return p
}

func (p packet) String() string {
	return fmt.Sprintf("%s from %s to %s %s", p.protocol, p.from, netip.AddrPortFrom(p.to, p.port), p.note)
}

// serial makes each packet differ from the others in its source port, fragment ID and payload.
var serial atomic.Uint32

// datagram builds the packet up to its IP header.
func (p packet) datagram() datagram {
	id := serial.Add(1)
	if p.sourcePort == 0 {
		p.sourcePort = uint16(32768 + id%28000)
	}
	d := datagram{from: p.from, to: p.to, next: gp.IPProtocol(p.protocol), id: id}
	payload := gopacket.Payload(fmt.Appendf(nil, "packet %017d%*s", id, p.padding, ""))
	switch p.protocol {
	case policy.TCP:
		header := gp.TCP{SYN: true}
		if p.flags != nil {
			header = *p.flags
		}
		header.SrcPort, header.DstPort, header.Seq, header.Window = gp.TCPPort(p.sourcePort), gp.TCPPort(p.port), id, 1024
		_ = header.SetNetworkLayerForChecksum(d.header())
		d.body = serialize(&header, payload)
	case policy.UDP:
		header := gp.UDP{SrcPort: gp.UDPPort(p.sourcePort), DstPort: gp.UDPPort(p.port)}
		_ = header.SetNetworkLayerForChecksum(d.header())
		d.body = serialize(&header, payload)
	case policy.SCTP:
		d.body = serialize(&gp.SCTP{SrcPort: gp.SCTPPort(p.sourcePort), DstPort: gp.SCTPPort(p.port)}, &gp.SCTPInit{
			SCTPChunk:   gp.SCTPChunk{Type: gp.SCTPChunkTypeInit},
			InitiateTag: id, AdvertisedReceiverWindowCredit: 1500, OutboundStreams: 1, InboundStreams: 1,
		})
	case policy.ICMP:
		d.body = serialize(&gp.ICMPv4{TypeCode: gp.CreateICMPv4TypeCode(uint8(p.port), 0)}, payload)
	case policy.ICMPv6:
		header := gp.ICMPv6{TypeCode: gp.CreateICMPv6TypeCode(uint8(p.port), 0)}
		_ = header.SetNetworkLayerForChecksum(d.header())
		d.body = serialize(&header, payload)
	default:
		d.body = append(binary.BigEndian.AppendUint32(nil, uint32(p.port)), payload...)
	}
	return d
}

// datagram is an IP packet or a fragment of one.
type datagram struct {
	from, to netip.Addr
	// next says what body starts with.
	next gp.IPProtocol
	body []byte
	id   uint32

	flowLabel uint32

	// These are IPv4's. IPv6 has extension headers, which are part of body.
	options    []gp.IPv4Option
	flags      gp.IPv4Flag
	offset     uint16
	zeroLength bool
}

type networkLayer interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

func (d datagram) header() networkLayer {
	if d.from.Is6() {
		return &gp.IPv6{FlowLabel: d.flowLabel, Version: 6, HopLimit: 255, NextHeader: d.next, SrcIP: d.from.AsSlice(), DstIP: d.to.AsSlice()}
	}
	return &gp.IPv4{
		Version: 4, TTL: 255, Protocol: d.next, SrcIP: d.from.AsSlice(), DstIP: d.to.AsSlice(),
		Id: uint16(d.id), Options: d.options, Flags: d.flags, FragOffset: d.offset,
	}
}

func (d datagram) bytes() []byte {
	if d.zeroLength {
		header := d.header().(*gp.IPv4)
		header.IHL = 5
		return serializeWith(gopacket.SerializeOptions{ComputeChecksums: true}, header, gopacket.Payload(d.body))
	}
	return serialize(d.header(), gopacket.Payload(d.body))
}

// The IPv6 extension headers.
const (
	hopByHop       = gp.IPProtocolIPv6HopByHop
	destination    = gp.IPProtocolIPv6Destination
	routing        = gp.IPProtocolIPv6Routing
	authentication = gp.IPProtocolAH
	// atomicFragment is a fragment header on a packet that is whole.
	atomicFragment = gp.IPProtocolIPv6Fragment
)

// behind puts IPv6 extension headers, outermost first, in front of the body.
func (d datagram) behind(headers ...gp.IPProtocol) datagram {
	for _, kind := range slices.Backward(headers) {
		// All zeros are valid: padding, no segments left, offset zero.
		header := make([]byte, 8)
		switch kind {
		case authentication:
			header = make([]byte, 24)
			header[1] = 4 // Unlike the others, it counts words of four bytes.
		case routing:
			header = make([]byte, 24)
			header[1] = 2
		case atomicFragment:
			binary.BigEndian.PutUint32(header[4:], d.id)
		case hopByHop, destination:
			header[2], header[3] = 1, 4 // PadN
		}
		header[0] = byte(d.next)
		d.next, d.body = kind, append(header, d.body...)
	}
	return d
}

// fragment returns the fragment that holds part of the body. An end of zero makes it the last.
func (d datagram) fragment(start, end int) datagram {
	more := uint16(1)
	if end == 0 {
		end, more = len(d.body), 0
	}
	d.body = d.body[start:end]
	if d.from.Is4() {
		d.flags, d.offset = gp.IPv4Flag(more), uint16(start/8)
		return d
	}
	d = d.behind(atomicFragment)
	binary.BigEndian.PutUint16(d.body[2:], uint16(start)|more)
	return d
}

// split returns the two fragments on either side of an offset.
func (d datagram) split(at int) []datagram { return []datagram{d.fragment(0, at), d.fragment(at, 0)} }

// tag is a VLAN tag.
type tag struct {
	kind     gp.EthernetType
	id       uint16
	priority uint8
}

var (
	peerMAC      = net.HardwareAddr{2, 0, 0, 0, 0, 9}
	broadcastMAC = gp.EthernetBroadcast
)

func etherType(addr netip.Addr) gp.EthernetType {
	if addr.Is4() {
		return gp.EthernetTypeIPv4
	}
	return gp.EthernetTypeIPv6
}

// frame puts an Ethernet header and tags in front of a payload.
func frame(to net.HardwareAddr, tags []tag, kind gp.EthernetType, payload []byte) []byte {
	for _, t := range slices.Backward(tags) {
		payload = serialize(&gp.Dot1Q{Priority: t.priority, VLANIdentifier: t.id, Type: kind}, gopacket.Payload(payload))
		kind = t.kind
	}
	return serialize(&gp.Ethernet{SrcMAC: peerMAC, DstMAC: to, EthernetType: kind}, gopacket.Payload(payload))
}

func serialize(parts ...gopacket.SerializableLayer) []byte {
	return serializeWith(gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, parts...)
}

func serializeWith(options gopacket.SerializeOptions, parts ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buffer, options, parts...); err != nil {
		panic(err) // Only a mistake in a test's own table gets here.
	}
	return buffer.Bytes()
}

// answer returns a packet that goes the other way.
func (p packet) answer() packet {
	p.from, p.to, p.sourcePort, p.port = p.to, p.from, p.port, p.sourcePort
	return p
}
