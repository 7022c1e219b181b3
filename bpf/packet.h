// What the parser learns about a packet.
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
	__u8 tcp_flags; // zero if they are out of reach
	__u8 icmp_type; // zero if it is out of reach
	bool fragment;
	bool opens; // certainly no reply: a bare SYN, an SCTP INIT or an ICMP request
	bool is_ping;
	bool for_upper; // may go on to a VLAN or macvlan device
	bool other_mac; // not sent to the interface's own MAC address
	bool forged;	// only an IP set with `via` can hold its source
	bool cut_short; // the parser needed bytes that it could not read
};
