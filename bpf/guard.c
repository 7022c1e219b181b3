// The fast path's entry points. After any change here, run `make generate`.

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "decide.h"

// The route lookup is offered only to programs with a GPL-compatible licence.
char licence[] SEC("license") = "Dual MIT/GPL";

__noinline int parse_skb(struct __sk_buff *skb, __u32 ethertype, struct packet *packet)
{
	if (!packet)
		return PARSED_HIDDEN;
	packet->fragment = false; // in case this is the second try
	return parse(skb, HOOK_TC, ethertype, packet);
}

static __always_inline bool parse_plain_skb(struct __sk_buff *skb, struct packet *packet)
{
	const __u32 *ethernet = element_at(&ethernet_devices, packet->ifindex % SHORTCUT_SLOTS);
	return ethernet && *ethernet == packet->ifindex &&
	       parse_plain((void *)(long)skb->data, (void *)(long)skb->data_end, packet);
}

// The kernel keeps the outermost tag outside the data.
static __always_inline bool is_tagged(const struct __sk_buff *skb)
{
	return skb->vlan_present && (skb->vlan_tci & VLAN_ID_MASK);
}

static __always_inline enum parsed parse_at_tc(struct __sk_buff *skb, struct packet *packet)
{
	if (parse_plain_skb(skb, packet))
		return PARSED_VISIBLE;
	enum parsed parsed = parse_skb(skb, skb->protocol, packet);
	if (!packet->cut_short)
		return parsed;
	// The parser sees only the linear part, and a sender can leave the headers outside it.
	bpf_skb_pull_data(skb, skb->len);
	return parse_skb(skb, skb->protocol, packet);
}

SEC("tc")
int portguard_tc(struct __sk_buff *skb)
{
	__u32 sent_to = skb->pkt_type;
	struct packet packet = {
		.ifindex = skb->ifindex,
		.for_upper = is_tagged(skb) || sent_to == PACKET_OTHERHOST,
		.other_mac = sent_to != PACKET_HOST,
	};
	enum parsed parsed = parse_at_tc(skb, &packet);
	// TC_ACT_OK would skip the programs behind this one, the CNI's among them.
	return must_drop(skb, HOOK_TC, parsed, &packet) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

// On the way out, the network header is the IP header even if there are tags in the data.
static __always_inline __be16 outgoing_ethertype(struct __sk_buff *skb)
{
	__u8 first = 0;
	if (!is_vlan(skb->protocol))
		return skb->protocol;
	bpf_skb_load_bytes_relative(skb, 0, &first, sizeof(first), BPF_HDR_START_NET);
	return bpf_htons(first >> 4 == 6 ? ETH_P_IPV6 : first >> 4 == 4 ? ETH_P_IP : 0);
}

// This runs after source NAT, and changes no packet.
SEC("tc")
int portguard_out(struct __sk_buff *skb)
{
	struct packet packet = {.ifindex = skb->ifindex, .for_upper = is_tagged(skb)};
	if (parse_plain_skb(skb, &packet) ||
	    parse_skb(skb, outgoing_ethertype(skb), &packet) == PARSED_VISIBLE)
		record_if_guarded(&packet);
	return TC_ACT_UNSPEC;
}

__noinline int parse_xdp(struct xdp_md *xdp, __u32 ethertype, struct packet *packet)
{
	return packet ? parse(xdp, HOOK_XDP, ethertype, packet) : PARSED_HIDDEN;
}

SEC("xdp.frags")
int portguard_xdp(struct xdp_md *xdp)
{
	const struct ethhdr *ethernet = (void *)(long)xdp->data;
	const void *end = (void *)(long)xdp->data_end;
	// The kernel cannot take a frame whose Ethernet header is not in its first buffer.
	if ((const void *)(ethernet + 1) > end)
		return XDP_PASS;
	struct packet packet = {.ifindex = xdp->ingress_ifindex};
	enum parsed parsed = PARSED_VISIBLE;
	if (!parse_plain(ethernet, end, &packet))
		parsed = parse_xdp(xdp, ethernet->h_proto, &packet);
	bool drops = must_drop(xdp, HOOK_XDP, parsed, &packet);
	// Or clang spills a number over it, which Linux 6.12 refuses without CAP_PERFMON.
	barrier_var(xdp);
	return drops ? XDP_DROP : XDP_PASS;
}
