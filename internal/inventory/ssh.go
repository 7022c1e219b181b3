package inventory

import (
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// SSHPeerAmong returns one of the addresses that has an SSH connection to this host, if any has.
// Unlike Cuts it asks only the TCP sockets, which is quick.
func SSHPeerAmong(addresses addrset.Set, sshConnection string) (netip.Addr, error) {
	sockets, err := host.Sockets(policy.TCP)
	if err != nil {
		return netip.Addr{}, err
	}
	sockets = slices.DeleteFunc(sockets, func(s host.Socket) bool { return !s.Listens() && !addresses.Contains(s.Peer.Addr()) })
	connections := inbound(sockets, nil, addrset.Set{})
	if len(connections) == 0 {
		return netip.Addr{}, nil
	}
	held := make([]host.Socket, len(connections))
	for i, c := range connections {
		held[i] = c.socket
	}
	owners, _ := host.Owners(held)
	for _, c := range connections {
		if c.Process = owners[c.socket.Inode]; isSSH(c, sshConnection) {
			return c.Peer.Addr(), nil
		}
	}
	return netip.Addr{}, nil
}
