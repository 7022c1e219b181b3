// Package scan says who can reach each port that the node answers on.
package scan

import (
	"cmp"
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/plan"
	"portguard/internal/policy"
)

// Reach is who can reach a port, as far as portguard decides it.
type Reach string

// The reaches.
const (
	Anyone    Reach = "anyone"
	Zones     Reach = "zones"
	Localhost Reach = "localhost"
	// Unknown is for a port beyond loopback when the policy in force cannot be read.
	Unknown Reach = "unknown"
)

// Port is a listener and who can reach it.
type Port struct {
	// Port is spelled as in a policy: "10250/tcp", or a range that DNAT publishes.
	Port       string           `json:"port"`
	Origin     inventory.Origin `json:"origin"`
	Addresses  []netip.Addr     `json:"addresses"`
	Process    host.Process     `json:"process,omitzero"`
	ForwardsTo []string         `json:"forwardsTo"`
	// Service is what usually uses the port number, and Private whether that is meant for insiders only.
	Service string `json:"service"`
	Private bool   `json:"private"`

	Reach Reach `json:"reach"`
	// Rule is the rule that names the port, if any, and Allow its allow list.
	Rule  string   `json:"rule"`
	Allow []string `json:"allow"`
	// AuditOnly is set if the port is open to anyone because its rule does not enforce.
	AuditOnly bool `json:"auditOnly"`
	// Exposed is set for a private port that anyone can reach.
	Exposed bool `json:"exposed"`
}

// Judge says who can reach each listener under rs; a Ruleset without rules guards nothing, and nil means unknown.
// Exposed ports come first, then those that anyone can reach, then guarded ones, then local ones.
func Judge(listeners []inventory.Listener, rs *policy.Ruleset) []Port {
	ports := []Port{}
	for _, l := range listeners {
		for _, part := range plan.SplitByRule(l.Ports, rs) {
			service := ServiceOn(part)
			port := Port{
				Port: part.String(), Origin: l.Origin, Addresses: l.Addresses, Process: l.Process,
				ForwardsTo: append([]string{}, l.ForwardsTo...), Service: service.Name, Private: service.Private, Allow: []string{},
			}
			port.judge(l, part, rs)
			port.Exposed = port.Private && port.Reach == Anyone
			ports = append(ports, port)
		}
	}
	slices.SortStableFunc(ports, func(a, b Port) int { return cmp.Compare(a.rank(), b.rank()) })
	return ports
}

// CountExposed counts a port once, even if both DNAT and a proxy answer on it.
func CountExposed(ports []Port) int {
	exposed := map[string]bool{}
	for _, port := range ports {
		if port.Exposed {
			exposed[port.Port] = true
		}
	}
	return len(exposed)
}

func (p *Port) rank() int {
	if p.Exposed || p.Private && p.Reach == Unknown {
		return -1
	}
	return slices.Index([]Reach{Anyone, Unknown, Zones, Localhost}, p.Reach)
}

func (p *Port) judge(l inventory.Listener, ports policy.PortRange, rs *policy.Ruleset) {
	var rule *policy.Rule
	if rs != nil && rs.Mode != policy.Disabled {
		rule = rs.RuleFor(ports.Protocol, ports.First)
	}
	if rule != nil {
		p.Rule, p.Allow = rule.Name, append(p.Allow, rule.Allow...)
	}
	switch {
	case l.LocalOnly:
		p.Reach = Localhost
	case rs == nil:
		p.Reach = Unknown
	case rule == nil || rule.Public:
		p.Reach = Anyone
	default:
		p.Reach = reachUnder(rs, rule, l.Addresses)
		if p.Reach != Anyone && !rule.Enforces() {
			p.Reach, p.AuditOnly = Anyone, true
		}
	}
}

// internet holds, for each IP version, all that an outsider's address can be.
var internet = [2]addrset.Set{
	addrset.IPv4: addrset.Of(netip.MustParsePrefix("0.0.0.0/0")).Without(addrset.PrivateRanges).Without(addrset.Of(
		netip.MustParsePrefix("0.0.0.0/8"), netip.MustParsePrefix("127.0.0.0/8"),
		netip.MustParsePrefix("169.254.0.0/16"), netip.MustParsePrefix("224.0.0.0/3"))),
	addrset.IPv6: addrset.Of(netip.MustParsePrefix("2000::/3")),
}

// reachUnder goes by the zones' members, not their names: a zone can be empty, or hold the whole Internet.
func reachUnder(rs *policy.Ruleset, rule *policy.Rule, addresses []netip.Addr) Reach {
	reach := Localhost
	for _, addr := range addresses {
		if addr.IsLoopback() {
			continue
		}
		_, family := addrset.Number(addr)
		shutOut := internet[family]
		for _, i := range rule.IPSets {
			source := &rs.IPSets[i]
			if len(source.Members.Spans(family)) > 0 {
				reach = Zones
			}
			if len(source.Via) == 0 {
				shutOut = shutOut.Without(source.Members)
			}
		}
		if shutOut.IsEmpty() {
			return Anyone
		}
	}
	return reach
}
