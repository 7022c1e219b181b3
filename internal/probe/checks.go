package probe

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// Want is what a port should be for the prober.
type Want string

// The wants.
const (
	// WantClosed is met by a port that is filtered or refused.
	WantClosed Want = "closed"
	// WantAllowed is met by a port that is open or refused: either way the packet got through.
	WantAllowed Want = "allowed"
)

// Check is a TCP port to try.
type Check struct {
	Port uint16
	Rule string
	Want Want
}

// Checks lists the TCP ports that rs guards or audits, in order. as is the zone or address that the prober
// stands for, or "" for an outsider. unsure says which rules are not checked in full, and why.
func Checks(rs *policy.Ruleset, as string) (checks []Check, unsure []string, err error) {
	members, err := membersOf(rs, as)
	if err != nil {
		return nil, nil, err
	}
	var scoped policy.PortSet
	for i := range rs.Rules {
		rule := &rs.Rules[i]
		ports := rule.Ports.Intersect(policy.PortSet{{Protocol: policy.TCP, First: 1, Last: math.MaxUint16}}).Without(scoped)
		if rule.Name == policy.DefaultRule {
			ports = ports.Intersect(wellKnownPorts())
		}
		if rule.Scoped() && len(ports) > 0 {
			scoped = policy.NewPortSet(scoped, ports)
			unsure = append(unsure, fmt.Sprintf("the ports of the rule %q are not checked, as it names only packets %s; try them with --port", rule.Name, rule.Where()))
		}
		if !rule.Guards() || rule.Scoped() || len(ports) == 0 {
			continue
		}
		if want, sure := wantOf(rs, rule, as, members); sure {
			checks = append(checks, ChecksOf(ports, rule.Name, want)...)
		} else {
			unsure = append(unsure, fmt.Sprintf("the rule %q is not checked, as it may allow only some of %q; give --as a narrower zone or an address", rule.Name, as))
		}
	}
	slices.SortFunc(checks, func(a, b Check) int { return cmp.Compare(a.Port, b.Port) })
	return checks, unsure, nil
}

// wellKnownPorts stands in for the default's, all of which would take an hour to try.
func wellKnownPorts() (ports policy.PortSet) {
	for _, name := range config.PortNames() {
		if named, err := config.ParsePorts(name); err == nil && name != "nodeports" {
			ports = policy.NewPortSet(ports, named)
		}
	}
	return ports
}

// ChecksOf returns a Check for each of the ports.
func ChecksOf(ports []policy.PortRange, rule string, want Want) []Check {
	var checks []Check
	for _, r := range ports {
		for port := int(r.First); port <= int(r.Last); port++ {
			checks = append(checks, Check{uint16(port), rule, want})
		}
	}
	return checks
}

func membersOf(rs *policy.Ruleset, as string) (addrset.Set, error) {
	if as == "" {
		return addrset.Set{}, nil
	}
	var names []string
	for _, zone := range rs.Zones {
		if zone.Name == as {
			return zone.Members, nil
		}
		names = append(names, fmt.Sprintf("%q", zone.Name))
	}
	members, err := config.ParseAddresses(as)
	if err != nil {
		return members, fmt.Errorf("%q is neither an address nor one of the policy's zones (%s)", as, strings.Join(names, ", "))
	}
	return members, nil
}

func isBlocked(rs *policy.Ruleset, members addrset.Set) bool {
	if rs.Block == nil || members.IsEmpty() || slices.ContainsFunc(rs.Cluster, func(i int) bool { return rs.IPSets[i].Members.Intersects(members) }) {
		return false
	}
	for _, i := range rs.Block.IPSets {
		members = members.Without(rs.IPSets[i].Members)
	}
	return members.IsEmpty()
}

var clusterZones = []string{policy.ZoneNodes, policy.ZoneControlPlane, policy.ZonePods, policy.ZoneServices}

// wantOf goes by names first, since the prober does not know the members that Kubernetes supplies.
func wantOf(rs *policy.Ruleset, rule *policy.Rule, as string, members addrset.Set) (want Want, sure bool) {
	if as == "" || len(rule.Allow) == 0 || isBlocked(rs, members) {
		return WantClosed, true
	}
	if slices.Contains(rule.Allow, as) || slices.Contains(rule.Allow, policy.ZoneCluster) && slices.Contains(clusterZones, as) {
		return WantAllowed, true
	}
	denied, complete := members, true
	for _, i := range rule.IPSets {
		denied = denied.Without(rs.IPSets[i].Members)
		complete = complete && !rs.IPSets[i].Members.IsEmpty() // An empty IPSet waits for Kubernetes.
	}
	switch {
	case members.IsEmpty():
		return "", false
	case denied.IsEmpty():
		return WantAllowed, true
	}
	return WantClosed, complete && denied.Equal(members)
}
