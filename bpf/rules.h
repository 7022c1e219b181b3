// From a packet to its rule, and whom a rule allows.
#pragma once

#include "forged.h"
#include "parse.h"
#include "tables.h"

#define NO_SCOPE_HOLDS (-1)
#define SCOPE_UNKNOWN (-2)

// Returns an index into rule_numbers and scoped_rules.
static __always_inline __u32 place_of(__u8 protocol, __be16 port)
{
	if (protocol == IPPROTO_TCP)
		return TCP_PORTS + bpf_ntohs(port);
	if (protocol == IPPROTO_UDP)
		return UDP_PORTS + bpf_ntohs(port);
	if (protocol == IPPROTO_SCTP)
		return SCTP_PORTS + bpf_ntohs(port);
	return PORTLESS + protocol;
}

// Of the rule without a scope. Returns zero if there is none.
static __always_inline __u8 rule_number_at(__u32 place)
{
	const __u64 *eight = element_at(&rule_numbers, place / 8);
	return eight ? *eight >> (place % 8 * 8) : 0;
}

static __always_inline const struct rule *numbered_rule(__u8 number)
{
	return element_at(&rules, (__u32)number - 1); // Zero wraps round, and finds nothing.
}

static __always_inline __u32 scoped_rules_at(__u32 place)
{
	const __u64 *two = settings.uses_scopes ? element_at(&scoped_rules, place / 2) : NULL;
	return two ? *two >> (place % 2 * 32) : 0;
}

// Returns the index of the first candidate whose `to` and `via` hold the packet.
__noinline int first_in_scope(__u32 candidates, const struct packet *packet)
{
	const struct interface *interface = packet ? interface_of(packet) : NULL;
	if (!interface)
		return SCOPE_UNKNOWN;
	struct prefix to = prefix_of(&packet->destination, packet->ip_version);
	const __u32 *by_to = bpf_map_lookup_elem(&rules_by_to, &to);
	candidates &= settings.rules_without_to | (by_to ? *by_to : 0);

	__u32 if_for_upper = -(__u32)packet->for_upper;
	candidates &=
		interface->here.maybe.rules | (interface->here_or_above.maybe.rules & if_for_upper);
	if (!candidates)
		return NO_SCOPE_HOLDS;
	__u32 first = candidates & -candidates;
	if (!(first & interface->here.surely.rules &
	      (interface->here_or_above.surely.rules | ~if_for_upper)))
		return SCOPE_UNKNOWN;
	return __builtin_popcount(first - 1);
}

// Returns NULL if no rule names the packet, or if a device above or the fallback knows better.
static __always_inline const struct rule *rule_for(const struct packet *packet)
{
	__u32 place = place_of(packet->protocol, packet->destination_port);
	if (packet->is_ping)
		place = packet->ip_version == 4 ? PING4 : PING6;
	__u32 candidates = scoped_rules_at(place);
	int index = candidates ? first_in_scope(candidates, packet) : NO_SCOPE_HOLDS;
	if (index == NO_SCOPE_HOLDS)
		return numbered_rule(rule_number_at(place));
	return index == SCOPE_UNKNOWN ? NULL : element_at(&rules, index);
}

static __always_inline bool overlap(volatile const struct ip_set_mask *a,
				    const struct ip_set_mask *b)
{
	__u64 common = 0;
#pragma unroll
	for (int i = 0; i < IP_SET_MASK_WORDS; i++)
		common |= a->words[i] & b->words[i];
	return common != 0;
}

__noinline int allows_here(const struct rule *rule, const struct ip_set_mask *sets,
			   const struct packet *packet)
{
	if (!rule)
		return false;
	const struct interface *interface = packet ? interface_of(packet) : NULL;
	if (!interface || !sets)
		return false;
	__u64 common = 0, if_genuine = (__u64)packet->forged - 1;
	__u64 if_for_upper = -(__u64)packet->for_upper;
#pragma unroll
	for (int i = 0; i < IP_SET_MASK_WORDS; i++) {
		common |= rule->allowed.words[i] & sets->words[i] &
			  (settings.sets_with_via.words[i] | if_genuine) &
			  (interface->here.maybe.sets.words[i] |
			   (interface->here_or_above.maybe.sets.words[i] & if_for_upper));
		barrier_var(common); // or clang loads every word first, and spills them
	}
	return common != 0;
}

// Whether a rule allows one of the IP sets, on the packet's interface.
static __always_inline bool allows(const struct rule *rule, const struct ip_set_mask *sets,
				   const struct packet *packet)
{
	if (!overlap(&rule->allowed, sets))
		return false;
	return settings.uses_via ? allows_here(rule, sets, packet) : !packet->forged;
}

// Like allows, but first finds out whether a member is forged.
static __always_inline bool admits(void *ctx, const struct rule *rule,
				   const struct ip_set_mask *sets, struct packet *packet)
{
	if (!overlap(&rule->allowed, sets))
		return false;
	packet->forged = is_forged(ctx, packet);
	return allows(rule, sets, packet);
}
