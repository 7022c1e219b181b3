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
	// ipSets is the ruleset's, with each Via extended to the interfaces that go by one of its names.
	ipSets []policy.IPSet
	// forwarded holds only services on guarded ports.
	forwarded []host.Service
	// fastPathAudits matches each interface on which the fast path counts audits.
	fastPathAudits []code
	publicLinks    []publicLink
	// inVRF holds the node's addresses that are in a VRF, which not every kernel's fib expression finds.
	inVRF           addrset.Set
	bridgeNetfilter bool
}

func inputsOf(want layer.Want) inputs {
	rs, snapshot := want.Ruleset, cmp.Or(want.Host, &host.Snapshot{})
	in := inputs{ruleset: rs, ipSets: withAliases(rs.IPSets, snapshot), publicLinks: publicLinks(snapshot), inVRF: addressesInVRF(snapshot)}
	in.bridgeNetfilter = snapshot.BridgeNetfilter
	for _, service := range snapshot.Forwarded {
		if r := rs.RuleFor(policy.Packet{Protocol: service.Protocol, Port: service.Port}); r != nil && r.Guards() {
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
	text := fmt.Appendf(nil, "%s %v %x %x %t", in.ruleset.Digest(), in.forwarded, in.fastPathAudits, in.inVRF.Digest(), in.bridgeNetfilter)
	for _, s := range in.ipSets {
		text = fmt.Appendf(text, " %q", s.Via)
	}
	for _, link := range in.publicLinks {
		text = fmt.Appendf(text, " %q %d %t %x", link.name, link.family.number, link.publicOnly, link.trusted.Digest())
	}
	return string(text)
}

func withAliases(ipSets []policy.IPSet, snapshot *host.Snapshot) []policy.IPSet {
	extended := slices.Clone(ipSets)
	for l := range snapshot.Interfaces {
		link := &snapshot.Interfaces[l]
		names := snapshot.ViaNames(link)
		for i := 0; len(names) > 1 && i < len(ipSets); i++ {
			if s := &ipSets[i]; !s.CountsOn(link.Name) && slices.ContainsFunc(names, s.CountsOn) {
				extended[i].Via = append(slices.Clip(extended[i].Via), link.Name)
			}
		}
	}
	return extended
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
