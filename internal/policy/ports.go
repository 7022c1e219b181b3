package policy

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"portguard/internal/wording"
)

// Protocol is an IP protocol number, or stands for ping.
type Protocol uint16

// The protocols without ports that have a meaning here. An echo request counts as Ping4 or Ping6, not as ICMP or ICMPv6.
const (
	ICMP   Protocol = 1
	IGMP   Protocol = 2
	ICMPv6 Protocol = 58
	Ping4  Protocol = 256
	Ping6  Protocol = 257
)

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
	case Ping4, Ping6:
		return "ping"
	}
	return fmt.Sprintf("ip-proto-%d", uint16(p))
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
	case r.First == 0 && r.Last > 0: // No file can name port 0.
		return PortRange{r.Protocol, 1, r.Last}.String()
	case r.First == r.Last:
		return fmt.Sprintf("%d/%s", r.First, r.Protocol)
	}
	return fmt.Sprintf("%d-%d/%s", r.First, r.Last, r.Protocol)
}

func (r PortRange) compare(other PortRange) int {
	return cmp.Or(cmp.Compare(r.Protocol, other.Protocol), cmp.Compare(r.First, other.First))
}

// PortSet holds sorted ranges, of which no two overlap or touch.
type PortSet []PortRange

// NewPortSet merges ranges that come in any order.
func NewPortSet(ranges ...[]PortRange) PortSet {
	all := slices.Concat(ranges...)
	slices.SortFunc(all, PortRange.compare)
	var set PortSet
	for _, next := range all {
		if last := len(set) - 1; last >= 0 && set[last].Protocol == next.Protocol && int(next.First) <= int(set[last].Last)+1 {
			set[last].Last = max(set[last].Last, next.Last)
		} else {
			set = append(set, next)
		}
	}
	return set
}

// Without returns the ports that are not in holes.
func (s PortSet) Without(holes PortSet) PortSet {
	var rest PortSet
nextRange:
	for _, r := range s {
		for ; len(holes) > 0; holes = holes[1:] {
			hole := holes[0]
			if hole.Protocol > r.Protocol || hole.Protocol == r.Protocol && hole.First > r.Last {
				break
			}
			if hole.Protocol < r.Protocol || hole.Last < r.First {
				continue
			}
			if r.First < hole.First {
				rest = append(rest, PortRange{r.Protocol, r.First, hole.First - 1})
			}
			if hole.Last >= r.Last {
				continue nextRange // the same hole may reach into the next range
			}
			r.First = hole.Last + 1
		}
		rest = append(rest, r)
	}
	return rest
}

// Intersect returns the ports that are in both sets.
func (s PortSet) Intersect(other PortSet) PortSet { return s.Without(s.Without(other)) }

// Contains reports whether the set names the port.
func (s PortSet) Contains(protocol Protocol, port uint16) bool {
	return slices.ContainsFunc(s, func(r PortRange) bool { return r.Contains(protocol, port) })
}

// Texts spells the ranges as a policy file does. What only `default` can hold is summed up.
func (s PortSet) Texts() []string {
	if slices.Equal(s, everyPort) {
		return []string{"everything"}
	}
	texts, isRest := []string{}, s.Contains(ICMPv6, 0)
	for _, r := range s {
		implied := r.Protocol == Ping4 && s.Contains(ICMP, 0) || isRest && !r.Protocol.HasPorts()
		if text := r.String(); !implied && (len(texts) == 0 || texts[len(texts)-1] != text) {
			texts = append(texts, text)
		}
	}
	if isRest {
		texts = append(texts, "other protocols")
	}
	return texts
}

func (s PortSet) String() string { return wording.Enumerate(s.Texts(), "and") }

// Ping is what the name `ping` stands for.
var Ping = PortSet{{Protocol: Ping4}, {Protocol: Ping6}}

// DefaultPorts is what `default` decides unless a rule names it: everything but ping.
var DefaultPorts = everyPort.Without(Ping)

var everyPort = func() (all PortSet) {
	for protocol := range Ping6 + 1 {
		ports := PortRange{Protocol: protocol}
		if protocol.HasPorts() {
			ports.Last = math.MaxUint16
		}
		all = append(all, ports)
	}
	return all
}()
