package inventory

import (
	"net/netip"
	"testing"

	"portguard/internal/host"
	"portguard/internal/policy"
)

func TestIsSSH(t *testing.T) {
	for _, c := range []struct {
		protocol          policy.Protocol
		port              uint16
		process, variable string
		want              bool
	}{
		{policy.TCP, 22, "", "", true},
		{policy.UDP, 22, "", "", false},
		{policy.TCP, 2222, "sshd-session", "", true},
		{policy.TCP, 2222, "dropbear", "", true},
		{policy.TCP, 2222, "nginx", "", false},
		{policy.TCP, 2222, "", "::ffff:192.0.2.1 4000 ::ffff:10.0.0.5 2222", true},
		{policy.TCP, 2222, "", "192.0.2.1 4001 10.0.0.5 2222", false},
		{policy.TCP, 2222, "", "not an address", false},
	} {
		connection := Connection{
			Protocol: c.protocol, Peer: netip.MustParseAddrPort("192.0.2.1:4000"),
			Local: netip.AddrPortFrom(netip.MustParseAddr("10.0.0.5"), c.port), Process: host.Process{Name: c.process},
		}
		if isSSH(connection, c.variable) != c.want {
			t.Errorf("%+v: got %t", c, !c.want)
		}
	}
}
