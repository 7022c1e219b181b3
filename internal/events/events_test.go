package events_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/agent/agenttest"
	"portguard/internal/events"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const rules = `version: 1
rules:
  - {name: "the kubelet", ports: [10255, 8472/udp], allow: [10.0.0.0/24]}
`

func follow(n *agenttest.Node, flags ...string) *agenttest.Process {
	reader := n.Start(append([]string{"events"}, flags...)...)
	reader.AwaitLog("Following")
	return reader
}

func TestEveryPacketIsShownOrCountedAsLeftOut(t *testing.T) {
	const flood = 3000
	for layer, setting := range map[string]string{"tc": "fallback: none", "nftables": "fastPath: none"} {
		t.Run(layer, func(t *testing.T) {
			n := agenttest.NewParallel(t)
			n.Apply(rules + setting)
			text, lines := follow(n), follow(n, "-o", "json")
			sender := labtest.Keep(t, func() (*net.UDPConn, error) { return n.Outsider.ListenUDP(4000) })
			for range flood {
				_, err := sender.WriteToUDPAddrPort([]byte("x"), netip.AddrPortFrom(n.Node.V4, 8472))
				labtest.Check(t, err)
			}
			text.AwaitLog(`drop  udp 203.0.113.9:4000 > 10.0.0.5:8472 on eth0 rule "the kubelet" (` + layer + ")")
			text.AwaitLog("more packets left out")
			lines.AwaitLog("leftOut")
			labtest.Check(t, lines.Stop(syscall.SIGINT))

			var shown, leftOut uint64
			_, objects, _ := strings.Cut(lines.Log(), "Ctrl-C stops.\n")
			for line := range strings.Lines(objects) {
				var packet events.Packet
				var missed events.LeftOut
				labtest.Check(t, json.Unmarshal([]byte(line), &packet), json.Unmarshal([]byte(line), &missed))
				if leftOut += missed.Packets; missed.Packets > 0 {
					continue
				}
				if shown++; packet.Action != policy.Drop || packet.Rule != "the kubelet" || packet.Source != n.Outsider.V4 || packet.DestinationPort != 8472 {
					t.Fatalf("got %s", line)
				}
			}
			if dropped := n.Status().Rules[0].Dropped; shown == 0 || shown+leftOut != dropped {
				t.Errorf("%d shown and %d left out, of %d dropped", shown, leftOut, dropped)
			}
		})
	}
}

func TestRulesThatComeLaterAreNamed(t *testing.T) {
	n := agenttest.NewParallel(t)
	reader := follow(n)
	reader.AwaitLog("no policy is in the kernel")
	n.Apply(rules, "--mode", "audit")
	labtest.Eventually(t, func() error {
		_ = agenttest.Knock(n.Outsider.Namespace, n.Node.V6, agenttest.PortA)
		if log := reader.Log(); !strings.Contains(log, "audit tcp [2001:db8:bad::9]:") || !strings.Contains(log, `rule "the kubelet"`) {
			return fmt.Errorf("no audit in:\n%s", log)
		}
		return nil
	})
}

func TestTheWholeHostsVerdictsAreNamed(t *testing.T) {
	const text = `version: 1
default: drop
block: ["2001:db8:bad::/48"]
rules:
  - {name: ssh, ports: [ssh], allow: []}
  - {name: slow, ports: [4000/udp], allow: [10.0.0.0/24], rate: 1/hour, action: reject}
`
	for layer, setting := range map[string]string{"both": "", "nftables": "fastPath: none"} {
		t.Run(layer, func(t *testing.T) {
			n := agenttest.NewParallel(t)
			n.Apply(text + setting)
			reader := follow(n)
			shows := func(from *lab.Host, network, address, line string) {
				t.Helper()
				conn := labtest.Keep(t, func() (net.Conn, error) {
					return lab.Get(from.Namespace, func() (net.Conn, error) { return net.Dial(network, address) })
				})
				labtest.Eventually(t, func() error {
					if _, _ = conn.Write(make([]byte, 8)); !regexp.MustCompile("(?m)" + line + "$").MatchString(reader.Log()) {
						return fmt.Errorf("no line matches %q", line)
					}
					return nil
				})
			}
			shows(n.Outsider, "udp", "10.0.0.5:5000", `drop  udp .*:5000 on eth0 rule "\(default\)" \(\w+\)`)
			shows(n.Outsider, "ip4:112", "10.0.0.5", `drop  ip-proto-112 203.0.113.9 > 10.0.0.5 on eth0 rule "\(default\)" \(\w+\)`)
			shows(n.Outsider, "udp", "[fd00::5]:5000", `rule "\(blocked\)" \(\w+\)`)
			shows(n.Outsider, "udp", "10.0.0.5:4000", `203.0.113.9.* rule "slow" \(\w+\), rejected`)
			shows(n.Member, "udp", "10.0.0.5:4000", `10.0.0.6.* rule "slow" \(\w+\), over its rate`)
			n.Expect(0, "Banned", "ban", "203.0.113.9")
			shows(n.Outsider, "udp", "10.0.0.5:5000", `rule "\(banned\)" \(\w+\)`)

			n.Expect(0, "limits to 1/hour, rejects", "status")
			var counted []string
			for _, rule := range n.Status().Rules {
				if rule.Dropped > 0 {
					counted = append(counted, rule.Name)
				}
			}
			if got := strings.Join(counted, " "); got != "slow (default) (blocked) (banned)" {
				t.Errorf("status counts drops under: %s", got)
			}
		})
	}
}
