// From an address to the sources that hold it: an index narrows the spans to a few, and a binary
// search picks one. A large policy has amendments, a sieve and buckets in front of that.
// amendment.go, buckets.go and index.go in internal/loader/fastpath build what is searched here.
#pragma once

#include "tables.h"

#define MAX_INDEX_DEPTH 6
#define MAX_SEARCH_STEPS 23 // more than the largest policy needs with no help from the index
#define NO_MEMBERSHIP 0
#define ENDINGS (64 * SHORTCUT_SLOTS / FAMILIES)
#define GOLDEN_RATIO 0x9e3779b97f4a7c15

enum family {
	IPV4,
	IPV6,
	FAMILIES,
};

// Arithmetic in place of a branch that the processor could only guess.
static __always_inline __u32 ones_if_zero(__u32 value)
{
	__u64 wide = value;
	asm("" : "+r"(wide)); // or the compiler makes it a branch again
	return (wide - 1) >> 32;
}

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

static __always_inline struct index_slot candidate_spans(enum family family, __u64 high, __u64 low)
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

static __always_inline __u32 search_spans4(__u32 address)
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

static __always_inline __u32 search_spans6(__u64 high, __u64 low)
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

static __always_inline __u32 bucket_of(enum family family, __u64 high, __u64 low)
{
	__u64 hash = (high * GOLDEN_RATIO ^ low) * GOLDEN_RATIO;
	return (hash >> 32) * settings.buckets[family] >> 32;
}

static __always_inline __u32 search_bucket4(__u32 address)
{
	const struct bucket4 *bucket = element_at(&buckets4, bucket_of(IPV4, 0, address));
	if (!bucket)
		return NO_MEMBERSHIP;
	__u32 membership = NO_MEMBERSHIP;
#pragma unroll
	for (int i = 0; i < BUCKET4_PLACES; i++)
		membership |= bucket->membership[i] & ones_if_zero(bucket->address[i] ^ address);
	return membership;
}

static __always_inline __u32 search_bucket6(__u64 high, __u64 low)
{
	const struct bucket6 *bucket = element_at(&buckets6, bucket_of(IPV6, high, low));
	if (!bucket)
		return NO_MEMBERSHIP;
	__u32 membership = NO_MEMBERSHIP;
#pragma unroll
	for (int i = 0; i < BUCKET6_PLACES; i++) {
		__u64 difference = (bucket->high[i] ^ high) | (bucket->low[i] ^ low);
		membership |= bucket->membership[i] & ones_if_zero(difference | difference >> 32);
	}
	return membership;
}

// Returns an index into `memberships`.
static __always_inline __u32 membership_in(enum family family, __u64 high, __u64 low)
{
	if (!passes_sieve(family, high, low))
		return NO_MEMBERSHIP;
	if (settings.buckets[family]) {
		__u32 single = family == IPV4 ? search_bucket4(low) : search_bucket6(high, low);
		if (single != NO_MEMBERSHIP)
			return single;
	}
	return family == IPV4 ? search_spans4(low) : search_spans6(high, low);
}

static __always_inline __u64 host_order64(const __be32 words[2])
{
	return (__u64)bpf_ntohl(words[0]) << 32 | bpf_ntohl(words[1]);
}

static __always_inline const struct source_mask *amendment_for(const struct packet *packet)
{
	if (!settings.takes_amendments)
		return NULL;
	const __be32 *words = packet->source.words;
	__u32 ending = packet->ip_version == 4 ? bpf_ntohl(words[0]) % ENDINGS
					       : bpf_ntohl(words[3]) % ENDINGS + ENDINGS;
	const __u64 *endings = element_at(&amended_endings, ending / 64);
	if (!endings || !(*endings >> ending % 64 & 1))
		return NULL;
	struct source_prefix key = {
		.prefix_bits = 8 * (sizeof(key) - sizeof(key.prefix_bits)),
		.ip_version = packet->ip_version,
		.address = packet->source,
	};
	return bpf_map_lookup_elem(&amendments, &key);
}

static __always_inline const struct source_mask *sources_of(const struct packet *packet)
{
	const struct source_mask *amended = amendment_for(packet);
	if (amended)
		return amended;
	const __be32 *words = packet->source.words;
	__u32 membership = NO_MEMBERSHIP;
	if (packet->ip_version == 4)
		membership = membership_in(IPV4, 0, bpf_ntohl(words[0]));
	else if (packet->ip_version == 6)
		membership = membership_in(IPV6, host_order64(words), host_order64(words + 2));
	return element_at(&memberships, membership);
}
