package operator_test

import (
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/advise"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// patient is for probes whose ports should answer, and brief for those whose ports should not.
const patient, brief = " --timeout 30s ", " --timeout 500ms "

func TestFromScanToEnforcing(t *testing.T) {
	s := newShell(t)
	labtest.Echo(t, s.Node.Namespace, "tcp", 22, 10255)
	labtest.Echo(t, s.Outsider.Namespace, "tcp", 80)
	s.run(1, "scan").has(`^10255/tcp +\* +operator.test\[\d+\] +kubelet-read-only +- +EXPOSED: anyone\n22/tcp`, "portguard init")
	s.run(2, "suggest").has("--mode audit")

	s.run(0, "init --config FILE").has("10.0.0.0/24", "profile +kubernetes")
	draft := s.read()
	s.run(0, "check --config FILE").lacks("warning")
	s.run(0, "plan --config FILE").has("still open; audited")
	s.run(0, "apply --config FILE").has(`no rule names them: 22/tcp \(ssh\)\.`)
	s.run(1, "scan").has(`^10255/tcp .*EXPOSED: anyone \(the rule only audits\)`)
	s.run(0, "suggest").has("Nobody")

	friend := s.connect(s.Outsider, 4000, "[fd00::5]:10255")
	stranger := s.connect(s.Outsider, 4001, "10.0.0.5:10255")
	member := s.connect(s.Member, 4002, "10.0.0.5:10255")
	outgoing := s.connect(s.Node, 10250, "203.0.113.9:80")
	s.run(1, "suggest").has(`^kubernetes/kubelet +203.0.113.9 +\d+ +20`, `^  cluster:\n    - 203.0.113.9 .*\n    - "2001:db8:bad::9"`).
		lacks("10.0.0.6", "sample")
	s.run(1, "plan --config FILE --mode enforce").has("2 live connections would be cut")
	s.on(s.Outsider, 1, "probe --config FILE"+patient+"10.0.0.5").has(`10255 +kubernetes/kubelet +closed +open +FAIL`)

	edited := strings.NewReplacer("zones:\n", "zones:\n  cluster: [\"2001:db8:bad::9\"]\n", "mode: audit", "mode: enforce").Replace(draft)
	s.write(edited)
	s.run(2, "init --config FILE").has("exists and was left alone")
	s.run(1, "suggest --config FILE").has("203.0.113.9").lacks("2001:db8")
	s.run(1, "plan --config FILE").has("1 live connection would be cut", "now allows 2001:db8:bad::9/128",
		`^203.0.113.9:4001 +eth0 +10255/tcp +operator.test\[\d+\] +kubernetes/kubelet`)
	labtest.Check(t, lab.Exchange(stranger, lab.Patience))

	s.run(0, "apply --config FILE")
	for _, conn := range []net.Conn{friend, member, outgoing} {
		labtest.Check(t, lab.Exchange(conn, lab.Patience))
	}
	if lab.Exchange(stranger, 300*time.Millisecond) == nil {
		t.Error("the connection that plan named was not cut")
	}
	s.run(0, "plan --config FILE").has("No port or source changes", "No live connection")
	s.run(0, "scan").has(`^10255/tcp .* kubernetes/kubelet +cluster$`)
	s.run(1, "suggest").has("203.0.113.9").lacks("2001:db8")
	s.on(s.Outsider, 0, "probe --config FILE"+brief+"10.0.0.5").has(`10248, 10250, 10255 .* filtered`, "tell them apart with --control")
	s.on(s.Outsider, 1, "probe --config FILE --as nodes"+brief+"10.0.0.5").has("allowed +filtered +FAIL")
	s.on(s.Outsider, 2, "probe --port 10250 --control 10255"+brief+"10.0.0.5").has("does not answer on the control port")
	s.on(s.Member, 0, "probe --config FILE --as nodes --control 22"+patient+"10.0.0.5 fd00::5").has(`^fd00::5 +10255 .* allowed +open$`)
	if s.read() != edited {
		t.Error("a tool changed the policy file")
	}
}

func TestSuggestSaysWhenAFloodLeavesOnlyASample(t *testing.T) {
	const sources = 20_000
	s := newShell(t)
	s.write("{version: 1, mode: audit, rules: [{name: overlay, ports: [4789/udp], allow: []}]}")
	labtest.Keep(t, func() (*net.UDPConn, error) { return s.Node.ListenUDP(4789) })
	labtest.Check(t, s.Outsider.LocalRoute("198.18.0.0/16"))
	sender := labtest.Keep(t, func() (*net.UDPConn, error) { return s.Outsider.ListenUDP(0) })
	labtest.Echo(t, s.Node.Namespace, "tcp", 22)
	s.connect(s.Outsider, 0, "10.0.0.5:22") // so that no packet waits for ARP

	for _, layer := range []string{"--fast-path none", "--fallback none"} {
		s.run(0, "apply --config FILE "+layer)
		for i := range sources {
			from := unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: [4]byte{198, 18, byte(i >> 8), byte(i)}})
			_, _, err := sender.WriteMsgUDPAddrPort([]byte("x"), from, netip.AddrPortFrom(s.Node.V4, 4789))
			labtest.Check(t, err)
		}
		var result struct{ Rules []advise.Suggestion }
		s.run(1, "suggest --top 5 -o json").decode(&result)
		if r := result.Rules[0]; !r.Sample || len(r.Sources) != 5 || r.Omitted < 1000 || uint64(5+r.Omitted)+r.Unattributed != r.Audited {
			t.Errorf("%s: got %+v", layer, r)
		}
		s.run(1, "suggest").has("only a sample", `\d+ quieter sources left out`)
		s.run(0, "remove")
	}
}
