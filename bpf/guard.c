// The fast path's entry points. After any change here, run `make generate`.

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "decide.h"

// The conntrack kfuncs are offered only to programs with a GPL-compatible licence.
char licence[] SEC("license") = "Dual MIT/GPL";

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
	struct cursor at = {};
	__be16 ethertype = skb->protocol;
	const __u32 *ethernet = element_at(&ethernet_devices, packet.ifindex % SHORTCUT_SLOTS);
	bool is_parsed = ethernet && *ethernet == packet.ifindex &&
			 parse_plain((void *)(long)skb->data, (void *)(long)skb->data_end,
				     ethertype, &at, &packet);
	// TC_ACT_OK would skip the programs behind this one, the CNI's among them.
	return must_drop(skb, HOOK_TC, ethertype, &at, is_parsed, &packet) ? TC_ACT_SHOT
									   : TC_ACT_UNSPEC;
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
	struct cursor at = {};
	__be16 ethertype = ethernet->h_proto;
	bool is_parsed = parse_plain(ethernet, end, ethertype, &at, &packet);
	return must_drop(xdp, HOOK_XDP, ethertype, &at, is_parsed, &packet) ? XDP_DROP : XDP_PASS;
}
