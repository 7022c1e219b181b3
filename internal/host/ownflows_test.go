package host_test

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

var guarded = func() (ports policy.PortSet) {
	for _, protocol := range []policy.Protocol{policy.TCP, policy.UDP, policy.SCTP} {
		for _, r := range [][2]uint16{{80, 80}, {4000, 4099}, {9000, 9000}, {40000, 40000}} {
			ports = append(ports, policy.PortRange{Protocol: protocol, First: r[0], Last: r[1]})
		}
	}
	return ports
}()

func checkOwnFlows(t *testing.T, ns *lab.Namespace, want ...string) {
	t.Helper()
	var got []string
	for _, f := range in(t, ns, func() ([]host.Flow, error) { return host.OwnFlows(guarded, addrset.Set{}) }) {
		got = append(got, fmt.Sprintf("%s %s > %s", f.Protocol, f.Local, f.Peer))
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("own flows (-want +got):\n%s", diff)
	}
}

func listen(t *testing.T, ns *lab.Namespace, address string) net.Listener {
	t.Helper()
	return labtest.Keep(t, func() (net.Listener, error) { return ns.Listen(address) })
}

func say(t *testing.T, from, to net.Conn) {
	t.Helper()
	_, err := from.Write([]byte("hello"))
	labtest.Check(t, err, to.SetReadDeadline(time.Now().Add(lab.Patience)))
	_, err = to.Read(make([]byte, 5))
	labtest.Check(t, err)
}

func sendTo(t *testing.T, conn *net.UDPConn, to string) {
	t.Helper()
	_, err := conn.WriteToUDPAddrPort([]byte("?"), netip.MustParseAddrPort(to))
	labtest.Check(t, err)
}

func TestOwnFlowsOfSockets(t *testing.T) {
	ns, peer := withNIC(t)
	labtest.Echo(t, peer, "tcp", 443)
	labtest.Echo(t, ns, "tcp", 80)
	dial(t, ns, "tcp", "10.0.0.5:4000", "10.0.0.6:443")
	dial(t, ns, "tcp", "[fd00::5]:4099", "[fd00::6]:443")
	dial(t, ns, "udp", "10.0.0.5:9000", "10.0.0.6:53")
	dial(t, ns, "tcp", "10.0.0.5:3999", "10.0.0.6:443")
	dial(t, ns, "tcp", "10.0.0.5:4100", "10.0.0.6:443")
	dial(t, ns, "tcp", "10.0.0.5:4001", "10.0.0.5:80")
	dial(t, peer, "tcp", "10.0.0.6:4002", "10.0.0.5:80")
	checkOwnFlows(t, ns, "tcp 10.0.0.5:4000 > 10.0.0.6:443", "tcp [fd00::5]:4099 > [fd00::6]:443", "udp 10.0.0.5:9000 > 10.0.0.6:53")
	if flows := in(t, ns, host.TrackedFlows); len(flows) > 0 {
		t.Errorf("asking switched tracking on: %v", flows)
	}
}

// Both ends are on guarded ports, and the listener is gone, so only the counters tell them apart.
func TestOwnFlowsTellWhoOpenedAConnection(t *testing.T) {
	write := func(t *testing.T, size int, conns ...net.Conn) {
		for _, conn := range conns {
			// One attempt, which takes what fits.
			raw, err := conn.(*net.TCPConn).SyscallConn()
			labtest.Check(t, err)
			labtest.Check(t, raw.Control(func(fd uintptr) { _, err = unix.Write(int(fd), make([]byte, size)) }))
			labtest.Check(t, err)
		}
	}
	dropOn := func(t *testing.T, hook string, both []*lab.Namespace) {
		for _, ns := range both {
			run(t, ns, "nft table inet lossy { chain c { type filter hook "+hook+" priority 0 ; meta l4proto tcp drop ; } ; }")
		}
	}
	for name, history := range map[string]func(t *testing.T, client, server *net.TCPConn, both []*lab.Namespace){
		"silent": func(*testing.T, *net.TCPConn, *net.TCPConn, []*lab.Namespace) {},
		"after data": func(t *testing.T, client, server *net.TCPConn, _ []*lab.Namespace) {
			say(t, server, client)
			say(t, client, server)
		},
		"with full windows": func(t *testing.T, client, server *net.TCPConn, _ []*lab.Namespace) { write(t, 32<<20, client, server) },
		"with a byte in flight": func(t *testing.T, client, server *net.TCPConn, both []*lab.Namespace) {
			dropOn(t, "input", both)
			write(t, 1, client, server)
			time.Sleep(300 * time.Millisecond) // Long enough to send it again.
		},
		"after local drops": func(t *testing.T, client, server *net.TCPConn, both []*lab.Namespace) {
			dropOn(t, "output", both)
			write(t, 100, client, server)
		},
		"half closed by the client": func(t *testing.T, client, _ *net.TCPConn, _ []*lab.Namespace) { labtest.Check(t, client.CloseWrite()) },
		"half closed by the server": func(t *testing.T, _, server *net.TCPConn, _ []*lab.Namespace) { labtest.Check(t, server.CloseWrite()) },
		"tracked since the server spoke": func(t *testing.T, client, server *net.TCPConn, both []*lab.Namespace) {
			trackConnections(t, both[0])
			trackConnections(t, both[1])
			say(t, server, client)
			say(t, client, server)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			serving, dialling := withNIC(t)
			listener := listen(t, serving, ":80")
			from := "10.0.0.6:4000"
			if name == "after local drops" { // These spoil the counters, and then only a client's usual port tells.
				from = "10.0.0.6:40000"
			}
			client := dial(t, dialling, "tcp", from, "10.0.0.5:80")
			server := labtest.Keep(t, listener.Accept)
			labtest.Check(t, listener.Close())
			history(t, client.(*net.TCPConn), server.(*net.TCPConn), []*lab.Namespace{serving, dialling})
			checkOwnFlows(t, serving)
			checkOwnFlows(t, dialling, "tcp "+from+" > 10.0.0.5:80")
		})
	}
}

func TestOwnFlowsFromAPortThatAlsoListens(t *testing.T) {
	ns, peer := withNIC(t)
	labtest.Echo(t, peer, "tcp", 443)
	shared := func(kind int) int {
		fd := in(t, ns, func() (int, error) { return unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0) })
		t.Cleanup(func() { _ = unix.Close(fd) })
		labtest.Check(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1), unix.Bind(fd, &unix.SockaddrInet4{Port: 80}))
		return fd
	}
	to := &unix.SockaddrInet4{Addr: [4]byte{10, 0, 0, 6}, Port: 443}
	shared(unix.SOCK_DGRAM)
	labtest.Check(t, unix.Listen(shared(unix.SOCK_STREAM), 1), unix.Connect(shared(unix.SOCK_STREAM), to), unix.Connect(shared(unix.SOCK_DGRAM), to))
	dial(t, peer, "tcp", "10.0.0.6:5000", "10.0.0.5:80")
	checkOwnFlows(t, ns, "tcp 10.0.0.5:80 > 10.0.0.6:443")
}

func TestOwnFlowsThatOnlyConntrackKnows(t *testing.T) {
	lan := labtest.Topology(t)
	node, pod, outsider := lan.Node.Namespace, lan.Pod.Namespace, lan.Outsider.Namespace
	run(t, node, `nft table ip nat {
		chain zone { type filter hook prerouting priority raw ; meta l4proto udp iifname != eth0 ct zone set 7 ; } ;
		chain in { type nat hook prerouting priority dstnat ; iifname eth0 tcp dport 80 dnat to 10.244.1.7 ; } ;
		chain out { type nat hook postrouting priority srcnat ; oifname eth0 ip daddr 203.0.113.9 masquerade ; } ; }`)
	labtest.Echo(t, outsider, "tcp", 443)
	labtest.Echo(t, lan.Member.Namespace, "tcp", 443)
	dial(t, pod, "tcp", "10.244.1.7:4000", "203.0.113.9:443")
	dial(t, pod, "tcp", "10.244.1.7:4001", "10.0.0.6:443") // It is only routed.
	sendTo(t, labtest.Keep(t, func() (*net.UDPConn, error) { return pod.ListenUDP(4002) }), "203.0.113.9:53")
	sendTo(t, labtest.Keep(t, func() (*net.UDPConn, error) { return node.ListenUDP(4003) }), "203.0.113.9:53")
	// The outsider speaks first, to a socket that is connected to it.
	say(t, dial(t, outsider, "udp", "203.0.113.9:4005", "10.0.0.5:4004"), dial(t, node, "udp", "10.0.0.5:4004", "203.0.113.9:4005"))
	listener := listen(t, pod, ":80")
	client := dial(t, outsider, "tcp", "203.0.113.9:4006", "10.0.0.5:80")
	server := labtest.Keep(t, listener.Accept)
	checkOwnFlows(t, node, "tcp 10.0.0.5:4000 > 203.0.113.9:443", "udp 10.0.0.5:4002 > 203.0.113.9:53", "udp 10.0.0.5:4003 > 203.0.113.9:53")

	// After a flush the pod speaks first, and the masquerade gives it the very port that the outsider had dialled.
	labtest.Check(t, node.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
	say(t, server, client)
	say(t, client, server)
	checkOwnFlows(t, node, "udp 10.0.0.5:4004 > 203.0.113.9:4005")
}

func BenchmarkOwnFlows(b *testing.B) {
	ns := labtest.Namespace(b)
	labtest.Check(b, ns.Run(exec.Command("nft", "table inet track { chain track { ct state new; }; }")),
		ns.Sysctl("net.netfilter.nf_conntrack_udp_timeout=600"))
	conn := labtest.Keep(b, func() (*net.UDPConn, error) { return ns.ListenUDP(5000) })
	for i := range 100_000 {
		_, err := conn.WriteToUDP(nil, &net.UDPAddr{IP: net.IPv4(127, byte(1+i>>16), byte(i>>8), byte(i)), Port: 5000})
		labtest.Check(b, err)
	}
	for b.Loop() {
		_, err := lab.Get(ns, func() ([]host.Flow, error) { return host.OwnFlows(guarded, addrset.Set{}) })
		labtest.Check(b, err)
	}
}
