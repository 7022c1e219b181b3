package host_test

import (
	"fmt"
	"net/netip"
	"os"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

func addIPVSService(protocol policy.Protocol, at string) error {
	const newService, attrService = 1, 1
	family, err := netlink.GenlFamilyGet("IPVS")
	if err != nil {
		return err
	}
	to := netip.MustParseAddrPort(at)
	addressFamily, netmask := uint16(unix.AF_INET6), uint32(128)
	if to.Addr().Is4() {
		addressFamily, netmask = unix.AF_INET, ^uint32(0)
	}
	address := make([]byte, 16)
	copy(address, to.Addr().AsSlice())
	service := nl.NewRtAttr(attrService|unix.NLA_F_NESTED, nil)
	for kind, value := range map[int][]byte{ // IPVS_SVC_ATTR_*
		1: nl.Uint16Attr(addressFamily), 2: nl.Uint16Attr(uint16(protocol)), 3: address, 4: nl.BEUint16Attr(to.Port()),
		6: nl.ZeroTerminated("rr"), 7: make([]byte, 8), 8: nl.Uint32Attr(0), 9: nl.Uint32Attr(netmask),
	} {
		service.AddRtAttr(kind, value)
	}
	request := nl.NewNetlinkRequest(int(family.ID), unix.NLM_F_ACK)
	request.AddRawData(append([]byte{newService, 1, 0, 0}, service.Serialize()...))
	_, err = request.Execute(unix.NETLINK_GENERIC, 0)
	return err
}

func TestForwardedHoldsOnlyServiceAddresses(t *testing.T) {
	needVM(t)
	ns, _ := withNIC(t)
	_, absent := os.Stat("/sys/module/ip_vs")
	in(t, ns, host.Read)
	if _, err := os.Stat("/sys/module/ip_vs"); absent != nil && err == nil {
		t.Error("Read made the kernel load IPVS")
	}

	labtest.Check(t, ns.Bridge(host.ServiceLink), ns.Address(host.ServiceLink, "10.96.0.1", "10.0.0.5", "fd00:96::1"))
	for _, service := range []struct {
		protocol policy.Protocol
		at       string
	}{{policy.UDP, "10.96.0.1:53"}, {policy.TCP, "10.96.0.1:2379"}, {policy.TCP, "[fd00:96::1]:443"}, {policy.TCP, "10.0.0.5:30080"}} {
		labtest.Check(t, ns.Do(func() error { return addIPVSService(service.protocol, service.at) }))
	}
	s := in(t, ns, host.Read)
	if got, want := fmt.Sprint(s.Forwarded), "[{10.96.0.1 tcp 2379} {10.96.0.1 udp 53} {fd00:96::1 tcp 443}]"; got != want {
		t.Errorf("Forwarded is %s, want %s", got, want)
	}
	if got, want := fmt.Sprint(in(t, ns, s.NodePorts)), "[{10.0.0.5 tcp 30080}]"; got != want {
		t.Errorf("NodePorts is %s, want %s", got, want)
	}
}

func TestServiceLinkWithoutServicesIsNoError(t *testing.T) {
	ns := labtest.Namespace(t)
	labtest.Check(t, ns.Bridge(host.ServiceLink), ns.Address(host.ServiceLink, "10.96.0.1"))
	if forwarded := in(t, ns, host.Read).Forwarded; len(forwarded) > 0 {
		t.Errorf("got %v", forwarded)
	}
}
