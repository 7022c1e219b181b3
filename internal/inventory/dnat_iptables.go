package inventory

import (
	"encoding/binary"
	"net"
	"net/netip"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
)

// matchedPorts returns the destination ports that an iptables match lets through, if it limits them.
func matchedPorts(match *expr.Match) ([][2]uint16, bool) {
	switch info := match.Info.(type) {
	case *xt.Tcp:
		return [][2]uint16{info.DstPorts}, info.InvFlags&xt.TcpInvDestPorts == 0
	case *xt.Udp:
		return [][2]uint16{info.DstPorts}, info.InvFlags&xt.UdpInvDestPorts == 0
	case *xt.Unknown:
		if match.Name == "multiport" {
			return multiports(*info)
		}
		if match.Name == "sctp" && len(*info) >= 4 { // xt_sctp_info starts with the destination ports.
			return [][2]uint16{{binary.NativeEndian.Uint16(*info), binary.NativeEndian.Uint16((*info)[2:])}}, true
		}
	}
	return nil, false
}

func matchesOnlyLocal(match *expr.Match) bool {
	const invertDestination = 2 // XT_ADDRTYPE_INVERT_DEST
	info, ok := match.Info.(*xt.AddrTypeV1)
	return ok && info.Dest == uint16(xt.AddrTypeLocal) && info.Flags&invertDestination == 0
}

// multiports reads an xt_multiport_v1.
func multiports(data []byte) ([][2]uint16, bool) {
	const destinationPorts = 1
	var info struct {
		Side, Count uint8
		Ports       [15]uint16
		StartsRange [15]bool
		Invert      bool
	}
	if _, err := binary.Decode(data, binary.NativeEndian, &info); err != nil || info.Side != destinationPorts || info.Invert {
		return nil, false
	}
	var ranges [][2]uint16
	for i, count := 0, min(int(info.Count), len(info.Ports)); i < count; i++ {
		first := info.Ports[i]
		if info.StartsRange[i] && i+1 < count {
			i++
		}
		ranges = append(ranges, [2]uint16{first, info.Ports[i]})
	}
	return ranges, true
}

// targetDestination says where an iptables target sends packets, if it is one that changes that.
func targetDestination(target *expr.Target) (string, bool) {
	var ip net.IP
	var port uint16
	switch info := target.Info.(type) {
	case *xt.NatRange2:
		ip, port = info.MinIP, info.MinPort
	case *xt.NatRange:
		ip, port = info.MinIP, info.MinPort
	case *xt.NatIPv4MultiRangeCompat:
		if len(*info) > 0 {
			ip, port = (*info)[0].MinIP, (*info)[0].MinPort
		}
	}
	addr, _ := netip.AddrFromSlice(ip)
	if addr.IsUnspecified() {
		addr = netip.Addr{}
	}
	return destination(addr, port), target.Name == "DNAT" || target.Name == "REDIRECT"
}
