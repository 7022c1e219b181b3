package config

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v4"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

// addressEntry is an address, a CIDR or a range.
type addressEntry struct {
	// prefix is valid for a CIDR, and keeps its host bits.
	prefix      netip.Prefix
	first, last netip.Addr
}

func (e addressEntry) addTo(b *addrset.Builder) {
	if e.prefix.IsValid() {
		b.AddPrefix(e.prefix)
	} else {
		b.AddRange(e.first, e.last)
	}
}

// ParseAddresses reads a comma-separated list of addresses, CIDRs and ranges.
func ParseAddresses(text string) (addrset.Set, error) {
	var b addrset.Builder
	for item := range listItems(text) {
		entry, err := parseEntry(item)
		if err != nil {
			return addrset.Set{}, err
		}
		entry.addTo(&b)
	}
	set := b.Set()
	if set.IsEmpty() {
		return set, errors.New("no address is given: " + addressForms)
	}
	return set, nil
}

const addressForms = "write an address, a CIDR or a range, such as 192.0.2.7, 10.0.0.0/16 or 192.0.2.20-192.0.2.29"

func parseEntry(text string) (entry addressEntry, err error) {
	if address, length, ok := strings.Cut(text, "/"); ok {
		entry.prefix, err = parsePrefix(address, length)
	} else {
		entry.first, entry.last, err = parseRange(text)
	}
	if err != nil {
		return entry, fmt.Errorf("bad address %s: %w", wording.Quote(text), err)
	}
	return entry, nil
}

func parsePrefix(address, length string) (netip.Prefix, error) {
	const mappedBits = 96
	ip, err := parseAddr(address)
	if err != nil {
		return netip.Prefix{}, err
	}
	bits, err := parseDecimal(trim(length), "the prefix length", 0, ip.BitLen())
	switch {
	case err != nil:
		return netip.Prefix{}, err
	case !ip.Is4In6():
		return netip.PrefixFrom(ip, bits), nil
	case bits < mappedBits:
		return netip.Prefix{}, fmt.Errorf("an IPv4-mapped CIDR needs a length from %d up: write it as IPv4", mappedBits)
	}
	return netip.PrefixFrom(ip.Unmap(), bits-mappedBits), nil
}

func parseRange(text string) (first, last netip.Addr, err error) {
	from, to, isRange := cutRange(text, "-\u2013")
	if first, err = parseAddr(from); err != nil || !isRange {
		return first.Unmap(), first.Unmap(), err
	}
	if last, err = parseAddr(to); err != nil {
		return first, last, err
	}
	switch first, last = first.Unmap(), last.Unmap(); {
	case first.Is4() != last.Is4():
		err = errors.New("a range cannot mix IPv4 and IPv6: write one range for each")
	case last.Less(first):
		err = fmt.Errorf("the range runs backwards: did you mean %s-%s?", last, first)
	}
	return first, last, err
}

var leadingZeros = regexp.MustCompile(`(^|[.:])0+([0-9])`)

func parseAddr(text string) (netip.Addr, error) {
	text = trim(text)
	ip, err := netip.ParseAddr(text)
	if err == nil && ip.Zone() != "" {
		return ip, fmt.Errorf("an address cannot name an interface: write %s, and use `via` in its zone", ip.WithZone(""))
	}
	if err == nil {
		return ip, nil
	}
	if meant, err := netip.ParseAddr(leadingZeros.ReplaceAllString(text, "$1$2")); err == nil {
		return ip, fmt.Errorf("some programs read leading zeros as octal: did you mean %s?", meant)
	}
	return ip, errors.New(addressForms)
}

// looksLikeAddress tells an address, even a mistyped one, from the name of a zone.
func looksLikeAddress(text string) bool {
	return strings.ContainsAny(text, ":/") || strings.Contains(text, ".") && strings.Trim(text, "0123456789.-\u2013* ") == ""
}

// addAddress adds one entry to b, or reports why not.
func addAddress(f *policy.Findings, b *addrset.Builder, w word) {
	entry, err := parseEntry(w.text)
	if err != nil {
		f.Failf(w.at, "%v", err)
		return
	}
	if network := entry.prefix.Masked(); network != entry.prefix && f.WantsWarnings() {
		f.Warnf(w.at, "%s has host bits set and means the whole network %s: write that, or %s for the one address",
			entry.prefix, network, entry.prefix.Addr())
	}
	entry.addTo(b)
}

// addresses returns the set that words list.
func (r *reader) addresses(words []word) addrset.Set {
	var b addrset.Builder
	for _, w := range words {
		if r.Exhausted() || !r.countPrefixes(1, w.at) {
			break
		}
		addAddress(&r.Findings, &b, w)
	}
	return b.Set()
}

// MaxAddresses bounds the ranges under `addresses`.
const MaxAddresses = 1024

// destinations reads addresses of the node.
func (r *reader) destinations(n *yaml.Node, what string, most int) addrset.Set {
	set := r.addresses(r.words(n, what))
	if set.Len() > most {
		r.Failf(r.at(n), "`%s` lists more than the limit of %d addresses and ranges: use CIDRs", what, most)
	}
	return set
}

// countPrefixes reports whether the policy stays within MaxPrefixes with count more.
func (r *reader) countPrefixes(count int, at policy.Position) bool {
	if r.prefixes <= MaxPrefixes && r.prefixes+count > MaxPrefixes {
		r.Failf(at, "the policy lists more than the limit of 1,000,000 prefixes: merge neighbours into shorter prefixes")
	}
	r.prefixes += count
	return r.prefixes <= MaxPrefixes
}
