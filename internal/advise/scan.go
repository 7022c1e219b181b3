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
	ByAnyone Reach = "anyone"
	// ByInterfaces is anyone, but only on interfaces that do not face outward.
	ByInterfaces Reach = "interfaces"
	ByZones      Reach = "zones"
	ByLocalhost  Reach = "localhost"
	// ByUnknown is for a port beyond loopback when the policy in force cannot be read.
	ByUnknown Reach = "unknown"
)

// essentialRule stands in a report for the rule of a port that passes as an essential.
const essentialRule = "(essential)"

// Port is a listener and who can reach it. Where `to` or `via` makes several rules decide a listener, each has a Port.
type Port struct {
	// Port is spelled as in a policy: "10250/tcp", or a range that DNAT publishes.
	Port      string           `json:"port"`
	Origin    inventory.Origin `json:"origin"`
	Addresses []netip.Addr     `json:"addresses"`
	// Routed stands in place of Addresses for destinations that no interface has.
	Routed []netip.Prefix `json:"routed,omitempty"`
	// Via names the interfaces for which this holds, unless that is all of them.
	Via        []string     `json:"via,omitempty"`
	Process    host.Process `json:"process,omitzero"`
	ForwardsTo []string     `json:"forwardsTo"`
	// Service is a guess at what answers, and Private whether that is meant for insiders only.
	Service string `json:"service"`
	Private bool   `json:"private"`

	Reach Reach `json:"reach"`
	// Rule is the rule that decides the port, if any, and Allow its allow list.
	Rule  string   `json:"rule"`
	Allow []string `json:"allow"`
	Rate  string   `json:"rate,omitempty"`
	// AuditOnly is set if the port is open to anyone because its rule does not enforce.
	AuditOnly bool `json:"auditOnly"`
	// Unjudged is set if no rule sees the packets, since the policy's `addresses` lacks Routed.
	Unjudged bool `json:"unjudged,omitempty"`
	// AnyAddress is set if DNAT also takes packets to any other address that someone routes here, and no rule sees those.
	AnyAddress bool `json:"anyAddress,omitempty"`
	// Exposed is set if anyone can reach a private port, or an Unjudged one that a rule is meant to guard.
	Exposed bool `json:"exposed"`

	ports    policy.PortRange
	listener *inventory.Listener
}

// Scan says who can reach each listener under rs; a Ruleset without rules guards nothing, and nil means unknown.
// Exposed ports come first, then those that anyone can reach, then guarded ones, then local ones.
func Scan(h *Host, rs *policy.Ruleset) []Port {
	ports := []Port{}
	for i := range h.Listeners {
		l := &h.Listeners[i]
		for _, part := range splitByRule(l.Ports, rs) {
			service := h.serviceOf(l, part)
			port := Port{
				Port: part.String(), Origin: l.Origin, Addresses: append([]netip.Addr{}, l.Addresses...), Routed: slices.Collect(l.Routed.Prefixes()),
				Process: l.Process, ForwardsTo: append([]string{}, l.ForwardsTo...), Service: service.Name, Private: service.Private,
				Reach: ByUnknown, Allow: []string{}, AnyAddress: l.AnyAddress, ports: part, listener: l,
			}
			if l.LocalOnly {
				port.Reach = ByLocalhost
			}
			if rs == nil {
				ports = append(ports, port)
			} else {
				ports = append(ports, port.judge(h, rs)...)
			}
		}
	}
	slices.SortStableFunc(ports, func(a, b Port) int { return cmp.Compare(a.rank(), b.rank()) })
	return ports
}

// splitByRule cuts a range wherever a rule's ports begin or end.
func splitByRule(ports policy.PortRange, rs *policy.Ruleset) []policy.PortRange {
	parts := []policy.PortRange{ports}
	if rs == nil || ports.First == ports.Last {
		return parts
	}
	for _, rule := range rs.Rules {
		var finer []policy.PortRange
		for _, part := range parts {
			finer = slices.Concat(finer, policy.PortSet{part}.Intersect(rule.Ports), policy.PortSet{part}.Without(rule.Ports))
		}
		parts = finer
	}
	slices.SortFunc(parts, func(a, b policy.PortRange) int { return cmp.Compare(a.First, b.First) })
	return parts
}

func (p *Port) rank() int {
	if p.Exposed || p.Private && p.Reach == ByUnknown {
		return -1
	}
	return slices.Index([]Reach{ByAnyone, ByUnknown, ByInterfaces, ByZones, ByLocalhost}, p.Reach)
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

// AddressesLine returns the `addresses` of a policy that has rs's and would judge every one of the ports, or "" if rs does.
func AddressesLine(ports []Port, rs *policy.Ruleset) string {
	var missing []netip.Prefix
	for _, port := range ports {
		if port.Unjudged {
			missing = append(missing, port.Routed...)
		}
	}
	if len(missing) == 0 {
		return ""
	}
	return "addresses: " + flowList(policy.AddressTexts(rs.Addresses.Union(addrset.Of(missing...))))
}

// Unnamed returns one line on the ports that answer beyond localhost and that no rule names or sees,
// known private ones first. It is empty if there are none.
func Unnamed(rs *policy.Ruleset, snapshot *host.Snapshot) (string, error) {
	const shown = 5
	h, _, err := ReadHost(snapshot)
	if err != nil {
		return "", err
	}
	var ports []string
	for _, port := range Scan(h, rs) {
		text := port.Port
		if port.Unjudged {
			text += " on " + policy.AddressTexts(addrset.Of(port.Routed...))[0]
		}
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
