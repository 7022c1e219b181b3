package probe

import (
	"cmp"
	"fmt"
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
// stands for, or "" for an outsider. A rule that allows only a part of it is not checked, and is named in unsure.
func Checks(rs *policy.Ruleset, as string) (checks []Check, unsure []string, err error) {
	members, err := membersOf(rs, as)
	if err != nil {
		return nil, nil, err
	}
	for i := range rs.Rules {
		rule := &rs.Rules[i]
		ports := slices.DeleteFunc(slices.Clone(rule.Ports), func(r policy.PortRange) bool { return r.Protocol != policy.TCP })
		if !rule.Guards() || len(ports) == 0 {
			continue
		}
		if want, sure := wantOf(rs, rule, as, members); sure {
			checks = append(checks, ChecksOf(ports, rule.Name, want)...)
		} else {
			unsure = append(unsure, rule.Name)
		}
	}
	slices.SortFunc(checks, func(a, b Check) int { return cmp.Compare(a.Port, b.Port) })
	return checks, unsure, nil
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

var clusterZones = []string{policy.ZoneNodes, policy.ZoneControlPlane, policy.ZonePods, policy.ZoneServices}

// wantOf goes by names first, since the prober does not know the members that Kubernetes supplies.
func wantOf(rs *policy.Ruleset, rule *policy.Rule, as string, members addrset.Set) (want Want, sure bool) {
	if as == "" || len(rule.Allow) == 0 {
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
