package kube

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/members/kube/publication"
)

// width is the shortest prefix length that is believed, for each IP version.
type width struct{ v4, v6 int }

var (
	// perNode bounds the ranges in objects that a node itself can write.
	perNode = width{v4: 16, v6: 48}
	// clusterWide bounds those that only an administrator can.
	clusterWide = width{v4: publication.WidestIPv4, v6: publication.WidestIPv6}
)

// Bounds on one object, so that many small entries do not add up to an absurd one.
const (
	maxAddresses = 1024
	maxRanges    = 256
	maxRefusals  = 4
)

// neverMembers holds what no machine of a cluster sends from.
var neverMembers = []struct {
	netip.Prefix
	what string
}{
	{netip.MustParsePrefix("0.0.0.0/8"), "unspecified"},
	{netip.MustParsePrefix("::/128"), "unspecified"},
	{netip.MustParsePrefix("127.0.0.0/8"), "loopback"},
	{netip.MustParsePrefix("::1/128"), "loopback"},
	{netip.MustParsePrefix("224.0.0.0/4"), "multicast"},
	{netip.MustParsePrefix("ff00::/8"), "multicast"},
	{netip.MustParsePrefix("255.255.255.255/32"), "broadcast"},
}

// addAddresses admits each address of a comma-separated list. Of 10.0.0.5/24, as Calico writes it, it takes 10.0.0.5 alone.
func (r *record) addAddresses(list string) {
	for text := range strings.SplitSeq(list, ",") {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		r.admitAddress(&r.addresses, text)
	}
}

func (r *record) admitAddress(list *[]netip.Prefix, text string) {
	host, _, _ := strings.Cut(text, "/")
	ip, err := netip.ParseAddr(host)
	if err != nil {
		r.refuse(text, "not an address")
		return
	}
	ip = ip.Unmap()
	r.admit(list, maxAddresses, netip.PrefixFrom(ip, ip.BitLen()), text)
}

// addRanges admits each CIDR that is no wider than widest.
func (r *record) addRanges(widest width, texts ...string) {
	const mappedBits = 96
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(strings.TrimSpace(text))
		if err != nil {
			r.refuse(text, "not a CIDR")
			continue
		}
		if prefix = prefix.Masked(); prefix.Addr().Is4In6() {
			prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
		}
		bits := widest.v6
		if prefix.Addr().Is4() {
			bits = widest.v4
		}
		if prefix.Bits() < bits {
			r.refuse(text, fmt.Sprintf("wider than /%d", bits))
			continue
		}
		r.admit(&r.ranges, maxRanges, prefix, text)
	}
}

// admit keeps the list sorted, so that the order in which an object names its entries is no change.
func (r *record) admit(list *[]netip.Prefix, limit int, prefix netip.Prefix, text string) {
	for _, never := range neverMembers {
		if never.Overlaps(prefix) {
			r.refuse(text, never.what)
			return
		}
	}
	switch i, present := slices.BinarySearchFunc(*list, prefix, netip.Prefix.Compare); {
	case present:
	case len(*list) >= limit:
		r.refuse(text, fmt.Sprintf("more than %d entries", limit))
	default:
		*list = slices.Insert(*list, i, prefix)
	}
}

func (r *record) refuse(text, why string) {
	if refusal := fmt.Sprintf("%.64q (%s)", text, why); len(r.refused) < maxRefusals && !slices.Contains(r.refused, refusal) {
		r.refused = append(r.refused, refusal)
	}
}
