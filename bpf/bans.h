// Who is barred from every port: by a ban, or by `block`. The bans outlast the policy and the
// program.
#pragma once

#include "rules.h"

#define PREFIX_LENGTHS 129

struct ban {
	__u64 ends_ns;	   // by CLOCK_BOOTTIME
	__u64 prefix_bits; // as in its key
};

#define BAN_MAP(name, kind, size)                                                                  \
	struct {                                                                                   \
		__uint(type, kind);                                                                \
		__uint(map_flags, BPF_F_NO_PREALLOC);                                              \
		__uint(max_entries, size);                                                         \
		__type(key, struct prefix);                                                        \
		__type(value, struct ban);                                                         \
	} name SEC(".maps")

// Bans that have ended stay until the loader needs room.
BAN_MAP(banned_addresses, BPF_MAP_TYPE_HASH, 1 << 18);
BAN_MAP(banned_networks, BPF_MAP_TYPE_LPM_TRIE, 1 << 20);

// Which of those maps have ever held a ban. The others cost a packet nothing.
enum ban_kind {
	ADDRESS_BANS = 1,
	NETWORK_BANS = 2,
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, enum ban_kind);
} ban_kinds SEC(".maps");

static __always_inline __u32 kinds_of_bans(void)
{
	const enum ban_kind *kinds = element_at(&ban_kinds, 0);
	return kinds ? *kinds : 0;
}

static __always_inline bool has_bans(void)
{
	return kinds_of_bans() != 0;
}

static __always_inline bool may_bar(void)
{
	return settings.has_block || has_bans();
}

struct ban_search {
	struct prefix source;
	__u32 found;
};

// Returns whether the search is over. A ban that has ended may hide a wider one that has not.
static long try_network(__u32 index, struct ban_search *search)
{
	const struct ban *ban = bpf_map_lookup_elem(&banned_networks, &search->source);
	if (!ban)
		return true;
	search->source.prefix_bits = ban->prefix_bits - 1;
	if (ban->ends_ns <= bpf_ktime_get_boot_ns())
		return false;
	search->found = true;
	return true;
}

__noinline int is_banned(const struct packet *packet)
{
	if (!packet)
		return false;
	struct ban_search search = {prefix_of(&packet->source, packet->ip_version)};
	__u32 kinds = kinds_of_bans();
	const struct ban *ban = kinds & ADDRESS_BANS
					? bpf_map_lookup_elem(&banned_addresses, &search.source)
					: NULL;
	if (ban && ban->ends_ns > bpf_ktime_get_boot_ns())
		return true;
	if (kinds & NETWORK_BANS)
		bpf_loop(PREFIX_LENGTHS, try_network, &search, 0);
	return search.found;
}

__noinline int is_blocked_here(const struct ip_set_mask *sets, const struct packet *packet)
{
	if (!sets)
		return false;
	const struct interface *interface = packet ? interface_of(packet) : NULL;
	if (!interface)
		return false;
	__u64 common = 0, unless_for_upper = (__u64)packet->for_upper - 1;
#pragma unroll
	for (int i = 0; i < IP_SET_MASK_WORDS; i++)
		common |= settings.blocked.words[i] & sets->words[i] &
			  interface->here.surely.sets.words[i] &
			  (interface->here_or_above.surely.sets.words[i] | unless_for_upper);
	return common != 0;
}

// Returns the rule that stands for the bans or for `block`, if either lists the source.
static __always_inline const struct rule *barring_rule(bool banned, const struct ip_set_mask *sets,
						       const struct packet *packet)
{
	if (banned)
		return element_at(&rules, BANNED_RULE);
	if (!settings.has_block || !overlap(&settings.blocked, sets) ||
	    (settings.blocks_via && !is_blocked_here(sets, packet)))
		return NULL;
	return element_at(&rules, BLOCKED_RULE);
}
