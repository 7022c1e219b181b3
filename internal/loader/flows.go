package loader

import (
	"errors"
	"fmt"
	"slices"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// ownFlows lists the flows that this side opened, and whose replies rs would otherwise drop, audit or limit.
// With an error, it returns those that it could find.
func ownFlows(rs *policy.Ruleset) ([]host.Flow, error) {
	var guarded policy.PortSet
	// Nobody knows where a reply will come in, so it is judged on every interface that can make it fare worse.
	interfaces := []string{""}
	for _, rule := range rs.Rules {
		if rule.Guards() || rule.Limits() {
			guarded, interfaces = append(guarded, rule.Ports...), append(interfaces, rule.Via...)
		}
	}
	if rs.Block != nil {
		for _, i := range rs.Block.IPSets {
			guarded, interfaces = rs.Block.Ports, append(interfaces, rs.IPSets[i].Via...)
		}
	}
	if len(guarded) == 0 {
		return nil, nil
	}
	flows, err := host.OwnFlows(policy.NewPortSet(guarded), rs.Addresses)
	if err != nil {
		err = fmt.Errorf("replies may be dropped on connections that this node had open from guarded ports: %w", err)
	}
	slices.Sort(interfaces)
	interfaces = slices.Compact(interfaces)
	return slices.DeleteFunc(flows, func(f host.Flow) bool {
		reply := policy.Packet{Source: f.Peer.Addr(), SourcePort: f.Peer.Port(), Protocol: f.Protocol, Destination: f.Local.Addr(), Port: f.Local.Port()}
		return !slices.ContainsFunc(interfaces, func(name string) bool {
			reply.Interface = name
			verdict := rs.Judge(reply)
			return verdict.Action != policy.Pass || verdict.Rule != nil && verdict.Rule.Limits()
		})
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
