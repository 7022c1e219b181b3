package operator_test

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// reaches checks that a new connection to each address gets through, or that none does.
func (s *shell) reaches(from *lab.Host, want bool, addresses ...string) {
	s.t.Helper()
	wait := map[bool]time.Duration{true: lab.Patience, false: 200 * time.Millisecond}[want]
	for _, address := range addresses {
		if err := from.Reach("tcp", netip.MustParseAddrPort(address), wait); (err == nil) != want {
			s.t.Errorf("%s reaching %s should be %t: %v", from.V4, address, want, err)
		}
	}
}

func TestAServerFromInitToDefaultDrop(t *testing.T) {
	s := newShell(t)
	labtest.Echo(t, s.Node.Namespace, "tcp", 22, 80, 6379)
	labtest.Echo(t, s.Pod.Namespace, "tcp", 80, 5432)
	s.nft(`table ip nat { chain pre { type nat hook prerouting priority dstnat;
		fib daddr type local dnat to tcp dport map { 8080 : 10.244.1.7 . 80, 15432 : 10.244.1.7 . 5432 }; }; }`)
	s.run(1, "scan").has(`^15432/tcp .*DNAT to 10.244.1.7:5432 +postgresql +- +EXPOSED`)
	s.run(0, "init --default-drop --config FILE").has("http: 80/tcp, 8080/tcp for any .*leads to 10.244.1.7:80", "redis: 6379/tcp for lan")
	s.run(0, "check --strict --config FILE")
	labtest.Start(t, s.Node.Namespace, s.command("run --config FILE"))
	s.await("suggest -o json", `"recording": true`)

	// What init could not know: a service that starts later, and a protocol without ports.
	labtest.Echo(t, s.Node.Namespace, "tcp", 81, 82)
	s.reaches(s.Outsider, true, "10.0.0.5:6379", "10.0.0.5:15432")
	vrrp := labtest.Keep(t, func() (net.PacketConn, error) {
		return lab.Get(s.Member.Namespace, func() (net.PacketConn, error) { return net.ListenPacket("ip4:112", "10.0.0.6") })
	})
	labtest.Eventually(t, func() error { // Until the daemon follows the kernel's events.
		if _, err := vrrp.WriteTo(make([]byte, 20), &net.IPAddr{IP: s.Node.V4.AsSlice()}); err != nil {
			return err
		}
		if !strings.Contains(s.run(0, "drops").stdout, "ip-proto-112") {
			return errors.New("no packet is on record")
		}
		return nil
	})
	s.reaches(s.Member, true, "[fd00::5]:81")
	labtest.Check(t, s.Outsider.Send(netip.MustParseAddrPort("10.0.0.5:23")))
	suggested := s.await("suggest", `^\(default\) +fd00::6 .* 81/tcp$`, "sent to ports on which nothing listens").
		has(`name: vrrp\n +ports: \[ip-proto-112\]`).lacks("23/udp").stdout

	_, newRules, _ := strings.Cut(suggested, "  # A new rule.\n")
	s.write(strings.NewReplacer("mode: audit", "mode: enforce", "\nrules:\n", "\nrules:\n"+newRules).Replace(s.read()))
	s.await("scan", `^82/tcp .* \(default\) +localhost$`, "No well-known private port")
	s.reaches(s.Outsider, true, "10.0.0.5:22", "[fd00::5]:22", "[fd00::5]:80", "10.0.0.5:8080")
	s.reaches(s.Member, true, "[fd00::5]:81", "10.0.0.5:6379", "10.0.0.5:15432")
	s.reaches(s.Outsider, false, "[fd00::5]:81", "10.0.0.5:82", "10.0.0.5:6379", "10.0.0.5:15432")
	labtest.Echo(t, s.Node.Namespace, "udp", 82)
	labtest.Check(t, s.Outsider.Send(netip.MustParseAddrPort("10.0.0.5:82")))
	s.await("suggest", `^\(default\) +203.0.113.9 .* 82/udp$`).lacks("vrrp")
	s.run(0, "ban 203.0.113.9 2001:db8:bad::9 --force --reason guessing")
	s.run(0, "suggest").has("Nobody to admit")
	s.run(1, "explain --from 203.0.113.9 --port ssh").has("banned from every port, for ever", `"guessing"`)
}

func TestScanGivesTheLineThatGuardsAnAddressOnNoInterface(t *testing.T) {
	s := newShell(t)
	labtest.Echo(t, s.Pod.Namespace, "tcp", 5432)
	labtest.Check(t, s.Outsider.Route("eth0", "10.0.0.5", "192.0.2.80/32"))
	s.nft("table ip nat { chain pre { type nat hook prerouting priority dstnat; ip daddr 192.0.2.80 tcp dport 5432 dnat to 10.244.1.7; }; }")
	s.write("version: 1\nrules: [{name: db, ports: [5432], allow: [10.0.0.0/24]}]\n")
	s.run(0, "apply --config FILE").has(`5432/tcp on 192.0.2.80`)
	s.connect(s.Outsider, 4000, "192.0.2.80:5432")
	const explain, line = "explain --from 203.0.113.9 --port 5432", "addresses: [192.0.2.80]"
	s.run(1, explain).has("At 192.0.2.80 NAT takes the port in")
	s.run(0, explain+" --to 192.0.2.80").has("no rule sees the packet")
	s.run(1, "scan").has(`^5432/tcp +192.0.2.80 .*EXPOSED`, `^  \Q`+line+`\E$`).lacks("Another firewall")

	s.write(s.read() + line)
	s.run(1, "plan --config FILE").has("to 192.0.2.80 .*now judged by the rules", "^203.0.113.9:4000 ")
	s.run(0, "apply --config FILE")
	s.reaches(s.Outsider, false, "192.0.2.80:5432")
	s.run(1, explain+" --to 192.0.2.80")
	s.nft("add rule ip nat pre tcp dport 5432 dnat to 10.244.1.7; table inet firewalld { chain in { type filter hook input priority 10; reject; }; }")
	s.run(0, "scan").has(`^5432/tcp +192.0.2.80 .* db +10.0.0.0/24$`, "fib daddr type local", "Another firewall is active: firewalld")
}

func TestEveryNewWayToCutSSHIsRefused(t *testing.T) {
	s := newShell(t)
	labtest.Echo(t, s.Node.Namespace, "tcp", 22)
	session := s.connect(s.Outsider, 0, "10.0.0.5:22")
	const open = "rules: [{name: ssh, ports: [ssh], allow: [any], rate: 1/hour}]"
	for keys, want := range map[string]string{
		"block: [203.0.113.0/24], " + open:                                                           "take that address out of `block`",
		"default: drop, rules: [{name: ssh, ports: [ssh], allow: [any], to: [10.0.0.99]}]":           "allow that address in a rule for 22/tcp",
		"rules: [{name: ssh, ports: [ssh], allow: [], to: [10.0.0.5], via: [eth0], action: reject}]": "allow that address,",
	} {
		s.write("{version: 1, " + keys + "}")
		s.run(1, "plan --config FILE").has("That includes SSH.*" + want)
		s.run(2, "apply --config FILE").has("would cut the SSH connection.*" + want)
	}
	s.write("{version: 1, " + open + "}")
	s.run(0, "plan --config FILE").has("rate: none -> 1/hour")
	s.run(0, "apply --config FILE --mode audit")
	s.run(0, "ban 203.0.113.9 --force")
	s.run(2, "apply --config FILE").has("lift the ban")
	labtest.Check(t, lab.Exchange(session, lab.Patience))

	s.write("{version: 1, default: drop, block: [192.0.2.0/24], " + open + "}")
	s.run(1, "plan --config FILE").has(`^everything +\(blocked\) +now blocks 192.0.2.0/24$`, `\(default\) +closed to all but localhost`)
}
