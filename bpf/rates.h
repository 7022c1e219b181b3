// A rule's `rate`: a token bucket for each source, kept as the time at which it is full again.
//
// Each device that a packet crosses has its own bucket, and so has the fallback. What one lets by
// is within the rate, so the next takes nothing more.
#pragma once

#include "parse.h"
#include "tables.h"

struct rated_source {
	__u64 interval_ns; // a new rate starts afresh
	__be32 network[2]; // an IPv4 address, or an IPv6 /64
	__u32 ifindex;
	__u16 counter; // stands for the rule
	__u16 ip_version;
};

// It outlasts the policy, for as long as that has a rate.
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 65536);
	__type(key, struct rated_source);
	__type(value, __u64);
} rated_sources SEC(".maps");

static __always_inline bool is_charged(const struct rule *rule, const struct packet *packet)
{
	if (!settings.uses_rates || !rule->interval_ns)
		return false;
	// A fragment may hide a SYN.
	return packet->protocol != IPPROTO_TCP || packet->opens ||
	       (packet->fragment && !settings.has_fallback);
}

__noinline int is_within_rate(const struct rule *rule, const struct packet *packet)
{
	if (!rule)
		return true;
	if (!packet)
		return true;
	struct rated_source key = {
		.interval_ns = rule->interval_ns,
		.network = {packet->source.words[0], packet->source.words[1]},
		.ifindex = packet->ifindex,
		.counter = rule->counter,
		.ip_version = packet->ip_version,
	};
	__u64 now = bpf_ktime_get_ns(), after_one = now + rule->interval_ns;
	__u64 *full_at = bpf_map_lookup_elem(&rated_sources, &key);
	if (!full_at)
		bpf_map_update_elem(&rated_sources, &key, &after_one, BPF_NOEXIST);
	else if (*full_at <= now)
		*full_at = after_one;
	else if (*full_at <= now + rule->burst_ns)
		__sync_fetch_and_add(full_at, rule->interval_ns);
	else
		return false;
	return true;
}
