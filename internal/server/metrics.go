package server

import (
	"net/http"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"portguard/internal/addrset"
	"portguard/internal/loader"
	"portguard/internal/policy"
)

// Reading is the guard's state at one moment.
type Reading struct {
	Ready, InSync bool
	Status        loader.Status
	// Ruleset is nil while there is no good policy.
	Ruleset                          *policy.Ruleset
	Reloads, ReloadFailures, Repairs uint64
	// Warnings counts what `status` shows as such.
	Warnings int
	Bans     int
	// FeedEntries holds, for each zone with URLs or names, the entries of their last good copies.
	FeedEntries map[string]int
	Version     string
}

// maxScrapes bounds the work that clients can cause at once.
const maxScrapes = 4

// Metrics serves the metrics. It calls read once for each scrape, from any goroutine.
func Metrics(read func() Reading) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(read), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, ErrorHandling: promhttp.ContinueOnError})
}

// collector describes nothing in advance, since its series come and go with the policy.
type collector func() Reading

func (collector) Describe(chan<- *prometheus.Desc) {}

func (read collector) Collect(out chan<- prometheus.Metric) {
	r, s := read(), sink(out)
	s.add("build_info", "The version of portguard, in a label.", 1, "version", r.Version)
	s.add("ready", "1 if the last good policy was read back from the kernel and no zone is awaited.", oneIf(r.Ready))
	s.add("in_sync", "1 if the policy in the kernel is also the file's present one.", oneIf(r.InSync))
	s.add("reloads_total", "Times that the kernel was given another policy.", float64(r.Reloads))
	s.add("reload_failures_total", "Times that a policy could not be read or loaded.", float64(r.ReloadFailures))
	s.add("repairs_total", "Times that damage to the guard was repaired.", float64(r.Repairs))
	s.add("warnings", "Warnings about the policy in the kernel, which `portguard status` shows.", float64(r.Warnings))
	s.add("bans", "Addresses and networks whose bans have not ended.", float64(r.Bans))
	s.add("bans_limit", "Addresses and networks that can be banned at one time.", policy.MaxBans)
	for zone, entries := range r.FeedEntries {
		s.add("feed_entries", "Entries in the last good copies of each zone's URLs and names.", float64(entries), "zone", zone)
	}
	s.addCounts(r.Status)
	s.addLayers(r.Status)
	if r.Ruleset != nil {
		s.addRuleset(r.Ruleset)
	}
}

type sink chan<- prometheus.Metric

// add sends one sample. The name decides its type, and labels alternates names and values.
func (s sink) add(name, help string, value float64, labels ...string) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	set := prometheus.Labels{}
	for i := 0; i < len(labels); i += 2 {
		// An interface's name may be any bytes, and a label may not.
		set[labels[i]] = strings.ToValidUTF8(labels[i+1], "\ufffd")
	}
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc("portguard_"+name, help, nil, set), kind, value)
}

func (s sink) addCounts(status loader.Status) {
	dropped := func(rule string, packets uint64) {
		s.add("dropped_packets_total", "Packets dropped, over both layers.", float64(packets), "rule", rule)
	}
	for _, rule := range status.Rules {
		dropped(rule.Name, rule.Dropped)
		s.add("audited_packets_total", "Packets that passed only because their rule audits.", float64(rule.Audited), "rule", rule.Name)
		labels := []string{"rule", rule.Name, "mode", string(rule.Mode)}
		if rule.Rate != "" {
			labels = append(labels, "rate", rule.Rate)
		}
		if rule.Reject {
			labels = append(labels, "action", "reject")
		}
		s.add("rule_info", "Each rule that applies on this node, with its mode.", 1, labels...)
	}
	// A zero from a failed reading would look like a reset, and the next reading like a burst.
	if status.Present || len(status.Rules) > 0 {
		dropped(policy.HiddenPorts, status.HiddenPorts)
	}
}

func (s sink) addLayers(status loader.Status) {
	s.add("fallback_active", "1 if the nftables table is in the kernel.", oneIf(status.Fallback == policy.Nftables))
	for _, iface := range status.Interfaces {
		s.add("interface_info", "The fast path on each interface: tc, xdp or none.", 1, "interface", iface.Name, "fast_path", string(iface.FastPath))
	}
	gaps := map[string]bool{}
	for _, gap := range status.Gaps {
		gaps[gap.Name] = true
	}
	for name := range gaps {
		s.add("gap", "1 for each known exception to the policy that applies on this node.", 1, "gap", name)
	}
	if use := status.Conntrack; use != nil {
		s.add("conntrack_entries", "Entries in the connection-tracking table.", float64(use.Entries))
		s.add("conntrack_entries_limit", "Entries that the connection-tracking table can hold.", float64(use.Limit))
	}
}

func (s sink) addRuleset(rs *policy.Ruleset) {
	s.add("policy_info", "The last good policy's mode and layers.", 1,
		"mode", string(rs.Mode), "fast_path", string(rs.FastPath), "fallback", string(rs.Fallback))
	s.add("zones_awaited", "Zones that Kubernetes has yet to supply. Their rules only audit.", float64(len(rs.Waiting)))
	for _, zone := range rs.Zones {
		for family, name := range map[addrset.Family]string{addrset.IPv4: "ipv4", addrset.IPv6: "ipv6"} {
			s.add("zone_ranges", "Separate address ranges in each zone, after merging neighbours.",
				float64(len(zone.Members.RangesOf(family))), "zone", zone.Name, "family", name)
		}
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
