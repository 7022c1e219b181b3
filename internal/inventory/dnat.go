package inventory

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// published is a run of ports that DNAT takes on one address.
type published struct {
	Ports policy.PortRange
	// Address is 0.0.0.0 or :: for all of the node's addresses of that version.
	Address netip.Addr
	// Routed stands in place of Address for destinations that no interface has.
	Routed netipx.IPRange
	// AnyAddress is set if nothing ties the rule to a destination, so that it also takes what is only routed here.
	AnyAddress bool
	// To is the new destination: "ADDRESS:PORT", "ADDRESS", ":PORT", or empty if it is unknown.
	To string
}

// maxSteps bounds the walk, whose paths can multiply with each chain.
const maxSteps = 5_000_000

// findDNAT follows the nftables NAT chains, those written by iptables-nft too. It tracks what rules ask of the
// protocol, destination address and destination port. Every other condition counts as met and no rule hides a
// later one, so it errs towards finding too much. It returns what it found even along with an error.
func findDNAT(h *host.Snapshot) ([]published, error) {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.CloseLasting() }()
	chains, err := conn.ListChains()
	if err != nil {
		return nil, err
	}
	w := &walker{conn: conn, host: h, local: addrset.Of(h.Local...), seen: map[published]bool{}}
	for _, chain := range chains {
		if chain.Type == nftables.ChainTypeNAT && chain.Hooknum != nil && *chain.Hooknum == *nftables.ChainHookPrerouting {
			w.table, w.rules, w.sets = chain.Table, map[string][]*nftables.Rule{}, map[string][]element{}
			w.chain(chain.Name, anyPacket(chain.Table.Family))
		}
	}
	if w.steps > maxSteps {
		w.problem = errors.New("the NAT rules are too many to follow")
	}
	if w.problem == nil && slices.ContainsFunc(legacyFamilies, func(f legacyFamily) bool { return f.has("nat") }) {
		w.problem = errors.New("iptables-legacy has a nat table, which portguard cannot read; see `iptables-legacy -t nat -S`")
	}
	return w.found, w.problem
}

// walker follows every path through one table at a time. The kernel refuses loops.
type walker struct {
	conn  *nftables.Conn
	host  *host.Snapshot
	local addrset.Set

	table *nftables.Table
	rules map[string][]*nftables.Rule
	sets  map[string][]element

	steps   int
	seen    map[published]bool
	found   []published
	problem error
}

// kube-proxy sends a Service's load balancer and external addresses through one of the externalChains. Only
// a ClusterIP leads straight to one of the serviceChains, and no router outside the cluster knows of that.
var (
	externalChains = []string{"KUBE-EXT-", "KUBE-FW-", "KUBE-XLB-", "external-", "firewall-"}
	serviceChains  = []string{"KUBE-SVC-", "KUBE-SVL-", "service-", "local-"}
)

func hasPrefix(name string, prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func (w *walker) isClusterIP(chain string, p packets) bool {
	ofKubeProxy := w.table.Name == "kube-proxy" || strings.HasPrefix(chain, "KUBE-")
	return ofKubeProxy && !p.external && hasPrefix(chain, serviceChains) && len(w.addresses(p)) == 0
}

func (w *walker) chain(name string, p packets) {
	if p.external = p.external || hasPrefix(name, externalChains); p.none() || w.isClusterIP(name, p) {
		return
	}
	rules, read := w.rules[name]
	if !read {
		var err error
		if rules, err = w.conn.GetRules(w.table, &nftables.Chain{Name: name}); err != nil {
			w.problem = fmt.Errorf("read chain %q of table %q: %w", name, w.table.Name, err)
		}
		w.rules[name] = rules
	}
	for _, rule := range rules {
		w.rule(rule.Exprs, p, registers{})
	}
}

// rule follows the rest of a rule for the packets that have come this far.
func (w *walker) rule(exprs []expr.Any, p packets, regs registers) {
	for i, e := range exprs {
		if w.steps++; w.steps > maxSteps || p.none() {
			return
		}
		switch e := e.(type) {
		case *expr.Cmp:
			p = regs.compare(p, e)
		case *expr.Range:
			if e.Op == expr.CmpOpEq {
				p = regs.narrow(p, e.Register, e.FromData, e.ToData)
			}
		case *expr.Lookup:
			if !e.Invert && (e.IsDestRegSet || regs.tracked(e.SourceRegister)) {
				w.lookup(e, exprs[i+1:], p, regs)
				return
			}
		case *expr.Match:
			p.local = p.local || matchesOnlyLocal(e)
			if ranges, ok := matchedPorts(e); ok {
				for _, ports := range ranges {
					w.rule(exprs[i+1:], p.toPorts(ports[0], ports[1]), regs)
				}
				return
			}
		case *expr.Verdict:
			if e.Chain != "" {
				w.chain(e.Chain, p)
			}
		case *expr.NAT:
			if e.Type == expr.NATTypeDestNAT {
				w.publish(p.ofFamily(byte(e.Family)), destination(regs.address(e.RegAddrMin, byte(e.Family)), regs.port(e.RegProtoMin)))
			}
		case *expr.Redir:
			w.publish(p, destination(netip.Addr{}, regs.port(e.RegisterProtoMin)))
		case *expr.Target:
			if to, ok := targetDestination(e); ok {
				w.publish(p, to)
			}
		default:
			regs.load(e, p)
		}
	}
}

// lookup takes one path for each element of a set or map.
func (w *walker) lookup(e *expr.Lookup, rest []expr.Any, p packets, regs registers) {
	elements, read := w.sets[e.SetName]
	if !read {
		raw, err := w.conn.GetSetElements(&nftables.Set{Table: w.table, Name: e.SetName})
		if err != nil {
			w.problem = fmt.Errorf("read set %q of table %q: %w", e.SetName, w.table.Name, err)
		}
		elements = elementsOf(raw, w.isInterval(e.SetName, raw))
		w.sets[e.SetName] = elements
	}
	for _, element := range elements {
		w.steps++
		matching, after := regs.narrow(p, e.SourceRegister, element.first, element.last), regs
		switch {
		case !e.IsDestRegSet:
			w.rule(rest, matching, after)
		case e.DestRegister == verdictRegister:
			w.rule([]expr.Any{verdictOf(element.value)}, matching, after)
		default:
			after.store(e.DestRegister, element.value)
			w.rule(rest, matching, after)
		}
	}
}

// isInterval asks the elements first, since the library cannot describe a set of every type.
func (w *walker) isInterval(name string, elements []nftables.SetElement) bool {
	if slices.ContainsFunc(elements, func(e nftables.SetElement) bool { return e.IntervalEnd }) {
		return true
	}
	set, err := w.conn.GetSetByName(w.table, name)
	return err == nil && set.Interval && !set.Concatenation
}

// addresses returns the node's addresses to which the packets may go.
func (w *walker) addresses(p packets) []netip.Addr {
	switch {
	case !p.firstAddr.IsValid():
		return p.wildcards()
	case p.firstAddr == p.lastAddr && w.local.Contains(p.firstAddr):
		return []netip.Addr{p.firstAddr}
	case p.firstAddr == p.lastAddr:
		return nil
	}
	var own []netip.Addr
	for _, link := range w.host.Interfaces {
		for _, prefix := range link.Addresses {
			if addr := prefix.Addr(); p.firstAddr.Compare(addr) <= 0 && addr.Compare(p.lastAddr) <= 0 {
				own = append(own, addr)
			}
		}
	}
	return own
}

func (w *walker) publish(p packets, to string) {
	protocols := []policy.Protocol{p.protocol}
	if p.protocol == 0 {
		protocols = []policy.Protocol{policy.TCP, policy.UDP}
	}
	for _, protocol := range protocols {
		if p.none() || !protocol.HasPorts() {
			continue
		}
		ports := policy.PortRange{Protocol: protocol, First: p.firstPort, Last: p.lastPort}
		for _, addr := range w.addresses(p) {
			w.add(published{Ports: ports, Address: addr, AnyAddress: addr.IsUnspecified() && !p.local, To: to})
		}
		if routed := netipx.IPRangeFrom(p.firstAddr, p.lastAddr); !p.local && p.firstAddr.IsGlobalUnicast() && !setOf(routed).Without(w.local).IsEmpty() {
			w.add(published{Ports: ports, Routed: routed, To: to})
		}
	}
}

func (w *walker) add(found published) {
	if !w.seen[found] {
		w.seen[found] = true
		w.found = append(w.found, found)
	}
}

func setOf(addresses netipx.IPRange) addrset.Set { return addrset.Of(addresses.Prefixes()...) }

func destination(addr netip.Addr, port uint16) string {
	switch {
	case addr.IsValid() && port != 0:
		return netip.AddrPortFrom(addr, port).String()
	case addr.IsValid():
		return addr.String()
	case port != 0:
		return fmt.Sprintf(":%d", port)
	}
	return ""
}
