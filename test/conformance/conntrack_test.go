package conformance

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// trackedOrNot is withSockets on a host that has connection tracking, and on one that has none.
func trackedOrNot(t *testing.T, test func(n *node, net *lab.Topology), chosen ...layers) {
	t.Helper()
	labtest.NeedRoot(t)
	t.Parallel()
	t.Run("tracked", func(t *testing.T) {
		withSockets(t, func(n *node, net *lab.Topology) {
			n.track()
			test(n, net)
		}, chosen...)
	})
	t.Run("untracked", func(t *testing.T) {
		withSockets(t, func(n *node, net *lab.Topology) {
			test(n, net)
			n.tracksNothing()
		}, chosen...)
	})
}

func (n *node) tracksNothing() {
	n.t.Helper()
	flows, err := lab.Get(n.Namespace, host.TrackedFlows)
	if n.must(err); len(flows) > 0 {
		n.t.Errorf("the guard switched connection tracking on: %+v", flows)
	}
}

func TestTrafficOfEveryKindLeavesConntrackOff(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		n.echo(net.Node, 10255, 4789, openPort)
		n.echo(net.Pod, 10255)
		var wants []want
		for _, f := range families {
			for _, network := range networks {
				wants = append(wants,
					dials(net.Outsider, network, at(f.node, 10255)).droppedBy("rule"),
					dials(net.Outsider, network, at(f.node, 4789)).auditedBy("trial"),
					dials(net.Outsider, network, at(f.node, openPort)).passes(),
					dials(net.Outsider, network, at(f.pod, 10255)).passes(),
					dials(net.Member, network, at(f.node, 10255)).passes(),
					dials(net.Node, network, at(f.node, 10255)).passes())
			}
		}
		n.check(zones+`
rules:
  - {name: rule, ports: [10255/tcp, 10255/udp, 22623/tcp, 22623/udp, 8472/udp, 9899/sctp, ip-proto-4], allow: [nodes]}
  - {name: trial, ports: [4789/tcp, 4789/udp], allow: [nodes], mode: audit}
  - {name: limited, ports: [22, 123/udp], allow: [any], rate: 5/minute}
  - {name: refused, ports: [5432], allow: [nodes], via: [eth0], action: reject}
block: [198.51.100.0/24, "2001:db8:b10c::/48"]
addresses: [192.0.2.80]
`, wants...)
		n.ban(forEver("192.0.2.1/32", "2001:db8:1::/64")...)
		n.expect(ownFlows(net)...)
		n.inStep()
		n.tracksNothing()

		n.track()
		n.expect(ownFlows(net)[0])
		if flows, err := lab.Get(n.Namespace, host.TrackedFlows); len(flows) == 0 {
			n.t.Errorf("the test cannot see tracked flows: %v", err)
		}
	}, bothLayers)
}

func TestRepliesOutsideTheDefaultConntrackZonePass(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 53, 443)
		for name, hook := range map[string]*nftables.ChainHook{"zone-in": nftables.ChainHookPrerouting, "zone-out": nftables.ChainHookOutput} {
			n.foreignRule(n.Namespace, nftables.Chain{Name: name, Hooknum: hook, Priority: nftables.ChainPriorityRaw},
				&expr.Immediate{Register: 1, Data: binaryutil.NativeEndian.PutUint16(7)}, &expr.Ct{Key: expr.CtKeyZONE, Register: 1, SourceRegister: true})
		}
		n.masquerade(n.Namespace, 53, 22623)
		n.apply(closed)
		n.expect(ownFlows(net)...)
		for _, f := range families {
			for _, network := range networks {
				n.expect(dials(net.Pod, network, at(f.outsider, 53)).passes())
			}
		}
	})
}

func TestRepliesOnAnUntrackedPort(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Outsider, 443)
		n.echo(net.Node, 10255)
		n.track()
		for _, port := range []uint16{8472, 10255, 22623} {
			n.notrack(port)
		}
		n.check(closed, dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 10255)).droppedBy("rule"),
				dials(net.Member, "tcp", at(f.node, 10255)).passes(),
			}
		})...)
		n.expect(ownFlows(net)...)
	})
}

// fetches returns a probe that arrives when the node gets a TFTP answer, which comes from a port that it never sent to.
func fetches(topology *lab.Topology, server netip.Addr) probe {
	return inBackground(fmt.Sprint("TFTP answer from ", server), func(ctx context.Context) error {
		var sockets [3]*net.UDPConn
		for i, end := range []struct {
			*lab.Host
			port uint16
		}{{topology.Node, 0}, {topology.Outsider, 69}, {topology.Outsider, 0}} {
			socket, err := end.ListenUDP(end.port)
			if err != nil {
				return err
			}
			defer socket.Close()
			defer context.AfterFunc(ctx, func() { _ = socket.SetReadDeadline(time.Now()) })()
			sockets[i] = socket
		}
		client, listener, transfer := sockets[0], sockets[1], sockets[2]
		if _, err := client.WriteToUDPAddrPort([]byte("\x00\x01file\x00octet\x00"), at(server, 69)); err != nil {
			return err
		}
		buffer := make([]byte, 512)
		_, from, err := listener.ReadFromUDPAddrPort(buffer)
		if err == nil {
			_, err = transfer.WriteToUDPAddrPort([]byte("\x00\x03\x00\x01text"), from)
		}
		if err == nil {
			_, err = client.Read(buffer)
		}
		return err
	})
}

func TestWhatConntrackCallsRelatedPasses(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 8472)
		wide := oneRule("1024-65535/udp", "nodes")
		n.check(wide, dualStack(func(f family) []want {
			return []want{fetches(net, f.outsider).droppedBy("rule"), dials(net.Outsider, "udp", at(f.node, 8472)).droppedBy("rule")}
		})...)
		n.helpTFTP()
		if result := n.reapply(); result.Reloaded || len(result.Repairs) > 0 {
			n.t.Errorf("following the helper gave %+v", result)
		}
		for rule, text := range map[string]string{"rule": wide, policy.DefaultRule: byDefault("drop")} {
			n.check(text, dualStack(func(f family) []want {
				return []want{fetches(net, f.outsider).passes(), dials(net.Outsider, "udp", at(f.node, 8472)).droppedBy(rule)}
			})...)
		}
	}, bothLayers, nftablesAlone, xdpAndBackup)
}
