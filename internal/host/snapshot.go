// Package host reads the calling thread's network namespace: interfaces, addresses and sockets.
package host

import (
	"net/netip"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// Snapshot is what the guard needs to know of the host at one moment. It is immutable.
type Snapshot struct {
	// Interfaces is sorted by index.
	Interfaces []Interface
	// Local holds every destination that the kernel delivers locally, sorted and masked: each address
	// (also one that is tentative or on a link that is down), the local, broadcast and anycast routes
	// of the local table, 127.0.0.0/8, ::1, 0.0.0.0, the limited broadcast address and both multicast ranges.
	Local []netip.Prefix
	// Forwarded holds the IPVS services on Service addresses, sorted. They look local and are not.
	Forwarded []Service
	// BridgeNetfilter is set if a bridge with ports hands the frames that it switches to IP's netfilter hooks.
	BridgeNetfilter bool
	// ConntrackHelpers is set if connections are given a helper, such as TFTP's, so that related flows can exist.
	ConntrackHelpers bool

	// forged is keyed by interface index.
	forged map[int]addrset.Set
}

// Interface is a network device.
type Interface struct {
	Index int
	Name  string
	// Kind is the driver's link kind, such as "veth" or "bond"; "device" for hardware.
	Kind     string
	Up       bool
	MTU      int
	Loopback bool
	// Ethernet is false where packets start at the IP header: WireGuard, tun, ipip.
	Ethernet bool
	// PerPod is set for the host's end of a link that a CNI or container runtime made for one pod.
	PerPod bool
	// Master is the index of the bond, bridge or the like to which this is a port, or zero.
	Master int
	// Parent is the index of the device in this namespace on which a VLAN, macvlan or ipvlan sits, or zero.
	Parent int
	// Addresses holds each address with its prefix length.
	Addresses []netip.Prefix
	XDP       XDPPrograms
	// CallsNetfilter is set for a bridge that asks for br_netfilter whatever the sysctls say.
	CallsNetfilter bool
}

// XDPPrograms holds the ID of the program that is attached in each mode, or zero.
type XDPPrograms struct{ Driver, Generic, Offload uint32 }

// Service is an address and port that IPVS forwards.
type Service struct {
	Addr     netip.Addr
	Protocol policy.Protocol
	Port     uint16
}
