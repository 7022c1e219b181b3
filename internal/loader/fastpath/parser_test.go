package fastpath

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

var be = binary.BigEndian

// udpFrame is a datagram to guardedPort on the node, behind VLAN tags and, for IPv6, extension headers.
func udpFrame(source netip.Addr, tags int, headers ...byte) []byte {
	frame := slices.Concat(make([]byte, 12), bytes.Repeat([]byte{0x81, 0, 0, 0}, tags))
	udp := []byte{0x9c, 0x40, guardedPort >> 8, guardedPort & 0xff, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
	if source.Is4() {
		ip := []byte{0x08, 0, 0x45, 0, 0, byte(20 + len(udp)), 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0}
		return slices.Concat(frame, ip, source.AsSlice(), []byte{10, 0, 0, 5}, udp)
	}
	chain := append(slices.Clone(headers), unix.IPPROTO_UDP)
	frame = append(be.AppendUint16(append(frame, 0x86, 0xdd, 0x60, 0, 0, 0), uint16(8*len(headers)+len(udp))), chain[0], 64)
	frame = slices.Concat(frame, source.AsSlice(), netip.MustParseAddr("2001:db8::5").AsSlice())
	for _, next := range chain[1:] {
		frame = append(frame, next, 0, 0, 0, 0, 0, 0, 0)
	}
	return append(frame, udp...)
}

// modelled is a frame as a plain reading of the rules sees it.
type modelled struct {
	policy.Packet
	destination netip.Addr
	// ignored is set for what is not IP, and for later fragments.
	ignored bool
	// transport runs to the end of the frame, or of the fragment.
	transport []byte
	fragment  bool
}

func model(frame []byte) (m modelled) {
	m.Interface, m.PortsHidden = "eth0", true
	ethertype, rest := be.Uint16(frame[12:]), frame[14:]
	for ethertype == unix.ETH_P_8021Q || ethertype == unix.ETH_P_8021AD {
		if len(rest) < 4 {
			return m
		}
		ethertype, rest = be.Uint16(rest[2:]), rest[4:]
	}
	switch {
	case ethertype == unix.ETH_P_IP && len(rest) >= 20:
		m.readIPv4(rest)
	case ethertype == unix.ETH_P_IPV6 && len(rest) >= 40:
		m.readIPv6(rest)
	default:
		m.ignored = ethertype != unix.ETH_P_IP && ethertype != unix.ETH_P_IPV6
	}
	if !m.PortsHidden && m.Protocol.HasPorts() {
		if m.PortsHidden = len(m.transport) < 4; !m.PortsHidden {
			m.Port = be.Uint16(m.transport[2:])
		}
	}
	return m
}

func from(data []byte, offset int) []byte { return data[min(offset, len(data)):] }

func (m *modelled) readIPv4(ip []byte) {
	m.Source, m.destination = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
	m.Protocol, m.PortsHidden = policy.Protocol(ip[9]), false
	m.ignored, m.fragment = be.Uint16(ip[6:])&0x1fff != 0, ip[6]&0x20 != 0
	headerLength := 4 * int(ip[0]&0xf)
	if m.fragment {
		ip = ip[:min(len(ip), int(be.Uint16(ip[2:])))]
	}
	m.transport = from(ip, headerLength)
}

func (m *modelled) readIPv6(ip []byte) {
	m.Source, m.destination = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
	next, offset := ip[6], 40
	extensions := []byte{unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_FRAGMENT, unix.IPPROTO_DSTOPTS}
	for headers := 0; slices.Contains(extensions, next); headers++ {
		header := from(ip, offset)
		if headers == 12 || len(header) < 4 {
			return
		}
		length := 8 * (int(header[1]) + 1)
		if next == unix.IPPROTO_FRAGMENT {
			if be.Uint16(header[2:])&0xfff8 != 0 {
				m.ignored = !m.fragment
				return
			}
			m.fragment, length, ip = true, 8, ip[:min(len(ip), 40+int(be.Uint16(ip[4:])))]
		}
		next, offset = header[0], offset+length
	}
	m.Protocol, m.PortsHidden, m.transport = policy.Protocol(next), false, from(ip, offset)
}

func (m *modelled) dropped(rs *policy.Ruleset) bool {
	if m.ignored || m.destination.IsValid() && m.destination.AsSlice()[0] >= 0x80 {
		return false
	}
	return rs.Judge(m.Packet).Action == policy.Drop
}

// parserCheck returns a function that holds both programs to the model, and reports whether they drop.
func parserCheck(t testing.TB) func(t *testing.T, frame []byte) bool {
	f := newFixture(t, labtest.Namespace(t))
	rs := guarding(policy.XDP, setOf("10.0.0.0/24", "fd00::/64"))
	rs.Rules[0].Ports = append(rs.Rules[0].Ports, policy.PortRange{Protocol: unix.IPPROTO_IPIP})
	run := f.judge(t, rs)
	return func(t *testing.T, frame []byte) bool {
		const largestTestRun = 3000
		if len(frame) < 14 || len(frame) > largestTestRun {
			return false
		}
		m := model(frame)
		want := m.dropped(rs)
		for _, hook := range ingressHooks {
			got, err := run(hook, frame)
			// The test runner itself refuses an skb with a truncated IP header.
			if errors.Is(err, unix.EINVAL) && hook == policy.TC && len(frame) < 54 {
				continue
			}
			if err != nil || got != want {
				t.Fatalf("%s dropped = %v (%v), want %v, for %+v\n%x", hook, got, err, want, m, frame)
			}
		}
		return want
	}
}

func seedFrames() (frames [][]byte) {
	const options, fragment = unix.IPPROTO_DSTOPTS, unix.IPPROTO_FRAGMENT
	for _, source := range []string{"10.0.0.6", "203.0.113.9", "fd00::6", "2001:db8:bad::9"} {
		ip := netip.MustParseAddr(source)
		frames = append(frames, udpFrame(ip, 0), udpFrame(ip, 8, options, fragment, options), udpFrame(ip, 9),
			udpFrame(ip, 1, bytes.Repeat([]byte{options}, 12)...), udpFrame(ip, 0, bytes.Repeat([]byte{options}, 13)...))
	}
	return frames
}

func FuzzPacketParser(f *testing.F) {
	check := parserCheck(f)
	for _, frame := range seedFrames() {
		f.Add(frame)
	}
	f.Fuzz(func(t *testing.T, frame []byte) { check(t, frame) })
}

// The fuzzer gets no coverage from the kernel, so this aims its changes at the values that the parser compares.
func TestParserAgreesWithTheModelOnMangledFrames(t *testing.T) {
	rounds := effort(4000)
	check, seeds, rng := parserCheck(t), seedFrames(), rand.New(rand.NewPCG(2, 2))
	telling := []byte{0, 1, 4, 6, 8, 17, 0x20, 43, 44, 0x4f, 60, 0x81, 132, 0xff}
	drops := 0
	for range rounds {
		frame := slices.Clone(seeds[rng.IntN(len(seeds))])
		for range rng.IntN(5) {
			frame[12+rng.IntN(len(frame)-12)] = telling[rng.IntN(len(telling))]
		}
		if rng.IntN(4) == 0 {
			frame = frame[:len(frame)-rng.IntN(24)]
		}
		if check(t, frame) {
			drops++
		}
	}
	if drops < rounds/5 || drops > rounds*4/5 {
		t.Errorf("%d of %d frames were dropped, which leaves one verdict barely tested", drops, rounds)
	}
}
