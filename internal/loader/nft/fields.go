package nft

import (
	"net"
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/loader/nfnl"
	"portguard/internal/policy"
)

// family is an IP version as nftables sees it.
type family struct {
	addrset.Family
	suffix       string
	number       byte
	key          keyType
	sourceOffset uint32

	icmp, ping             policy.Protocol
	echoRequest, echoReply byte
}

var (
	ipv4     = family{addrset.IPv4, "4", unix.NFPROTO_IPV4, ipv4Key, 12, policy.ICMP, policy.Ping4, 8, 0}
	ipv6     = family{addrset.IPv6, "6", unix.NFPROTO_IPV6, ipv6Key, 8, policy.ICMPv6, policy.Ping6, 128, 129}
	families = [...]family{ipv4, ipv6}
)

func familyOf(address netip.Addr) family {
	if address.Is4() {
		return ipv4
	}
	return ipv6
}

func (f family) matches() code { return join(meta(expr.MetaKeyNFPROTO), equals(f.number)) }

func (f family) field(offset, size uint32) code {
	return join(f.matches(), payload(expr.PayloadBaseNetworkHeader, offset, size))
}

// load matches the family, and loads one of the packet's addresses.
func (f family) load(address func(family) field) code {
	return join(f.matches(), tuple{address(f)}.load())
}

// network loads the first bits of one of the packet's addresses.
func (f family) network(address func(family) field, bits int) code {
	if whole := 8 * int(f.key.size); bits < whole {
		return join(f.load(address), masked(net.CIDRMask(bits, whole)...))
	}
	return f.load(address)
}

func (f family) icmpType() code        { return join(f.matches(), transportByte(f.icmp, 0)) }
func (f family) icmpIs(kind byte) code { return join(f.icmpType(), equals(kind)) }

// field is a part of a packet's headers.
type field struct {
	key    keyType
	base   expr.PayloadBase
	offset uint32
}

// protocolField has no place of its own: it follows any extension headers.
var protocolField = field{key: protocolKey}

// tuple is the fields that make up a set's key.
type tuple []field

func (t tuple) keyType() keyType {
	if len(t) == 1 {
		return t[0].key
	}
	var key keyType
	for _, f := range t {
		key = key.then(f.key)
	}
	return key
}

// load puts each field in registers of its own, from the first on.
func (t tuple) load() (out code) {
	var words uint32
	for _, f := range t {
		// The kernel reports a 32-bit register that starts a 128-bit one under the latter's number.
		into := unix.NFT_REG32_00 + words
		if words%4 == 0 {
			into = register + words/4
		}
		if f == protocolField {
			out = join(out, encode(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: into}))
		} else {
			out = join(out, encode(&expr.Payload{DestRegister: into, Base: f.base, Offset: f.offset, Len: f.key.size}))
		}
		words += uint32(nfnl.Aligned(int(f.key.size))) / 4
	}
	return out
}

// word pads a short field as tuple.load does.
func word(value ...byte) []byte { return append(value, make([]byte, 4-len(value))...) }

// direction says which end of a packet is the peer's, and names the chains that go by it.
type direction struct {
	// peerEnd is 0 if the peer is the source, and 1 if it is the destination.
	peerEnd                             uint32
	interfaceName                       expr.MetaKey
	ruleKind, ipSetKind, portSearchKind string
}

var (
	arriving = direction{0, expr.MetaKeyIIFNAME, "rule", "from", "ports"}
	leaving  = direction{1, expr.MetaKeyOIFNAME, "leaving", "to", "source_ports"}
)

func (d direction) ruleChain(rule string) string { return ruleItem(d.ruleKind, rule) }

func (d direction) searchChain(what string) string { return d.portSearchKind + "_" + what }

func addressField(f family, end uint32) field {
	return field{f.key, expr.PayloadBaseNetworkHeader, f.sourceOffset + end*f.key.size}
}

func portField(end uint32) field { return field{portsKey, expr.PayloadBaseTransportHeader, 2 * end} }

func (d direction) peer(f family) field   { return addressField(f, d.peerEnd) }
func (d direction) local(f family) field  { return addressField(f, 1-d.peerEnd) }
func (d direction) peerPortField() field  { return portField(d.peerEnd) }
func (d direction) localPortField() field { return portField(1 - d.peerEnd) }
func (d direction) localPort() code       { return tuple{d.localPortField()}.load() }
