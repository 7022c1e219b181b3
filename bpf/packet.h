// What the parser learns about a packet, and how it reads one on either hook.
#pragma once

#include <stdbool.h>
#include <linux/bpf.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// Always a constant, so each entry point keeps only its own branches.
enum hook {
	HOOK_TC,
	HOOK_XDP,
};

// In network order. IPv4 uses the first word and leaves the rest zero.
struct address {
	__be32 words[4];
};

struct packet {
	struct address source;
	struct address destination;
	__be16 source_port;
	__be16 destination_port;
	__u32 ifindex;
	__u8 ip_version; // zero if the IP header is out of reach
	__u8 protocol;
	bool fragment;
	bool opens;	  // certainly the first packet of a connection
	bool cannot_open; // a TCP segment that is certainly not
	bool for_upper;	  // may go on to a VLAN or macvlan device
	bool other_mac;	  // not sent to the interface's own MAC address
};

#define ETHERNET_HEADER_SIZE 14
#define MAX_LINK_HEADER_SIZE 128

// Copies bytes from `offset` past the link header, wherever in the packet's memory they are.
static __always_inline bool load(void *ctx, enum hook hook, __u32 offset, void *to, __u32 size)
{
	if (hook == HOOK_XDP)
		return bpf_xdp_load_bytes(ctx, ETHERNET_HEADER_SIZE + offset, to, size) == 0;

	// Only this helper knows where the link header ends on a tunnel or InfiniBand device,
	// but it sees just the linear part, and a sender can leave the headers outside that.
	struct __sk_buff *skb = ctx;
	if (bpf_skb_load_bytes_relative(skb, offset, to, size, BPF_HDR_START_NET) == 0)
		return true;
	__u32 needed = MAX_LINK_HEADER_SIZE + offset + size;
	bpf_skb_pull_data(skb, needed < skb->len ? needed : skb->len);
	return bpf_skb_load_bytes_relative(skb, offset, to, size, BPF_HDR_START_NET) == 0;
}
