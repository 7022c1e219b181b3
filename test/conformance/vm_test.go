package conformance

import (
	"context"
	"crypto/ecdh"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	gp "github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// needGuest is for tests of drivers and modules that a developer's kernel may lack. In a guest, a missing one fails.
func needGuest(t *testing.T) {
	t.Helper()
	if !inGuest {
		t.Skip("`make test-vm` runs this test, in kernels that have what it needs")
	}
}

// This is the only test that is not parallel, so it runs before any other can load the module.
func TestConntrackArrivesLater(t *testing.T) {
	needGuest(t)
	loaded := func() bool {
		_, err := os.Stat("/sys/module/nf_conntrack")
		return err == nil
	}
	var nodes []*node
	var afterwards [][]want
	for _, l := range []layers{tcAlone, xdpAlone} {
		net := labtest.Topology(t)
		n := newNode(t, net.Node.Namespace, l, labtest.BPFFS(t))
		n.echo(net.Node, 10255, 8472)
		n.echo(net.Outsider, 53, 443)
		wants := []want{
			dials(net.Outsider, "tcp", at(v4.node, 10255)).droppedBy("rule"),
			dials(net.Outsider, "udp", at(v6.node, 8472)).droppedBy("rule"),
			dials(net.Member, "tcp", at(v4.node, 10255)).passes(),
			dialsFrom(net.Node, "tcp", fromPort(22623), at(v4.outsider, 443)).passes(),
			dialsFrom(net.Node, "udp", fromPort(22623), at(v6.outsider, 443)).passes(),
		}
		n.check(closed, wants...)
		nodes, afterwards = append(nodes, n), append(afterwards, append(wants, dials(net.Pod, "udp", at(v4.outsider, 53)).passes()))
	}
	if loaded() {
		t.Fatal("nf_conntrack is loaded: either the guest came with it, or the fast path alone pulled it in")
	}
	for i, n := range nodes {
		if n.masquerade(n.Namespace, 53, 8472); !loaded() {
			t.Fatal("masquerading did not load nf_conntrack")
		}
		n.expect(afterwards[i]...)
		n.inStep()
	}
}

func TestVLAN(t *testing.T) {
	needGuest(t)
	withFrames(t, func(n *node, eth0 *wire) {
		n.must(n.Add(&netlink.Vlan{LinkAttrs: above(eth0, "eth0.100"), VlanId: 100}))
		viaEither(n, eth0.trusted, "eth0.100", func(counts bool, _ ...tag) []want {
			return eth0.trusted(counts, tag{kind: gp.EthernetTypeDot1Q, id: 100})
		})
		// VLAN 0 is a priority, and no other interface.
		n.expect(eth0.trusted(true, tags(1)...)[0])
	}, everyLayer...)
}

// Such a device puts the tag back, so that its link header is 18 bytes long.
func TestVLANThatKeepsItsTag(t *testing.T) {
	needGuest(t)
	withFrames(t, func(n *node, eth0 *wire) {
		const id = 100
		n.must(n.Add(&netlink.Vlan{LinkAttrs: above(eth0, "vlan0"), VlanId: id, ReorderHdr: new(false)}))
		tags := []tag{{kind: gp.EthernetTypeDot1Q, id: id}}
		// Read four bytes early, this flow label says UDP, and the node's address gives another port.
		disguised := udp(v6.outsider, v6.node, 8472)
		disguised.tags, disguised.shape = tags, edited(func(d *datagram) { d.flowLabel = unix.IPPROTO_UDP << 8 })
		n.check("interfaces: [vlan0]"+standard, eth0.carries(disguised).droppedBy("overlay"))
	}, tcAlone)
}

func TestBond(t *testing.T) {
	needGuest(t)
	withFrames(t, func(n *node, eth0 *wire) {
		eth1, eth2 := n.tap("eth1"), n.tap("eth2")
		n.strip("eth0")
		n.must(n.Add(netlink.NewLinkBond(lab.Named("bond0"))), n.Down("eth0"), n.Down("eth1"), n.Enslave("bond0", "eth0", "eth1"))
		n.adopt("bond0")
		bonded := func(counts bool) []want {
			return slices.Concat(eth0.toward("bond0").trusted(counts), eth1.toward("bond0").trusted(counts), eth2.trusted(!counts))
		}
		n.check(viaPolicy("bond0"), bonded(true)...)
		n.apply(viaPolicy(`"eth*"`))
		n.expect(bonded(false)...)
		n.inStep()
	})
}

func TestInsideIPIP(t *testing.T) {
	needGuest(t)
	withSockets(t, func(n *node, topology *lab.Topology) {
		bothEnds(n, topology, func(local, remote net.IP) netlink.Link {
			return &netlink.Iptun{LinkAttrs: lab.Named("tunnel0"), Local: local, Remote: remote}
		})
		tunnelled(n, topology, v4)
	})
}

// genl sends a generic netlink command in a namespace.
func (n *node) genl(ns *lab.Namespace, name string, command byte, attrs ...*nl.RtAttr) {
	n.t.Helper()
	n.must(ns.Do(func() error {
		family, err := netlink.GenlFamilyGet(name)
		if err != nil {
			return fmt.Errorf("find the netlink family %s: %w", name, err)
		}
		request := nl.NewNetlinkRequest(int(family.ID), unix.NLM_F_ACK)
		request.AddRawData([]byte{command, byte(family.Version), 0, 0})
		for _, attr := range attrs {
			request.AddRawData(attr.Serialize())
		}
		_, err = request.Execute(unix.NETLINK_GENERIC, 0)
		return err
	}))
}

var attr = nl.NewRtAttr

func nested(kind int, children ...*nl.RtAttr) *nl.RtAttr {
	parent := attr(kind|unix.NLA_F_NESTED, nil)
	for _, child := range children {
		parent.AddChild(child)
	}
	return parent
}

func TestInsideWireGuard(t *testing.T) {
	needGuest(t)
	withSockets(t, func(n *node, topology *lab.Topology) {
		bothEnds(n, topology, func(net.IP, net.IP) netlink.Link { return &netlink.Wireguard{LinkAttrs: lab.Named("tunnel0")} })
		const port = 51820
		everything := func(family uint16, size int) *nl.RtAttr {
			return nested(0, attr(unix.WGALLOWEDIP_A_FAMILY, nl.Uint16Attr(family)),
				attr(unix.WGALLOWEDIP_A_IPADDR, make([]byte, size)), attr(unix.WGALLOWEDIP_A_CIDR_MASK, []byte{0}))
		}
		configure := func(own, peer *lab.Host, key *ecdh.PrivateKey, peerKey *ecdh.PublicKey) {
			endpoint := slices.Concat(nl.Uint16Attr(unix.AF_INET), binary.BigEndian.AppendUint16(nil, port), peer.V4.AsSlice(), make([]byte, 8))
			n.genl(own.Namespace, unix.WG_GENL_NAME, unix.WG_CMD_SET_DEVICE,
				attr(unix.WGDEVICE_A_IFNAME, nl.ZeroTerminated("tunnel0")),
				attr(unix.WGDEVICE_A_PRIVATE_KEY, key.Bytes()),
				attr(unix.WGDEVICE_A_LISTEN_PORT, nl.Uint16Attr(port)),
				nested(unix.WGDEVICE_A_PEERS, nested(0,
					attr(unix.WGPEER_A_PUBLIC_KEY, peerKey.Bytes()),
					attr(unix.WGPEER_A_ENDPOINT, endpoint),
					nested(unix.WGPEER_A_ALLOWEDIPS, everything(unix.AF_INET, 4), everything(unix.AF_INET6, 16)))))
		}
		nodeKey, err1 := ecdh.X25519().GenerateKey(rand.Reader)
		memberKey, err2 := ecdh.X25519().GenerateKey(rand.Reader)
		n.must(err1, err2)
		configure(topology.Node, topology.Member, nodeKey, memberKey.PublicKey())
		configure(topology.Member, topology.Node, memberKey, nodeKey.PublicKey())
		tunnelled(n, topology, families...)
	}, everyLayer...)
}

// The egress program sees only what is encrypted, and the ingress program also what was.
func TestRepliesInsideAnIPsecTunnel(t *testing.T) {
	needGuest(t)
	withSockets(t, func(n *node, topology *lab.Topology) {
		node, peer := net.IP(v4.node.AsSlice()), net.IP(v4.outsider.AsSlice())
		for h, inbound := range map[*lab.Host]int{topology.Node: 0, topology.Outsider: 1} {
			for i, ends := range [][2]net.IP{{peer, node}, {node, peer}} {
				direction := netlink.XFRM_DIR_OUT
				if i == inbound {
					direction = netlink.XFRM_DIR_IN
				}
				tunnel := netlink.XfrmPolicyTmpl{Src: ends[0], Dst: ends[1], Proto: netlink.XFRM_PROTO_ESP, Mode: netlink.XFRM_MODE_TUNNEL}
				n.must(h.Do(func() error {
					return errors.Join(netlink.XfrmStateAdd(&netlink.XfrmState{
						Src: tunnel.Src, Dst: tunnel.Dst, Proto: tunnel.Proto, Mode: tunnel.Mode, Spi: 256 + i,
						Crypt: &netlink.XfrmStateAlgo{Name: "ecb(cipher_null)"}, Auth: &netlink.XfrmStateAlgo{Name: "hmac(sha256)", Key: make([]byte, 32)},
					}), netlink.XfrmPolicyAdd(&netlink.XfrmPolicy{
						Src: netlink.NewIPNet(ends[0]), Dst: netlink.NewIPNet(ends[1]), Dir: direction, Tmpls: []netlink.XfrmPolicyTmpl{tunnel},
					}))
				}))
			}
		}
		n.echo(topology.Outsider, 443)
		n.echo(topology.Node, 10255, 8472)
		n.check(closed,
			dials(topology.Outsider, "tcp", at(v4.node, 10255)).droppedBy("rule"),
			dials(topology.Outsider, "udp", at(v4.node, 8472)).droppedBy("rule"))
		for _, network := range networks {
			n.expect(dialsFrom(topology.Node, network, fromPort(22623), at(v4.outsider, 443)).passes())
		}
	}, bothLayers)
}

func sockaddr(address netip.AddrPort) unix.Sockaddr {
	return &unix.SockaddrInet6{Addr: address.Addr().As16(), Port: int(address.Port())}
}

// associates returns a probe that arrives when an SCTP association is set up.
func associates(h *lab.Host, sourcePort uint16, to netip.AddrPort) probe {
	return inBackground(fmt.Sprintf("SCTP socket of %s to %s", h.V4, to), func(ctx context.Context) error {
		fd, err := lab.Get(h.Namespace, func() (int, error) {
			return unix.Socket(unix.AF_INET6, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		})
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
		own := h.V6
		if to.Addr().Is4() {
			own = h.V4
		}
		if err := errors.Join(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
			unix.Bind(fd, sockaddr(at(own, sourcePort)))); err != nil {
			return err
		}
		if err := unix.Connect(fd, sockaddr(to)); !errors.Is(err, unix.EINPROGRESS) {
			return err
		}
		for ctx.Err() == nil {
			ready := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}
			// Asking to connect again tells a finished association from one that is pending.
			if _, _ = unix.Poll(ready, 10); errors.Is(unix.Connect(fd, sockaddr(to)), unix.EISCONN) {
				return nil
			}
		}
		return ctx.Err()
	})
}

func TestSCTPSockets(t *testing.T) {
	needGuest(t)
	withSockets(t, func(n *node, net *lab.Topology) {
		for _, h := range []*lab.Host{net.Node, net.Outsider} {
			listener := n.socket(h.Namespace, unix.AF_INET6, unix.SOCK_STREAM, unix.IPPROTO_SCTP)
			n.must(unix.Bind(listener, sockaddr(at(netip.IPv6Unspecified(), 9899))), unix.Listen(listener, 64))
		}
		n.check(oneRule("9899-9999/sctp", "nodes"), dualStack(func(f family) []want {
			return []want{
				associates(net.Outsider, 0, at(f.node, 9899)).droppedBy("rule"),
				associates(net.Member, 0, at(f.node, 9899)).passes(),
			}
		})...)
		for i, f := range families {
			n.unguarded(associates(net.Node, 0, at(f.outsider, 9899)).passes())
			n.expect(associates(net.Node, uint16(9900+i), at(f.outsider, 9899)).passes())
		}
	})
}

// ipvs makes a TCP service with one backend, which it reaches by NAT.
func (n *node) ipvs(service, backend netip.AddrPort) {
	n.t.Helper()
	// From linux/ip_vs.h, where the attributes of a service and of a destination are numbered in order.
	const newService, newDestination, serviceAttr, destinationAttr = 1, 5, 1, 2
	address := func(a netip.AddrPort) []byte { return append(a.Addr().AsSlice(), make([]byte, 12)...)[:16] }
	port := func(a netip.AddrPort) []byte { return binary.BigEndian.AppendUint16(nil, a.Port()) }
	family, mask, zero := uint16(unix.AF_INET6), uint32(128), nl.Uint32Attr(0)
	if service.Addr().Is4() {
		family, mask = unix.AF_INET, 0xffffffff
	}
	described := nested(serviceAttr,
		attr(1, nl.Uint16Attr(family)), attr(2, nl.Uint16Attr(unix.IPPROTO_TCP)), attr(3, address(service)), attr(4, port(service)),
		attr(6, nl.ZeroTerminated("rr")), attr(7, make([]byte, 8)), attr(8, zero), attr(9, nl.Uint32Attr(mask)))
	n.genl(n.Namespace, "IPVS", newService, described)
	n.genl(n.Namespace, "IPVS", newDestination, described, nested(destinationAttr,
		attr(1, address(backend)), attr(2, port(backend)), attr(3, zero), attr(4, nl.Uint32Attr(1)), attr(5, zero), attr(6, zero)))
}

func TestIPVSServicesAreForwardedTraffic(t *testing.T) {
	needGuest(t)
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 2379, 10250)
		n.echo(net.Pod, 80)
		n.must(n.Add(&netlink.Dummy{LinkAttrs: lab.Named(host.ServiceLink)}, spareAddresses...))
		wants := dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.spare, 10250)).droppedBy("kubelet"),
				dials(net.Outsider, "tcp", at(f.node, 2379)).droppedBy("etcd"),
			}
		})
		services := dualStack(func(f family) []want {
			n.must(net.Outsider.Route("eth0", f.node.String(), f.spare.String()))
			return []want{dials(net.Outsider, "tcp", at(f.spare, 2379)).droppedBy("etcd")}
		})
		n.check(standard, append(wants, services...)...)

		for _, f := range families {
			n.ipvs(at(f.spare, 2379), at(f.pod, 80))
		}
		forwarded := []host.Service{{Addr: v4.spare, Protocol: policy.TCP, Port: 2379}, {Addr: v6.spare, Protocol: policy.TCP, Port: 2379}}
		if got := n.snapshot().Forwarded; !slices.Equal(got, forwarded) {
			n.t.Fatalf("the host forwards %v, want %v", got, forwarded)
		}
		n.reapply()
		n.expect(append(wants, escaping(services)...)...)
		n.inStep()
	})
}
