package config

import (
	"maps"
	"slices"
	"strings"

	"portguard/internal/policy"
)

const nodePortsName = "nodeports"

// portNames is built in, since /etc/services differs between machines.
var portNames = map[string]string{
	"bgp": "179", "dhcp": "67/udp", "dhcpv6": "547/udp", "dns": "53 53/udp", "etcd": "2379-2380", "http": "80", "https": "443",
	"imaps": "993", "kube-apiserver": "6443", "kubelet": "10250", "ldap": "389", "ldaps": "636", "mdns": "5353/udp",
	"memcached": "11211 11211/udp", "mongodb": "27017", "mysql": "3306", "nfs": "2049", "node-exporter": "9100", "ntp": "123/udp",
	"openvpn": "1194/udp", "postgres": "5432", "postgresql": "5432", "rdp": "3389 3389/udp", "redis": "6379", "smb": "445", "smtp": "25",
	"snmp": "161/udp", "ssh": "22", "submission": "587", "submissions": "465", "syslog": "514/udp", "wireguard": "51820/udp",
	"ping": "", nodePortsName: "30000-32767 30000-32767/udp 30000-32767/sctp",
}

// PortNames returns the names that stand for ports, sorted.
func PortNames() []string { return slices.Sorted(maps.Keys(portNames)) }

// namedPorts returns what a name such as dns or dns/udp stands for. nodePorts, if it has any, replaces the usual range.
func namedPorts(text string, nodePorts policy.PortRange) (ports policy.PortSet, known bool) {
	name, protocol, narrowed := strings.Cut(text, "/")
	if name, protocol = trim(name), trim(protocol); name == "ping" && !narrowed {
		return policy.Ping, true
	}
	for entry := range strings.FieldsSeq(portNames[name]) {
		portRange, _ := parsePorts(entry)
		if name == nodePortsName && nodePorts.Last != 0 {
			portRange.First, portRange.Last = nodePorts.First, nodePorts.Last
		}
		if !narrowed || portRange.Protocol.String() == protocol {
			ports = append(ports, portRange)
		}
	}
	return ports, slices.Contains(PortNames(), name)
}
