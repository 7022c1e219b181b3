package host_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

func needVM(t *testing.T) {
	t.Helper()
	if os.Getenv("PORTGUARD_TEST_VM") == "" {
		t.Skip("this needs kernel modules that only `make test-vm` is sure to have")
	}
}

func in[T any](t *testing.T, ns *lab.Namespace, f func() (T, error)) T {
	t.Helper()
	value, err := lab.Get(ns, f)
	labtest.Check(t, err)
	return value
}

// withNIC returns a namespace with an eth0, and the namespace at its other end.
func withNIC(t *testing.T) (ns, peer *lab.Namespace) {
	t.Helper()
	ns, peer = labtest.Namespace(t), labtest.Namespace(t)
	labtest.Check(t, lab.Veth(ns, "eth0", peer, "eth0"),
		ns.Address("eth0", "10.0.0.5/24", "fd00::5/64"), peer.Address("eth0", "10.0.0.6/24", "fd00::6/64"))
	return ns, peer
}

func indexOf(t *testing.T, ns *lab.Namespace, name string) int {
	t.Helper()
	link, err := ns.Link(name)
	labtest.Check(t, err)
	return link.Attrs().Index
}

func onTopOf(parent int, name string) netlink.LinkAttrs {
	attrs := lab.Named(name)
	attrs.ParentIndex = parent
	return attrs
}

func checkLinks(t *testing.T, s *host.Snapshot, want ...host.Interface) {
	t.Helper()
	for _, w := range want {
		link := s.Named(w.Name)
		if link == nil || s.Interface(link.Index) != link {
			t.Fatalf("%s is not found by both name and index", w.Name)
		}
		got := *link
		got.Index, got.MTU, got.Addresses = 0, 0, nil
		if diff := cmp.Diff(w, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", w.Name, diff)
		}
	}
}

func TestReadDescribesLinks(t *testing.T) {
	ns, peer := withNIC(t)
	eth0 := indexOf(t, ns, "eth0")
	visitor := onTopOf(indexOf(t, peer, "eth0"), "visitor")
	visitor.Namespace = netlink.NsFd(ns.FD())
	labtest.Keep(t, func() (*lab.Tap, error) { return ns.Tun("tun0") })
	labtest.Check(t,
		ns.Add(&netlink.Macvlan{LinkAttrs: onTopOf(eth0, "mac0")}),
		peer.Netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: visitor}),
		ns.Netlink.LinkAdd(&netlink.Vxlan{LinkAttrs: lab.Named("vx0"), VxlanId: 7, VtepDevIndex: eth0}),
		ns.Netlink.LinkAdd(&netlink.Veth{LinkAttrs: lab.Named("veth1a2b3c4"), PeerName: "veth0"}),
		ns.Bridge("br0", "veth1a2b3c4"), ns.Up("veth1a2b3c4"))

	s := in(t, ns, host.Read)
	checkLinks(t, s,
		host.Interface{Name: "lo", Kind: "device", Up: true, Loopback: true, Ethernet: true},
		host.Interface{Name: "eth0", Kind: "veth", Up: true, Ethernet: true},
		host.Interface{Name: "tun0", Kind: "tun", Up: true},
		host.Interface{Name: "mac0", Kind: "macvlan", Up: true, Ethernet: true, Parent: eth0},
		host.Interface{Name: "visitor", Kind: "macvlan", Ethernet: true},
		host.Interface{Name: "vx0", Kind: "vxlan", Ethernet: true},
		host.Interface{Name: "veth0", Kind: "veth", Ethernet: true},
		host.Interface{Name: "veth1a2b3c4", Kind: "veth", Up: true, Ethernet: true, PerPod: true, Master: indexOf(t, ns, "br0")})
	if s.Named("absent") != nil || s.Interface(0) != nil {
		t.Error("found an interface that does not exist")
	}
}

func TestReadSeesMTUAndXDPPrograms(t *testing.T) {
	ns, _ := withNIC(t)
	program := labtest.Keep(t, func() (*ebpf.Program, error) {
		const pass = 2
		return ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()}})
	})
	info, err := program.Info()
	labtest.Check(t, err)
	id, _ := info.ID()
	eth0, err := ns.Link("eth0")
	labtest.Check(t, err, ns.Netlink.LinkSetMTU(eth0, 1400))
	for mode, want := range map[link.XDPAttachFlags]host.XDPPrograms{
		link.XDPDriverMode: {Driver: uint32(id)}, link.XDPGenericMode: {Generic: uint32(id)},
	} {
		attached := in(t, ns, func() (link.Link, error) {
			return link.AttachXDP(link.XDPOptions{Program: program, Interface: eth0.Attrs().Index, Flags: mode})
		})
		if got := in(t, ns, host.Read).Named("eth0"); got.XDP != want || got.MTU != 1400 {
			t.Errorf("got %+v, want %+v and an MTU of 1400", got, want)
		}
		labtest.Check(t, attached.Close())
	}
}

func TestReadDescribesLinksOfOtherKernels(t *testing.T) {
	needVM(t)
	ns, _ := withNIC(t)
	eth0 := indexOf(t, ns, "eth0")
	labtest.Check(t,
		ns.Add(&netlink.Vlan{LinkAttrs: onTopOf(eth0, "eth0.7"), VlanId: 7}),
		ns.Add(&netlink.Wireguard{LinkAttrs: lab.Named("wg0")}),
		ns.Add(&netlink.Iptun{LinkAttrs: lab.Named("ipip1"), Link: uint32(eth0), Remote: net.IPv4(10, 0, 0, 6)}))
	checkLinks(t, in(t, ns, host.Read),
		host.Interface{Name: "eth0.7", Kind: "vlan", Up: true, Ethernet: true, Parent: eth0},
		host.Interface{Name: "wg0", Kind: "wireguard", Up: true},
		host.Interface{Name: "ipip1", Kind: "ipip", Up: true})
}

func TestReadSeesBridgeNetfilter(t *testing.T) {
	ns, _ := withNIC(t)
	if ns.Sysctl("net.bridge.bridge-nf-call-iptables=1") != nil {
		needVM(t)
		run(t, ns, "modprobe br_netfilter")
	}
	for _, step := range []struct {
		change string
		want   bool
	}{
		{"ip link add br0 type bridge", false},
		{"ip link set eth0 master br0", true},
		{"sysctl net.bridge.bridge-nf-call-iptables=0", true},
		{"sysctl net.bridge.bridge-nf-call-ip6tables=0", false},
		{"ip link set br0 type bridge nf_call_iptables 1", true},
	} {
		if setting, ok := strings.CutPrefix(step.change, "sysctl "); ok {
			labtest.Check(t, ns.Sysctl(setting))
		} else {
			run(t, ns, step.change)
		}
		if got := in(t, ns, host.Read).BridgeNetfilter; got != step.want {
			t.Errorf("after %s: got %t", step.change, got)
		}
	}
}

func TestOnlyHashedNamesArePerPod(t *testing.T) {
	ns := labtest.Namespace(t)
	perPod := []string{"veth1a2b3c4", "veth1a2b3c4d", "vethwepl1a2b3c4", "cali0123456789a", "lxc0123456789ab",
		"eni0123456789a", "azv0123456789a", "gke0123456789a", "0123456789abcde", "0123456789ab_h", "coredns--1a2b3c"}
	ordinary := []string{"eth0", "veth0", "node0", "veth-wan", "lxcbr0", "eni1", "calico0", "enx0123456789ab", "cilium_host", "vethface"}
	for i, name := range slices.Concat(perPod, ordinary) {
		labtest.Check(t, ns.Netlink.LinkAdd(&netlink.Veth{LinkAttrs: lab.Named(name), PeerName: fmt.Sprint("peer", i)}))
	}
	labtest.Check(t, ns.Bridge("veth7654321"))
	for _, link := range in(t, ns, host.Read).Interfaces {
		if link.PerPod != slices.Contains(perPod, link.Name) {
			t.Errorf("%s: PerPod is %t", link.Name, link.PerPod)
		}
	}
}

func TestLocalHoldsWhatTheKernelDelivers(t *testing.T) {
	ns, _ := withNIC(t)
	eth0, err := ns.Link("eth0")
	labtest.Check(t, err, ns.Netlink.LinkAdd(&netlink.Bridge{LinkAttrs: lab.Named("down0")}))
	down, err := ns.Link("down0")
	labtest.Check(t, err)
	network := func(text string) *net.IPNet {
		parsed, err := netlink.ParseIPNet(text)
		labtest.Check(t, err)
		return parsed
	}
	labtest.Check(t,
		ns.Sysctl("net.ipv6.conf.all.forwarding=1"),
		ns.Netlink.AddrAdd(down, &netlink.Addr{IPNet: network("fd00:d::1/128")}),
		ns.Netlink.AddrAdd(eth0, &netlink.Addr{IPNet: network("10.7.0.1/32"), Peer: network("10.7.0.2/32")}),
		ns.LocalRoute("198.51.100.0/24", "2001:db8:1::/48"),
		ns.Route("eth0", "10.0.0.6", "10.244.0.0/16"),
		ns.Netlink.RouteAdd(&netlink.Route{
			Dst: network("0.0.0.0/0"), Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Table: 100, LinkIndex: indexOf(t, ns, "lo"),
		}))

	s := in(t, ns, host.Read)
	var got []string
	for _, prefix := range s.Local {
		if !prefix.Addr().IsLinkLocalUnicast() {
			got = append(got, prefix.String())
		}
	}
	want := strings.Fields(`0.0.0.0/32 10.0.0.5/32 10.0.0.255/32 10.7.0.1/32 127.0.0.0/8 127.0.0.1/32 127.255.255.255/32 198.51.100.0/24
		224.0.0.0/4 255.255.255.255/32 ::1/128 2001:db8:1::/48 fd00::/128 fd00::5/128 fd00:d::1/128 ff00::/8`)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("Local (-want +got):\n%s", diff)
	}
	if addresses := s.Named("eth0").Addresses; !slices.Contains(addresses, netip.MustParsePrefix("10.0.0.5/24")) {
		t.Errorf("eth0 has %v", addresses)
	}
}

func TestReadWorksBeforeAnyLinkIsUp(t *testing.T) {
	labtest.NeedRoot(t)
	s := in(t, labtest.Namespace(t), func() (*host.Snapshot, error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return nil, err
		}
		return host.Read()
	})
	if lo := s.Named("lo"); lo == nil || lo.Up || !slices.Contains(s.Local, netip.MustParsePrefix("127.0.0.0/8")) {
		t.Errorf("got %+v", s)
	}
}

func TestReadIsWholeWhileAddressesChange(t *testing.T) {
	ns, _ := withNIC(t)
	// A dump is only interrupted between messages, so it must need several.
	var steady []string
	for i := range 500 {
		steady = append(steady, fmt.Sprintf("10.1.%d.%d/32", i/250, i%250+1))
	}
	eth0, err := ns.Link("eth0")
	labtest.Check(t, err, ns.Address("eth0", steady...))
	churn := make(chan error, 1)
	go func() {
		var err error
		// Its scope puts it first, so that its coming and going shifts all the others.
		addr := &netlink.Addr{IPNet: netlink.NewIPNet(net.IPv4(10, 2, 0, 1)), Scope: unix.RT_SCOPE_HOST}
		for range 50 {
			err = errors.Join(err, ns.Netlink.AddrAdd(eth0, addr), ns.Netlink.AddrDel(eth0, addr))
		}
		churn <- err
	}()
	for done := false; !done; done = len(churn) > 0 {
		got := slices.DeleteFunc(in(t, ns, host.Read).Named("eth0").Addresses, func(p netip.Prefix) bool {
			return !netip.MustParsePrefix("10.1.0.0/16").Contains(p.Addr())
		})
		if len(got) != len(steady) {
			t.Errorf("read %d of %d addresses", len(got), len(steady))
		}
	}
	labtest.Check(t, <-churn)
}

func TestRetryDumpNeverReturnsAPart(t *testing.T) {
	for _, interruptions := range []int{2, 1000} {
		calls := 0
		got, err := host.RetryDump(func() (string, error) {
			if calls++; calls <= interruptions {
				return "part", nl.ErrDumpInterrupted
			}
			return "whole", nil
		})
		if got == "part" || (err == nil) != (got == "whole") || (err == nil) != (interruptions == 2) {
			t.Errorf("after %d interruptions: got %q, %v", interruptions, got, err)
		}
	}
}

func BenchmarkRead(b *testing.B) {
	ns := labtest.Namespace(b)
	for i := range 250 {
		labtest.Check(b, ns.Add(&netlink.Veth{LinkAttrs: lab.Named(fmt.Sprintf("veth%07x", i)), PeerName: fmt.Sprint("pod", i)}))
	}
	labtest.Check(b, ns.Bridge("br0"))
	for i := range 50_000 {
		labtest.Check(b, ns.Route("br0", "", fmt.Sprintf("10.%d.%d.0/24", i>>8, i&0xff)))
	}
	read := func(b *testing.B) {
		for b.Loop() {
			_, err := lab.Get(ns, host.Read)
			labtest.Check(b, err)
		}
	}
	b.Run("private", read)
	labtest.Check(b, ns.Address("br0", "198.51.100.5/24"))
	b.Run("public", read)
}
