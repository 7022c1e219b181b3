// The maps that hold one policy and the host it runs on. The loader sizes and fills them.
#pragma once

#include "packet.h"

#define MAX_RULES 255
#define IP_SET_MASK_WORDS 6

// What the loader has to agree on. bpf2go writes these out for it.
enum constant {
	MAX_INDEX_DEPTH = 6,
	MAX_SEARCH_STEPS = 23, // more than the largest policy needs with no help from the index
	SHORTCUT_SLOTS = 64,
	FLOW_SECONDS = 120, // for which a datagram or an opening awaits replies
	// Where each protocol's ports start in rule_numbers, and then the protocols that have none.
	TCP_PORTS = 0,
	UDP_PORTS = 1 << 16,
	SCTP_PORTS = 2 << 16,
	PORTLESS = 3 << 16,
	PING4 = PORTLESS + 256,
	PING6,
	RULE_NUMBERS = PING4 + 8,
	// In `rules`, after the policy's. The first two allow the cluster.
	BLOCKED_RULE = MAX_RULES + 1,
	BANNED_RULE,
	HIDDEN_PORTS_RULE,
	RULE_SLOTS,
};

// Only a type that something uses is written out.
volatile const enum constant constants;

// One bit for each IP set in the policy.
struct ip_set_mask {
	__u64 words[IP_SET_MASK_WORDS];
};

// Constants to the verifier, which cuts out what they switch off.
struct settings {
	struct ip_set_mask sets_with_via;
	struct ip_set_mask blocked;
	__u32 rules_without_to; // of those with a scope, one bit each
	__u32 jiffies_per_second;
	// What this policy does not need of the source lookup. The less code, the sooner it loads.
	__u32 unused_index_levels;
	__u32 unused_search_steps;
	bool uses_via; // in a zone
	bool uses_scopes;
	bool uses_rates;
	bool uses_reject;
	bool has_block;
	bool blocks_via;
	bool has_default;
	// The essentials that a rule has taken.
	bool names_igmp;
	bool names_dhcp;
	bool names_dhcpv6;
	bool has_fallback;
	bool has_ipsec;
};

volatile const struct settings settings;

struct rule {
	struct ip_set_mask allowed;
	__u64 interval_ns; // between a source's packets; zero if there is no rate
	__u64 burst_ns;	   // by how much a source may be ahead of that
	__u32 counter;	   // an index into `counts`
	bool enforces;
	bool is_public;
	bool is_default;
	bool rejects;
	bool has_ranges; // and so holds ports that programs pick at random
};

// The addresses from `start` up to the next range's start belong to the same IP sets.
struct range4 {
	__u32 start;
	__u32 membership;
};

struct range6 {
	__u64 start_high;
	__u64 start_low;
	__u32 membership;
};

// Cuts the addresses from `base` up into slots of 2^shift. The end slots take what lies outside.
struct index_node {
	__u64 base_high;
	__u64 base_low;
	__u32 first_slot;
	__u32 last_slot; // counted from first_slot
	__u32 shift;
};

// The `count` ranges from `first` on; or, if count is zero, the index node `first`.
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

// One byte for each port of TCP, UDP and SCTP, then for each protocol: the index, plus one, of its
// rule without a scope. They are packed eight to an element, because the kernel pads smaller ones.
POLICY_ARRAY(rule_numbers, __u64);
// In the same order, two to an element: a bit for each rule with a scope that names the port.
POLICY_ARRAY(scoped_rules, __u64);
POLICY_ARRAY(rules, struct rule); // those with a scope come first
POLICY_ARRAY(memberships, struct ip_set_mask);
POLICY_ARRAY(ranges4, struct range4);
POLICY_ARRAY(ranges6, struct range6);
POLICY_ARRAY(index_nodes, struct index_node); // both roots, both prefilters, then the rest
POLICY_ARRAY(index_slots, struct index_slot);
// One bit for each slot of a prefilter: whether any member lies in it.
POLICY_ARRAY(prefilter_bits, __u64);

struct prefix {
	__u32 prefix_bits;
	__u32 ip_version;
	struct address address;
};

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

// By address, the rules whose `to` holds it.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 20);
	__type(key, struct prefix);
	__type(value, __u32);
} rules_by_to SEC(".maps");

// The IP sets, and the rules with a scope, whose `via` fits an interface.
struct via_match {
	struct ip_set_mask sets;
	__u64 rules;
};

// Which device will hand a packet to IP, and under which name, is not always known.
struct reception {
	struct via_match surely;
	struct via_match maybe;
};

struct interface {
	struct reception here;
	struct reception here_or_above;
	__u32 wire;    // the ifindex of the device under a macvlan or ipvlan, or else its own
	__u8 name[16]; // for the loader, which has to notice a new one if `via` is in use
	bool audits;   // otherwise the fallback does
	bool below_bridge;
	bool fallback_follows; // no other tc program can take a packet before the fallback sees it
};

// By ifindex. Entry zero stands in for an interface that has none.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 8192);
	__type(key, __u32);
	__type(value, struct interface);
} interfaces SEC(".maps");

struct forged_prefix {
	__u32 prefix_bits;
	__u32 ifindex;
	__u32 ip_version;
	struct address address;
};

// The private sources that each public interface has no route back to.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 20);
	__type(key, struct forged_prefix);
	__type(value, bool);
} forged_sources SEC(".maps");

struct host_facts {
	bool defers_replies; // the egress program may miss packets
	bool has_conntrack_helpers;
	bool has_forged_sources;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct host_facts);
} host_facts SEC(".maps");

// A shortcut past a slower lookup. What collides in a slot takes the longer way.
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

static __always_inline void *element_at(void *array, __u32 index)
{
	return bpf_map_lookup_elem(array, &index);
}

static __always_inline struct prefix prefix_of(const struct address *address, __u8 ip_version)
{
	return (struct prefix){8 * (sizeof(struct prefix) - sizeof(__u32)), ip_version, *address};
}

static __always_inline const struct interface *interface_of(const struct packet *packet)
{
	const struct interface *interface = element_at(&interfaces, packet->ifindex);
	return interface ? interface : element_at(&interfaces, 0);
}
