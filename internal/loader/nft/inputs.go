package nft

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/google/nftables/expr"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// inputs is all that a layout depends on. It takes as little of the host as it can, so that pods come and go freely.
type inputs struct {
	ruleset *policy.Ruleset
	// ipSets and rules are the ruleset's, with each Via extended to the interfaces that go by one of its names.
	ipSets []policy.IPSet
	rules  []policy.Rule
	judged policy.PortSet
	// forwarded holds only services that the policy could otherwise drop.
	forwarded []host.Service
	// fastPathAudits matches each interface on which the fast path counts audits.
	fastPathAudits []code
	publicLinks    []publicLink
	// inVRF holds the node's addresses that are in a VRF, which not every kernel's fib expression finds.
	inVRF           addrset.Set
	bridgeNetfilter bool
	helpers         bool
	// bans is read from the table, and so is no part of the identity.
	bans []banSet
}

func judges(r *policy.Rule) bool { return r.Guards() || r.Limits() }

func inputsOf(want layer.Want) inputs {
	rs, snapshot := want.Ruleset, cmp.Or(want.Host, &host.Snapshot{})
	in := inputs{
		ruleset: rs, ipSets: slices.Clone(rs.IPSets), rules: slices.Clone(rs.Rules),
		publicLinks: publicLinks(snapshot), inVRF: addressesInVRF(snapshot),
		bridgeNetfilter: snapshot.BridgeNetfilter, helpers: snapshot.ConntrackHelpers,
	}
	in.addAliases(snapshot)
	var judged [][]policy.PortRange
	for _, r := range rs.Rules {
		if judges(&r) {
			judged = append(judged, r.Ports)
		}
	}
	in.judged = policy.NewPortSet(judged...)
	for _, service := range snapshot.Forwarded {
		if (rs.Block != nil || in.judged.Contains(service.Protocol, service.Port)) && !rs.Addresses.Contains(service.Addr) {
			in.forwarded = append(in.forwarded, service)
		}
	}
	if !rs.Audits() {
		return in
	}
	for _, index := range want.FastPathAudits {
		match := join(meta(expr.MetaKeyIIF), equals(hostOrder(uint32(index))...))
		// By name where it is known: nft refuses a whole saved ruleset that has the index of an absent interface.
		if link := snapshot.Interface(index); link != nil {
			match = isNamed(expr.MetaKeyIIFNAME, link.Name)
		}
		in.fastPathAudits = append(in.fastPathAudits, match)
	}
	return in
}

func (in inputs) identity() string {
	text := fmt.Appendf(nil, "%s %v %x %x %t %t", in.ruleset.Digest(), in.forwarded, in.fastPathAudits, in.inVRF.Digest(), in.bridgeNetfilter, in.helpers)
	for _, via := range in.vias() {
		text = fmt.Appendf(text, " %q", *via)
	}
	for _, link := range in.publicLinks {
		text = fmt.Appendf(text, " %q %d %t %x", link.name, link.family.number, link.publicOnly, link.trusted.Digest())
	}
	return string(text)
}

func (in inputs) vias() (all []*[]string) {
	for i := range in.ipSets {
		all = append(all, &in.ipSets[i].Via)
	}
	for i := range in.rules {
		all = append(all, &in.rules[i].Via)
	}
	return all
}

func (in inputs) addAliases(snapshot *host.Snapshot) {
	links, aliases := []string{}, [][]string{}
	for i := range snapshot.Interfaces {
		if names := snapshot.ViaNames(&snapshot.Interfaces[i]); len(names) > 1 {
			links, aliases = append(links, snapshot.Interfaces[i].Name), append(aliases, names)
		}
	}
	for _, via := range in.vias() {
		written := *via
		fits := func(name string) bool { return policy.MatchesVia(written, name) }
		for i, link := range links {
			if !fits(link) && slices.ContainsFunc(aliases[i], fits) {
				*via = append(slices.Clip(*via), link)
			}
		}
	}
}

func addressesInVRF(snapshot *host.Snapshot) addrset.Set {
	var addresses addrset.Builder
	for _, link := range snapshot.Interfaces {
		if master := snapshot.Interface(link.Master); link.Kind == "vrf" || master != nil && master.Kind == "vrf" {
			for _, prefix := range link.Addresses {
				// The kernel does not pass a link-local packet through the VRF's device.
				if !prefix.Addr().IsLinkLocalUnicast() {
					addresses.AddAddr(prefix.Addr())
				}
			}
		}
	}
	return addresses.Set()
}
