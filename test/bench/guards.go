package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"portguard/internal/lab"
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
	peerIngress  = "nft-ingress"
	peerIpset    = "ipset"
	peerXDP      = "xdp-filter"

	blockingLimit = "blocking-limit"
	blockingBoth  = "blocking-default"
)

// guard is a way to close the ports.
type guard struct {
	name, title string
	install     installer
}

type installer func(context.Context, *node, *zone) error

var guards = []guard{
	{limit, "the limit: XDP that drops everything", dropEverything(ebpf.XDP)},
	{tcLimit, "tc that drops everything", dropEverything(ebpf.SchedCLS)},
	{noGuard, "no guard", func(context.Context, *node, *zone) error { return nil }},
	{bothLayers, "portguard, default", portguard(policy.TC, policy.Nftables)},
	{tcAlone, "portguard, tc alone", portguard(policy.TC, policy.NoFallback)},
	{xdpAlone, "portguard, xdp alone", portguard(policy.XDP, policy.NoFallback)},
	{tableAlone, "portguard, nftables alone", portguard(policy.NoFastPath, policy.Nftables)},
	{peerStateful, "nftables, stateful, input", nftPeer(statefulRuleset)},
	{peerIngress, "nftables, stateless, ingress", nftPeer(ingressRuleset)},
	{peerIpset, "iptables with ipset, stateful", iptablesWithIpset},
	{peerXDP, "xdp-filter (ports only)", xdpFilter},
	{blockingLimit, "the limit, on a blocking tap", onBlockingTap(dropEverything(ebpf.XDP))},
	{blockingBoth, "portguard, default, on a blocking tap", onBlockingTap(portguard(policy.TC, policy.Nftables))},
}

// canDo is false where a guard would drop what has to pass, or is there for one comparison only.
func (g guard) canDo(w workload) bool {
	switch g.name {
	case limit, tcLimit:
		return w.dropped
	case peerXDP:
		return w.name != allowed
	case blockingLimit, blockingBoth:
		return w.name == synFlood
	}
	return true
}

// onBlockingTap makes the tap build an skb before it runs XDP, as a driver without XDP support does.
func onBlockingTap(install installer) installer {
	return func(ctx context.Context, n *node, z *zone) error {
		return errors.Join(unix.SetNonblock(int(n.tap.Fd()), false), install(ctx, n, z))
	}
}

func portguard(fast policy.FastPath, fallback policy.Fallback) installer {
	return func(_ context.Context, n *node, z *zone) error {
		rs := *z.ruleset
		rs.FastPath, rs.Fallback = fast, fallback
		return n.enforce(&rs)
	}
}

// dropEverything attaches a program that reads nothing.
func dropEverything(kind ebpf.ProgramType) installer {
	return func(_ context.Context, n *node, _ *zone) error {
		const xdpDrop, tcDrop = 1, 2
		verdict := map[ebpf.ProgramType]int32{ebpf.XDP: xdpDrop, ebpf.SchedCLS: tcDrop}[kind]
		program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: kind, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, verdict), asm.Return()}})
		if err != nil {
			return err
		}
		n.keep(program)
		attached, err := lab.Get(n.Namespace, func() (link.Link, error) {
			if kind == ebpf.XDP {
				return link.AttachXDP(link.XDPOptions{Program: program, Interface: n.tap.Index, Flags: link.XDPDriverMode})
			}
			return link.AttachTCX(link.TCXOptions{Program: program, Interface: n.tap.Index, Attach: ebpf.AttachTCXIngress})
		})
		if err == nil {
			n.keep(attached)
		}
		return err
	}
}

// The peers' rulesets are what an operator would write for the same policy and one IP version.
const (
	peerSet = `set measured { type ADDRESS; flags interval; elements = { MEMBERS } }
`
	peerRules = `
		tcp dport { 10248-10252, 10255, 10257-10259 } IP saddr != @measured counter drop
		udp dport 8472 IP saddr != @measured counter drop
		tcp dport 2379-2381 ip saddr != 10.0.0.6 counter drop
	}
}
`
	statefulRuleset = `table inet peer {
	` + peerSet + `chain input {
		type filter hook input priority filter
		ct state established,related accept
		iif lo accept` + peerRules
	ingressRuleset = `table netdev peer {
	` + peerSet + `chain ingress {
		type filter hook ingress device ` + device + ` priority filter` + peerRules
	iptablesRules = `*filter
-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
-A INPUT -i lo -j ACCEPT
-A INPUT -p tcp -m multiport --dports 10248:10252,10255,10257:10259 -m set ! --match-set measured src -j DROP
-A INPUT -p udp --dport 8472 -m set ! --match-set measured src -j DROP
-A INPUT -p tcp --dport 2379:2381 ! -s %s -j DROP
COMMIT
`
)

// nftFile writes a peer's ruleset beside the policy file, named after its table's family.
func nftFile(ruleset string, z *zone) (path string, err error) {
	text := strings.NewReplacer(
		"ADDRESS", byFamily(z.family, "ipv4_addr", "ipv6_addr"), "IP", byFamily(z.family, "ip", "ip6"), "MEMBERS", string(z.list("", ",\n")),
	).Replace(ruleset)
	path = fmt.Sprintf("%s.%s.nft", z.config, strings.Fields(ruleset)[1])
	return path, os.WriteFile(path, []byte(text), 0o600)
}

func nftPeer(ruleset string) installer {
	return func(ctx context.Context, n *node, z *zone) error {
		path, err := nftFile(ruleset, z)
		if err == nil {
			_, err = n.run(ctx, nil, "nft", "-f", path)
		}
		return err
	}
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

// xdpFilter gives the tool a BPF file system of its own, which lasts until the shell's input is closed.
func xdpFilter(ctx context.Context, n *node, _ *zone) error {
	script := fmt.Sprintf(`exec 2>&1
mount -t bpf bpf /sys/fs/bpf
xdp-filter load --features tcp,udp %s >/dev/null
xdp-filter port --proto tcp %d
xdp-filter port --proto udp %d
echo ready
read -r _ || true`, device, kubeletPort, overlayPort)
	cmd := exec.CommandContext(ctx, "unshare", "--mount", "sh", "-ec", script)
	input, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	output, outputEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	n.keep(output)
	cmd.Stdout = outputEnd
	shell, err := n.Start(cmd)
	_ = outputEnd.Close()
	if err != nil {
		return err
	}
	n.undo = append(n.undo, func() error {
		_ = input.Close()
		return shell.Wait()
	})
	var said []string
	for lines := bufio.NewScanner(output); lines.Scan(); said = append(said, lines.Text()) {
		if lines.Text() == "ready" {
			return nil
		}
	}
	return fmt.Errorf("xdp-filter, from xdp-tools, did not start: %s", strings.Join(said, "; "))
}
