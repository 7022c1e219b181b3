// Whether a private source arrives on a public interface that the route back does not leave by.
#pragma once

#include "tables.h"

#define AF_INET 2
#define AF_INET6 10

// The kernel answers only while the interface forwards, as on any node with pods.
static __always_inline bool route_back_is_elsewhere(void *ctx, const struct packet *packet)
{
	struct bpf_fib_lookup route = {
		.family = packet->ip_version == 4 ? AF_INET : AF_INET6,
		.ifindex = packet->ifindex,
		.tot_len = 1, // or the packet's size could fail the lookup
	};
	__builtin_memcpy(route.ipv6_src, &packet->destination, sizeof(route.ipv6_src));
	__builtin_memcpy(route.ipv6_dst, &packet->source, sizeof(route.ipv6_dst));
	long found = bpf_fib_lookup(ctx, &route, sizeof(route), 0);
	if (found >= BPF_FIB_LKUP_RET_BLACKHOLE && found <= BPF_FIB_LKUP_RET_NOT_FWDED)
		return true;
	if (found != BPF_FIB_LKUP_RET_SUCCESS && found != BPF_FIB_LKUP_RET_NO_NEIGH)
		return false;
	const struct interface *here = element_at(&interfaces, packet->ifindex);
	const struct interface *exit = element_at(&interfaces, route.ifindex);
	return here && exit && here->wire != exit->wire;
}

static __always_inline bool is_forged(void *ctx, const struct packet *packet)
{
	const struct host_facts *host = element_at(&host_facts, 0);
	// A device above has addresses of its own, and the last word.
	if (!host || !host->has_forged_sources || packet->for_upper)
		return false;
	struct forged_prefix key = {
		.prefix_bits = 8 * (sizeof(key) - sizeof(key.prefix_bits)),
		.ifindex = packet->ifindex,
		.ip_version = packet->ip_version,
		.address = packet->source,
	};
	if (!bpf_map_lookup_elem(&forged_sources, &key))
		return false;
	// The map is as old as the last change, so whatever the routes do not confirm is left to
	// the fallback, which asks them itself.
	return !settings.has_fallback || route_back_is_elsewhere(ctx, packet);
}
