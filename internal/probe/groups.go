package probe

import (
	"fmt"
	"slices"
)

// Group is the ports of one rule that fared alike.
type Group struct {
	// Result is that of the first port.
	Result
	// Ports holds single ports, and runs such as "2379-2380".
	Ports []string

	runStart, last uint16
}

// Groups sums up the results for people.
func (r *Report) Groups() []Group {
	var groups []Group
	for _, result := range r.Ports {
		i := slices.IndexFunc(groups, func(g Group) bool { return g.Rule == result.Rule && g.State == result.State })
		if i < 0 {
			i, groups = len(groups), append(groups, Group{Result: result})
		}
		g := &groups[i]
		if len(g.Ports) > 0 && g.last+1 == result.Port {
			g.Ports[len(g.Ports)-1] = fmt.Sprintf("%d-%d", g.runStart, result.Port)
		} else {
			g.Ports, g.runStart = append(g.Ports, fmt.Sprint(result.Port)), result.Port
		}
		g.last = result.Port
	}
	return groups
}
