// A packet that hides its ports passes only if its source may reach every enforced rule.
#pragma once

#include "rules.h"

#define RULES_PER_GROUP 16 // two short loops unroll to less code than one long one

__noinline int refuses(__u32 rule_index, const struct ip_set_mask *sets,
		       const struct packet *packet)
{
	const struct rule *rule = element_at(&rules, rule_index);
	if (!rule || !sets || !packet)
		return false;
	return rule->enforces && !rule->is_public && !allows(rule, sets, packet);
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

static __always_inline bool any_rule_refuses(const struct ip_set_mask *sets,
					     const struct packet *packet)
{
#pragma unroll
	for (__u32 first = 0; first < MAX_RULES; first += RULES_PER_GROUP) {
		if (group_refuses(first, sets, packet))
			return true;
	}
	return false;
}
