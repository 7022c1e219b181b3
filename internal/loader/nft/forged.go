package nft

import (
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
)

var publicRanges = addrset.MustParse("0.0.0.0/0", "2000::/3").Without(addrset.PrivateRanges).
	Without(addrset.MustParse("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"))

// publicLink is an interface that has a public address of one family.
type publicLink struct {
	name       string
	family     family
	publicOnly bool
	// trusted holds private addresses whose route back the fib expression may miss: it knows
	// neither macvlans nor, on older kernels, the other paths of an IPv6 multipath route.
	trusted addrset.Set
}

func publicLinks(snapshot *host.Snapshot) (links []publicLink) {
	for i := range snapshot.Interfaces {
		link := &snapshot.Interfaces[i]
		for _, f := range families {
			public := publicLink{name: link.Name, family: f, publicOnly: link.PublicOnly(f.Family)}
			if public.publicOnly && link.Up && (f == ipv6 || len(snapshot.SameWire(link)) > 1) {
				public.trusted = addrset.PrivateRanges.Without(snapshot.Forged(link))
			}
			if public.publicOnly || !link.PerPod && !link.Loopback && link.Name != host.ServiceLink && hasPublicAddress(link, f) {
				links = append(links, public)
			}
		}
	}
	return links
}

func hasPublicAddress(link *host.Interface, f family) bool {
	return slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool {
		return p.Addr().Is4() == (f == ipv4) && addrset.IsPublic(p.Addr())
	})
}

// forgeable reports whether a member may turn out to be forged.
func forgeable(members addrset.Set) bool { return addrset.PrivateRanges.Intersects(members) }

// addForgeryCheck adds to c the rules that take one of two actions. A source is forged if its address is private,
// it arrives on an interface that has only public ones, and the route back leaves by another.
func (l *layout) addForgeryCheck(c *chain, links []publicLink, genuine, forged code) {
	back := l.chain(c.name + "_route_back")
	for _, f := range families {
		back.add("", f.load(arriving.peer), notIn(l.addressSet("private", f, addrset.PrivateRanges)), genuine)
	}
	for _, link := range links {
		f, on := link.family, isNamed(expr.MetaKeyIIFNAME, link.name)
		if !link.publicOnly {
			c.add("it also has a private address", on, f.matches(), genuine)
			continue
		}
		c.add("it has only public addresses", on, f.matches(), goTo(back.name))
		if len(link.trusted.RangesOf(f.Family)) > 0 {
			back.add("", on, f.load(arriving.peer), isIn(l.addressSet("routed", f, link.trusted)), genuine)
		}
	}
	back.add("", encode(&expr.Fib{Register: register, ResultOIF: true, FlagSADDR: true, FlagIIF: true}), compare(expr.CmpOpNeq, hostOrder(0)...), genuine)
	back.add("", forged)

	// At boot no interface has an address yet, and no daemon may follow. So the packet itself
	// has to tell: it is for a public address of the interface on which it arrives.
	for _, f := range families {
		c.add("", f.load(arriving.local), notIn(l.addressSet("public", f, publicRanges)), genuine)
	}
	c.add("", routeType(expr.Fib{FlagDADDR: true, FlagIIF: true}), compare(expr.CmpOpNeq, hostOrder(unix.RTN_LOCAL)...), genuine)
	for _, kind := range []string{"macvlan", "ipvlan"} {
		c.add("its routes may be on the device under it", arrivesOnKind(kind), genuine)
	}
	c.add("", goTo(back.name))
}
