package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Patience bounds a wait for something that is expected to happen. It allows for an emulated, busy machine.
const Patience = 30 * time.Second

// Await calls check until it returns nil, and returns its last error if Patience runs out first.
func Await(check func() error) error {
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if err := check(); err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}

// Veth joins two namespaces with a veth pair, and returns when both ends can carry packets.
func Veth(a *Namespace, aName string, b *Namespace, bName string) error {
	pair := netlink.NewVeth(Named(aName))
	pair.PeerName, pair.PeerNamespace = bName, netlink.NsFd(b.FD())
	if err := a.Add(pair); err != nil {
		return err
	}
	if err := b.Up(bName); err != nil {
		return err
	}
	return errors.Join(a.AwaitLink(aName), b.AwaitLink(bName))
}

// Named returns the attributes of a new link with that name.
func Named(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	return attrs
}

// Link returns the named link.
func (ns *Namespace) Link(name string) (netlink.Link, error) {
	link, err := ns.Netlink.LinkByName(name)
	if err != nil {
		return nil, fmt.Errorf("link %s: %w", name, err)
	}
	return link, nil
}

func (ns *Namespace) change(name, what string, fn func(netlink.Link) error) error {
	link, err := ns.Link(name)
	if err != nil {
		return err
	}
	if err := fn(link); err != nil {
		return fmt.Errorf("link %s: %s: %w", name, what, err)
	}
	return nil
}

// Add makes a link of any kind, sets it up and gives it addresses.
func (ns *Namespace) Add(link netlink.Link, addresses ...string) error {
	name := link.Attrs().Name
	// The library makes some kinds on the calling thread, whichever handle it is given.
	if err := ns.Do(func() error { return ns.Netlink.LinkAdd(link) }); err != nil {
		return fmt.Errorf("add %s link %s: %w", link.Type(), name, err)
	}
	return errors.Join(ns.Up(name), ns.Address(name, addresses...))
}

// Bridge makes a bridge of the named ports.
func (ns *Namespace) Bridge(name string, ports ...string) error {
	if err := ns.Add(&netlink.Bridge{LinkAttrs: Named(name), MulticastSnooping: new(false)}); err != nil {
		return err
	}
	return ns.Enslave(name, ports...)
}

// Enslave makes links the ports of a bridge or a bond.
func (ns *Namespace) Enslave(master string, ports ...string) error {
	above, err := ns.Link(master)
	for _, port := range ports {
		if err == nil {
			err = ns.change(port, "join "+master, func(l netlink.Link) error { return ns.Netlink.LinkSetMaster(l, above) })
		}
	}
	return err
}

// Up sets a link up.
func (ns *Namespace) Up(name string) error { return ns.change(name, "set up", ns.Netlink.LinkSetUp) }

// Down sets a link down, which takes away its routes and its IPv6 addresses.
func (ns *Namespace) Down(name string) error {
	return ns.change(name, "set down", ns.Netlink.LinkSetDown)
}

// Delete removes a link.
func (ns *Namespace) Delete(name string) error { return ns.change(name, "delete", ns.Netlink.LinkDel) }

// AwaitLink waits until the kernel has acted on an Ethernet link's carrier, which shows in its link-local address.
func (ns *Namespace) AwaitLink(name string) error {
	return Await(func() error {
		return ns.change(name, "wait for carrier", func(link netlink.Link) error {
			addresses, err := ns.Netlink.AddrList(link, unix.AF_INET6)
			usable := func(a netlink.Addr) bool { return a.IP.IsLinkLocalUnicast() && a.Flags&unix.IFA_F_TENTATIVE == 0 }
			if err == nil && !slices.ContainsFunc(addresses, usable) {
				err = errors.New("no link-local address")
			}
			return err
		})
	})
}

// Address adds addresses such as "10.0.0.5/24" or "fd00::5" to a link, and returns when they are usable.
func (ns *Namespace) Address(name string, addresses ...string) error {
	for _, text := range addresses {
		err := ns.change(name, "add address "+text, func(link netlink.Link) error {
			address, err := parseNet(text)
			if err != nil {
				return err
			}
			if err := ns.Netlink.AddrAdd(link, &netlink.Addr{IPNet: address, Flags: unix.IFA_F_NODAD}); err != nil {
				return err
			}
			return ns.awaitLocalRoute(link, address.IP)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// awaitLocalRoute waits for the route to an IPv6 address, which the kernel adds from a work queue.
func (ns *Namespace) awaitLocalRoute(link netlink.Link, ip net.IP) error {
	if ip.To4() != nil || ip.IsLinkLocalUnicast() || link.Attrs().Flags&net.FlagUp == 0 {
		return nil
	}
	return Await(func() error {
		routes, err := ns.Netlink.RouteGet(ip)
		if err == nil && (len(routes) == 0 || routes[0].Type != unix.RTN_LOCAL) {
			err = errors.New("no local route")
		}
		return err
	})
}

// Route sends destinations such as "10.244.0.0/16" through a link: to the gateway, or directly if that is empty.
func (ns *Namespace) Route(name, gateway string, destinations ...string) error {
	route := netlink.Route{Gw: net.ParseIP(gateway), Scope: netlink.SCOPE_LINK}
	if gateway != "" {
		route.Scope, route.Flags = netlink.SCOPE_UNIVERSE, unix.RTNH_F_ONLINK
	}
	return ns.addRoutes(name, route, destinations)
}

// LocalRoute makes whole prefixes local, with no address on any link.
func (ns *Namespace) LocalRoute(destinations ...string) error {
	route := netlink.Route{Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST}
	return ns.addRoutes("lo", route, destinations)
}

func (ns *Namespace) addRoutes(name string, route netlink.Route, destinations []string) error {
	for _, text := range destinations {
		err := ns.change(name, "add route "+text, func(link netlink.Link) (err error) {
			route.LinkIndex = link.Attrs().Index
			if route.Dst, err = parseNet(text); err != nil {
				return err
			}
			return ns.Netlink.RouteReplace(&route)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// parseNet reads a prefix, whose host bits it keeps, or a single address.
func parseNet(text string) (*net.IPNet, error) {
	if strings.Contains(text, "/") {
		prefix, err := netip.ParsePrefix(text)
		return netipx.PrefixIPNet(prefix), err
	}
	addr, err := netip.ParseAddr(text)
	return netipx.AddrIPNet(addr), err
}
