package main

import (
	"fmt"
	"slices"
)

// target is the ratio of two guards' figures for the same work, and what it should be.
type target struct {
	title         string
	work, subject string
	// against is empty if the subject's own figure is judged.
	against string
	// above names a guard whose figure is first taken off both.
	above string
	// With neither bound, the ratio is only reported.
	atMost, atLeast float64
}

var targets = []target{
	{title: "CPU to drop a SYN", work: synFlood, subject: bothLayers, against: tcLimit, atMost: 1.12},
	{title: "the same", work: synFlood, subject: bothLayers, against: peerStateful, above: limit, atMost: 0.33},
	{title: "the same", work: synFlood, subject: bothLayers, against: peerIpset, above: limit, atMost: 0.33},
	{title: "the same, xdp alone", work: synFlood, subject: xdpAlone, against: limit, atMost: 1.15},
	{title: "the same, nftables alone", work: synFlood, subject: tableAlone, against: peerStateful, above: limit, atMost: 0.6},
	{title: "CPU to drop a datagram", work: udpFlood, subject: bothLayers, against: peerStateful, above: limit},
	{title: "CPU for an unguarded packet", work: unguarded, subject: bothLayers, against: noGuard, atMost: 1.22},
	{title: "the same", work: unguarded, subject: trackedBoth, against: trackedNoGuard, atMost: 1.15},
	{title: "the same", work: unguarded, subject: bothLayers, against: peerStateful, above: noGuard, atMost: 0.6},
	{title: "the same, tc alone", work: unguarded, subject: tcAlone, against: noGuard, atMost: 1.1},
	{title: "CPU for a member's packet", work: allowed, subject: bothLayers, against: peerStateful, above: noGuard, atMost: 0.6},
	{title: "CPU for an outgoing packet", work: outgoing, subject: bothLayers, against: noGuard, atMost: 1.1},
	{title: "the same, from a guarded port to a member", work: answers, subject: bothLayers, against: noGuard},
	{title: "the same, from a guarded port to an outsider", work: ownFlows, subject: bothLayers, against: noGuard},
	{title: "with `default: drop`, CPU for a packet to a port open to all", work: unguarded, subject: defaultDrop, against: noGuard},
	{title: "the same", work: unguarded, subject: defaultDrop, against: peerStateful, above: noGuard},
	{title: "the same, for a member's packet", work: allowed, subject: defaultDrop, against: peerStateful, above: noGuard},
	{title: "the same, for a datagram to an outsider", work: ownFlows, subject: defaultDrop, against: noGuard},
	{title: "CPU to drop a SYN with 1,000,000 blocked prefixes, of which 65,536 send", work: blockedSYNs.name, subject: blockList, against: tcLimit, atMost: 1.15},
	{title: "the same, when 100 send", work: fewBlockedSYNs.name, subject: blockList, against: tcLimit, atMost: 1.15},
	{title: "for comparison, one read from a table of that size, when 65,536 send", work: blockedSYNs.name, subject: oneRead, against: tcLimit},
	{title: "ms until `ban` takes effect, with 100,000 bans and 1,000,000 prefixes", work: banDelay, subject: banCommand, atMost: 50},
	{title: "requests a second " + lightSYNs.String(), work: lightSYNs.requests(), subject: bothLayers, against: peerStateful, atLeast: 2},
	{title: "requests a second " + heavySYNs.String(), work: heavySYNs.requests(), subject: bothLayers, against: peerStateful, atLeast: 2},
	{title: "requests a second " + lightUDP.String(), work: lightUDP.requests(), subject: bothLayers, against: peerStateful, atLeast: 2},
	{title: "requests a second " + heavyUDP.String(), work: heavyUDP.requests(), subject: bothLayers, against: peerStateful, atLeast: 2},
	{title: "bulk TCP from a member", work: bulkIn, subject: bothLayers, against: noGuard},
	{title: "bulk TCP to a member", work: bulkOut, subject: bothLayers, against: noGuard},
}

// ratios returns, for each zone that was measured, the median of the rounds' ratios.
func (t target) ratios(f figures) (ratios []float64) {
	for _, s := range f.shapes(t.work) {
		own, other, base := f[figure{t.subject, t.work, s}], f[figure{t.against, t.work, s}], f[figure{t.above, t.work, s}]
		if t.against == "" {
			other = slices.Repeat([]float64{1}, len(own))
		}
		if t.above == "" {
			base = make([]float64, len(own))
		}
		rounds := make([]float64, min(len(own), len(other), len(base)))
		for i := range rounds {
			rounds[i] = (own[i] - base[i]) / (other[i] - base[i])
		}
		if len(rounds) > 0 {
			ratios = append(ratios, median(rounds))
		}
	}
	return ratios
}

func (t target) againstTitle() string {
	if t.against == "" {
		return ""
	}
	if t.above == "" {
		return titleOf(t.against)
	}
	return titleOf(t.against) + ", both above " + titleOf(t.above)
}

func titleOf(name string) string { return guardNamed(name).title }

// judge returns the target's line of the table, or nil if it was not measured. The worst zone decides.
func (t target) judge(f figures) []string {
	ratios := t.ratios(f)
	if len(ratios) == 0 {
		return nil
	}
	least, most := slices.Min(ratios), slices.Max(ratios)
	measured, result := fmt.Sprintf("%.2f", least), ""
	if upTo := fmt.Sprintf("%.2f", most); upTo != measured {
		measured += "-" + upTo
	}
	verdicts := map[bool]string{true: "met", false: "**missed**"}
	if t.atMost > 0 {
		result = fmt.Sprintf("at most %.2f: %s", t.atMost, verdicts[most <= t.atMost])
	} else if t.atLeast > 0 {
		result = fmt.Sprintf("at least %.2f: %s", t.atLeast, verdicts[least >= t.atLeast])
	}
	return []string{t.title, t.againstTitle(), measured, result}
}
