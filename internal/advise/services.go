package advise

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"portguard/internal/inventory"
	"portguard/internal/policy"
)

// Service is a guess at what answers on a port.
type Service struct {
	Name string
	// Private is set if outsiders have no business with it.
	Private bool
}

type knownPorts struct {
	protocol    policy.Protocol
	first, last uint16
	name        string
}

const tcp, udp = policy.TCP, policy.UDP

var privateServices = []knownPorts{
	{tcp, 2379, 2379, "etcd"},
	{tcp, 2380, 2380, "etcd-peer"},
	{tcp, 2381, 2381, "etcd-metrics"},
	{tcp, 4001, 4002, "etcd"},
	{tcp, 10248, 10248, "kubelet-health"},
	{tcp, 10249, 10249, "kube-proxy-metrics"},
	{tcp, 10250, 10250, "kubelet"},
	{tcp, 10251, 10251, "kube-scheduler"},
	{tcp, 10252, 10252, "kube-controller-manager"},
	{tcp, 10255, 10255, "kubelet-read-only"},
	{tcp, 10257, 10257, "kube-controller-manager"},
	{tcp, 10258, 10258, "cloud-controller-manager"},
	{tcp, 10259, 10259, "kube-scheduler"},
	{tcp, 22623, 22624, "machine-config"},

	{udp, 4789, 4789, "vxlan"},
	{udp, 8472, 8472, "vxlan"},
	{udp, 6081, 6081, "geneve"},
	{tcp, 5473, 5473, "calico-typha"},
	{tcp, 9098, 9099, "calico-health"},
	{tcp, 4240, 4240, "cilium-health"},
	{tcp, 4244, 4245, "hubble"},
	{tcp, 9962, 9965, "cilium-metrics"},
	{tcp, 6782, 6782, "weave-metrics"},
	{tcp, 6783, 6784, "weave"},
	{udp, 6783, 6784, "weave"},
	{tcp, 7946, 7946, "memberlist"},
	{udp, 7946, 7946, "memberlist"},

	{tcp, 2375, 2375, "docker"},
	{tcp, 2376, 2376, "docker-tls"},
	{tcp, 2377, 2377, "docker-swarm"},
	{tcp, 9100, 9100, "node-exporter"},
	{tcp, 9253, 9253, "node-local-dns-metrics"},

	{tcp, 111, 111, "rpcbind"},
	{udp, 111, 111, "rpcbind"},
	{tcp, 2049, 2049, "nfs"},
	{tcp, 3306, 3306, "mysql"},
	{tcp, 5432, 5432, "postgresql"},
	{tcp, 6379, 6379, "redis"},
	{tcp, 9104, 9104, "mysqld-exporter"},
	{tcp, 9121, 9121, "redis-exporter"},
	{tcp, 9187, 9187, "postgres-exporter"},
	{tcp, 9200, 9200, "elasticsearch"},
	{tcp, 11211, 11211, "memcached"},
	{udp, 11211, 11211, "memcached"},
	{tcp, 27017, 27017, "mongodb"},
}

// otherServices may have to answer administrators, load balancers, joining machines or the public.
var otherServices = []knownPorts{
	{tcp, 22, 22, "ssh"},
	{tcp, 25, 25, "smtp"},
	{tcp, 53, 53, "dns"},
	{udp, 53, 53, "dns"},
	{udp, 67, 68, "dhcp"},
	{tcp, 80, 80, "http"},
	{udp, 123, 123, "ntp"},
	{tcp, 179, 179, "bgp"},
	{udp, 323, 323, "chrony"},
	{tcp, 443, 443, "https"},
	{udp, 443, 443, "https"},
	{udp, 500, 500, "ipsec"},
	{udp, 546, 547, "dhcpv6"},
	{tcp, 3988, 3988, "kops-controller"},
	{udp, 4500, 4500, "ipsec"},
	{udp, 5353, 5353, "mdns"},
	{tcp, 5355, 5355, "llmnr"},
	{udp, 5355, 5355, "llmnr"},
	{tcp, 6443, 6443, "kube-apiserver"},
	{tcp, 9345, 9345, "rke2-supervisor"},
	{tcp, 9789, 9789, "portguard"},
	{tcp, 10256, 10256, "kube-proxy-health"},
	{udp, 41641, 41641, "tailscale"},
	{tcp, 50000, 50000, "talos-apid"},
	{tcp, 50001, 50001, "talos-trustd"},
	{udp, 51820, 51821, "wireguard"},
	{udp, 51871, 51871, "wireguard"},
	{tcp, 30000, 32767, "nodeport"},
	{udp, 30000, 32767, "nodeport"},
}

// ServiceOn returns the service that has all of the ports, or the zero value.
func ServiceOn(ports policy.PortRange) Service {
	for i, table := range [][]knownPorts{privateServices, otherServices} {
		for _, known := range table {
			if known.protocol == ports.Protocol && known.first <= ports.First && ports.Last <= known.last {
				return Service{Name: known.name, Private: i == 0}
			}
		}
	}
	return Service{}
}

// privateProcesses names a service by its process, whose name the kernel cuts to 15 bytes.
var privateProcesses = map[string]string{
	"postgres": "postgresql", "postmaster": "postgresql", "pgbouncer": "postgresql", "mysqld": "mysql", "mariadbd": "mysql",
	"redis-server": "redis", "redis-sentinel": "redis", "valkey-server": "redis", "keydb-server": "redis", "memcached": "memcached",
	"mongod": "mongodb", "mongos": "mongodb", "influxd": "influxdb", "clickhouse-serv": "clickhouse", "etcd": "etcd", "kubelet": "kubelet",
	"dockerd": "dockerd", "rpcbind": "rpcbind", "rpc.mountd": "nfs", "rpc.statd": "nfs",
	"node_exporter": "node-exporter", "prometheus-node": "node-exporter",
}

func serviceOfProcess(name string) Service {
	switch {
	case privateProcesses[name] != "":
		return Service{privateProcesses[name], true}
	case strings.Contains(name, "_export") || strings.Contains(name, "-export"):
		return Service{"exporter", true}
	case slices.Contains(inventory.SSHServers, name):
		return Service{Name: "ssh"}
	}
	return Service{}
}

// serviceOf goes by the port, the process, and where NAT leads. If any of them is private, the service is.
func (h *Host) serviceOf(l *inventory.Listener, ports policy.PortRange) Service {
	guesses := []Service{ServiceOn(ports), serviceOfProcess(l.Process.Name)}
	for _, target := range l.ForwardsTo {
		address, portText, _ := net.SplitHostPort(target)
		number, err := strconv.ParseUint(portText, 10, 16)
		if err != nil {
			continue
		}
		behind := policy.PortRange{Protocol: ports.Protocol, First: uint16(number), Last: uint16(number)}
		guesses = append(guesses, ServiceOn(behind))
		if addr, _ := netip.ParseAddr(address); !addr.IsValid() || addr.IsLoopback() || h.linkOf(addr) != nil {
			for _, local := range h.Listeners {
				if local.Ports == behind {
					guesses = append(guesses, serviceOfProcess(local.Process.Name))
				}
			}
		}
	}
	if i := slices.IndexFunc(guesses, func(s Service) bool { return s.Private }); i >= 0 {
		return guesses[i]
	}
	return cmp.Or(guesses...)
}

// servesNeighbours picks what is meant for the local network and its containers. A resolver that answers anyone is abused.
func servesNeighbours(port Port) bool {
	resolvers := []string{"dnsmasq", "unbound", "systemd-resolve", "pihole-FTL", "aardvark-dns", "node-cache"}
	return slices.Contains([]string{"mdns", "llmnr", "ntp"}, port.Service) || port.Service == "dns" && slices.Contains(resolvers, port.Process.Name)
}

// isClient picks the UDP sockets that only wait for replies: DHCP's, and a program's on a port that the kernel chose.
func isClient(port Port) bool {
	const firstEphemeral = 32768
	return slices.Contains(policy.EssentialPorts, port.ports) ||
		port.ports.Protocol == udp && port.ports.First >= firstEphemeral && port.Service == "" && port.Process.PID != 0 && len(port.ForwardsTo) == 0
}
