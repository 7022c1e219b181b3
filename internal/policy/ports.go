package policy

import (
	"cmp"
	"fmt"
	"slices"

	"portguard/internal/wording"
)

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

func (s PortSet) String() string {
	return wording.Enumerate(wording.Strings(s), "and")
}
