// Whether a packet is addressed to this node.
#pragma once

#include "tables.h"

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
