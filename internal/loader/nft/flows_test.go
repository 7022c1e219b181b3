package nft

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// newRoutedNode returns a node that sends everything to its tun device, where nothing answers.
func newRoutedNode(t *testing.T) *node {
	n := newNode(t)
	labtest.Check(t, n.Route(device, "", "0.0.0.0/0", "::/0"))
	return n
}

// emit sends a packet as it is from one of the node's sockets.
func (n *node) emit(from, to string, protocol policy.Protocol, header []byte) {
	n.t.Helper()
	source, destination := netip.MustParseAddr(from), netip.MustParseAddr(to)
	domain, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: destination.As16()})
	if source.Is4() {
		domain, address = unix.AF_INET, &unix.SockaddrInet4{Addr: destination.As4()}
	}
	fd := inside(n, func() (int, error) { return unix.Socket(domain, unix.SOCK_RAW, unix.IPPROTO_RAW) })
	labtest.Check(n.t, unix.Sendto(fd, ipPacket(source, destination, protocol, 0, header), 0, address), unix.Close(fd))
}

func reversed(header []byte) []byte { return slices.Concat(header[2:4], header[:2], header[4:]) }

// recorded describes each flow in the record by its set, and the timeout that it was last given.
func (n *node) recorded() string {
	n.t.Helper()
	var found []string
	for _, r := range []record{connections, closing, datagrams} {
		for _, f := range families {
			for _, element := range inside(n, func() (elements []attrs, err error) {
				return elements, withConn(func(c *conn) error {
					elements, err = c.elements(r.name + f.suffix)
					return err
				})
			}) {
				left := time.Duration(element.Number(unix.NFTA_SET_ELEM_EXPIRATION)) * time.Millisecond
				found = append(found, fmt.Sprint(r.name, " ", left.Round(briefTimeout)))
			}
		}
	}
	return strings.Join(found, ", ")
}

// limit makes a set of the layout small, before the table is made.
func (n *node) limit(want layer.Want, name string, size int) {
	in := inputsOf(want)
	n.table.wanted, n.table.identity = newLayout(in, nil), in.identity()
	for _, s := range n.table.wanted.sets {
		if s.name == name {
			*s = *dynamicSet(name, s.key, size, briefTimeout)
		}
	}
}

func TestAConnectionIsKeptWhileItIsOpen(t *testing.T) {
	const (
		opening, open    = "connections 2m0s", "connections 720h0m0s"
		halfClosed, over = "closing 1h0m0s", "closing 2m0s"
		out, in          = true, false
	)
	type step struct {
		leaves bool
		// kind is TCP's flags, or the type of SCTP's first chunk.
		kind   byte
		record string
	}
	handshake := []step{{out, tcpSYN, opening}, {in, tcpSYN | tcpACK, opening}, {out, tcpACK, open}}
	association := []step{{out, sctpInit, opening}, {in, 2, opening}, {out, 10, open}}
	for name, steps := range map[string][]step{
		"tcp closed by this side": slices.Concat(handshake, []step{
			{out, tcpFIN | tcpACK, halfClosed}, {in, tcpPSH | tcpACK, halfClosed}, {in, tcpFIN | tcpACK, over}, {out, tcpACK, over},
		}),
		"tcp closed by the peer": slices.Concat(handshake, []step{
			{in, tcpFIN | tcpACK, open + ", " + over}, {out, tcpACK, open + ", " + over}, {out, tcpFIN | tcpACK, over}, {in, tcpACK, over},
		}),
		"tcp reset by this side":  slices.Concat(handshake, []step{{out, tcpRST, over}}),
		"tcp with a forged reset": slices.Concat(handshake, []step{{in, tcpRST, opening}, {out, tcpACK, open}}),
		"tcp reused by the peer":  slices.Concat(handshake, []step{{in, tcpFIN | tcpACK, open + ", " + over}, {out, tcpSYN | tcpACK, ""}}),
		"tcp accepted":            {{out, tcpSYN | tcpACK, ""}, {out, tcpPSH | tcpACK, ""}, {out, tcpFIN | tcpACK, ""}},
		"sctp shut down":          slices.Concat(association, []step{{out, 7, open}, {in, sctpShutdownAck, open}, {out, sctpShutdownComplete, over}}),
		"sctp aborted":            slices.Concat(association, []step{{in, sctpAbort, opening}}),
		"sctp accepted":           {{out, 2, ""}, {out, 0, ""}},
	} {
		for local, peer := range map[string]string{node4: outsider4, node6: outsider6} {
			n, want := newRoutedNode(t), sample()
			want.Ruleset.Rules[0].Ports = append(want.Ruleset.Rules[0].Ports, port(policy.SCTP, 10250))
			n.apply(want)
			protocol, offset := policy.TCP, 13
			if strings.HasPrefix(name, "sctp") {
				protocol, offset = policy.SCTP, 12
			}
			for i, s := range steps {
				// It has no checksum, so the node's stack does not answer.
				header := transport(protocol, 10250)
				if header[offset] = s.kind; s.leaves {
					n.emit(local, peer, protocol, reversed(header))
				} else {
					n.expect(policy.Pass, toNode(netip.MustParseAddr(peer), protocol, header))
				}
				if got := n.recorded(); got != s.record {
					t.Errorf("%s, with %s, after step %d: %q, want %q", name, peer, i+1, got, s.record)
				}
			}
		}
	}
}

func TestOnlyOwnFlowsToOutsidersAreRecorded(t *testing.T) {
	n, want := newRoutedNode(t), sample()
	labtest.Check(t, n.Address(device, "10.96.0.1"))
	want.Host.Forwarded = []host.Service{{Addr: netip.MustParseAddr("10.96.0.1"), Protocol: policy.UDP, Port: guardedPort}}
	n.apply(want)
	fromGuarded := reversed(transport(policy.UDP, guardedPort))
	n.emit(node4, member4, policy.UDP, fromGuarded)
	n.emit(node6, member6, policy.TCP, reversed(transport(policy.TCP, 10250)))
	n.emit(node4, outsider4, policy.UDP, reversed(transport(policy.UDP, openPort)))
	n.emit(node4, outsider4, policy.UDP, reversed(transport(policy.UDP, 10250)))
	n.emit(node4, "127.0.0.1", policy.UDP, fromGuarded)
	n.emit("10.96.0.1", outsider4, policy.UDP, fromGuarded)
	n.emit("10.244.1.7", outsider4, policy.UDP, fromGuarded) // as if it were routed on
	n.emit("fd00:244::7", outsider6, policy.UDP, fromGuarded)
	if got := n.recorded(); got != "" {
		t.Errorf("recorded: %s", got)
	}

	// A member counts only on the interfaces of its `via`.
	want.Ruleset.IPSets[0].Via = []string{"eth1"}
	n.apply(want)
	n.emit(node4, member4, policy.UDP, fromGuarded)
	if got := n.recorded(); got != "datagrams 2m0s" {
		t.Errorf("recorded: %s", got)
	}
}

func TestAFullRecordIsReported(t *testing.T) {
	n, want := newRoutedNode(t), sample()
	n.limit(want, "datagrams4", 1)
	n.apply(want)
	for peer, fits := range []bool{true, false} {
		address := fmt.Sprint("203.0.113.", peer+1)
		n.emit(node4, address, policy.UDP, reversed(transport(policy.UDP, guardedPort)))
		if action, _ := n.verdict(udp(address, guardedPort)); (action == policy.Pass) != fits || inside(n, n.table.RecordFull) == fits {
			t.Errorf("flow %d: its reply got %s, and RecordFull disagrees", peer+1, action)
		}
	}
	want.Flows = []host.Flow{{Protocol: policy.UDP, Local: netip.MustParseAddrPort(node4 + ":8472"), Peer: netip.MustParseAddrPort(outsider4 + ":53")}}
	if result := inside(n, func() (Result, error) { return n.table.Apply(want) }); result.Changed || len(result.Warnings) != 1 {
		t.Errorf("adding to a full set: %+v", result)
	}
}

func TestAFloodOfAuditedFlowsOpensNothing(t *testing.T) {
	n, want := newRoutedNode(t), sample()
	n.limit(want, "inbound_datagrams4", 2)
	n.apply(want)
	for i := range 5 {
		source := fmt.Sprint("203.0.113.", i+1)
		for range 2 {
			n.expect(policy.Audited, udp(source, auditedPort))
			n.emit(node4, source, policy.UDP, reversed(transport(policy.UDP, auditedPort)))
		}
	}
	n.emit(node4, outsider4, policy.UDP, reversed(transport(policy.UDP, guardedPort)))
	if got := n.recorded(); got != "datagrams 2m0s" {
		t.Errorf("recorded %q, want only the flow from the other port", got)
	}
}
