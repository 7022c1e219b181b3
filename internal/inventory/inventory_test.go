package inventory

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const nat = `table ip nat {
	chain pre {
		type nat hook prerouting priority dstnat;
		tcp dport 30080 dnat to 10.244.1.7:80
		udp dport 30053 dnat to 10.244.1.7:53
		tcp dport 8443 redirect to :80
		ip daddr 10.96.0.1 tcp dport 443 dnat to 10.0.0.5:80
	}
	chain post { type nat hook postrouting priority srcnat; ip saddr 10.244.0.0/16 oifname eth0 masquerade; }
}`

func addNAT(t *testing.T, node *lab.Host) {
	t.Helper()
	labtest.Check(t, node.Run(exec.Command(labtest.NeedProgram(t, "nft"), nat)))
}

// talk leaves a connection open that has carried data.
func talk(t *testing.T, h *lab.Host, network, from, to string) net.Conn {
	t.Helper()
	conn := labtest.Keep(t, func() (net.Conn, error) {
		return h.DialFrom(t.Context(), network, netip.MustParseAddrPort(from), netip.MustParseAddrPort(to))
	})
	labtest.Check(t, lab.Exchange(conn, lab.Patience))
	return conn
}

func checkConnections(t *testing.T, node *lab.Host, want ...string) (notes Notes) {
	t.Helper()
	var got []string
	labtest.Check(t, node.Do(func() error {
		h, err := host.Read()
		if err != nil {
			return err
		}
		var connections []Connection
		connections, notes, err = Connections(h, func(p policy.Protocol, _ uint16) bool { return p.HasPorts() })
		for _, c := range connections {
			line := fmt.Sprintf("%s %s > %s on %s", c.Protocol, c.Peer, c.Local, c.Interface)
			if c.ForwardedTo.IsValid() {
				line += " to " + c.ForwardedTo.String()
			}
			if c.Process.PID == os.Getpid() {
				line += " ours"
			}
			got = append(got, line)
		}
		return err
	}))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("connections (-want +got):\n%s", diff)
	}
	return notes
}

func TestConnectionsWithoutConntrack(t *testing.T) {
	top := labtest.Topology(t)
	labtest.Echo(t, top.Node.Namespace, "tcp", 80)
	labtest.Echo(t, top.Node.Namespace, "udp", 53)
	labtest.Echo(t, top.Outsider.Namespace, "tcp", 80)
	talk(t, top.Outsider, "tcp", "203.0.113.9:4000", "10.0.0.5:80")
	talk(t, top.Outsider, "tcp", "[2001:db8:bad::9]:4000", "[fd00::5]:80")
	talk(t, top.Pod, "tcp", "10.244.1.7:4000", "10.0.0.5:80")
	talk(t, top.Node, "tcp", "10.0.0.5:4001", "10.0.0.5:80")
	// The listener on the same port number is on another address.
	labtest.Keep(t, func() (net.Listener, error) { return top.Node.Listen("127.0.0.1:10250") })
	talk(t, top.Node, "tcp", "10.0.0.5:10250", "203.0.113.9:80")
	sshd, err := top.Node.Echo("tcp", 22)
	labtest.Check(t, err)
	talk(t, top.Member, "tcp", "10.0.0.6:4000", "10.0.0.5:22")
	labtest.Check(t, sshd.Close())

	notes := checkConnections(t, top.Node,
		"tcp 10.0.0.6:4000 > 10.0.0.5:22 on eth0 ours",
		"tcp 10.244.1.7:4000 > 10.0.0.5:80 on "+lab.PodLink+" ours",
		"tcp 203.0.113.9:4000 > 10.0.0.5:80 on eth0 ours",
		"tcp [2001:db8:bad::9]:4000 > [fd00::5]:80 on eth0 ours")
	if !strings.Contains(fmt.Sprint(notes), "peers of UDP ports are unknown") {
		t.Errorf("got the notes %q", notes)
	}
}

func TestConnectionsWithNAT(t *testing.T) {
	top := labtest.Topology(t)
	addNAT(t, top.Node)
	for _, h := range []*lab.Host{top.Node, top.Pod, top.Outsider} {
		labtest.Echo(t, h.Namespace, "tcp", 80)
		labtest.Echo(t, h.Namespace, "udp", 53)
	}
	talk(t, top.Outsider, "udp", "203.0.113.9:4000", "10.0.0.5:53")
	talk(t, top.Outsider, "udp", "203.0.113.9:4001", "10.0.0.5:30053")
	talk(t, top.Outsider, "tcp", "203.0.113.9:4002", "10.0.0.5:30080")
	talk(t, top.Outsider, "tcp", "203.0.113.9:4003", "10.0.0.5:8443")
	// None of these is addressed to the node and opened from outside.
	talk(t, top.Outsider, "tcp", "203.0.113.9:4004", "10.244.1.7:80")
	talk(t, top.Pod, "tcp", "10.244.1.7:4005", "10.96.0.1:443")
	talk(t, top.Pod, "udp", "10.244.1.7:8472", "203.0.113.9:53")
	talk(t, top.Node, "tcp", "10.0.0.5:10250", "203.0.113.9:80")
	server := labtest.Keep(t, func() (*net.UDPConn, error) { return top.Node.ListenUDP(4789) })
	_, err := server.WriteToUDPAddrPort([]byte("hello"), netip.MustParseAddrPort("203.0.113.9:53"))
	labtest.Check(t, err)

	checkConnections(t, top.Node,
		"udp 203.0.113.9:4000 > 10.0.0.5:53 on eth0 ours",
		"tcp 203.0.113.9:4003 > 10.0.0.5:8443 on eth0 to 10.0.0.5:80 ours",
		"udp 203.0.113.9:4001 > 10.0.0.5:30053 on eth0 to 10.244.1.7:53",
		"tcp 203.0.113.9:4002 > 10.0.0.5:30080 on eth0 to 10.244.1.7:80")
}

func TestWhoSpeaksFirstAfterConntrackStartsDoesNotMatter(t *testing.T) {
	top := labtest.Topology(t)
	connect := func(server, client *lab.Host, from, to string) (accepted net.Conn) {
		listener := labtest.Keep(t, func() (net.Listener, error) { return server.Listen(to) })
		labtest.Keep(t, func() (net.Conn, error) {
			return client.DialFrom(t.Context(), "tcp", netip.MustParseAddrPort(from), netip.MustParseAddrPort(to))
		})
		return labtest.Keep(t, listener.Accept)
	}
	inbound := connect(top.Node, top.Outsider, "203.0.113.9:4000", "10.0.0.5:2222")
	outbound := connect(top.Outsider, top.Node, "10.0.0.5:10250", "203.0.113.9:80")
	addNAT(t, top.Node)
	for _, server := range []net.Conn{inbound, outbound} {
		_, err := server.Write([]byte("the server speaks"))
		labtest.Check(t, err)
	}
	checkConnections(t, top.Node, "tcp 203.0.113.9:4000 > 10.0.0.5:2222 on eth0 ours")
}

// holdAsDockerProxy hands a listener to a process with the name and the arguments of Docker's.
func holdAsDockerProxy(t *testing.T, node *lab.Host, address string) {
	t.Helper()
	listener := labtest.Keep(t, func() (net.Listener, error) { return node.Listen(address) })
	file := labtest.Keep(t, listener.(*net.TCPListener).File)
	path := filepath.Join(t.TempDir(), "docker-proxy")
	labtest.Check(t, os.Symlink("/bin/sh", path))
	cmd := exec.Command(path, "-c", "read line", "-container-ip", "172.17.0.2", "-container-port", "80")
	cmd.ExtraFiles = []*os.File{file}
	labtest.Keep(t, cmd.StdinPipe)
	labtest.Start(t, node.Namespace, cmd)
	labtest.Check(t, listener.Close(), file.Close())
}

func TestListeners(t *testing.T) {
	node := labtest.Topology(t).Node
	addNAT(t, node)
	labtest.Echo(t, node.Namespace, "udp", 53)
	for _, address := range []string{":10250", "127.0.0.1:10248", "[::1]:10248", "127.0.0.1:2379", "10.0.0.5:2379"} {
		labtest.Keep(t, func() (net.Listener, error) { return node.Listen(address) })
	}
	holdAsDockerProxy(t, node, "10.0.0.5:8080")

	labtest.Eventually(t, func() error {
		return node.Do(func() error {
			h, err := host.Read()
			if err != nil {
				return err
			}
			listeners, _, err := Listeners(h)
			var got []string
			for _, l := range listeners {
				got = append(got, fmt.Sprint(l.Ports, " ", l.Origin, " ", l.Addresses, l.ForwardsTo, " ", l.LocalOnly, " ", l.Process.Name))
			}
			if diff := cmp.Diff([]string{
				"53/udp socket [0.0.0.0 ::] [] false inventory.test",
				"443/tcp dnat [] [10.0.0.5:80] false ",
				"2379/tcp socket [10.0.0.5 127.0.0.1] [] false inventory.test",
				"8080/tcp socket [10.0.0.5] [172.17.0.2:80] false docker-proxy",
				"8443/tcp dnat [0.0.0.0] [:80] false ",
				"10248/tcp socket [127.0.0.1 ::1] [] true inventory.test",
				"10250/tcp socket [0.0.0.0 ::] [] false inventory.test",
				"30053/udp dnat [0.0.0.0] [10.244.1.7:53] false ",
				"30080/tcp dnat [0.0.0.0] [10.244.1.7:80] false ",
			}, got); diff != "" {
				return fmt.Errorf("listeners (-want +got):\n%s", diff)
			}
			return err
		})
	})
}
