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

// TrackedFlow is an entry of the connection-tracking table. For a protocol without ports, they are zero.
type TrackedFlow struct {
	Protocol policy.Protocol
	// Original is as the opener sent it, and Reply as the answer comes back. They mirror each other but for NAT.
	Original, Reply Tuple
	// Live is false for a TCP or SCTP connection that is not, or no longer, established.
	Live bool
	// Adopted is set if tracking began after the handshake, so that Original is merely who spoke next.
	Adopted bool

	// halfOpen is set for a TCP connection that is being opened, or that one side has closed.
	halfOpen bool
}

// Tuple is one direction of a flow.
type Tuple struct{ From, To netip.AddrPort }

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_tcp.h and nf_conntrack_sctp.h.
const (
	protoinfoSCTP      = 3
	protoinfoSCTPState = 1

	trackedTCPSynSent      = 1
	trackedTCPEstablished  = 3
	trackedTCPCloseWait    = 5
	trackedSCTPEstablished = 4

	trackedWindowScale = 0x01
	trackedLiberal     = 0x08
)

// TrackedFlows lists the tracked flows. Without CAP_NET_ADMIN the error matches fs.ErrPermission.
func TrackedFlows() ([]TrackedFlow, error) {
	return trackedFlows(func(policy.Protocol, Tuple) bool { return true })
}

// trackedFlows lists, from every zone, the flows that wanted picks by their reply direction.
func trackedFlows(wanted func(policy.Protocol, Tuple) bool) ([]TrackedFlow, error) {
	// Asking a kernel that tracks nothing would make it load the modules.
	count, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	if errors.Is(err, fs.ErrNotExist) || string(count) == "0\n" {
		return nil, nil
	}
	flows, err := RetryDump(func() (flows []TrackedFlow, err error) {
		request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
		request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC, Version: nl.NFNETLINK_V0})
		err = request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
			attrs := parseAttributes(message[nl.SizeofNfgenmsg:])
			if protocol, reply := parseTuple(attrs.nested(nl.CTA_TUPLE_REPLY)); wanted(protocol, reply) {
				flows = append(flows, parseFlow(attrs, reply))
			}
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
func parseFlow(attrs attributes, reply Tuple) TrackedFlow {
	flow := TrackedFlow{Reply: reply, Live: true}
	flow.Protocol, flow.Original = parseTuple(attrs.nested(nl.CTA_TUPLE_ORIG))
	info := attrs.nested(nl.CTA_PROTOINFO)
	switch flow.Protocol {
	case policy.TCP:
		tcp := info.nested(nl.CTA_PROTOINFO_TCP)
		state := tcp.number(nl.CTA_PROTOINFO_TCP_STATE)
		flow.Live = state == trackedTCPEstablished
		flow.halfOpen = !flow.Live && trackedTCPSynSent <= state && state <= trackedTCPCloseWait
		// Having missed the SYN, the kernel knows no window scale, and stops checking the window.
		flags := tcp.value(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL)
		flow.Adopted = len(flags) > 0 && flags[0]&(trackedLiberal|trackedWindowScale) == trackedLiberal
	case policy.SCTP:
		flow.Live = info.nested(protoinfoSCTP).number(protoinfoSCTPState) == trackedSCTPEstablished
	}
	return flow
}

func parseTuple(attrs attributes) (policy.Protocol, Tuple) {
	addresses, ports := attrs.nested(nl.CTA_TUPLE_IP), attrs.nested(nl.CTA_TUPLE_PROTO)
	protocol := policy.Protocol(ports.number(nl.CTA_PROTO_NUM) & 0xff)
	end := func(v4, v6, portAttr uint16) netip.AddrPort {
		if port := ports.value(portAttr); len(port) == 2 && protocol.HasPorts() {
			return netip.AddrPortFrom(addresses.address(v4, v6), binary.BigEndian.Uint16(port))
		}
		return netip.AddrPortFrom(addresses.address(v4, v6), 0)
	}
	return protocol, Tuple{
		From: end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT),
		To:   end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT),
	}
}
