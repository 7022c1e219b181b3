// Who spoke first in each datagram flow, so that the answer to a peer that has since lost
// permission is not taken for a question. It is an array by hash, cheap enough for members'
// packets, and outlasts the policy. Of two flows in a slot, the later one wins.
//
// Every function takes a packet as it would arrive: its source is the peer.
#pragma once

#include "tables.h"

#define SPEAKER_BITS 16
#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL

enum speaker {
	THIS_SIDE,
	ADMITTED_PEER, // by a rule
	ANY_PEER,      // on a port that no rule names
};

// The times are in jiffies.
struct speaker_slot {
	__u32 fingerprint;
	__u32 first; // enum speaker
	__u32 spoke_at;
	__u32 asked_at; // in any flow of this slot, so that none is ever forgotten
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << SPEAKER_BITS);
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

static __always_inline struct speaker_slot *speaker_slot_of(__u64 hash)
{
	return element_at(&speakers, hash >> (64 - SPEAKER_BITS));
}

static __always_inline bool is_recent(__u32 jiffies)
{
	return (__u32)bpf_jiffies64() - jiffies <= FLOW_SECONDS * settings.jiffies_per_second;
}

// Notes a packet from `speaker`, and returns who began its flow.
static __always_inline enum speaker first_speaker(const struct packet *packet, enum speaker speaker)
{
	__u64 hash = flow_hash(packet);
	struct speaker_slot *slot = speaker_slot_of(hash);
	if (!slot)
		return speaker;
	__u32 fingerprint = hash >> SPEAKER_BITS, now = bpf_jiffies64();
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

static __always_inline void note_asked(const struct packet *packet)
{
	struct speaker_slot *slot = speaker_slot_of(flow_hash(packet));
	if (slot)
		slot->asked_at = bpf_jiffies64() | 1;
}

static __always_inline bool may_have_asked(const struct packet *packet)
{
	const struct speaker_slot *slot = speaker_slot_of(flow_hash(packet));
	return slot && slot->asked_at && is_recent(slot->asked_at - 1);
}
