package advise

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

// Reach is who can reach a port, as far as portguard decides it.
type Reach string

// The reaches.
const (
	ByAnyone    Reach = "anyone"
	ByZones     Reach = "zones"
	ByLocalhost Reach = "localhost"
	// ByUnknown is for a port beyond loopback when the policy in force cannot be read.
	ByUnknown Reach = "unknown"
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

// Scan says who can reach each listener under rs; a Ruleset without rules guards nothing, and nil means unknown.
// Exposed ports come first, then those that anyone can reach, then guarded ones, then local ones.
func Scan(listeners []inventory.Listener, rs *policy.Ruleset) []Port {
	ports := []Port{}
	for _, l := range listeners {
		for _, part := range splitByRule(l.Ports, rs) {
			service := ServiceOn(part)
			port := Port{
				Port: part.String(), Origin: l.Origin, Addresses: l.Addresses, Process: l.Process,
				ForwardsTo: append([]string{}, l.ForwardsTo...), Service: service.Name, Private: service.Private, Allow: []string{},
			}
			port.judge(l, part, rs)
			port.Exposed = port.Private && port.Reach == ByAnyone
			ports = append(ports, port)
		}
	}
	slices.SortStableFunc(ports, func(a, b Port) int { return cmp.Compare(a.rank(), b.rank()) })
	return ports
}

// splitByRule cuts a range wherever the rule that decides it changes.
func splitByRule(ports policy.PortRange, rs *policy.Ruleset) []policy.PortRange {
	whole := policy.PortSet{ports}
	if rs == nil {
		return whole
	}
	var parts []policy.PortRange
	for _, rule := range rs.Rules {
		parts = append(parts, whole.Intersect(rule.Ports)...)
	}
	parts = append(parts, whole.Without(policy.NewPortSet(parts))...)
	slices.SortFunc(parts, func(a, b policy.PortRange) int { return cmp.Compare(a.First, b.First) })
	return parts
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
	if p.Exposed || p.Private && p.Reach == ByUnknown {
		return -1
	}
	return slices.Index([]Reach{ByAnyone, ByUnknown, ByZones, ByLocalhost}, p.Reach)
}

func (p *Port) judge(l inventory.Listener, ports policy.PortRange, rs *policy.Ruleset) {
	var rule *policy.Rule
	if rs != nil && rs.Mode != policy.Disabled {
		rule = rs.RuleFor(policy.Packet{Protocol: ports.Protocol, Port: ports.First})
	}
	if rule != nil {
		p.Rule, p.Allow = rule.Name, append(p.Allow, rule.Allow...)
	}
	switch {
	case l.LocalOnly:
		p.Reach = ByLocalhost
	case rs == nil:
		p.Reach = ByUnknown
	case rule == nil || rule.Public:
		p.Reach = ByAnyone
	default:
		p.Reach = reachUnder(rs, rule, l.Addresses)
		if p.Reach != ByAnyone && !rule.Enforces() {
			p.Reach, p.AuditOnly = ByAnyone, true
		}
	}
}

// internet holds, for each IP version, all that an outsider's address can be.
var internet = [2]addrset.Set{
	addrset.IPv4: addrset.MustParse("0.0.0.0/0").Without(addrset.PrivateRanges).
		Without(addrset.MustParse("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")),
	addrset.IPv6: addrset.MustParse("2000::/3"),
}

// reachUnder goes by the zones' members, not their names: a zone can be empty, or hold the whole Internet.
func reachUnder(rs *policy.Ruleset, rule *policy.Rule, addresses []netip.Addr) Reach {
	reach := ByLocalhost
	for _, addr := range addresses {
		if addr.IsLoopback() {
			continue
		}
		_, family := addrset.Number(addr)
		shutOut := internet[family]
		for _, i := range rule.IPSets {
			set := &rs.IPSets[i]
			if len(set.Members.RangesOf(family)) > 0 {
				reach = ByZones
			}
			if len(set.Via) == 0 {
				shutOut = shutOut.Without(set.Members)
			}
		}
		if shutOut.IsEmpty() {
			return ByAnyone
		}
	}
	return reach
}

// Unnamed returns one line on the ports that answer beyond localhost and that no rule names,
// known private ones first. It is empty if there are none.
func Unnamed(rs *policy.Ruleset, h *host.Snapshot) (string, error) {
	const shown = 5
	listeners, _, err := inventory.Listeners(h)
	if err != nil {
		return "", err
	}
	var ports []string
	for _, port := range Scan(listeners, rs) {
		text := port.Port
		if port.Service != "" {
			text += " (" + port.Service + ")"
		}
		if port.Reach == ByAnyone && port.Rule == "" && !slices.Contains(ports, text) {
			ports = append(ports, text)
		}
	}
	if len(ports) == 0 {
		return "", nil
	}
	return fmt.Sprintf("Open to anyone, as no rule names them: %s. See `portguard scan`.", wording.Abridge(ports, len(ports), shown, "")), nil
}
