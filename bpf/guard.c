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
	// TC_ACT_OK would skip the programs behind this one, the CNI's among them.
	return must_drop(skb, HOOK_TC, skb->protocol, &packet) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

SEC("xdp.frags")
int portguard_xdp(struct xdp_md *xdp)
{
	struct ethhdr ethernet = {};
	if (bpf_xdp_load_bytes(xdp, 0, &ethernet, sizeof(ethernet)) != 0)
		return XDP_PASS;
	struct packet packet = {.ifindex = xdp->ingress_ifindex};
	return must_drop(xdp, HOOK_XDP, ethernet.h_proto, &packet) ? XDP_DROP : XDP_PASS;
}
