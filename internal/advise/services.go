package advise

import "portguard/internal/policy"

// Service is what usually listens on a port. It is a guess from the number alone.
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
	{tcp, 6443, 6443, "kube-apiserver"},
	{tcp, 9345, 9345, "rke2-supervisor"},
	{tcp, 9789, 9789, "portguard"},
	{tcp, 10256, 10256, "kube-proxy-health"},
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
