package host

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// ServiceLink is the device on which kube-proxy's IPVS mode puts the addresses of Services.
const ServiceLink = "kube-ipvs0"

// From linux/ip_vs.h.
const (
	ipvsVersion      = 1
	ipvsGetService   = 4
	ipvsAttrService  = 1
	ipvsAttrFamily   = 1
	ipvsAttrProtocol = 2
	ipvsAttrAddress  = 3
	ipvsAttrPort     = 4
)

func (s *Snapshot) readForwarded() ([]Service, error) {
	addresses := s.serviceAddresses()
	return s.services(func(addr netip.Addr) bool { return addresses[addr] })
}

// NodePorts reads the IPVS services on the node's own addresses. No socket shows them.
func (s *Snapshot) NodePorts() ([]Service, error) {
	addresses := s.serviceAddresses()
	return s.services(func(addr netip.Addr) bool { return !addresses[addr] })
}

func (s *Snapshot) services(wanted func(netip.Addr) bool) ([]Service, error) {
	if s.Named(ServiceLink) == nil { // Asking for the IPVS family would make the kernel load the module.
		return nil, nil
	}
	messages, err := RetryDump(dumpIPVS)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EPERM) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var services []Service
	for _, message := range messages {
		if service := parseService(message); service.Port != 0 && wanted(service.Addr) {
			services = append(services, service)
		}
	}
	slices.SortFunc(services, func(a, b Service) int {
		return cmp.Or(a.Addr.Compare(b.Addr), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
	})
	return slices.Compact(services), nil
}

// serviceAddresses returns the addresses on ServiceLink alone. One that is on another interface too
// is the node's own, used as an external IP, and stays guarded.
func (s *Snapshot) serviceAddresses() map[netip.Addr]bool {
	link := s.Named(ServiceLink)
	if link == nil {
		return nil
	}
	addresses := make(map[netip.Addr]bool, len(link.Addresses))
	for _, prefix := range link.Addresses {
		addresses[prefix.Addr()] = true
	}
	for _, other := range s.Interfaces {
		if other.Index == link.Index {
			continue
		}
		for _, prefix := range other.Addresses {
			delete(addresses, prefix.Addr())
		}
	}
	return addresses
}

func dumpIPVS() ([][]byte, error) {
	family, err := netlink.GenlFamilyGet("IPVS")
	if err != nil {
		return nil, err
	}
	request := nl.NewNetlinkRequest(int(family.ID), unix.NLM_F_DUMP)
	// Command, version and two reserved bytes. nl.Genlmsg would send stray memory as the last two.
	request.AddRawData([]byte{ipvsGetService, ipvsVersion, 0, 0})
	return request.Execute(unix.NETLINK_GENERIC, 0)
}

// parseService returns the zero Service for one that is keyed by firewall mark.
func parseService(message []byte) Service {
	attrs := parseAttributes(message[nl.SizeofGenlmsg:]).nested(ipvsAttrService)
	address, port := attrs.value(ipvsAttrAddress), attrs.value(ipvsAttrPort)
	if len(address) != 16 || len(port) != 2 {
		return Service{}
	}
	if attrs.number(ipvsAttrFamily) == unix.AF_INET {
		address = address[:4]
	}
	addr, _ := netip.AddrFromSlice(address)
	protocol := policy.Protocol(attrs.number(ipvsAttrProtocol) & 0xff)
	return Service{Addr: addr, Protocol: protocol, Port: binary.BigEndian.Uint16(port)}
}
