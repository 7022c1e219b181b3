// Counters, events and audited sources. These maps outlast the policy and the program.
#pragma once

#include "tables.h"

#define EVENT_SLOTS 4096
#define NEWCOMER_PACKETS 4
#define EVENTS_PER_SECOND 100 // on each CPU

struct count {
	__u64 rule; // its ID; zero in a free slot
	__u64 dropped;
	__u64 audited;
};

// The loader gives each rule a slot. There is room for an old policy, a new one, and some to spare.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1024);
	__type(key, __u32);
	__type(value, struct count);
} counts SEC(".maps");

struct event {
	__u64 sequence; // from one; written last
	__u64 boot_ns;
	__u64 rule;
	struct address source;
	struct address destination;
	__u32 ifindex;
	__u16 source_port;
	__u16 destination_port;
	__u8 ip_version;
	__u8 protocol;
	bool audited;
	bool from_xdp;
};

// A ring that is overwritten, not consumed: a BPF ring buffer could have only one reader.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, EVENT_SLOTS);
	__type(key, __u32);
	__type(value, struct event);
} events SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} last_event SEC(".maps");

struct event_budget {
	__u64 since;
	__u64 spent;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct event_budget);
} event_budgets SEC(".maps");

struct audited_source_key {
	__u64 rule;
	struct address source;
	__u64 ip_version;
};

struct audited_source {
	__u64 packets;
	__u64 first_boot_ns;
	__u64 last_boot_ns;
};

#define AUDITED_SOURCES(name)                                                                      \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_LRU_HASH);                                               \
		__uint(max_entries, 16384);                                                        \
		__type(key, struct audited_source_key);                                            \
		__type(value, struct audited_source);                                              \
	} name SEC(".maps")

// A source starts among the newcomers, so that a scan crowds out none that keeps sending.
AUDITED_SOURCES(new_sources);
AUDITED_SOURCES(audited_sources);

static __always_inline bool take_from_event_budget(void)
{
	__u32 zero = 0;
	struct event_budget *budget = bpf_map_lookup_elem(&event_budgets, &zero);
	if (!budget)
		return false;
	__u64 now = bpf_jiffies64(); // the one clock that the verifier turns into a plain read
	if (now - budget->since >= settings.jiffies_per_second)
		*budget = (struct event_budget){.since = now};
	return budget->spent++ < EVENTS_PER_SECOND;
}

static __always_inline void emit_event(enum hook hook, const struct packet *packet, __u64 rule,
				       bool audited)
{
	__u32 slot = 0;
	__u64 *last = bpf_map_lookup_elem(&last_event, &slot);
	if (!last)
		return;
	__u64 sequence = __sync_fetch_and_add(last, 1) + 1;
	slot = sequence % EVENT_SLOTS;
	struct event *event = bpf_map_lookup_elem(&events, &slot);
	if (!event)
		return;

	event->sequence = 0;
	event->boot_ns = bpf_ktime_get_boot_ns();
	event->rule = rule;
	event->source = packet->source;
	event->destination = packet->destination;
	event->ifindex = packet->ifindex;
	event->source_port = bpf_ntohs(packet->source_port);
	event->destination_port = bpf_ntohs(packet->destination_port);
	event->ip_version = packet->ip_version;
	event->protocol = packet->protocol;
	event->audited = audited;
	event->from_xdp = hook == HOOK_XDP;
	__sync_lock_test_and_set(&event->sequence, sequence); // orders it after the stores above
}

static __always_inline void note_audited_source(const struct packet *packet, __u64 rule)
{
	struct audited_source_key key = {rule, packet->source, packet->ip_version};
	__u64 now = bpf_ktime_get_boot_ns();
	struct audited_source *regular = bpf_map_lookup_elem(&audited_sources, &key);
	struct audited_source *seen = regular ? regular : bpf_map_lookup_elem(&new_sources, &key);
	if (!seen) {
		struct audited_source first = {1, now, now};
		bpf_map_update_elem(&new_sources, &key, &first, BPF_NOEXIST);
		return;
	}
	__sync_fetch_and_add(&seen->packets, 1);
	seen->last_boot_ns = now;
	if (!regular && seen->packets > NEWCOMER_PACKETS) {
		bpf_map_update_elem(&audited_sources, &key, seen, BPF_NOEXIST);
		bpf_map_delete_elem(&new_sources, &key);
	}
}

__noinline int report(enum hook hook, const struct packet *packet, __u32 counter, int audited)
{
	struct count *count = element_at(&counts, counter);
	if (!packet || !count)
		return 0;
	count->audited += audited;
	count->dropped += 1 - audited;
	if (audited)
		note_audited_source(packet, count->rule);
	if (take_from_event_budget())
		emit_event(hook, packet, count->rule, audited);
	return 0;
}
