package fastpath

import (
	"encoding/binary"
	"net/netip"
)

// wordsOf lays an address out as struct address does.
func wordsOf(ip netip.Addr) (words [4]uint32, ipVersion uint8) {
	bytes := ip.AsSlice()
	for i := range len(bytes) / 4 {
		words[i] = binary.NativeEndian.Uint32(bytes[4*i:])
	}
	if ip.Is4() {
		return words, 4
	}
	return words, 6
}

// addrFrom is the inverse of wordsOf. A packet with no IP header in reach has no address.
func addrFrom(words [4]uint32, ipVersion uint8) netip.Addr {
	var bytes [16]byte
	for i, word := range words {
		binary.NativeEndian.PutUint32(bytes[4*i:], word)
	}
	switch ipVersion {
	case 4:
		return netip.AddrFrom4([4]byte(bytes[:4]))
	case 6:
		return netip.AddrFrom16(bytes)
	}
	return netip.Addr{}
}

func keyOfPrefix(prefix netip.Prefix) bpfPrefix {
	words, version := wordsOf(prefix.Addr())
	key := bpfPrefix{PrefixBits: uint32(versionBits + prefix.Bits()), IpVersion: uint32(version)}
	key.Address.Words = words
	return key
}

func networkOrder(port uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, port))
}
