// The fast path's entry points. After any change here, run `make generate`.

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "decide.h"

// The conntrack kfuncs are offered only to programs with a GPL-compatible licence.
char licence[] SEC("license") = "Dual MIT/GPL";

__noinline int parse_skb(struct __sk_buff *skb, struct packet *packet)
{
	if (!packet)
		return PARSED_HIDDEN;
	packet->fragment = false; // in case this is the second try
	return parse(skb, HOOK_TC, skb->protocol, packet);
}

static __always_inline enum parsed parse_at_tc(struct __sk_buff *skb, struct packet *packet)
{
	const __u32 *ethernet = element_at(&ethernet_devices, packet->ifindex % SHORTCUT_SLOTS);
	if (ethernet && *ethernet == packet->ifindex &&
	    parse_plain((void *)(long)skb->data, (void *)(long)skb->data_end, packet))
		return PARSED_VISIBLE;
	enum parsed parsed = parse_skb(skb, packet);
	if (!packet->cut_short)
		return parsed;
	// The parser sees only the linear part, and a sender can leave the headers outside it.
	bpf_skb_pull_data(skb, skb->len);
	return parse_skb(skb, packet);
}

SEC("tc")
int portguard_tc(struct __sk_buff *skb)
{
	// The kernel has already moved the outermost tag out of the data.
	bool tagged = skb->vlan_present && (skb->vlan_tci & VLAN_ID_MASK);
	__u32 sent_to = skb->pkt_type;
	struct packet packet = {
		.ifindex = skb->ifindex,
		.for_upper = tagged || sent_to == PACKET_OTHERHOST,
		.other_mac = sent_to != PACKET_HOST,
	};
	enum parsed parsed = parse_at_tc(skb, &packet);
	// TC_ACT_OK would skip the programs behind this one, the CNI's among them.
	return must_drop(skb, HOOK_TC, parsed, &packet) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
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
	return must_drop(xdp, HOOK_XDP, parsed, &packet) ? XDP_DROP : XDP_PASS;
}
