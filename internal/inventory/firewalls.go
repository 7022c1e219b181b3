package inventory

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// What portguard, container runtimes, CNIs and VPNs add drops only packets that are their own business.
var (
	harmlessTables = []string{"portguard", "kube-proxy", "docker-bridges", "netavark", "calico", "kindnet-network-policies"}
	harmlessChains = []string{"KUBE-", "DOCKER", "CNI-", "NETAVARK", "cali-", "CILIUM_", "FLANNEL-", "WEAVE", "ts-input"}
)

// filterChain is what matters of a chain, in nftables or iptables-legacy.
type filterChain struct {
	drops bool
	jumps []string
}

// OtherFirewalls names the firewalls that filter this host's input, and so may drop what portguard allows.
func OtherFirewalls() (names []string, notes Notes) {
	names, err := nftablesFirewalls()
	notes.missed("other firewalls", err)
	for _, family := range legacyFamilies {
		if err == nil && family.has("filter") {
			chains, err := family.readFilter()
			notes.missed("other firewalls", err)
			names = append(names, firewallAt("INPUT", family.program, func(name string) filterChain { return chains[name] })...)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), notes
}

// firewallAt names the firewall behind an input chain, if anything that it leads to drops.
func firewallAt(input, table string, read func(chain string) filterChain) []string {
	name, drops := fmt.Sprintf("the chain %q of %s", input, table), false
	seen := map[string]bool{}
	for queue := []string{input}; len(queue) > 0; queue = queue[1:] {
		if seen[queue[0]] || hasPrefix(queue[0], harmlessChains) {
			continue
		}
		chain := read(queue[0])
		seen[queue[0]], drops, queue = true, drops || chain.drops, append(queue, chain.jumps...)
		if chain.drops && hasPrefix(queue[0], []string{"ufw-", "ufw6-"}) {
			name = "ufw"
		}
	}
	if !drops {
		return nil
	}
	return []string{name}
}

var tableFamilies = map[nftables.TableFamily]string{nftables.TableFamilyINet: "inet", nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6"}

func nftablesFirewalls() (names []string, problem error) {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.CloseLasting() }()
	chains, err := conn.ListChains()
	if err != nil {
		return nil, err
	}
	for _, input := range chains {
		table, family := input.Table, tableFamilies[input.Table.Family]
		if family == "" || input.Hooknum == nil || *input.Hooknum != *nftables.ChainHookInput || slices.Contains(harmlessTables, table.Name) || isDormant(conn, table) {
			continue
		}
		found := firewallAt(input.Name, fmt.Sprintf("the table %q", family+" "+table.Name), func(name string) filterChain {
			chain, err := readFilterChain(conn, table, name)
			if err != nil {
				problem = fmt.Errorf("read chain %q of table %q: %w", name, table.Name, err)
			}
			chain.drops = chain.drops || name == input.Name && input.Policy != nil && *input.Policy == nftables.ChainPolicyDrop
			return chain
		})
		if len(found) > 0 && table.Name == "firewalld" {
			found[0] = table.Name
		}
		names = append(names, found...)
	}
	return names, problem
}

func isDormant(conn *nftables.Conn, table *nftables.Table) bool {
	table, err := conn.ListTableOfFamily(table.Name, table.Family)
	// The library reads the flags in the host's byte order.
	return err == nil && (table.Flags|bits.ReverseBytes32(table.Flags))&unix.NFT_TABLE_F_DORMANT != 0
}

func readFilterChain(conn *nftables.Conn, table *nftables.Table, name string) (chain filterChain, err error) {
	rules, err := conn.GetRules(table, &nftables.Chain{Name: name})
	follow := func(verdict *expr.Verdict) {
		if chain.drops = chain.drops || verdict.Kind == expr.VerdictDrop; verdict.Chain != "" {
			chain.jumps = append(chain.jumps, verdict.Chain)
		}
	}
	for _, rule := range rules {
		for _, e := range rule.Exprs {
			switch e := e.(type) {
			case *expr.Verdict:
				follow(e)
			case *expr.Reject:
				chain.drops = true
			case *expr.Target:
				chain.drops = chain.drops || e.Name == "REJECT"
			case *expr.Lookup:
				if !e.IsDestRegSet || e.DestRegister != verdictRegister {
					continue
				}
				elements, err := conn.GetSetElements(&nftables.Set{Table: table, Name: e.SetName})
				if err != nil {
					return chain, err
				}
				for _, element := range elements {
					follow(verdictOf(element.Val))
				}
			}
		}
	}
	return chain, err
}
