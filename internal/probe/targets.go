package probe

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Target is one address of a host.
type Target struct {
	Host    string     `json:"host"`
	Address netip.Addr `json:"address"`
}

// Resolve returns each address of each host, once. A guard can hold for IPv4 and fail for IPv6.
func Resolve(ctx context.Context, hosts []string) ([]Target, error) {
	var targets []Target
	for _, host := range hosts {
		addrs, err := addressesOf(ctx, strings.TrimSpace(host))
		if err != nil {
			return nil, err
		}
		for _, addr := range addrs {
			addr = addr.Unmap()
			if addr.IsUnspecified() || addr.IsMulticast() {
				return nil, fmt.Errorf("%s is not the address of one host; name each host", addr)
			}
			if !slices.ContainsFunc(targets, func(t Target) bool { return t.Address == addr }) {
				targets = append(targets, Target{host, addr})
			}
		}
	}
	return targets, nil
}

func addressesOf(ctx context.Context, host string) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return []netip.Addr{addr}, nil
	}
	switch {
	case host == "" || strings.Contains(host, "/"):
		return nil, fmt.Errorf("%q is not a host: probe takes no range or URL, so give each host's name or address", host)
	case strings.Contains(host, ":"):
		return nil, fmt.Errorf("%q is not a host: give its name or address alone, and any port with --port", host)
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, fmt.Errorf("cannot find the host %q (%w); check the name, or give its address", host, err)
	}
	return addrs, nil
}

// IsThisMachine reports whether connections to the target go through loopback, where nothing is guarded.
func (t Target) IsThisMachine() bool {
	own, _ := net.InterfaceAddrs()
	return t.Address.IsLoopback() || slices.ContainsFunc(own, func(addr net.Addr) bool {
		prefix, err := netip.ParsePrefix(addr.String())
		return err == nil && prefix.Addr() == t.Address.WithZone("")
	})
}
