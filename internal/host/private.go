package host

import (
	"net/netip"

	"portguard/internal/addrset"
)

// PrivateRanges holds the addresses that the Internet does not route: RFC 1918, 4193 and 6598.
var PrivateRanges = addrset.Of(
	netip.MustParsePrefix("10.0.0.0/8"),
	netip.MustParsePrefix("100.64.0.0/10"),
	netip.MustParsePrefix("172.16.0.0/12"),
	netip.MustParsePrefix("192.168.0.0/16"),
	netip.MustParsePrefix("fc00::/7"),
)

// IsPublic reports whether the Internet may be able to reach the address.
func IsPublic(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !PrivateRanges.Contains(addr) }
