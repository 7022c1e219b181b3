// Whether a packet answers a flow that was opened from this side.
#pragma once

#include <linux/in.h>

#include "tables.h"

// The kernel's bpf_ct_opts, as of the version that first reports the direction.
struct bpf_ct_opts {
	__s32 netns_id;
	__s32 error;
	__u8 l4proto;
	__u8 dir;
	__u8 reserved[2];
};

#define CONNTRACK_DIRECTION_REPLY 1

struct nf_conn {
};

// The loader takes these calls out where the kernel lacks them.
extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, __u32,
					 struct bpf_ct_opts *, __u32) __ksym;
extern struct nf_conn *bpf_xdp_ct_lookup(struct xdp_md *, struct bpf_sock_tuple *, __u32,
					 struct bpf_ct_opts *, __u32) __ksym;
extern void bpf_ct_release(struct nf_conn *) __ksym;

enum opener {
	OPENER_UNKNOWN,
	OPENER_THIS_SIDE,
	OPENER_OTHER_SIDE,
};

static __always_inline enum opener ask_conntrack(void *ctx, enum hook hook, __u8 protocol,
						 struct bpf_sock_tuple *tuple, __u32 size)
{
	struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = protocol};
	struct nf_conn *flow =
		hook == HOOK_XDP ? bpf_xdp_ct_lookup(ctx, tuple, size, &options, sizeof(options))
				 : bpf_skb_ct_lookup(ctx, tuple, size, &options, sizeof(options));
	if (!flow)
		return OPENER_UNKNOWN;
	bpf_ct_release(flow);
	return options.dir == CONNTRACK_DIRECTION_REPLY ? OPENER_THIS_SIDE : OPENER_OTHER_SIDE;
}

// Returns the state of the socket that would receive the tuple, or zero.
static __always_inline __u32 socket_state(void *ctx, __u8 protocol, struct bpf_sock_tuple *tuple,
					  __u32 size)
{
	// The two lookups return different types, which the verifier lets no one instruction read.
	// The comments, being different, keep the compiler from merging the two reads.
	struct bpf_sock *socket;
	__u32 state;
	if (protocol == IPPROTO_TCP) {
		socket = bpf_skc_lookup_tcp(ctx, tuple, size, BPF_F_CURRENT_NETNS, 0);
		if (!socket)
			return 0;
		state = socket->state;
		asm volatile("# tcp" : "+r"(state));
	} else {
		socket = bpf_sk_lookup_udp(ctx, tuple, size, BPF_F_CURRENT_NETNS, 0);
		if (!socket)
			return 0;
		state = socket->state;
		asm volatile("# udp" : "+r"(state));
	}
	bpf_sk_release(socket);
	return state;
}

// A connected socket was opened from this side unless something listens on its port.
static __always_inline enum opener ask_sockets(void *ctx, __u8 protocol,
					       struct bpf_sock_tuple *tuple, __u32 size)
{
	__u32 state = socket_state(ctx, protocol, tuple, size);
	if (state == 0 || state == BPF_TCP_LISTEN || state == BPF_TCP_CLOSE)
		return OPENER_UNKNOWN;
	if (state == BPF_TCP_SYN_SENT)
		return OPENER_THIS_SIDE;

	// Nothing is connected to port zero, so only a listener can match now.
	if (size == sizeof(tuple->ipv4))
		tuple->ipv4.sport = 0;
	else
		tuple->ipv6.sport = 0;
	return socket_state(ctx, protocol, tuple, size) ? OPENER_OTHER_SIDE : OPENER_THIS_SIDE;
}

static __always_inline enum opener ask_kernel(void *ctx, enum hook hook, __u8 protocol,
					      struct bpf_sock_tuple *tuple, __u32 size)
{
	enum opener opener = OPENER_UNKNOWN;
	if (settings.has_conntrack)
		opener = ask_conntrack(ctx, hook, protocol, tuple, size);
	return opener != OPENER_UNKNOWN ? opener : ask_sockets(ctx, protocol, tuple, size);
}

static __always_inline enum opener opener_of(void *ctx, enum hook hook, const struct packet *packet)
{
	struct bpf_sock_tuple tuple = {};
	if (packet->ip_version == 4) {
		tuple.ipv4.saddr = packet->source.words[0];
		tuple.ipv4.daddr = packet->destination.words[0];
		tuple.ipv4.sport = packet->source_port;
		tuple.ipv4.dport = packet->destination_port;
		return ask_kernel(ctx, hook, packet->protocol, &tuple, sizeof(tuple.ipv4));
	}
	__builtin_memcpy(tuple.ipv6.saddr, &packet->source, sizeof(packet->source));
	__builtin_memcpy(tuple.ipv6.daddr, &packet->destination, sizeof(packet->destination));
	tuple.ipv6.sport = packet->source_port;
	tuple.ipv6.dport = packet->destination_port;
	return ask_kernel(ctx, hook, packet->protocol, &tuple, sizeof(tuple.ipv6));
}

// Where conntrack cannot be asked, `can_defer` leaves the question to the fallback.
static __always_inline bool may_be_reply(void *ctx, enum hook hook, const struct packet *packet,
					 bool can_defer)
{
	if (packet->opens)
		return false;
	// The kernel offers eBPF no lookup for other protocols.
	if (packet->protocol != IPPROTO_TCP && packet->protocol != IPPROTO_UDP)
		return can_defer;
	if (!settings.has_conntrack && can_defer)
		return true;

	enum opener opener = opener_of(ctx, hook, packet);
	if (opener != OPENER_UNKNOWN)
		return opener == OPENER_THIS_SIDE;
	// It may answer a masqueraded pod, which has no socket here.
	return !settings.has_conntrack && packet->cannot_open;
}
