package inventory

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// Cut is a live connection that a policy would cut.
type Cut struct {
	Connection
	// Port is the guarded port as a policy spells it, such as "22/tcp".
	Port string `json:"port"`
	Rule string `json:"rule"`
	SSH  bool   `json:"ssh"`
}

// Remedy says how to keep the connection.
func (c Cut) Remedy() string {
	switch c.Rule {
	case policy.BannedRule:
		return "lift the ban on that address"
	case policy.BlockedRule:
		return "take that address out of `block`"
	case policy.DefaultRule:
		return "allow that address in a rule for " + c.Port
	}
	return "allow that address"
}

// Cuts lists the live connections that after drops. If before is not nil, those that it already drops are left out.
// sshConnection is the value of the variable SSH_CONNECTION. The notes say what could not be seen.
func Cuts(before, after *policy.Ruleset, banned addrset.Set, h *host.Snapshot, sshConnection string) ([]Cut, Notes, error) {
	onEveryPort := after.Mode == policy.Enforce && (after.Block != nil || !banned.IsEmpty())
	connections, notes, err := connectionsTo(h, after.Addresses, func(protocol policy.Protocol, port uint16) bool {
		return protocol.HasPorts() && onEveryPort ||
			slices.ContainsFunc(after.Rules, func(rule policy.Rule) bool { return rule.Enforces() && rule.Names(protocol, port) })
	})
	if err != nil {
		return nil, nil, err
	}
	cuts := []Cut{}
	for _, c := range connections {
		packet := c.Packet(h)
		packet.Banned = banned.Contains(packet.Source)
		cutAlready := before != nil && Judges(h, before.Addresses, c.service()) && before.Judge(packet).Action == policy.Drop
		if verdict := after.Judge(packet); verdict.Action == policy.Drop && !cutAlready {
			cuts = append(cuts, Cut{Connection: c, Port: onePort(c.Protocol, packet.Port).String(), Rule: verdict.Rule.Name, SSH: isSSH(c, sshConnection)})
		}
	}
	return cuts, notes, nil
}

// Packet describes what the peer sends.
func (c Connection) Packet(h *host.Snapshot) policy.Packet {
	packet := h.Packet(c.Peer.Addr(), c.Protocol, c.Local.Port(), c.Interface)
	packet.Destination, packet.SourcePort = c.Local.Addr(), c.Peer.Port()
	return packet
}

// SSHPorts returns the ports that have an SSH connection.
func SSHPorts(h *host.Snapshot, sshConnection string) (ports []uint16, err error) {
	connections, _, err := Connections(h, func(protocol policy.Protocol, _ uint16) bool { return protocol == policy.TCP })
	for _, c := range connections {
		if isSSH(c, sshConnection) {
			ports = append(ports, c.Local.Port())
		}
	}
	return slices.Compact(ports), err
}

// SSHServers holds the names of the processes that serve SSH.
var SSHServers = []string{"sshd", "sshd-session", "sshd-auth", "dropbear"}

func isSSH(c Connection, sshConnection string) bool {
	return c.Protocol == policy.TCP &&
		(c.Local.Port() == SSHPort || slices.Contains(SSHServers, c.Process.Name) || c.Peer == sshClient(sshConnection))
}

// sshClient reads the first half of "CLIENT-ADDRESS CLIENT-PORT SERVER-ADDRESS SERVER-PORT".
func sshClient(sshConnection string) netip.AddrPort {
	fields := strings.Fields(sshConnection)
	if len(fields) < 2 {
		return netip.AddrPort{}
	}
	addr, _ := netip.ParseAddr(fields[0])
	port, _ := strconv.ParseUint(fields[1], 10, 16)
	return netip.AddrPortFrom(addr.Unmap().WithZone(""), uint16(port))
}
