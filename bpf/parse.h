// The parser: from the end of the link header to the ports.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "packet.h"

#define MAX_VLAN_TAGS 16384 // as many as fit in a packet
// No fewer than recent kernels deliver. Older ones have no limit, so going past these hides ports.
#define MAX_EXTENSION_HEADERS 12

#define ETHERNET_HEADER_SIZE 14
#define VLAN_ID_MASK 0x0fff
#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_OFFSET_MASK 0x1fff
#define IPV6_OFFSET_MASK 0xfff8
#define TCP_FLAGS_OFFSET 13
#define SCTP_TAG_OFFSET 4
#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10
#define ICMP_ECHO 8
#define ICMP_TIMESTAMP 13
#define ICMPV6_ECHO 128

enum parsed {
	PARSED_NOT_GUARDED, // not IP, or a later fragment
	PARSED_VISIBLE,
	PARSED_HIDDEN, // may carry any port
};

struct cursor {
	void *ctx;
	enum hook hook;
	__u32 offset; // from the end of the link header
	__u32 end;    // of the packet, according to its IP header
	bool cut_short;
};

struct vlan_tag {
	__be16 control;
	__be16 ethertype;
};

// How every IPv6 extension header starts; the offset means something in a fragment header only.
struct extension_header {
	__u8 next;
	__u8 length;
	__be16 fragment_offset;
};

// Copies the bytes that lie `ahead` of the cursor.
static __always_inline bool load(struct cursor *at, __u32 ahead, void *to, __u32 size)
{
	// Only this tc helper knows where the link header ends on a tunnel or InfiniBand device.
	__u32 offset = at->offset + ahead;
	at->cut_short =
		at->hook == HOOK_XDP
			? bpf_xdp_load_bytes(at->ctx, ETHERNET_HEADER_SIZE + offset, to, size)
			: bpf_skb_load_bytes_relative(at->ctx, offset, to, size, BPF_HDR_START_NET);
	return !at->cut_short;
}

static __always_inline bool is_tcp_or_udp(__u8 protocol)
{
	return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP;
}

static __always_inline bool has_ports(__u8 protocol)
{
	return is_tcp_or_udp(protocol) || protocol == IPPROTO_SCTP;
}

static __always_inline bool is_icmp(const struct packet *packet)
{
	return packet->protocol == (packet->ip_version == 4 ? IPPROTO_ICMP : IPPROTO_ICMPV6);
}

static __always_inline bool is_vlan(__be16 ethertype)
{
	return ethertype == bpf_htons(ETH_P_8021Q) || ethertype == bpf_htons(ETH_P_8021AD);
}

static __always_inline bool is_extension_header(__u8 next)
{
	return next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_FRAGMENT ||
	       next == IPPROTO_DSTOPTS;
}

static __always_inline void take_ipv4(const struct iphdr *ip, struct packet *packet)
{
	packet->ip_version = 4;
	packet->source.words[0] = ip->saddr;
	packet->destination.words[0] = ip->daddr;
	packet->protocol = ip->protocol;
}

static __always_inline void take_ipv6(const struct ipv6hdr *ip, struct packet *packet)
{
	packet->ip_version = 6;
	__builtin_memcpy(&packet->source, &ip->saddr, sizeof(ip->saddr));
	__builtin_memcpy(&packet->destination, &ip->daddr, sizeof(ip->daddr));
	packet->protocol = ip->nexthdr;
}

static __always_inline void take_tcp_flags(__u8 flags, struct packet *packet)
{
	packet->opens = (flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;
	packet->tcp_flags = flags;
}

static __always_inline enum parsed parse_ipv4(struct cursor *at, struct packet *packet)
{
	struct iphdr ip = {};
	if (!load(at, 0, &ip, sizeof(ip)))
		return PARSED_HIDDEN;
	if (ip.frag_off & bpf_htons(IPV4_OFFSET_MASK))
		return PARSED_NOT_GUARDED;

	take_ipv4(&ip, packet);
	packet->fragment = ip.frag_off & bpf_htons(IPV4_MORE_FRAGMENTS);
	at->end = at->offset + bpf_ntohs(ip.tot_len);
	at->offset += ip.ihl * 4;
	return PARSED_VISIBLE;
}

static __always_inline enum parsed parse_ipv6(struct cursor *at, struct packet *packet)
{
	struct ipv6hdr ip = {};
	if (!load(at, 0, &ip, sizeof(ip)))
		return PARSED_HIDDEN;

	take_ipv6(&ip, packet);
	at->offset += sizeof(ip);
	at->end = at->offset + bpf_ntohs(ip.payload_len);

	__u8 next = ip.nexthdr;
#pragma unroll
	for (int followed = 0; followed < MAX_EXTENSION_HEADERS; followed++) {
		struct extension_header header = {};
		if (!is_extension_header(next))
			break;
		if (!load(at, 0, &header, sizeof(header)))
			return PARSED_HIDDEN;
		if (packet->fragment && at->offset + sizeof(header) > at->end)
			return PARSED_HIDDEN;
		if (next == IPPROTO_FRAGMENT) {
			if (header.fragment_offset & bpf_htons(IPV6_OFFSET_MASK))
				return packet->fragment ? PARSED_HIDDEN : PARSED_NOT_GUARDED;
			packet->fragment = true;
			header.length = 0;
		}
		at->offset += (header.length + 1) * 8;
		next = header.next;
	}
	packet->protocol = next;
	return is_extension_header(next) ? PARSED_HIDDEN : PARSED_VISIBLE;
}

static __always_inline enum parsed parse_ports(struct cursor *at, struct packet *packet)
{
	__be16 ports[2] = {};
	// Padding past a fragment's end could pose as ports. An unfragmented packet's length is
	// not checked: BIG TCP leaves it zero, and the kernel drops one that is cut short.
	if (packet->fragment && at->offset + sizeof(ports) > at->end)
		return PARSED_HIDDEN;
	if (!load(at, 0, ports, sizeof(ports)))
		return PARSED_HIDDEN;
	packet->source_port = ports[0];
	packet->destination_port = ports[1];

	// Reassembly may replace what a fragment shows after its first eight bytes.
	__u8 flags = 0;
	if (packet->protocol == IPPROTO_TCP && !packet->fragment &&
	    load(at, TCP_FLAGS_OFFSET, &flags, sizeof(flags)))
		take_tcp_flags(flags, packet);
	// Only an INIT has a verification tag of zero.
	__be32 tag = 0;
	if (packet->protocol == IPPROTO_SCTP && load(at, SCTP_TAG_OFFSET, &tag, sizeof(tag)))
		packet->opens = tag == 0;
	return PARSED_VISIBLE;
}

static __always_inline void parse_icmp(struct cursor *at, struct packet *packet)
{
	__u8 type = 0;
	// Padding past a fragment's end could pose as an error.
	if (packet->fragment && at->offset >= at->end)
		return;
	load(at, 0, &type, sizeof(type));
	packet->icmp_type = type;
	packet->is_ping = type == (packet->ip_version == 4 ? ICMP_ECHO : ICMPV6_ECHO);
	packet->opens = packet->is_ping || (packet->ip_version == 4 && type == ICMP_TIMESTAMP);
}

struct tag_walk {
	void *ctx;
	__u32 offset;
	__be16 ethertype;
	__be16 controls; // of every tag, or-ed together
	bool cut_short;
};

// Returns whether the walk is over.
static __always_inline long walk_tag(enum hook hook, __u32 index, struct tag_walk *walk)
{
	struct vlan_tag tag = {};
	struct cursor at = {.ctx = walk->ctx, .hook = hook, .offset = index * sizeof(tag)};
	walk->cut_short = !load(&at, 0, &tag, sizeof(tag));
	walk->offset = at.offset + sizeof(tag);
	walk->ethertype = tag.ethertype;
	walk->controls |= tag.control;
	return walk->cut_short || !is_vlan(tag.ethertype);
}

static long walk_tag_at_tc(__u32 index, struct tag_walk *walk)
{
	return walk_tag(HOOK_TC, index, walk);
}

static long walk_tag_at_xdp(__u32 index, struct tag_walk *walk)
{
	return walk_tag(HOOK_XDP, index, walk);
}

static __always_inline enum parsed parse_headers(struct cursor *at, __be16 ethertype,
						 struct packet *packet)
{
	if (is_vlan(ethertype)) {
		struct tag_walk walk = {.ctx = at->ctx, .ethertype = ethertype};
		bpf_loop(MAX_VLAN_TAGS, at->hook == HOOK_XDP ? walk_tag_at_xdp : walk_tag_at_tc,
			 &walk, 0);
		at->offset = walk.offset;
		at->cut_short = walk.cut_short;
		if (walk.cut_short)
			return PARSED_HIDDEN;
		packet->for_upper |= (walk.controls & bpf_htons(VLAN_ID_MASK)) != 0;
		ethertype = walk.ethertype;
	}

	enum parsed parsed = is_vlan(ethertype) ? PARSED_HIDDEN : PARSED_NOT_GUARDED;
	if (ethertype == bpf_htons(ETH_P_IP))
		parsed = parse_ipv4(at, packet);
	else if (ethertype == bpf_htons(ETH_P_IPV6))
		parsed = parse_ipv6(at, packet);
	if (parsed == PARSED_VISIBLE && is_icmp(packet))
		parse_icmp(at, packet);
	if (parsed != PARSED_VISIBLE || !has_ports(packet->protocol))
		return parsed;
	return parse_ports(at, packet);
}

static __always_inline enum parsed parse(void *ctx, enum hook hook, __be16 ethertype,
					 struct packet *packet)
{
	struct cursor at = {.ctx = ctx, .hook = hook};
	enum parsed parsed = parse_headers(&at, ethertype, packet);
	packet->cut_short = at.cut_short;
	return parsed;
}

// A shortcut for nearly all traffic: TCP or UDP straight after a plain IP header, in linear memory.
// It spares the helper calls of parse, and returns false, changing nothing, for anything else.
static __always_inline bool parse_plain(const void *frame, const void *end, struct packet *packet)
{
	const struct ethhdr *ethernet = frame;
	if (frame + ETHERNET_HEADER_SIZE > end)
		return false;
	// Not skb->protocol: a VLAN device with reorder_hdr off leaves its tag in the header.
	__be16 ethertype = ethernet->h_proto;
	const struct iphdr *ipv4 = frame + ETHERNET_HEADER_SIZE;
	const struct ipv6hdr *ipv6 = frame + ETHERNET_HEADER_SIZE;
	const __be16 *ports;
	if (ethertype == bpf_htons(ETH_P_IP)) {
		ports = (const void *)(ipv4 + 1);
		if ((const void *)ports + TCP_FLAGS_OFFSET + 1 > end ||
		    ipv4->ihl != sizeof(*ipv4) / 4 ||
		    (ipv4->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_OFFSET_MASK)) ||
		    !is_tcp_or_udp(ipv4->protocol))
			return false;
		take_ipv4(ipv4, packet);
	} else if (ethertype == bpf_htons(ETH_P_IPV6)) {
		ports = (const void *)(ipv6 + 1);
		if ((const void *)ports + TCP_FLAGS_OFFSET + 1 > end ||
		    !is_tcp_or_udp(ipv6->nexthdr))
			return false;
		take_ipv6(ipv6, packet);
	} else {
		return false;
	}
	packet->source_port = ports[0];
	packet->destination_port = ports[1];
	if (packet->protocol == IPPROTO_TCP)
		take_tcp_flags(((const __u8 *)ports)[TCP_FLAGS_OFFSET], packet);
	return true;
}
