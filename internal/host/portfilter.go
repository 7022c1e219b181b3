package host

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"portguard/internal/policy"
)

func rangesOf(ports policy.PortSet, protocol policy.Protocol) []policy.PortRange {
	return ports.Intersect(policy.PortSet{{Protocol: protocol, Last: math.MaxUint16}})
}

// holdsPort is PortSet.Contains by binary search, since it is asked of every tracked connection.
func holdsPort(ports policy.PortSet, protocol policy.Protocol, port uint16) bool {
	i, _ := slices.BinarySearchFunc(ports, port, func(r policy.PortRange, port uint16) int {
		return cmp.Or(cmp.Compare(r.Protocol, protocol), cmp.Compare(r.Last, port))
	})
	return i < len(ports) && ports[i].Contains(protocol, port)
}

// portFilter returns inet_diag bytecode that keeps the sockets on these local ports, so that a
// busy server's others never leave the kernel. It is nil if there are too many ranges for that to pay.
func portFilter(ranges []policy.PortRange) (code []byte) {
	const (
		jump, portAtLeast, portAtMost = 1, 2, 3 // INET_DIAG_BC_JMP, _S_GE and _S_LE

		opSize, rangeSize = 4, 5 * 4
		maxRanges         = 256
	)
	if len(ranges) > maxRanges {
		return nil
	}
	// An op skips yes or no bytes. A socket is kept if that leads to the very end, and not past it.
	op := func(kind, yes uint8, no int) {
		code = binary.NativeEndian.AppendUint16(append(code, kind, yes), uint16(no))
	}
	end := len(ranges)*rangeSize + opSize
	for _, r := range ranges {
		op(portAtLeast, 2*opSize, rangeSize)
		op(0, 0, int(r.First))
		op(portAtMost, 2*opSize, rangeSize-2*opSize)
		op(0, 0, int(r.Last))
		op(jump, opSize, end-len(code))
	}
	op(jump, opSize, 2*opSize)
	return code
}
