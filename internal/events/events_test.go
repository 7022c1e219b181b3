package events_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/agent/agenttest"
	"portguard/internal/events"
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
