package host

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"
)

// opener says who opened a connection.
type opener int

const (
	unknownOpener opener = iota
	thePeer
	probablyThisSide
	thisSide
)

// tcpOpener reads an inet_diag_msg and its tcp_info. The kernel keeps no flag for this, but its counters tell:
// a socket that sent the first SYN counts it as one acknowledged byte, and an accepted one starts from zero.
func tcpOpener(message, tcpInfo []byte) opener {
	// The structure grows with the kernel. The counters are there from 4.19.
	var info unix.TCPInfo
	if copy(unsafe.Slice((*byte)(unsafe.Pointer(&info)), unix.SizeofTCPInfo), tcpInfo) == 0 {
		return thePeer
	}
	if info.State == stateSynSent {
		return thisSide
	}
	surplus := int64(info.Bytes_acked) - int64(info.Bytes_sent-info.Bytes_retrans)
	if info.Unacked > 0 {
		const writeQueueOffset = 60
		surplus += int64(binary.NativeEndian.Uint32(message[writeQueueOffset:])) - int64(info.Notsent_bytes)
	}
	if info.State != stateEstablished && info.State != stateCloseWait && info.Notsent_bytes == 0 {
		surplus-- // Our FIN counts as a byte too.
	}
	switch {
	case surplus == 0:
		return thePeer
	case surplus != 1: // What this host drops on the way out is counted as sent twice.
		return unknownOpener
	case info.Unacked > 0: // The queue was read a moment before the counters.
		return probablyThisSide
	}
	return thisSide
}
