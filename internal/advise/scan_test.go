package advise

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

func listener(first, last uint16, address string) inventory.Listener {
	addr := netip.MustParseAddr(address)
	return inventory.Listener{
		Ports: policy.PortRange{Protocol: policy.TCP, First: first, Last: last}, Addresses: []netip.Addr{addr}, LocalOnly: addr.IsLoopback(),
	}
}

func hostWith(listeners ...inventory.Listener) *Host {
	return &Host{Snapshot: &host.Snapshot{}, Listeners: listeners}
}

func TestWhoCanReachTheKubelet(t *testing.T) {
	for _, c := range []struct {
		address, rule string
		want          Reach
		auditOnly     bool
	}{
		{"0.0.0.0", "ports: [10250], allow: [10.0.0.0/8]", ByZones, false},
		{"0.0.0.0", "ports: [10250/udp], allow: []", ByAnyone, false},
		{"0.0.0.0", "ports: [10250], allow: []", ByLocalhost, false},
		{"0.0.0.0", "ports: [10250], allow: [], mode: audit", ByAnyone, true},
		{"0.0.0.0", "ports: [10250], allow: [any]", ByAnyone, false},
		{"0.0.0.0", "ports: [10250], allow: [0.0.0.0/1, 128.0.0.0/1]", ByAnyone, false},
		{"0.0.0.0", "ports: [10250], allow: [vpn]", ByZones, false},
		{"0.0.0.0", "ports: [10250], allow: ['::/0']", ByLocalhost, false},
		{"::", "ports: [10250], allow: ['2000::/3']", ByAnyone, false},
		{"127.0.0.1", "ports: [10250], allow: [any]", ByLocalhost, false},
	} {
		rs := policytest.Compile(t, "{version: 1, zones: {vpn: {cidrs: [0.0.0.0/0], via: wg0}}, rules: [{name: r, "+c.rule+"}]}")
		got := Scan(hostWith(listener(10250, 10250, c.address)), rs)[0]
		if got.Reach != c.want || got.AuditOnly != c.auditOnly || got.Exposed != (c.want == ByAnyone) {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestOrderAndRanges(t *testing.T) {
	listeners := []inventory.Listener{
		listener(22, 22, "0.0.0.0"), listener(25, 25, "::1"), listener(6379, 6379, "0.0.0.0"), listener(6379, 6379, "::"),
		listener(10250, 10250, "0.0.0.0"), listener(30000, 30010, "0.0.0.0"),
	}
	rs := policytest.Compile(t, "{version: 1, rules: [{name: r, ports: [10250, 30005], allow: [10.0.0.0/8]}]}")
	ports := Scan(hostWith(listeners...), rs)
	var got []string
	for _, port := range ports {
		got = append(got, fmt.Sprint(port.Port, " ", port.Service, " ", port.Reach))
	}
	want := []string{
		"6379/tcp redis anyone", "6379/tcp redis anyone", "22/tcp ssh anyone", "30000-30004/tcp nodeport anyone",
		"30006-30010/tcp nodeport anyone", "10250/tcp kubelet zones", "30005/tcp nodeport zones", "25/tcp smtp localhost",
	}
	if diff := cmp.Diff(want, got); diff != "" || CountExposed(ports) != 1 {
		t.Errorf("%d exposed (-want +got):\n%s", CountExposed(ports), diff)
	}
	if unknown := Scan(hostWith(listeners...), nil); CountExposed(unknown) > 0 || unknown[0].Reach != ByUnknown {
		t.Errorf("with an unknown policy: got %+v", unknown[0])
	}
}

func TestEveryPortOfTheKubernetesProfileIsPrivate(t *testing.T) {
	for _, rule := range policytest.Compile(t, "{version: 1, zones: {cluster: []}, profiles: [kubernetes]}").Rules {
		for _, ports := range rule.Ports {
			for port := ports.First; port <= ports.Last; port++ {
				if !ServiceOn(policy.PortRange{Protocol: ports.Protocol, First: port, Last: port}).Private {
					t.Errorf("%s guards %d, which scan would not call exposed", rule.Name, port)
				}
			}
		}
	}
}

func TestScanOfAWholeHost(t *testing.T) {
	const ssh = "{name: ssh, ports: [ssh], allow: [any]}"
	const db = "rules: [{name: db, ports: [5432], allow: [10.0.0.0/24]}]"
	for _, c := range []struct {
		listener   inventory.Listener
		keys, want string
	}{
		{heldBy(5433, "postgres"), db, "[postgresql  anyone [] true]"},
		{forwarded(15432, "172.17.0.2:5432"), db, "[postgresql  anyone [] true]"},
		{forwarded(5432, "172.17.0.2:80", "192.0.2.80/32"), db, "[postgresql  anyone [] true]addresses: [192.0.2.80]"},
		{forwarded(5432, "172.17.0.2:80", "192.0.2.80/32"), db + ", addresses: [192.0.2.80]", "[postgresql db zones [] false]"},
		{forwarded(81, "172.17.0.2:81", "192.0.2.80/32"), db + ", addresses: [192.0.2.9]", "[  anyone [] false]addresses: [192.0.2.9, 192.0.2.80]"},
		{forwarded(81, "172.17.0.2:81", "192.0.2.80/32"), "default: drop, rules: [" + ssh + "]", "[  anyone [] true]addresses: [192.0.2.80]"},
		{heldBy(6379, ""), "default: drop, rules: [" + ssh + "]", "[redis (default) localhost [] false]"},
		{heldBy(6379, ""), "default: audit", "[redis (default) anyone [] true]"},
		{overUDP(heldBy(68, "")), "default: drop, rules: [" + ssh + "]", "[dhcp (essential) anyone [] false]"},
		{
			heldBy(6379, ""), "rules: [{name: a, ports: [redis], via: [wan], allow: []}]",
			"[redis  interfaces [lan docker0 vpn] false redis a localhost [wan] false]",
		},
		{
			heldBy(6379, ""), "rules: [{name: a, ports: [redis], to: [203.0.113.5], allow: []}]",
			"[redis  anyone [] true redis a localhost [] false]",
		},
	} {
		rs := compile(t, c.keys)
		ports := Scan(server(c.listener), rs)
		var got []string
		for _, p := range ports {
			got = append(got, fmt.Sprintf("%s %s %s %v %t", p.Service, p.Rule, p.Reach, p.Via, p.Exposed))
		}
		if got := fmt.Sprint(got) + AddressesLine(ports, rs); got != c.want {
			t.Errorf("%s under %s:\ngot  %s\nwant %s", c.listener.Ports, c.keys, got, c.want)
		}
	}
}
