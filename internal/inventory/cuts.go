package inventory

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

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

// Cuts lists the live connections that after drops. If before is not nil, those that it already drops are left out.
// sshConnection is the value of the variable SSH_CONNECTION. The notes say what could not be seen.
func Cuts(before, after *policy.Ruleset, h *host.Snapshot, sshConnection string) ([]Cut, Notes, error) {
	connections, notes, err := Connections(h, func(protocol policy.Protocol, port uint16) bool {
		rule := after.RuleFor(policy.Packet{Protocol: protocol, Port: port})
		return rule != nil && rule.Enforces()
	})
	if err != nil {
		return nil, nil, err
	}
	cuts := []Cut{}
	for _, c := range connections {
		packet := h.Packet(c.Peer.Addr(), c.Protocol, c.Local.Port(), c.Interface)
		verdict := after.Judge(packet)
		if verdict.Action == policy.Drop && (before == nil || before.Judge(packet).Action != policy.Drop) {
			port := policy.PortRange{Protocol: c.Protocol, First: packet.Port, Last: packet.Port}
			cuts = append(cuts, Cut{Connection: c, Port: port.String(), Rule: verdict.Rule.Name, SSH: isSSH(c, sshConnection)})
		}
	}
	return cuts, notes, nil
}

var sshServers = []string{"sshd", "sshd-session", "sshd-auth", "dropbear"}

func isSSH(c Connection, sshConnection string) bool {
	return c.Protocol == policy.TCP &&
		(c.Local.Port() == SSHPort || slices.Contains(sshServers, c.Process.Name) || c.Peer == sshClient(sshConnection))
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
