// From an address to the sources that hold it: an index narrows the spans to a few, and a
// binary search picks one. internal/loader/fastpath/index.go builds what is searched here.
#pragma once

#include "tables.h"

#define MAX_INDEX_DEPTH 6
#define MAX_SEARCH_STEPS 23 // more than the largest policy needs with no help from the index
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

// A large zone's spans outgrow the processor's cache. Its sieve does not, and stops most outsiders.
static __always_inline bool passes_sieve(enum family family, __u64 high, __u64 low)
{
	if (settings.skips_sieve[family])
		return true;
	const struct index_node *sieve = element_at(&index_nodes, FAMILIES + family);
	if (!sieve)
		return false;
	__u32 bit = slot_in(sieve, high, low);
	const __u64 *word = element_at(&sieve_bits, bit / 64);
	return word && (*word >> bit % 64 & 1);
}

// Returns no spans for an address that is certainly no member.
static __always_inline struct index_slot candidate_spans(enum family family, __u64 high, __u64 low)
{
	if (!passes_sieve(family, high, low))
		return (struct index_slot){};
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

__noinline __u32 membership4(__u32 address)
{
	struct index_slot candidates = candidate_spans(IPV4, 0, address);
	__u32 first = candidates.first, count = candidates.count;
	if (!count)
		return NO_MEMBERSHIP;
#pragma unroll
	for (int step = 0; step < MAX_SEARCH_STEPS; step++) {
		__u32 half = count / 2;
		if (settings.unused_search_steps >= MAX_SEARCH_STEPS - step || !half)
			break;
		const struct span4 *middle = element_at(&spans4, first + half);
		if (!middle)
			return NO_MEMBERSHIP;
		// Arithmetic in place of a branch that the processor could only guess.
		__s64 below = ((__s64)address - middle->start) >> 63;
		first += half & ~below;
		count -= half;
	}
	const struct span4 *span = element_at(&spans4, first);
	return span ? span->membership : NO_MEMBERSHIP;
}

__noinline __u32 membership6(__u64 high, __u64 low)
{
	struct index_slot candidates = candidate_spans(IPV6, high, low);
	__u32 first = candidates.first, count = candidates.count;
	if (!count)
		return NO_MEMBERSHIP;
#pragma unroll
	for (int step = 0; step < MAX_SEARCH_STEPS; step++) {
		__u32 half = count / 2;
		if (settings.unused_search_steps >= MAX_SEARCH_STEPS - step || !half)
			break;
		const struct span6 *middle = element_at(&spans6, first + half);
		if (!middle)
			return NO_MEMBERSHIP;
		if (middle->start_high < high ||
		    (middle->start_high == high && middle->start_low <= low))
			first += half;
		count -= half;
	}
	const struct span6 *span = element_at(&spans6, first);
	return span ? span->membership : NO_MEMBERSHIP;
}

static __always_inline __u64 host_order64(const __be32 words[2])
{
	return (__u64)bpf_ntohl(words[0]) << 32 | bpf_ntohl(words[1]);
}

// Returns an index into `memberships`.
static __always_inline __u32 membership_of(const struct packet *packet)
{
	const __be32 *words = packet->source.words;
	if (packet->ip_version == 4)
		return membership4(bpf_ntohl(words[0]));
	if (packet->ip_version == 6)
		return membership6(host_order64(words), host_order64(words + 2));
	return NO_MEMBERSHIP;
}
