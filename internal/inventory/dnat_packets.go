package inventory

import (
	"math"
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// packets describes the packets that can take a path through the rules. Its methods narrow it.
type packets struct {
	// family and protocol are zero for any.
	family              byte
	protocol            policy.Protocol
	firstPort, lastPort uint16
	// firstAddr and lastAddr are the zero value for any.
	firstAddr, lastAddr netip.Addr
	// local is set once a rule has asked that the destination be the node's, and external once one of the externalChains is entered.
	local, external bool
}

var noPackets = packets{firstPort: 1}

func anyPacket(family nftables.TableFamily) packets {
	return packets{firstPort: 1, lastPort: math.MaxUint16}.ofFamily(byte(family))
}

func (p packets) none() bool { return p.firstPort > p.lastPort || p.lastAddr.Less(p.firstAddr) }

func (p packets) ofFamily(family byte) packets {
	if family != unix.NFPROTO_IPV4 && family != unix.NFPROTO_IPV6 {
		return p
	}
	if p.family != 0 && p.family != family {
		return noPackets
	}
	p.family = family
	return p
}

func (p packets) ofProtocol(protocol policy.Protocol) packets {
	if p.protocol != 0 && p.protocol != protocol {
		return noPackets
	}
	p.protocol = protocol
	return p
}

func (p packets) toPorts(first, last uint16) packets {
	p.firstPort, p.lastPort = max(p.firstPort, first), min(p.lastPort, last)
	return p
}

func (p packets) toAddresses(first, last netip.Addr) packets {
	if !p.firstAddr.IsValid() || p.firstAddr.Less(first) {
		p.firstAddr = first
	}
	if !p.lastAddr.IsValid() || last.Less(p.lastAddr) {
		p.lastAddr = last
	}
	return p
}

func (p packets) wildcards() []netip.Addr {
	switch p.family {
	case unix.NFPROTO_IPV4:
		return []netip.Addr{netip.IPv4Unspecified()}
	case unix.NFPROTO_IPV6:
		return []netip.Addr{netip.IPv6Unspecified()}
	}
	return []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
}
