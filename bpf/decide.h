// The decision, cheapest question first. policy.Ruleset.Judge is its reference.
#pragma once

#include "parse.h"
#include "reply.h"
#include "report.h"
#include "sources.h"
#include "tables.h"

#define PORTS_PER_PROTOCOL 65536

static __always_inline const struct rule *rule_for(const struct packet *packet)
{
	__u32 place = bpf_ntohs(packet->destination_port);
	if (packet->protocol == IPPROTO_UDP)
		place += PORTS_PER_PROTOCOL;
	else if (packet->protocol == IPPROTO_SCTP)
		place += 2 * PORTS_PER_PROTOCOL;
	else if (packet->protocol != IPPROTO_TCP)
		place = 3 * PORTS_PER_PROTOCOL + packet->protocol;

	const __u64 *eight = element_at(&rule_numbers, place / 8);
	__u8 number = eight ? *eight >> (place % 8 * 8) : 0;
	return number ? element_at(&rules, number - 1) : NULL;
}

static __always_inline const struct interface *interface_of(const struct packet *packet)
{
	const struct interface *interface = element_at(&interfaces, packet->ifindex);
	return interface ? interface : element_at(&interfaces, 0);
}

// Fills `sources` with those that hold the packet's source and count where it arrived.
static __always_inline void find_sources(const struct packet *packet, struct source_mask *sources)
{
	const struct source_mask *membership = element_at(&memberships, membership_of(packet));
	if (!membership)
		return;
	*sources = *membership;
	const struct interface *interface = settings.uses_via ? interface_of(packet) : NULL;
	if (!interface)
		return;
	const struct source_mask *counts =
		packet->for_upper ? &interface->counts_here_or_above : &interface->counts_here;
	for (int i = 0; i < SOURCE_MASK_WORDS; i++)
		sources->words[i] &= counts->words[i];
}

static __always_inline bool allows(const struct rule *rule, const struct source_mask *sources)
{
	__u64 common = 0;
	for (int i = 0; i < SOURCE_MASK_WORDS; i++)
		common |= rule->allowed.words[i] & sources->words[i];
	return common != 0;
}

static __always_inline bool is_for_this_node(const struct packet *packet)
{
	struct destination key = {
		.prefix_bits = 8 * (sizeof(key) - sizeof(key.prefix_bits)),
		.ip_version = packet->ip_version,
		.address = packet->destination,
		.protocol = packet->protocol,
		.port = packet->destination_port,
	};
	const bool *local = bpf_map_lookup_elem(&destinations, &key);
	if (!local || !*local)
		return false;
	// A bridge also copies such a frame to its other ports. Our copy is judged on the bridge.
	const struct interface *interface = packet->link_flooded ? interface_of(packet) : NULL;
	return !interface || !interface->leaves_floods_to_bridge;
}

// Global, like the others that take a pointer to a struct, so that the verifier checks it once.
__noinline int must_drop_hidden(const struct packet *packet)
{
	// With no IP header in reach, the packet may be for this node.
	if (!packet || !settings.enforces || (packet->ip_version && !is_for_this_node(packet)))
		return false;
	struct source_mask sources = {};
	find_sources(packet, &sources);
#pragma nounroll
	for (__u32 i = 0; i < MAX_RULES && i < settings.rule_count; i++) {
		const struct rule *rule = element_at(&rules, i);
		if (rule && !rule->audit && !allows(rule, &sources))
			return true;
	}
	return false;
}

static __always_inline bool must_drop_visible(void *ctx, enum hook hook, const struct cursor *at,
					      struct packet *packet)
{
	const struct rule *rule = rule_for(packet);
	if (!rule)
		return false;
	bool audit = rule->audit;
	if (audit) {
		const struct interface *interface = interface_of(packet);
		if (!interface || !interface->audits)
			return false;
	}

	struct source_mask sources = {};
	find_sources(packet, &sources);
	if (allows(rule, &sources) || !is_for_this_node(packet))
		return false;

	parse_opening(ctx, hook, at, packet);
	if (may_be_reply(ctx, hook, packet, settings.has_fallback && !audit))
		return false;
	report(hook, packet, rule->id, audit);
	return !audit;
}

static __always_inline bool must_drop(void *ctx, enum hook hook, __be16 ethertype,
				      struct packet *packet)
{
	struct cursor at = {};
	enum parsed parsed = parse(ctx, hook, ethertype, &at, packet);
	if (parsed == PARSED_VISIBLE)
		return must_drop_visible(ctx, hook, &at, packet);
	if (parsed == PARSED_NOT_GUARDED || !must_drop_hidden(packet))
		return false;
	report(hook, packet, settings.hidden_ports_id, false);
	return true;
}
