package advise

import (
	"net/netip"
	"strings"
	"testing"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

// server has a public and a private interface, a VPN and Docker's bridge.
func server(listeners ...inventory.Listener) *Host {
	return &Host{Gateways: []string{"wan"}, Listeners: listeners, Snapshot: &host.Snapshot{Interfaces: []host.Interface{
		link(2, "wan", "203.0.113.5/24", "2001:db8::5/64"), link(3, "lan", "10.0.0.5/24"), link(4, "docker0", "172.17.0.1/16"), link(5, "vpn", "100.64.0.5/32"),
	}}}
}

func on(address string, l inventory.Listener) inventory.Listener {
	l.Addresses = []netip.Addr{netip.MustParseAddr(address)}
	return l
}

func overUDP(l inventory.Listener) inventory.Listener {
	l.Ports.Protocol = policy.UDP
	return l
}

// forwarded is DNAT on every address of the node, or on one that no interface has.
func forwarded(port uint16, to string, routed ...string) inventory.Listener {
	l := listener(port, port, "0.0.0.0")
	if l.Origin, l.ForwardsTo = inventory.FromDNAT, []string{to}; len(routed) > 0 {
		l.Addresses, l.Routed = nil, addrset.MustParse(routed...)
	}
	return l
}

// checkDraft enforces a draft, which must draw no warning. Each packet is "SOURCE INTERFACE PORT".
func checkDraft(t *testing.T, h *Host, defaultDrop bool, want map[policy.Action][]string) *policy.Ruleset {
	t.Helper()
	text := strings.Replace(string(NewDraft(h, nil, defaultDrop).Text()), "mode: audit", "mode: enforce", 1)
	rs := policytest.Compile(t, text)
	if len(rs.Warnings)+len(ViaWarnings(rs, h.Snapshot))+len(h.UnmatchedVia(rs)) > 0 {
		t.Errorf("got the warnings %v %v %v", rs.Warnings, ViaWarnings(rs, h.Snapshot), h.UnmatchedVia(rs))
	}
	for action, packets := range want {
		for _, packet := range packets {
			fields := strings.Fields(packet)
			port := portsNamed(fields[2])[0]
			if got := rs.Judge(h.Packet(netip.MustParseAddr(fields[0]), port.Protocol, port.First, fields[1])).Action; got != action {
				t.Errorf("%s: got %s, want %s", packet, got, action)
			}
		}
	}
	if t.Failed() {
		t.Log(text)
	}
	return rs
}

func TestProposalForAPlainServer(t *testing.T) {
	h := server(heldBy(80, "nginx"), heldBy(5433, "postgres"), heldBy(9121, "redis_exporter"), heldBy(2375, "dockerd"),
		on("172.17.0.1", heldBy(6380, "redis-server")), forwarded(15432, "172.17.0.2:5432"))
	checkItems(t, "profiles", NewDraft(h, nil, false).Profiles)
	checkDraft(t, h, false, map[policy.Action][]string{
		policy.Pass: {"198.51.100.9 wan 80", "198.51.100.9 wan 81", "10.0.0.6 lan 5433", "10.0.0.6 lan 9121", "10.0.0.6 lan 15432", "172.17.0.2 docker0 6380"},
		policy.Drop: {
			"203.0.113.6 wan 5433", "10.0.0.6 wan 5433", "172.17.0.2 docker0 5433", "198.51.100.9 wan 15432", "198.51.100.9 wan 9121",
			"10.0.0.6 lan 6380", "10.0.0.6 lan 2375",
		},
	})
}

func TestDefaultDropOpensWhatListensAndNoMore(t *testing.T) {
	dhcp := overUDP(heldBy(67, "dnsmasq"))
	dhcp.Interface = "docker0"
	h := server(heldBy(443, "nginx"), heldBy(5432, "postgres"), on("10.0.0.5", heldBy(3000, "grafana")), forwarded(8080, "172.17.0.2:80"),
		forwarded(5432, "172.17.0.3:5432", "192.0.2.80/32"), listener(25, 25, "127.0.0.1"), dhcp,
		overUDP(heldBy(53, "dnsmasq")), overUDP(heldBy(68, "dhclient")), overUDP(heldBy(45000, "chronyd")))
	rs := checkDraft(t, h, true, map[policy.Action][]string{
		policy.Pass: {
			"198.51.100.9 wan 22", "2001:db8:bad::9 wan 443", "198.51.100.9 wan 8080", "198.51.100.9 wan ping", "10.0.0.6 lan 5432", "10.0.0.6 lan 3000",
			"0.0.0.0 docker0 67/udp", "172.17.0.2 docker0 53/udp",
		},
		policy.Drop: {
			"198.51.100.9 wan 25", "198.51.100.9 wan 5432", "198.51.100.9 wan 3000", "198.51.100.9 wan 53/udp", "198.51.100.9 wan 67/udp",
			"198.51.100.9 wan 45000/udp", "10.0.0.6 lan 81", "198.51.100.9 wan ip-proto-47",
		},
	})
	if exposed := CountExposed(Scan(h, rs)); exposed > 0 || len(rs.NamedAlone) > 0 {
		t.Errorf("%d ports are exposed, and rules have taken the essentials %v", exposed, rs.NamedAlone)
	}
}

func TestDefaultDropKeepsEveryWayToSSH(t *testing.T) {
	h := server(on("100.64.0.5", heldBy(2222, "sshd")), on("10.0.0.5", heldBy(2200, "systemd")))
	h.SSHPorts = []uint16{2200}
	checkDraft(t, h, true, map[policy.Action][]string{policy.Pass: {"100.99.0.7 vpn 2222", "10.9.0.7 lan 2200", "198.51.100.9 wan 22"}})
}

func TestDefaultDropOnANodeKeepsTheCluster(t *testing.T) {
	checkDraft(t, server(heldBy(10250, "kubelet")), true, map[policy.Action][]string{
		policy.Pass: {"198.51.100.9 wan 6443", "198.51.100.9 wan 30080/udp", "10.0.0.6 lan 10250", "10.0.0.6 lan 179"},
		policy.Drop: {"198.51.100.9 wan 10250", "198.51.100.9 wan 179"},
	})
}
