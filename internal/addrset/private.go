package addrset

import "net/netip"

// PrivateRanges holds the addresses that the Internet does not route: RFC 1918, 4193 and 6598.
var PrivateRanges = MustParse("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")

// IsPublic reports whether the Internet may be able to reach the address.
func IsPublic(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !PrivateRanges.Contains(addr) }
