package main

import (
	"fmt"
	"math"
	"slices"
)

// target bounds a figure, or its ratio to another one with the same zone.
type target struct {
	title         string
	subject, work string
	// against is empty for a bound on the figure itself.
	against, againstWork string
	// sizes is nil for every size.
	sizes []int
	bound float64
	// cheaper makes the bound the least factor by which the subject has to win.
	cheaper bool
}

func atMost(title, subject, work string, bound float64, against string, sizes ...int) target {
	return target{title, subject, work, against, work, sizes, bound, false}
}

func cheaper(title, subject, work string, factor float64, against string, sizes ...int) target {
	return target{title, subject, work, against, work, sizes, factor, true}
}

var targets = []target{
	atMost("dropping SYNs, default, against the limit", bothLayers, synFlood, 1.15, limit, 1000),
	atMost("the same", bothLayers, synFlood, 1.25, limit, 100_000),
	atMost("dropping SYNs, default, against tc that drops everything", bothLayers, synFlood, 1.15, tcLimit, 1000),
	atMost("the same", bothLayers, synFlood, 1.25, tcLimit, 100_000),
	atMost("dropping SYNs, default, against the limit, both on a blocking tap", blockingBoth, synFlood, 1.15, blockingLimit, 1000),
	atMost("the same", blockingBoth, synFlood, 1.25, blockingLimit, 100_000),
	atMost("dropping SYNs, xdp, against the limit", xdpAlone, synFlood, 1.15, limit, 1000),
	atMost("the same", xdpAlone, synFlood, 1.25, limit, 100_000),
	cheaper("dropping SYNs, default, against stateful nftables", bothLayers, synFlood, 3, peerStateful, 1000, 100_000),
	cheaper("dropping SYNs, default, against ipset", bothLayers, synFlood, 2.5, peerIpset, 1000, 100_000),
	cheaper("dropping SYNs, default, against nftables ingress", bothLayers, synFlood, 1.6, peerIngress, 1000, 100_000),
	atMost("dropping SYNs, nftables alone, against stateful nftables", tableAlone, synFlood, 1, peerStateful),
	atMost("dropping UDP, nftables alone, against stateful nftables", tableAlone, udpFlood, 1, peerStateful),
	atMost("unguarded traffic, tc alone, against no guard", tcAlone, unguarded, 1.1, noGuard),
	atMost("unguarded traffic, default, against stateful nftables", bothLayers, unguarded, 1.1, peerStateful),
	atMost("finding a member, against the trie", lookupProgInFastPath, findMember, 1, lookupProgInTrie),
	atMost("missing an outsider, against the trie", lookupProgInFastPath, missOutsider, 1, lookupProgInTrie),
	cheaper("finding a member in a large zone, against the trie", lookupProgInFastPath, findMember, 5, lookupProgInTrie, 100_000, 1_000_000),
	cheaper("the same, both run again", lookupProgInFastPath+again, findMember, 5, lookupProgInTrie+again, 100_000, 1_000_000),
	cheaper("finding a member among wide prefixes, against the trie", lookupProgInFastPath, findMember, 5, lookupProgInTrie, wideSize),
	cheaper("the same, both run again", lookupProgInFastPath+again, findMember, 5, lookupProgInTrie+again, wideSize),
	cheaper("missing an outsider in a large zone, against the trie", lookupProgInFastPath, missOutsider, 5, lookupProgInTrie, 100_000, 1_000_000),
	cheaper("missing an outsider among wide prefixes, against the trie", lookupProgInFastPath, missOutsider, 5, lookupProgInTrie, wideSize),
	atMost("loading both layers, against `nft -f`", applyCommand, wallTime, 1, nftCommand, 100_000),
	{"one member more beside the zone, against the first load", runningGuard, changeBeside, runningGuard, firstLoad, []int{100_000}, 0.1, false},
	{"the same, in elapsed time", runningGuard, elapsed(changeBeside), runningGuard, elapsed(firstLoad), []int{100_000}, 0.1, false},
	{"the same, as an edit under the daemon, against its start", daemon, edited, daemon, startUp, []int{100_000}, 0.1, false},
	atMost("fast-path maps, MiB", runningGuard, mapMemory, 32, "", 1_000_000),
	atMost("the loader's peak, MiB", applyCommand, peakMemory, 512, "", 1_000_000),
	atMost("the daemon when idle, % of a core", daemon, idle, 0.5, ""),
	atMost("the daemon under a flood, % of a core", daemon, flooded, 2, ""),
}

// worst returns the measurement that is furthest on the wrong side, if any was made.
func (t target) worst(f figures) (value float64, where shape, measured bool) {
	for _, s := range f.shapes(t.work) {
		own, hasOwn := f[figure{t.subject, t.work, s}]
		other, hasOther := f[figure{t.against, t.againstWork, s}]
		if t.against == "" {
			other, hasOther = 1, true
		}
		if hasOwn && hasOther && (t.sizes == nil || slices.Contains(t.sizes, s.size)) && own/other >= value {
			value, where, measured = own/other, s, true
		}
	}
	return value, where, measured
}

// judge returns the target's line of the table, or nil if it was not measured.
func (t target) judge(f figures) []string {
	value, where, measured := t.worst(f)
	if !measured {
		return nil
	}
	bound, unit, met := "at most", "x", value <= t.bound
	switch {
	case t.cheaper:
		value = 1 / value
		bound, unit, met = "at least", "x cheaper", value >= t.bound
	case t.against == "":
		unit = ""
	}
	result := "**missed**"
	if met {
		result = "met"
	}
	return []string{t.title, fmt.Sprintf("%s %g%s", bound, t.bound, unit), fmt.Sprintf("%.2f%s", value, unit), where.String(), result}
}

// amount spells a figure with the digits that mean something.
func amount(value float64) string {
	if value < 10 {
		return fmt.Sprintf("%.2f", value)
	}
	return withCommas(int(math.Round(value)))
}

func withCommas(n int) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%s,%03d", withCommas(n/1000), n%1000)
}
