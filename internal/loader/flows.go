package loader

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// ownFlows lists the flows that this side opened, and whose replies rs would otherwise drop or audit.
// With an error, it returns those that it could find.
func ownFlows(rs *policy.Ruleset) ([]host.Flow, error) {
	guarded := map[policy.Protocol][]bool{}
	for i := range rs.Rules {
		if !rs.Rules[i].Guards() {
			continue
		}
		for _, ports := range rs.Rules[i].Ports {
			if guarded[ports.Protocol] == nil {
				guarded[ports.Protocol] = make([]bool, math.MaxUint16+1)
			}
			for port := int(ports.First); port <= int(ports.Last); port++ {
				guarded[ports.Protocol][port] = true
			}
		}
	}
	if len(guarded) == 0 {
		return nil, nil
	}
	flows, err := host.OwnFlows(func(protocol policy.Protocol, port uint16) bool {
		ports := guarded[protocol]
		return ports != nil && ports[port]
	})
	if err != nil {
		err = fmt.Errorf("replies may be dropped on connections that this node had open from guarded ports: %w", err)
	}
	return slices.DeleteFunc(flows, func(f host.Flow) bool {
		return rs.Judge(policy.Packet{Source: f.Peer.Addr(), Protocol: f.Protocol, Port: f.Local.Port()}).Action == policy.Pass
	}), err
}

// mayLackFlows reports whether a layer is about to judge replies whose openings it may not have recorded.
// An idle pass must not pay for listing them.
func (a *application) mayLackFlows() bool {
	fast := &a.before.fast
	return !a.seeded || a.result.Reloaded || len(a.before.drift()) > 0 || fast.Unfinished || fast.MissedFlows
}

// seedLateFlows records what was opened between the first listing and the switch, which neither policy may have.
func (a *application) seedLateFlows() {
	early := map[host.Flow]bool{}
	for _, flow := range a.want.Flows {
		early[flow] = true
	}
	flows, err := ownFlows(a.want.Ruleset)
	a.warn(err)
	a.want.Flows = slices.DeleteFunc(flows, func(f host.Flow) bool { return early[f] })
	var failed error
	if a.tx != nil {
		failed = a.tx.Record(a.want.Flows)
	}
	if len(a.want.Flows) > 0 && a.hasTable {
		failed = errors.Join(failed, a.applyTable())
	}
	a.warn(failed)
	a.seeded = failed == nil
}
