package conformance

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const rejecting = zones + `
rules:
  - {name: db, ports: [5432/tcp, 5432/udp], allow: [nodes], action: reject}
  - {name: trial, ports: [5433], allow: [nodes], action: reject, mode: audit}
`

var layersThatReject = []layers{bothLayers, nftablesAlone, xdpAndBackup}

func TestARejectedSourceIsToldAtOnce(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 5432, 5433)
		n.check(rejecting, dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 5432)).droppedBy("db"),
				dials(net.Outsider, "udp", at(f.node, 5432)).droppedBy("db"),
				dials(net.Outsider, "tcp", at(f.node, 5433)).auditedBy("trial"),
				dials(net.Member, "tcp", at(f.node, 5432)).passes(),
				dials(net.Member, "udp", at(f.node, 5432)).passes(),
			}
		})...)
		for _, f := range families {
			for _, network := range networks {
				if err := net.Outsider.Reach(network, at(f.node, 5432), lab.Patience); !errors.Is(err, unix.ECONNREFUSED) {
					n.t.Errorf("%s to %s: want a refusal, got %v", network, f.node, err)
				}
			}
		}
		n.tracksNothing()
	}, layersThatReject...)
}

// answered sends a packet, and reports whether the node sent anything to its source.
func (w *wire) answered(p packet) bool {
	w.emitted(nil)
	w.carries(p).arrives()
	return w.emitted(p.from.AsSlice())
}

func TestRejectAnswersNoBroadcastNoBannedSourceAndNoFlood(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		unanswered := []packet{
			udp(v4.outsider, ip("255.255.255.255"), 5432), udp(v4.outsider, ip("10.0.0.255"), 5432),
			udp(v4.outsider, ip("224.0.0.1"), 5432), udp(v6.outsider, ip("ff02::1"), 5432),
		}
		n.check(rejecting, eth0.each(unanswered, policy.Drop, "db")...)
		n.ban(forEver("198.51.100.1/32")...)
		for _, p := range append(unanswered, tcp(ip("198.51.100.1"), v4.node, 5432)) {
			if eth0.answered(p) {
				n.t.Errorf("%s was answered", p)
			}
		}
		for _, p := range []packet{udp(v4.outsider, v4.node, 5432), udp(v6.outsider, v6.node, 5432), tcp(v4.outsider, v4.node, 5432)} {
			if !eth0.answered(p) {
				n.t.Errorf("%s was not answered", p)
			}
		}
		if inGuest {
			return // Emulation may not reach the bound.
		}
		labtest.Eventually(n.t, func() error {
			for range 5000 {
				if !eth0.answered(tcp(v4.outsider, v4.node, 5432)) {
					return nil
				}
			}
			return errors.New("every packet of a flood was answered")
		})
	}, layersThatReject...)
}
