// The decision, cheapest question first. policy.Ruleset.Judge is its reference.
//
// The __noinline functions here and in the other headers are global: the verifier checks each once,
// not once for every path to it, and in return takes any pointer that they get to be possibly null.
// Every loop is unrolled: Linux 6.1 refuses some of the shapes that clang gives a loop, and
// without CAP_PERFMON a verifier follows mispredicted branches past a loop's end until it gives up.
#pragma once

#include "flows.h"
#include "forged.h"
#include "ipsets.h"
#include "parse.h"
#include "report.h"
#include "tables.h"

#define RULES_PER_GROUP 16 // two short loops unroll to less code than one long one

static __always_inline const struct rule *rule_for(__u8 protocol, __be16 port)
{
	__u32 place = bpf_ntohs(port);
	if (protocol == IPPROTO_TCP)
		place += TCP_PORTS;
	else if (protocol == IPPROTO_UDP)
		place += UDP_PORTS;
	else if (protocol == IPPROTO_SCTP)
		place += SCTP_PORTS;
	else
		place = PORTLESS + protocol;

	const __u64 *eight = element_at(&rule_numbers, place / 8);
	__u8 number = eight ? *eight >> (place % 8 * 8) : 0;
	return number ? element_at(&rules, number - 1) : NULL;
}

static __always_inline const struct interface *interface_of(const struct packet *packet)
{
	const struct interface *interface = element_at(&interfaces, packet->ifindex);
	return interface ? interface : element_at(&interfaces, 0);
}

static __always_inline bool overlap(const struct ip_set_mask *a, const struct ip_set_mask *b)
{
	__u64 common = 0;
#pragma unroll
	for (int i = 0; i < IP_SET_MASK_WORDS; i++)
		common |= a->words[i] & b->words[i];
	return common != 0;
}

// Whether a rule allows one of the IP sets, on the packet's interface.
static __always_inline bool allows(const struct rule *rule, const struct ip_set_mask *sets,
				   const struct packet *packet)
{
	if (!sets)
		return false;
	if (!overlap(&rule->allowed, sets))
		return false;
	if (!settings.uses_via)
		return !packet->forged;

	struct ip_set_mask common;
	__u64 if_genuine = (__u64)packet->forged - 1;
#pragma unroll
	for (int i = 0; i < IP_SET_MASK_WORDS; i++)
		common.words[i] = rule->allowed.words[i] & sets->words[i] &
				  (settings.sets_with_via.words[i] | if_genuine);
	const struct interface *interface = interface_of(packet);
	if (!interface)
		return false;
	return overlap(&common, &interface->counts_here) ||
	       (packet->for_upper && overlap(&common, &interface->counts_here_or_above));
}

static __always_inline bool is_plainly_for_this_node(const struct packet *packet)
{
	const __be32 *to = packet->destination.words;
	__u32 hash = packet->ip_version == 4 ? bpf_ntohl(to[0]) : ~bpf_ntohl(to[3]);
	const struct own_address *own = element_at(&own_addresses, hash % SHORTCUT_SLOTS);
	if (!own || packet->other_mac)
		return false;
	__u32 difference = own->ip_version ^ packet->ip_version;
#pragma unroll
	for (int i = 0; i < 4; i++)
		difference |= own->address.words[i] ^ to[i];
	return difference == 0;
}

__noinline int is_listed_as_local(const struct packet *packet)
{
	if (!packet)
		return false;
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
	if (!packet->other_mac)
		return true;
	// A bridge may pass such a frame on. What it keeps for this node is judged on the bridge.
	const struct interface *interface = interface_of(packet);
	return !interface || !interface->below_bridge;
}

static __always_inline bool is_for_this_node(const struct packet *packet)
{
	return is_plainly_for_this_node(packet) || is_listed_as_local(packet);
}

__noinline int refuses(__u32 rule_index, const struct ip_set_mask *sets,
		       const struct packet *packet)
{
	const struct rule *rule = element_at(&rules, rule_index);
	if (!rule || !packet)
		return false;
	return rule->enforces && !allows(rule, sets, packet);
}

__noinline int group_refuses(__u32 first, const struct ip_set_mask *sets,
			     const struct packet *packet)
{
#pragma unroll
	for (__u32 i = 0; i < RULES_PER_GROUP; i++) {
		if (refuses(first + i, sets, packet))
			return true;
	}
	return false;
}

__noinline int must_drop_hidden(const struct packet *packet)
{
	if (!packet)
		return false;
	// With no IP header in reach, the packet may be for this node.
	if (packet->ip_version && !is_listed_as_local(packet))
		return false;
	const struct ip_set_mask *sets = ip_sets_of(packet);
#pragma unroll
	for (__u32 first = 0; first < MAX_RULES; first += RULES_PER_GROUP) {
		if (group_refuses(first, sets, packet))
			return true;
	}
	return false;
}

// Audited packets are counted by one layer only.
static __always_inline bool audits_on(const struct packet *packet)
{
	const struct interface *interface = interface_of(packet);
	return interface && interface->audits;
}

// Whether the egress program may have missed what the packet answers.
static __always_inline bool leaves_to_fallback(void *ctx, enum hook hook)
{
	if (!settings.has_fallback)
		return false;
	const bool *defers = element_at(&defers_replies, 0);
	if (defers && *defers)
		return true;
	// What comes out of an IPsec tunnel passes tc again, but what goes into it never does.
	struct bpf_xfrm_state state = {};
	return hook == HOOK_TC && settings.has_ipsec &&
	       bpf_skb_get_xfrm_state(ctx, 0, &state, sizeof(state), 0) == 0;
}

static __always_inline bool must_drop_visible(void *ctx, enum hook hook, struct packet *packet)
{
	const struct rule *rule = rule_for(packet->protocol, packet->destination_port);
	if (!rule)
		return false;
	const struct ip_set_mask *sets = ip_sets_of(packet);
	if (sets && overlap(&rule->allowed, sets)) {
		packet->forged = is_forged(ctx, packet);
		if (allows(rule, sets, packet))
			return false;
	}
	if (!is_for_this_node(packet))
		return false;

	bool audit = !rule->enforces;
	// An ICMP error may answer a flow from any port, and path MTU discovery needs it.
	if (!packet->opens && (packet->is_icmp_error || is_reply(packet) ||
			       (!audit && leaves_to_fallback(ctx, hook))))
		return false;
	if (audit && !has_connections(packet->protocol) && packet->protocol != IPPROTO_ICMP)
		note_audited_datagram(packet);
	if (!audit || audits_on(packet))
		report(hook, packet, rule->counter, audit);
	return !audit;
}

static __always_inline bool must_drop(void *ctx, enum hook hook, enum parsed parsed,
				      struct packet *packet)
{
	if (parsed == PARSED_VISIBLE)
		return must_drop_visible(ctx, hook, packet);
	if (parsed == PARSED_NOT_GUARDED)
		return false;
	packet->forged = is_forged(ctx, packet);
	if (!must_drop_hidden(packet))
		return false;
	report(hook, packet, settings.hidden_ports_counter, false);
	return true;
}

// Records an outgoing packet if the reply to it would otherwise be dropped or audited.
static __always_inline void record_if_guarded(const struct packet *sent)
{
	const struct rule *rule = rule_for(sent->protocol, sent->source_port);
	if (!rule)
		return;
	struct packet reply = *sent;
	reply.source = sent->destination;
	reply.destination = sent->source;
	reply.source_port = sent->destination_port;
	reply.destination_port = sent->source_port;
	if (!allows(rule, ip_sets_of(&reply), &reply) && is_for_this_node(&reply))
		note_sent(&reply);
}
