package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/wording"
)

// PrivateRangesSet names the IPSet that stands for the machines which the file does not list.
const PrivateRangesSet = "nodes/private-ranges"

// withJoiningMachines adapts whom a rule allows to `needsListedMembers`. The API may depend on the rule's very
// ports, so a machine must get in before the API names it: by the file's list, or else by its private range.
func (r *resolver) withJoiningMachines(allowed resolution) resolution {
	nodes, controlPlane := r.zone(ZoneNodes), r.zone(ZoneControlPlane)
	allowed.missing = nil
	if !r.policy.Kubernetes || !nodes.Members.IsEmpty() || !controlPlane.Members.IsEmpty() {
		return allowed
	}
	machines, missing := r.machines()
	if allowed.missing = missing; len(missing) == 0 && machines.IsEmpty() {
		allowed.missing = []string{ZoneNodes}
	}
	if nodes.HasLists || controlPlane.HasLists { // A list that was emptied must not open whole ranges.
		return allowed
	}
	set := IPSet{Name: PrivateRangesSet, Zone: ZoneNodes, Via: nodes.Via}
	if len(set.Via) == 0 {
		set.Via = controlPlane.Via
	}
	for prefix := range addrset.PrivateRanges.Prefixes() {
		if private := addrset.Of(prefix); private.Intersects(machines) {
			set.Members = set.Members.Union(private.Without(nodes.Except).Without(controlPlane.Except))
		}
	}
	if r.policy.GuardPods {
		set.Members = set.Members.Without(r.onlyPods(machines))
	}
	allowed.parts = append(allowed.parts, part{set, true})
	return allowed
}

// onlyPods returns the pods' addresses, without the ranges from which a joining machine may take its own.
func (r *resolver) onlyPods(machines addrset.Set) addrset.Set {
	pods := r.podRanges
	// Those in a CNI's range are tunnel addresses, unless the range was laid over the machines' network.
	if outside := machines.Without(pods); outside.IsEmpty() {
		pods = addrset.Set{}
	} else {
		machines = outside
	}
	var listed addrset.Builder
	for prefix := range r.zone(ZonePods).Members.Prefixes() {
		if !machines.Overlaps(prefix) {
			listed.AddPrefix(prefix)
		}
	}
	// Among the pods' addresses, a listed range stands in for those in it.
	return pods.Union(listed.Set()).Union(r.podAddresses.Without(r.zone(ZonePods).Members))
}

// machines returns the members of nodes and control-plane, without defaults, and which of the two are not known.
func (r *resolver) machines() (members addrset.Set, missing []string) {
	both := r.own(ZoneNodes).plus(r.own(ZoneControlPlane))
	for _, p := range both.parts {
		members = members.Union(p.Members)
	}
	return members, both.missing
}

func isPrivateRanges(set IPSet) bool { return set.Name == PrivateRangesSet }

func (cl *claim) admitsPrivateRanges() bool {
	return slices.ContainsFunc(cl.sets, func(set IPSet) bool { return isPrivateRanges(set) && !set.Members.IsEmpty() })
}

// hintAtListing says what listing the machines would gain.
func (c *compiler) hintAtListing(claims []*claim) {
	var rules []string
	for _, cl := range claims {
		if cl.Guards() && len(cl.missing) == 0 && slices.ContainsFunc(cl.sets, isPrivateRanges) {
			rules = append(rules, wording.Quote(cl.Name))
		}
	}
	if len(rules) == 0 {
		return
	}
	private := c.ruleset.IPSets[c.ipSetIndex(IPSet{Name: PrivateRangesSet})].Members
	if private.IsEmpty() {
		c.ruleset.Hints = append(c.ruleset.Hints, fmt.Sprintf(
			"no machine has a private address, so a new one passes %s only once it is a Node; to let it join sooner, list its address under `zones.nodes`",
			wording.Enumerate(rules, "and")))
		return
	}
	machines, _ := c.zones.machines()
	machines = machines.Intersect(private)
	// A CNI gives each node a tunnel address in the pod range, which is not its subnet.
	if outside := machines.Without(c.zones.podRanges); !outside.IsEmpty() {
		machines = outside
	}
	var ranges, subnets []string
	for prefix := range addrset.PrivateRanges.Prefixes() {
		within := addrset.Of(prefix)
		if within.Intersects(private) {
			ranges = append(ranges, prefix.String())
		}
		for subnet := range subnetsAround(machines.Intersect(within)).Prefixes() {
			subnets = append(subnets, strconv.Quote(subnet.String()))
		}
	}
	passing := wording.Enumerate(ranges, "and")
	if pods := c.ruleset.PodGuard.Pods; !pods.IsEmpty() && !pods.Intersects(private) {
		passing += " but the pods"
	}
	c.ruleset.Hints = append(c.ruleset.Hints, fmt.Sprintf(
		"so that machines can join, all of %s passes %s; to narrow this to the machines' subnet, add `nodes: [%s]` under `zones`",
		passing, wording.Enumerate(rules, "and"), strings.Join(subnets, ", ")))
}

// subnetsAround returns the /24s and /64s of the members, widened until they are few enough for one line.
func subnetsAround(members addrset.Set) addrset.Set {
	const few = 4
	for widening := 0; ; widening++ {
		var subnets []netip.Prefix
		for prefix := range members.Prefixes() {
			bits := 64
			if prefix.Addr().Is4() {
				bits = 24
			}
			if subnet := netip.PrefixFrom(prefix.Addr(), min(prefix.Bits(), bits-widening)).Masked(); len(subnets) == 0 || subnets[len(subnets)-1] != subnet {
				subnets = append(subnets, subnet)
			}
		}
		if members = addrset.Of(subnets...); len(slices.Collect(members.Prefixes())) <= few {
			return members
		}
	}
}
