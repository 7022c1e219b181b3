package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// Flow is an entry of the connection-tracking table. For a protocol without ports, they are zero.
type Flow struct {
	Protocol policy.Protocol
	// Original is as the opener sent it, and Reply as the answer comes back. They mirror each other but for NAT.
	Original, Reply Tuple
	// Live is false for a TCP or SCTP connection that is not, or no longer, established.
	Live bool
	// Adopted is set if tracking began after the handshake, so that Original is merely who spoke next.
	Adopted bool
}

// Tuple is one direction of a flow.
type Tuple struct{ From, To netip.AddrPort }

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_tcp.h and nf_conntrack_sctp.h.
const (
	protoinfoSCTP      = 3
	protoinfoSCTPState = 1

	trackedTCPEstablished  = 3
	trackedSCTPEstablished = 4

	trackedWindowScale = 0x01
	trackedLiberal     = 0x08
)

// Flows lists the tracked flows. Without CAP_NET_ADMIN the error matches fs.ErrPermission.
func Flows() ([]Flow, error) {
	// Asking a kernel that tracks nothing would make it load the modules.
	if _, err := os.Stat("/proc/sys/net/netfilter/nf_conntrack_count"); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	flows, err := Whole(func() (flows []Flow, err error) {
		request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
		request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC, Version: nl.NFNETLINK_V0})
		err = request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
			flows = append(flows, parseFlow(message[nl.SizeofNfgenmsg:]))
			return true
		})
		return flows, err
	})
	if err != nil {
		return nil, fmt.Errorf("list the tracked connections: %w", err)
	}
	return flows, nil
}

// parseFlow stands in for the netlink library's parser, which skips TCP's flags and SCTP's ports.
func parseFlow(attrs []byte) Flow {
	flow := Flow{Live: true}
	flow.Protocol, flow.Original = parseTuple(attribute(attrs, nl.CTA_TUPLE_ORIG))
	_, flow.Reply = parseTuple(attribute(attrs, nl.CTA_TUPLE_REPLY))
	info := attribute(attrs, nl.CTA_PROTOINFO)
	switch flow.Protocol {
	case policy.TCP:
		tcp := attribute(info, nl.CTA_PROTOINFO_TCP)
		flow.Live = firstByte(attribute(tcp, nl.CTA_PROTOINFO_TCP_STATE)) == trackedTCPEstablished
		// Having missed the SYN, the kernel knows no window scale, and stops checking the window.
		flags := firstByte(attribute(tcp, nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL))
		flow.Adopted = flags&(trackedLiberal|trackedWindowScale) == trackedLiberal
	case policy.SCTP:
		flow.Live = firstByte(attribute(attribute(info, protoinfoSCTP), protoinfoSCTPState)) == trackedSCTPEstablished
	}
	return flow
}

func parseTuple(attrs []byte) (policy.Protocol, Tuple) {
	addresses, ports := attribute(attrs, nl.CTA_TUPLE_IP), attribute(attrs, nl.CTA_TUPLE_PROTO)
	protocol := policy.Protocol(firstByte(attribute(ports, nl.CTA_PROTO_NUM)))
	end := func(v4, v6, portAttr uint16) netip.AddrPort {
		addr, ok := netip.AddrFromSlice(attribute(addresses, v4))
		if !ok {
			addr, _ = netip.AddrFromSlice(attribute(addresses, v6))
		}
		if port := attribute(ports, portAttr); len(port) == 2 && protocol.HasPorts() {
			return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
		}
		return netip.AddrPortFrom(addr, 0)
	}
	return protocol, Tuple{
		From: end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT),
		To:   end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT),
	}
}

func firstByte(value []byte) byte {
	if len(value) == 0 {
		return 0
	}
	return value[0]
}
