// Who spoke first in each datagram flow, so that the answer to a peer that has since lost
// permission is not taken for a question. It is an array by hash, cheap enough for members'
// packets, and outlasts the policy. Of two flows in a slot, the later one wins.
//
// Every function takes a packet as it would arrive: its source is the peer.
#pragma once

#include "tables.h"

// The kernel keeps a map of up to 32 KiB in its huge pages. A larger one costs members a TLB miss.
#define SPEAKER_SLOTS 4000
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL

enum speaker {
	THIS_SIDE,
	ADMITTED_PEER, // by a rule
	ANY_PEER,      // on a port that no rule names
};

struct speaker_slot {
	__u32 spoke_at; // in jiffies
	__u16 fingerprint;
	__u16 first; // enum speaker
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SPEAKER_SLOTS);
	__type(key, __u32);
	__type(value, struct speaker_slot);
} speakers SEC(".maps");

static __always_inline __u64 flow_hash(const struct packet *packet)
{
	const __be32 *peer = packet->source.words, *local = packet->destination.words;
	__u64 hash = (__u64)(peer[0] ^ peer[2]) << 32 | (peer[1] ^ peer[3]);
	hash = hash * GOLDEN_RATIO + (local[0] ^ local[3]) + packet->protocol;
	hash ^= hash >> 32;
	hash += (__u64)packet->source_port << 16 | packet->destination_port;
	return hash * GOLDEN_RATIO;
}

static __always_inline bool is_recent(__u32 jiffies)
{
	return (__u32)bpf_jiffies64() - jiffies <= FLOW_SECONDS * settings.jiffies_per_second;
}

// Notes a packet from `speaker`, and returns who began its flow.
static __always_inline enum speaker first_speaker(const struct packet *packet, enum speaker speaker)
{
	__u64 hash = flow_hash(packet);
	struct speaker_slot *slot = element_at(&speakers, (hash >> 32) * SPEAKER_SLOTS >> 32);
	if (!slot)
		return speaker;
	__u16 fingerprint = hash >> 24;
	__u32 now = bpf_jiffies64();
	if (slot->fingerprint != fingerprint || !is_recent(slot->spoke_at)) {
		slot->fingerprint = fingerprint;
		slot->first = speaker;
	} else if (speaker == ADMITTED_PEER && slot->first == ANY_PEER) {
		slot->first = speaker;
	}
	// Most packets only read, so that processors can share the slot.
	if (slot->spoke_at != now)
		slot->spoke_at = now;
	return slot->first;
}
