package inventory

import (
	"bytes"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// find loads rules on a node with 10.0.0.5 and fd00::5, and returns what they publish.
func find(t *testing.T, rules, program string, args ...string) ([]string, error) {
	t.Helper()
	ns := labtest.Namespace(t)
	labtest.Check(t, ns.Address("lo", "10.0.0.5", "fd00::5"))
	load := exec.Command(labtest.NeedProgram(t, program), args...)
	var output bytes.Buffer
	load.Stdin, load.Stderr = strings.NewReader(rules), &output
	if err := ns.Run(load); err != nil {
		t.Fatalf("%s: %v\n%s", program, err, &output)
	}
	h, err := lab.Get(ns, host.Read)
	labtest.Check(t, err)
	found, err := lab.Get(ns, func() ([]published, error) { return findDNAT(h) })
	var lines []string
	for _, p := range found {
		on := p.Address.String()
		if p.Routed.IsValid() {
			on = "routed " + fmt.Sprint(p.Routed.Prefixes())
		}
		lines = append(lines, fmt.Sprintf("%s on %s to %s", p.Ports, on, p.To))
	}
	slices.Sort(lines)
	return lines, err
}

func check(t *testing.T, got []string, err error, want ...string) {
	t.Helper()
	labtest.Check(t, err)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("published (-want +got):\n%s", diff)
	}
}

func natTable(declarations, rules string) string {
	return "table inet t {\n" + declarations + "\nchain pre { type nat hook prerouting priority dstnat;\n" + rules + "\n}\n}\n"
}

func TestNftablesRules(t *testing.T) {
	for rule, want := range map[string][]string{
		"tcp dport 8080 dnat ip to 172.17.0.2:80":                      {"8080/tcp on 0.0.0.0 to 172.17.0.2:80"},
		"ip6 daddr fd00::5 udp dport 53 dnat to [fd01::2]:5353":        {"53/udp on fd00::5 to [fd01::2]:5353"},
		"ip daddr 10.0.0.0/24 sctp dport 9-11 dnat to 172.17.0.2":      {"9-11/sctp on 10.0.0.5 to 172.17.0.2", "9-11/sctp on routed [10.0.0.0/24] to 172.17.0.2"},
		"ip daddr 10.0.0.5 tcp dport > 60000 dnat to 172.17.0.2":       {"60001-65535/tcp on 10.0.0.5 to 172.17.0.2"},
		"ip daddr 10.0.0.8/29 tcp dport 80 dnat to 172.17.0.2":         {"80/tcp on routed [10.0.0.8/29] to 172.17.0.2"},
		"ip6 daddr 2001:db8::8 tcp dport 443 dnat to fd01::2":          {"443/tcp on routed [2001:db8::8/128] to fd01::2"},
		"fib daddr type local ip daddr 10.96.0.1 dnat to 172.17.0.2":   nil,
		"tcp dport 80 socket mark 5 dnat ip to 10.1.1.1":               {"80/tcp on 0.0.0.0 to 10.1.1.1"},
		"tcp dport 80 counter accept":                                  nil,
		"tcp dport 80 redirect to :8080":                               {"80/tcp on 0.0.0.0 to :8080", "80/tcp on :: to :8080"},
		"ip daddr 10.0.0.5 dnat to 172.17.0.2":                         {"1-65535/tcp on 10.0.0.5 to 172.17.0.2", "1-65535/udp on 10.0.0.5 to 172.17.0.2"},
		"ip saddr 192.0.2.1 tcp sport 7 tcp dport 8 dnat to 10.1.1.1":  {"8/tcp on 0.0.0.0 to 10.1.1.1"},
		"tcp dport { 80, 443 } dnat ip to 10.1.1.1":                    {"443/tcp on 0.0.0.0 to 10.1.1.1", "80/tcp on 0.0.0.0 to 10.1.1.1"},
		"tcp dport { 80-255, 65000-65535 } dnat ip to 10.1.1.1":        {"65000-65535/tcp on 0.0.0.0 to 10.1.1.1", "80-255/tcp on 0.0.0.0 to 10.1.1.1"},
		"dnat ip addr . port to tcp dport map { 81 : 10.1.1.1 . 80 }":  {"81/tcp on 0.0.0.0 to 10.1.1.1:80"},
		"meta l4proto { tcp, udp } th dport 53 dnat ip to 10.1.1.1:54": {"53/tcp on 0.0.0.0 to 10.1.1.1:54", "53/udp on 0.0.0.0 to 10.1.1.1:54"},
	} {
		t.Run(rule, func(t *testing.T) {
			got, err := find(t, natTable("", rule), "nft", "-f", "-")
			check(t, got, err, want...)
		})
	}
}

func TestVerdictMapsAsKubeProxyWritesThem(t *testing.T) {
	got, err := find(t, strings.Replace(natTable(`
		chain first { meta l4proto tcp dnat ip to 10.244.1.7:80; }
		chain second { meta l4proto tcp dnat ip to 10.244.2.7:80; }
		chain service-web { numgen random mod 2 vmap { 0 : goto first, 1 : goto second }; }
		chain external-web { goto service-web; }
		chain unused { tcp dport 99 dnat ip to 10.244.3.7; }
		set node-ips { type ipv4_addr; elements = { 10.0.0.5 }; }
		map node-ports { type inet_proto . inet_service : verdict; elements = { tcp . 30080 : goto external-web }; }
		map service-ips { type ipv4_addr . inet_proto . inet_service : verdict;
			elements = { 10.96.0.9 . tcp . 80 : goto service-web, 192.0.2.80 . tcp . 80 : goto external-web, 10.0.0.5 . tcp . 8443 : goto first }; }`, `
		ip daddr . meta l4proto . th dport vmap @service-ips
		ip daddr @node-ips meta l4proto . th dport vmap @node-ports`), "inet t", "ip kube-proxy", 1), "nft", "-f", "-")
	check(t, got, err,
		"30080/tcp on 10.0.0.5 to 10.244.1.7:80", "30080/tcp on 10.0.0.5 to 10.244.2.7:80",
		"80/tcp on routed [192.0.2.80/32] to 10.244.1.7:80", "80/tcp on routed [192.0.2.80/32] to 10.244.2.7:80", "8443/tcp on 10.0.0.5 to 10.244.1.7:80")
}

func TestIptablesAsDockerAndKubeProxyWriteThem(t *testing.T) {
	got, err := find(t, `*nat
:DOCKER - [0:0]
:SERVICES - [0:0]
:NODEPORTS - [0:0]
:ENDPOINT - [0:0]
:KUBE-SVC-WEB - [0:0]
:KUBE-EXT-WEB - [0:0]
-A PREROUTING -m comment --comment "service portals" -j SERVICES
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT -p tcp --dport 7 -j DNAT --to-destination 172.17.0.9
-A DOCKER -i docker0 -j RETURN
-A DOCKER ! -i docker0 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 172.17.0.2:80
-A DOCKER -d 127.0.0.1/32 ! -i docker0 -p udp -m udp --dport 53 -j DNAT --to-destination 172.17.0.3:53
-A DOCKER -p tcp -m multiport --dports 81,90:92 -j REDIRECT --to-ports 15001
-A DOCKER -p sctp -m sctp --dport 9000 -j DNAT --to-destination 172.17.0.4
-A SERVICES -d 10.96.0.9/32 -p tcp -m tcp --dport 80 -j KUBE-SVC-WEB
-A SERVICES -d 192.0.2.80/32 -p tcp -m tcp --dport 80 -j KUBE-EXT-WEB
-A KUBE-EXT-WEB -j KUBE-SVC-WEB
-A KUBE-SVC-WEB -j ENDPOINT
-A SERVICES -m addrtype --dst-type LOCAL -j NODEPORTS
-A NODEPORTS -p tcp -m tcp --dport 30080 -j ENDPOINT
-A ENDPOINT -s 10.244.1.7/32 -j MARK --set-xmark 0x4000/0x4000
-A ENDPOINT -p tcp -m tcp -j DNAT --to-destination 10.244.1.7:80
COMMIT
`, "iptables-nft-restore")
	check(t, got, err,
		"30080/tcp on 0.0.0.0 to 10.244.1.7:80", "53/udp on 127.0.0.1 to 172.17.0.3:53",
		"80/tcp on routed [192.0.2.80/32] to 10.244.1.7:80", "8080/tcp on 0.0.0.0 to 172.17.0.2:80",
		"81/tcp on 0.0.0.0 to :15001", "90-92/tcp on 0.0.0.0 to :15001", "9000/sctp on 0.0.0.0 to 172.17.0.4")

	got, err = find(t, "*nat\n-A PREROUTING -p tcp --dport 80 -j DNAT --to-destination [fd01::2]:81\nCOMMIT\n", "ip6tables-nft-restore")
	check(t, got, err, "80/tcp on :: to [fd01::2]:81")
}

func TestAChainThatCannotBeReadIsNeverPassedOverInSilence(t *testing.T) {
	got, err := find(t, natTable("chain odd { ct original ip daddr 10.0.0.5 tcp dport 81 dnat ip to 10.1.1.1; }",
		"jump odd\ntcp dport 80 dnat ip to 10.1.1.1"), "nft", "-f", "-")
	if !slices.Contains(got, "80/tcp on 0.0.0.0 to 10.1.1.1") || len(got) == 1 && !strings.Contains(fmt.Sprint(err), `chain "odd"`) {
		t.Errorf("got %q and %v", got, err)
	}
}
