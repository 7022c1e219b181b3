// The decision, cheapest question first. policy.Ruleset.Judge is its reference.
//
// The __noinline functions here and in the other headers are global: the verifier checks each once,
// not once for every path to it, and in return takes any pointer that they get to be possibly null.
// Every loop is unrolled: Linux 6.1 refuses some of the shapes that clang gives a loop, and
// without CAP_PERFMON a verifier follows mispredicted branches past a loop's end until it gives up.
#pragma once

#include "bans.h"
#include "essentials.h"
#include "flows.h"
#include "hidden.h"
#include "ipsets.h"
#include "local.h"
#include "rates.h"
#include "report.h"
#include "rules.h"

static __always_inline bool fallback_follows(const struct packet *packet)
{
	const struct interface *interface = interface_of(packet);
	return interface && interface->fallback_follows;
}

// Whether the packet may be a reply that the record of flows lacks.
static __always_inline bool may_be_unrecorded(void *ctx, enum hook hook, const struct rule *rule,
					      const struct packet *packet)
{
	const struct host_facts *host = element_at(&host_facts, 0);
	if (host && host->defers_replies)
		return true;
	// Under `default` the record has to hold all that a busy node opens, and may overflow.
	if (settings.has_default && has_dialled_from(packet) && may_be_forgotten(packet) &&
	    (rule->is_default || fallback_follows(packet)))
		return true;
	// What comes out of an IPsec tunnel passes tc again, but what goes into it never does.
	struct bpf_xfrm_state state = {};
	return hook == HOOK_TC && settings.has_ipsec &&
	       bpf_skb_get_xfrm_state(ctx, 0, &state, sizeof(state), 0) == 0;
}

// Only the fallback can answer a packet, or ask conntrack whether a helper expects it.
static __always_inline bool needs_fallback(const struct rule *rule, const struct packet *packet)
{
	const struct host_facts *host = element_at(&host_facts, 0);
	bool may_be_expected = host && host->has_conntrack_helpers &&
			       (rule->has_ranges || has_dialled_from(packet));
	return (may_be_expected || (settings.uses_reject && rule->rejects)) &&
	       fallback_follows(packet);
}

// Counts a packet that the rule refuses, and returns whether to drop it.
static __always_inline bool refuse(enum hook hook, const struct rule *rule,
				   const struct packet *packet)
{
	if (rule->enforces) {
		report(hook, packet, rule->counter, false);
		return true;
	}
	// Audited packets are counted by one layer only.
	const struct interface *interface = interface_of(packet);
	if (interface && interface->audits)
		report(hook, packet, rule->counter, true);
	return false;
}

// Whether no rule applies to the packet after all.
static __always_inline bool is_exempt(void *ctx, enum hook hook, const struct rule *rule,
				      const struct packet *packet)
{
	if (!is_for_this_node(packet) || is_essential(packet))
		return true;
	if (packet->opens)
		return false;
	return (has_dialled_from(packet) && is_reply(packet)) ||
	       (settings.has_fallback && rule->enforces &&
		may_be_unrecorded(ctx, hook, rule, packet));
}

static __always_inline bool must_drop_visible(void *ctx, enum hook hook, struct packet *packet)
{
	const struct rule *rule = rule_for(packet);
	bool named = rule;
	if (!named && !may_bar())
		return false;
	// Without CAP_PERFMON a verifier takes a second test for NULL both ways. So the first rule
	// stands in for none, unread.
	if (!named && !(rule = element_at(&rules, 0)))
		return false;
	bool banned = has_bans() && is_banned(packet);
	bool source_matters = banned || settings.has_block || (named && !rule->is_public);
	const struct ip_set_mask *sets =
		element_at(&memberships, source_matters ? membership_of(packet) : NO_MEMBERSHIP);
	if (!sets)
		return false;

	const struct rule *barring = barring_rule(banned, sets, packet);
	bool admitted = false;
	if (barring && !admits(ctx, barring, sets, packet)) {
		rule = barring;
	} else if (!named || rule->is_public || admits(ctx, rule, sets, packet)) {
		if (is_datagram(packet))
			first_speaker(packet, named ? ADMITTED_PEER : ANY_PEER);
		if (!named || !is_charged(rule, packet))
			return false;
		admitted = true;
	}

	if (is_exempt(ctx, hook, rule, packet))
		return false;
	if ((admitted || !rule->enforces) && is_datagram(packet))
		note_peers_datagram(packet);
	if (admitted ? is_within_rate(rule, packet)
		     : settings.has_fallback && rule->enforces && needs_fallback(rule, packet))
		return false;
	return refuse(hook, rule, packet);
}

// Returns the index of the rule that refuses the packet, or zero.
__noinline int judge_hidden(const struct packet *packet)
{
	// With no IP header in reach, the packet may be for this node.
	if (!packet || (packet->ip_version && !is_listed_as_local(packet)))
		return 0;
	const struct ip_set_mask *sets = ip_sets_of(packet);
	if (!sets)
		return 0;
	bool banned = has_bans() && is_banned(packet);
	const struct rule *barring = barring_rule(banned, sets, packet);
	if (barring && !allows(barring, sets, packet))
		return banned ? BANNED_RULE : BLOCKED_RULE;
	return any_rule_refuses(sets, packet) ? HIDDEN_PORTS_RULE : 0;
}

static __always_inline bool must_drop(void *ctx, enum hook hook, enum parsed parsed,
				      struct packet *packet)
{
	if (parsed == PARSED_VISIBLE)
		return must_drop_visible(ctx, hook, packet);
	if (parsed == PARSED_NOT_GUARDED)
		return false;
	packet->forged = is_forged(ctx, packet);
	int index = judge_hidden(packet);
	const struct rule *rule = index ? element_at(&rules, index) : NULL;
	return rule && refuse(hook, rule, packet);
}

// Records an outgoing packet if the reply to it could otherwise be dropped, audited or charged.
static __always_inline void record_if_guarded(const struct packet *sent)
{
	__u32 place = place_of(sent->protocol, sent->source_port);
	// Nobody knows where the reply will come in, so any scope may hold it.
	bool scoped = scoped_rules_at(place);
	__u8 number = rule_number_at(place);
	if (!number && !scoped && !may_bar())
		return;
	struct packet reply = *sent;
	reply.source = sent->destination;
	reply.destination = sent->source;
	reply.source_port = sent->destination_port;
	reply.destination_port = sent->source_port;
	enum speaker first = THIS_SIDE;
	if (is_datagram(&reply))
		first = first_speaker(&reply, THIS_SIDE);
	else if (!reply.opens && (is_icmp(&reply) || !has_dialled_from(&reply)))
		return;

	bool banned = has_bans() && is_banned(&reply);
	const struct ip_set_mask *sets = ip_sets_of(&reply);
	if (!sets)
		return;
	const struct rule *barring = barring_rule(banned, sets, &reply);
	bool barred = barring && !allows(barring, sets, &reply);
	const struct rule *rule = numbered_rule(number);
	bool judged = scoped || (rule && ((rule->interval_ns && reply.protocol != IPPROTO_TCP) ||
					  !(rule->is_public || allows(rule, sets, &reply))));
	if ((barred || judged) && is_for_this_node(&reply))
		note_sent(&reply, first == ADMITTED_PEER || (barred && first == ANY_PEER));
}
