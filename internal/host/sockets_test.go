package host_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

func checkSockets(t *testing.T, ns *lab.Namespace, protocol policy.Protocol, want ...string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		sockets := in(t, ns, func() ([]host.Socket, error) { return host.Sockets(protocol) })
		owners, _ := host.Owners(sockets)
		var got []string
		for _, s := range sockets {
			text := s.Local.String()
			if s.DualStack {
				text += " dual"
			}
			if !s.Listens() {
				text += " from " + s.Peer.String()
			} else if owner := owners[s.Inode]; owner.PID != os.Getpid() || len(owner.Arguments()) == 0 {
				return fmt.Errorf("%s is held by %+v", text, owner)
			}
			got = append(got, text)
		}
		slices.Sort(got)
		if diff := cmp.Diff(want, got); diff != "" {
			return fmt.Errorf("%s sockets (-want +got):\n%s", protocol, diff)
		}
		return nil
	})
}

func dial(t *testing.T, ns *lab.Namespace, network, from, to string) net.Conn {
	t.Helper()
	return labtest.Keep(t, func() (net.Conn, error) {
		return ns.DialFrom(t.Context(), network, netip.MustParseAddrPort(from), netip.MustParseAddrPort(to))
	})
}

func TestSocketsOfTCPAndUDP(t *testing.T) {
	ns, peer := withNIC(t)
	// Go's own listeners are multipath ones where the kernel has that.
	for address, network := range map[string]string{":1": "tcp", ":2": "tcp4", ":3": "tcp6", "127.0.0.1:4": "tcp"} {
		defer in(t, ns, func() (net.Listener, error) { return net.Listen(network, address) }).Close()
	}
	labtest.Echo(t, ns, "udp", 53)
	dial(t, peer, "tcp", "10.0.0.6:4000", "10.0.0.5:1")
	dial(t, peer, "tcp", "[fd00::6]:4000", "[fd00::5]:3")
	dial(t, ns, "udp", "10.0.0.5:4000", "10.0.0.6:53")

	checkSockets(t, ns, policy.TCP,
		"0.0.0.0:2", "10.0.0.5:1 from 10.0.0.6:4000", "127.0.0.1:4", "[::]:1 dual", "[::]:3", "[fd00::5]:3 from [fd00::6]:4000")
	checkSockets(t, ns, policy.UDP, "10.0.0.5:4000 from 10.0.0.6:53", "[::]:53 dual")
	checkSockets(t, ns, policy.SCTP)
}

// run runs a command line in the namespace. No argument can hold a space.
func run(t *testing.T, ns *lab.Namespace, lines ...string) {
	t.Helper()
	for _, line := range lines {
		words := strings.Fields(line)
		labtest.Check(t, ns.Run(exec.CommandContext(t.Context(), labtest.NeedProgram(t, words[0]), words[1:]...)))
	}
}

func trackConnections(t *testing.T, ns *lab.Namespace) {
	t.Helper()
	run(t, ns, "nft table inet track { chain track { ct state new ; } ; }")
}

func checkFlows(t *testing.T, ns *lab.Namespace, want ...string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		var got []string
		for _, f := range in(t, ns, host.TrackedFlows) {
			if f.Protocol.HasPorts() && f.Live && f.Reply == (host.Tuple{From: f.Original.To, To: f.Original.From}) {
				got = append(got, fmt.Sprintf("%s %s > %s adopted=%t", f.Protocol, f.Original.From, f.Original.To, f.Adopted))
			}
		}
		slices.Sort(got)
		if diff := cmp.Diff(want, got); diff != "" {
			return fmt.Errorf("live flows (-want +got):\n%s", diff)
		}
		return nil
	})
}

func TestFlowsSayWhoOpenedThem(t *testing.T) {
	ns, peer := withNIC(t)
	labtest.Echo(t, ns, "tcp", 80)
	labtest.Echo(t, peer, "tcp", 80)
	older := dial(t, peer, "tcp", "10.0.0.6:4000", "10.0.0.5:80")
	checkFlows(t, ns)

	trackConnections(t, ns)
	labtest.Check(t,
		lab.Exchange(older, lab.Patience),
		lab.Exchange(dial(t, ns, "tcp", "[fd00::5]:4001", "[fd00::6]:80"), lab.Patience),
		dial(t, peer, "tcp", "10.0.0.6:4002", "10.0.0.5:80").Close())
	labtest.Echo(t, ns, "udp", 53)
	labtest.Check(t, lab.Exchange(dial(t, peer, "udp", "10.0.0.6:4003", "10.0.0.5:53"), lab.Patience))
	checkFlows(t, ns,
		"tcp 10.0.0.6:4000 > 10.0.0.5:80 adopted=true",
		"tcp [fd00::5]:4001 > [fd00::6]:80 adopted=false",
		"udp 10.0.0.6:4003 > 10.0.0.5:53 adopted=false")
}

func TestSocketsAndFlowsOfSCTP(t *testing.T) {
	needVM(t)
	ns, peer := withNIC(t)
	trackConnections(t, ns)
	bound := func(ns *lab.Namespace, family int, at unix.Sockaddr) int {
		fd := in(t, ns, func() (int, error) { return unix.Socket(family, unix.SOCK_STREAM, unix.IPPROTO_SCTP) })
		t.Cleanup(func() { _ = unix.Close(fd) })
		labtest.Check(t, unix.Bind(fd, at))
		return fd
	}
	client := bound(peer, unix.AF_INET, &unix.SockaddrInet4{Addr: [4]byte{10, 0, 0, 6}, Port: 4000})
	labtest.Check(t,
		unix.Listen(bound(ns, unix.AF_INET6, &unix.SockaddrInet6{Port: 9000}), 1),
		unix.Listen(bound(ns, unix.AF_INET, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: 9001}), 1),
		unix.SetNonblock(client, true))
	_ = unix.Connect(client, &unix.SockaddrInet4{Addr: [4]byte{10, 0, 0, 5}, Port: 9000}) // It goes on in the background.

	checkSockets(t, ns, policy.SCTP, "10.0.0.5:9000 from 10.0.0.6:4000", "127.0.0.1:9001", "[::]:9000 dual")
	checkFlows(t, ns, "sctp 10.0.0.6:4000 > 10.0.0.5:9000 adopted=false")
	checkOwnFlows(t, ns)
	checkOwnFlows(t, peer, "sctp 10.0.0.6:4000 > 10.0.0.5:9000")
}
