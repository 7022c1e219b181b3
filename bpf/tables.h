// The maps that hold one policy and the host it runs on. The loader sizes and fills them.
#pragma once

#include "packet.h"

#define MAX_RULES 255
#define SOURCE_MASK_WORDS 6

// Constants to the verifier, which cuts out what they switch off.
struct settings {
	__u32 hidden_ports_counter;
	__u32 jiffies_per_second;
	// What this policy does not need of the source lookup. The less code, the sooner it loads.
	__u32 unused_index_levels;
	__u32 unused_search_steps;
	__u32 buckets[2];    // by family: how many hold its single addresses
	bool skips_sieve[2]; // by family: a small table is as quick as its sieve
	bool takes_amendments;
	bool uses_via;
	bool has_conntrack;
	bool has_fallback;
	bool has_predecessor;
};

volatile const struct settings settings;

// One bit for each set of source addresses in the policy.
struct source_mask {
	__u64 words[SOURCE_MASK_WORDS];
};

struct rule {
	struct source_mask allowed;
	__u32 counter; // an index into `counts`
	bool enforces;
};

// The addresses from `start` up to the next span's start belong to the same sources.
struct span4 {
	__u32 start;
	__u32 membership;
};

struct span6 {
	__u64 start_high;
	__u64 start_low;
	__u32 membership;
};

// Single addresses, one cache line of them. A free place has no membership.
#define BUCKET4_PLACES 8
#define BUCKET6_PLACES 3

struct bucket4 {
	__u32 address[BUCKET4_PLACES];
	__u32 membership[BUCKET4_PLACES];
};

struct bucket6 {
	__u64 high[BUCKET6_PLACES];
	__u64 low[BUCKET6_PLACES];
	__u32 membership[BUCKET6_PLACES];
};

// Cuts the addresses from `base` up into slots of 2^shift. The end slots take what lies outside.
struct index_node {
	__u64 base_high;
	__u64 base_low;
	__u32 first_slot;
	__u32 last_slot; // counted from first_slot
	__u32 shift;
};

// The `count` spans from `first` on; or, if count is zero, the index node `first`.
struct index_slot {
	__u32 first;
	__u32 count;
};

#define POLICY_ARRAY(name, element)                                                                \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_ARRAY);                                                  \
		__uint(map_flags, BPF_F_MMAPABLE);                                                 \
		__uint(max_entries, 1);                                                            \
		__type(key, __u32);                                                                \
		__type(value, element);                                                            \
	} name SEC(".maps")

// One byte for each port of TCP, UDP and SCTP, then for each protocol: the rule's index plus one.
// They are packed eight to an element, because the kernel pads smaller elements.
POLICY_ARRAY(rule_numbers, __u64);
POLICY_ARRAY(rules, struct rule);
POLICY_ARRAY(memberships, struct source_mask);
POLICY_ARRAY(spans4, struct span4);
POLICY_ARRAY(spans6, struct span6);
POLICY_ARRAY(buckets4, struct bucket4);
POLICY_ARRAY(buckets6, struct bucket6);
POLICY_ARRAY(index_nodes, struct index_node); // both roots, both sieves, then the rest
POLICY_ARRAY(index_slots, struct index_slot);
// One bit for each slot of a sieve: whether any member lies in it.
POLICY_ARRAY(sieve_bits, __u64);

struct source_prefix {
	__u32 prefix_bits;
	__u32 ip_version;
	struct address address;
};

// The sources of the addresses that have joined or left one since the arrays above were filled.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1024);
	__type(key, struct source_prefix);
	__type(value, struct source_mask);
} amendments SEC(".maps");

// A prefix of the address is local; a match down to the port is a service that IPVS forwards.
struct destination {
	__u32 prefix_bits;
	__u32 ip_version;
	struct address address;
	__u16 protocol;
	__be16 port;
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 20);
	__type(key, struct destination);
	__type(value, bool); // is local
} destinations SEC(".maps");

struct interface {
	struct source_mask counts_here;
	struct source_mask counts_here_or_above;
	bool audits; // otherwise the fallback does
	bool below_bridge;
};

// By ifindex. Entry zero stands in for an interface that has none.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 8192);
	__type(key, __u32);
	__type(value, struct interface);
} interfaces SEC(".maps");

// Holds the old policy's program until the fallback has switched too. The fast path then drops only
// what both policies drop, so the fallback's transaction is the one moment at which verdicts
// change.
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} predecessor SEC(".maps");

// Shortcuts past slower lookups. What collides in a slot takes the longer way.
#define SHORTCUT_SLOTS 64

#define SHORTCUT(name, element)                                                                    \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_ARRAY);                                                  \
		__uint(max_entries, SHORTCUT_SLOTS);                                               \
		__type(key, __u32);                                                                \
		__type(value, element);                                                            \
	} name SEC(".maps")

struct own_address {
	struct address address;
	__u32 ip_version;
};

// Addresses that are local on every port, by their last bits.
SHORTCUT(own_addresses, struct own_address);
// The indexes of interfaces whose frames start with an Ethernet header.
SHORTCUT(ethernet_devices, __u32);
// By family, one bit for each value of an address's last bits: whether an amended one ends so.
SHORTCUT(amended_endings, __u64);

static __always_inline void *element_at(void *array, __u32 index)
{
	return bpf_map_lookup_elem(array, &index);
}
