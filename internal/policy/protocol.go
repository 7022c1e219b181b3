package policy

import "fmt"

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that have ports.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// HasPorts reports whether rules name single ports of the protocol, not the whole of it.
func (p Protocol) HasPorts() bool { return p == TCP || p == UDP || p == SCTP }

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	}
	return fmt.Sprintf("ip-proto-%d", uint8(p))
}

// PortRange is a run of ports that includes both ends. For a protocol without ports, both are zero.
type PortRange struct {
	Protocol    Protocol
	First, Last uint16
}

// Contains reports whether the range names the port.
func (r PortRange) Contains(protocol Protocol, port uint16) bool {
	return r.Protocol == protocol && (!protocol.HasPorts() || r.First <= port && port <= r.Last)
}

// String spells the range as a policy file does.
func (r PortRange) String() string {
	switch {
	case !r.Protocol.HasPorts():
		return r.Protocol.String()
	case r.First == r.Last:
		return fmt.Sprintf("%d/%s", r.First, r.Protocol)
	}
	return fmt.Sprintf("%d-%d/%s", r.First, r.Last, r.Protocol)
}
