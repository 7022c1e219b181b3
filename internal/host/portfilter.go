package host

import (
	"encoding/binary"

	"portguard/internal/policy"
)

func guardedRanges(protocol policy.Protocol, guarded func(policy.Protocol, uint16) bool) (ranges []policy.PortRange) {
	for port := uint16(1); port != 0; port++ {
		switch last := len(ranges) - 1; {
		case !guarded(protocol, port):
		case last >= 0 && ranges[last].Last == port-1:
			ranges[last].Last = port
		default:
			ranges = append(ranges, policy.PortRange{Protocol: protocol, First: port, Last: port})
		}
	}
	return ranges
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
