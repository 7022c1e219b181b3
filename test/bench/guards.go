package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/cilium/ebpf"

	"portguard/internal/policy"
)

// The guards' names, for flags and figures.
const (
	limit        = "limit"
	tcLimit      = "tc-limit"
	noGuard      = "none"
	bothLayers   = "default"
	tcAlone      = "tc"
	xdpAlone     = "xdp"
	tableAlone   = "nftables"
	peerStateful = "nft-stateful"
	peerIpset    = "ipset"

	trackedNoGuard = "none-conntrack"
	trackedBoth    = "default-conntrack"
	defaultDrop    = "default-drop"
	blockList      = "block"
	oneRead        = "one-read"
)

// guard is a way to close the ports.
type guard struct {
	name, title string
	install     installer
}

type installer func(context.Context, *node, *zone) error

var guards = []guard{
	{limit, "XDP that drops everything", dropEverything(ebpf.XDP)},
	{tcLimit, "tc that drops everything", dropEverything(ebpf.SchedCLS)},
	{noGuard, "no guard", nothing},
	{bothLayers, "portguard, default", portguard(policy.TC, policy.Nftables)},
	{tcAlone, "portguard, tc alone", portguard(policy.TC, policy.NoFallback)},
	{xdpAlone, "portguard, xdp alone", portguard(policy.XDP, policy.NoFallback)},
	{tableAlone, "portguard, nftables alone", portguard(policy.NoFastPath, policy.Nftables)},
	{peerStateful, "stateful nftables", statefulNftables},
	{peerIpset, "iptables with ipset", iptablesWithIpset},
	{trackedNoGuard, "no guard, on a host with conntrack", withConntrack(nothing)},
	{trackedBoth, "portguard, default, on a host with conntrack", withConntrack(portguard(policy.TC, policy.Nftables))},
	{defaultDrop, "portguard, with `default: drop`", withPolicy(defaultDropText)},
}

// blockingGuards turn the zone's members away, so they take no part in the other guards' workloads.
var blockingGuards = []guard{
	{oneRead, "tc that reads one word of a table as large as the list, and drops everything", dropAfterOneRead},
	{blockList, "portguard, with the zone in `block`", withPolicy(blockText)},
}

func allGuards() []guard { return slices.Concat(guards, blockingGuards) }

func guardNamed(name string) guard {
	all := allGuards()
	return all[slices.IndexFunc(all, func(g guard) bool { return g.name == name })]
}

func (g guard) dropsEverything() bool { return g.name == limit || g.name == tcLimit }

func (g guard) dropsNothing() bool { return g.name == noGuard || g.name == trackedNoGuard }

func nothing(context.Context, *node, *zone) error { return nil }

// withConntrack switches tracking on, as Docker or kube-proxy does, with a rule that no packet meets.
func withConntrack(install installer) installer {
	return func(ctx context.Context, n *node, z *zone) error {
		_, err := n.run(ctx, nil, "nft", "table inet tracking { chain unused { ct state new; }; }")
		return errors.Join(err, install(ctx, n, z))
	}
}

func portguard(fast policy.FastPath, fallback policy.Fallback) installer {
	return func(_ context.Context, n *node, z *zone) error {
		rs := *z.ruleset
		rs.FastPath, rs.Fallback = fast, fallback
		return n.enforce(&rs)
	}
}

func withPolicy(text string) installer {
	return func(_ context.Context, n *node, z *zone) error {
		rs, err := z.compile(text)
		if err != nil {
			return err
		}
		return n.enforce(rs)
	}
}

// The peers' rulesets are what an operator would write for the same policy and one IP version.
const (
	statefulRuleset = `table inet peer {
	set measured { type ADDRESS; flags interval; elements = { MEMBERS } }
	chain input {
		type filter hook input priority filter
		ct state established,related accept
		iif lo accept
		tcp dport { 10248-10252, 10255, 10257-10259 } IP saddr != @measured counter drop
		udp dport 8472 IP saddr != @measured counter drop
		tcp dport 2379-2381 ip saddr != 10.0.0.6 counter drop
	}
}
`
	iptablesRules = `*filter
-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
-A INPUT -i lo -j ACCEPT
-A INPUT -p tcp -m multiport --dports 10248:10252,10255,10257:10259 -m set ! --match-set measured src -j DROP
-A INPUT -p udp --dport 8472 -m set ! --match-set measured src -j DROP
-A INPUT -p tcp --dport 2379:2381 ! -s %s -j DROP
COMMIT
`
)

// nftFile writes the stateful ruleset beside the policy file.
func nftFile(z *zone) (path string, err error) {
	text := strings.NewReplacer(
		"ADDRESS", byFamily(z.family, "ipv4_addr", "ipv6_addr"), "IP", byFamily(z.family, "ip", "ip6"), "MEMBERS", string(z.list("", ",\n")),
	).Replace(statefulRuleset)
	path = z.config + ".nft"
	return path, os.WriteFile(path, []byte(text), 0o600)
}

func statefulNftables(ctx context.Context, n *node, z *zone) error {
	path, err := nftFile(z)
	if err == nil {
		_, err = n.run(ctx, nil, "nft", "-f", path)
	}
	return err
}

func iptablesWithIpset(ctx context.Context, n *node, z *zone) error {
	create := fmt.Appendf(nil, "create measured hash:net family %s hashsize %d maxelem %[2]d\n", byFamily(z.family, "inet", "inet6"), max(z.size, 1024))
	if _, err := n.run(ctx, append(create, z.list("add measured ", "\n")...), "ipset", "restore"); err != nil {
		return err
	}
	rules := fmt.Appendf(nil, iptablesRules, byFamily(z.family, "10.0.0.6", "fd00::6"))
	_, err := n.run(ctx, rules, byFamily(z.family, "iptables-restore", "ip6tables-restore"))
	return err
}
