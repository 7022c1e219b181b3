// What a host needs to stay on its network. policy.Ruleset.Essentials is the reference.
#pragma once

#include "parse.h"
#include "tables.h"

#define ICMP_UNREACHABLE 3
#define ICMP_TIME_EXCEEDED 11
#define ICMP_PARAMETER_PROBLEM 12
#define ICMPV6_UNREACHABLE 1
#define ICMPV6_PARAMETER_PROBLEM 4
#define ICMPV6_MLD_QUERY 130 // then the rest of MLD, and router and neighbour discovery
#define ICMPV6_REDIRECT 137
#define ICMPV6_MLD2_REPORT 143
#define DHCP_SERVER_PORT 67
#define DHCP_CLIENT_PORT 68
#define DHCPV6_CLIENT_PORT 546

__noinline int is_essential_without_ports(const struct packet *packet)
{
	if (!packet)
		return false;
	__u8 type = packet->icmp_type;
	if (packet->ip_version == 4)
		return (packet->protocol == IPPROTO_IGMP && !settings.names_igmp) ||
		       type == ICMP_UNREACHABLE || type == ICMP_TIME_EXCEEDED ||
		       type == ICMP_PARAMETER_PROBLEM;
	return (type >= ICMPV6_UNREACHABLE && type <= ICMPV6_PARAMETER_PROBLEM) ||
	       (type >= ICMPV6_MLD_QUERY && type <= ICMPV6_REDIRECT) || type == ICMPV6_MLD2_REPORT;
}

static __always_inline bool is_essential(const struct packet *packet)
{
	if (packet->protocol != IPPROTO_UDP)
		return packet->protocol != IPPROTO_TCP && is_essential_without_ports(packet);
	if (packet->ip_version == 6)
		return packet->destination_port == bpf_htons(DHCPV6_CLIENT_PORT) &&
		       !settings.names_dhcpv6;
	return packet->destination_port == bpf_htons(DHCP_CLIENT_PORT) &&
	       packet->source_port == bpf_htons(DHCP_SERVER_PORT) && !settings.names_dhcp;
}
