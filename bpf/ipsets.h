// From an address to the IP sets that hold it: an index narrows the ranges to a few, and a binary
// search picks one. A prefilter stands in front of that.
// internal/loader/fastpath/index.go builds what is searched here.
#pragma once

#include "tables.h"

#define NO_MEMBERSHIP 0

enum family {
	IPV4,
	IPV6,
	FAMILIES,
};

static __always_inline __u32 slot_in(const struct index_node *node, __u64 high, __u64 low)
{
	if (high < node->base_high || (high == node->base_high && low < node->base_low))
		return node->first_slot;
	high -= node->base_high + (low < node->base_low);
	low -= node->base_low;

	__u64 slot = node->last_slot;
	if (node->shift >= 64)
		slot = high >> (node->shift & 63);
	else if (high == 0)
		slot = low >> (node->shift & 63);
	return node->first_slot + (slot < node->last_slot ? slot : node->last_slot);
}

// One bit, from a map that stays in the processor's cache, turns most outsiders away.
static __always_inline bool passes_prefilter(enum family family, __u64 high, __u64 low)
{
	const struct index_node *prefilter = element_at(&index_nodes, FAMILIES + family);
	if (!prefilter)
		return false;
	__u32 bit = slot_in(prefilter, high, low);
	const __u64 *word = element_at(&prefilter_bits, bit / 64);
	return word && (*word >> bit % 64 & 1);
}

static __always_inline struct index_slot candidate_ranges(enum family family, __u64 high, __u64 low)
{
	__u32 next = family;
#pragma unroll
	for (int depth = 0; depth < MAX_INDEX_DEPTH; depth++) {
		if (settings.unused_index_levels >= MAX_INDEX_DEPTH - depth)
			break;
		const struct index_node *node = element_at(&index_nodes, next);
		if (!node)
			break;
		const struct index_slot *slot = element_at(&index_slots, slot_in(node, high, low));
		if (!slot)
			break;
		if (slot->count)
			return *slot;
		next = slot->first;
	}
	return (struct index_slot){};
}

// Returns all ones if the range starts at or below the address, and otherwise zero.
static __always_inline __u32 starts_by(enum family family, __u32 index, __u64 high, __u64 low)
{
	if (family == IPV4) {
		const struct range4 *range = element_at(&ranges4, index);
		// Arithmetic in place of a branch that the processor could only guess.
		return range ? ~(((__s64)low - range->start) >> 63) : 0;
	}
	const struct range6 *range = element_at(&ranges6, index);
	return -(range && (range->start_high < high ||
			   (range->start_high == high && range->start_low <= low)));
}

// Returns an index into `memberships`.
static __always_inline __u32 membership_in(enum family family, __u64 high, __u64 low)
{
	if (!passes_prefilter(family, high, low))
		return NO_MEMBERSHIP;
	struct index_slot candidates = candidate_ranges(family, high, low);
	__u32 first = candidates.first, count = candidates.count;
	if (!count)
		return NO_MEMBERSHIP;
#pragma unroll
	for (int step = 0; step < MAX_SEARCH_STEPS; step++) {
		__u32 half = count / 2;
		if (settings.unused_search_steps >= MAX_SEARCH_STEPS - step || !half)
			break;
		first += half & starts_by(family, first + half, high, low);
		count -= half;
	}
	if (family == IPV4) {
		const struct range4 *range = element_at(&ranges4, first);
		return range ? range->membership : NO_MEMBERSHIP;
	}
	const struct range6 *range = element_at(&ranges6, first);
	return range ? range->membership : NO_MEMBERSHIP;
}

static __always_inline __u64 host_order64(const __be32 words[2])
{
	return (__u64)bpf_ntohl(words[0]) << 32 | bpf_ntohl(words[1]);
}

static __always_inline __u32 membership_of(const struct packet *packet)
{
	const __be32 *words = packet->source.words;
	if (packet->ip_version == 4)
		return membership_in(IPV4, 0, bpf_ntohl(words[0]));
	if (packet->ip_version == 6)
		return membership_in(IPV6, host_order64(words), host_order64(words + 2));
	return NO_MEMBERSHIP;
}

// The IP sets that hold the packet's source. Only the verifier believes that this can be NULL.
static __always_inline const struct ip_set_mask *ip_sets_of(const struct packet *packet)
{
	return element_at(&memberships, membership_of(packet));
}
