// The record of the flows that this side opened from a guarded port to a non-member, which is how
// a reply is known. These maps outlast the policy and the program.
//
// Every function takes a packet as it would arrive: its source is the peer.
#pragma once

#include "parse.h"
#include "speakers.h"
#include "tables.h"

#define NS_PER_SECOND 1000000000ULL
#define CLOSING_SECONDS 3600 // a half-closed connection may wait long for its answer

struct flow {
	struct address peer;
	struct address local;
	__be16 peer_port;
	__be16 local_port;
	__u16 ip_version;
	__u16 protocol;
};

struct flow_timer {
	__u64 expires_ns; // by CLOCK_MONOTONIC
	__u64 closing;
};

#define FLOW_MAP(name, size, element)                                                              \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_LRU_HASH);                                               \
		__uint(max_entries, size);                                                         \
		__type(key, struct flow);                                                          \
		__type(value, element);                                                            \
	} name SEC(".maps")

// Established connections have no timer, and a map in which short flows cannot crowd them out.
FLOW_MAP(own_connections, 65536, bool);
// Datagrams, and connections that are opening or closing.
FLOW_MAP(own_flows, 32768, struct flow_timer);
// Datagrams that a peer sent first, if it is audited, has a rate or has lost permission. Answering
// one opens nothing. Only this map grows at an outsider's will.
FLOW_MAP(peer_flows, 16384, struct flow_timer);

// By local port, whether this side has ever opened a flow from it. A flood is mostly aimed at a
// port with none, and this spares it the hash maps.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << 16);
	__type(key, __u32);
	__type(value, bool);
} own_ports SEC(".maps");

// By hash, the jiffy in which this side last sent in a flow without connections, or zero. Flows
// share slots, so none is ever pushed out.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << 16);
	__type(key, __u32);
	__type(value, __u32);
} own_questions SEC(".maps");

static __always_inline __u32 *asked_at_of(const struct packet *packet)
{
	return element_at(&own_questions, flow_hash(packet) >> (64 - 16));
}

static __always_inline struct flow flow_of(const struct packet *packet)
{
	return (struct flow){
		.peer = packet->source,
		.local = packet->destination,
		.peer_port = packet->source_port,
		.local_port = packet->destination_port,
		.ip_version = packet->ip_version,
		.protocol = packet->protocol,
	};
}

static __always_inline bool has_connections(__u8 protocol)
{
	return protocol == IPPROTO_TCP || protocol == IPPROTO_SCTP;
}

// Whether nothing in the packet tells an answer from a question.
static __always_inline bool is_datagram(const struct packet *packet)
{
	return !has_connections(packet->protocol) && !is_icmp(packet);
}

static __always_inline bool has_dialled_from(const struct packet *packet)
{
	const bool *used = element_at(&own_ports, packet->destination_port);
	return used && *used;
}

static __always_inline __u64 seconds_from_now(__u64 seconds)
{
	return bpf_ktime_get_coarse_ns() + seconds * NS_PER_SECOND;
}

static __always_inline struct flow_timer *running_timer(void *map, const struct flow *flow)
{
	struct flow_timer *timer = bpf_map_lookup_elem(map, flow);
	return timer && timer->expires_ns > bpf_ktime_get_coarse_ns() ? timer : NULL;
}

static __always_inline void start_timer(void *map, const struct flow *flow, bool closing)
{
	struct flow_timer timer = {seconds_from_now(closing ? CLOSING_SECONDS : FLOW_SECONDS),
				   closing};
	// An update would take a lock, and from a full map another flow's place.
	struct flow_timer *held = bpf_map_lookup_elem(map, flow);
	if (held)
		*held = timer;
	else
		bpf_map_update_elem(map, flow, &timer, BPF_ANY);
}

static __always_inline void open_flow(const struct flow *flow)
{
	bool *used = element_at(&own_ports, flow->local_port);
	if (used && !*used)
		*used = true;
	start_timer(&own_flows, flow, false);
}

static __always_inline void end_connection(const struct flow *flow, bool closing)
{
	start_timer(&own_flows, flow, closing);
	bpf_map_delete_elem(&own_connections, flow);
}

__noinline int is_reply(const struct packet *packet)
{
	if (!packet)
		return false;
	struct flow flow = flow_of(packet);
	if (has_connections(packet->protocol) && bpf_map_lookup_elem(&own_connections, &flow)) {
		// The reset may be forged, so this side's next segment takes it back.
		if (packet->tcp_flags & TCP_RST)
			end_connection(&flow, false);
		return true;
	}
	if (running_timer(&own_flows, &flow))
		return true;
	// The connection may have been established between the two lookups.
	return has_connections(packet->protocol) && bpf_map_lookup_elem(&own_connections, &flow);
}

// Whether a full map may have pushed the packet's flow out.
__noinline int may_be_forgotten(const struct packet *packet)
{
	if (!packet)
		return false;
	if (has_connections(packet->protocol))
		return true;
	struct flow flow = flow_of(packet);
	const __u32 *asked_at = asked_at_of(packet);
	return asked_at && *asked_at && is_recent(*asked_at - 1) &&
	       !running_timer(&peer_flows, &flow);
}

__noinline int note_peers_datagram(const struct packet *packet)
{
	if (!packet)
		return 0;
	struct flow flow = flow_of(packet);
	start_timer(&peer_flows, &flow, false);
	return 0;
}

// Only an opening makes an entry, so a connection that this side accepted never has one.
static __always_inline void note_sent_segment(const struct flow *flow, const struct packet *packet)
{
	if (packet->opens) {
		open_flow(flow);
		return;
	}
	// With an ACK, it accepts the peer's connection on the ports of one that has ended.
	if (packet->tcp_flags & TCP_SYN) {
		bpf_map_delete_elem(&own_connections, flow);
		bpf_map_delete_elem(&own_flows, flow);
		return;
	}
	bool ends = packet->tcp_flags & (TCP_FIN | TCP_RST);
	if (bpf_map_lookup_elem(&own_connections, flow)) {
		if (ends)
			end_connection(flow, true);
		return;
	}
	const struct flow_timer *timer = running_timer(&own_flows, flow);
	if (!timer)
		return;
	if (ends || timer->closing) {
		start_timer(&own_flows, flow, true);
		return;
	}
	bool yes = true;
	if (bpf_map_update_elem(&own_connections, flow, &yes, BPF_ANY) == 0)
		bpf_map_delete_elem(&own_flows, flow);
}

__noinline int note_sent(const struct packet *packet, int peer_spoke_first)
{
	if (!packet)
		return 0;
	struct flow flow = flow_of(packet);
	if (has_connections(packet->protocol)) {
		note_sent_segment(&flow, packet);
	} else if (running_timer(&peer_flows, &flow) ||
		   (peer_spoke_first && !running_timer(&own_flows, &flow))) {
		start_timer(&peer_flows, &flow, false);
	} else {
		__u32 *asked_at = settings.has_default ? asked_at_of(packet) : NULL;
		if (asked_at)
			*asked_at = bpf_jiffies64() | 1;
		open_flow(&flow);
	}
	return 0;
}
