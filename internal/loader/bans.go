package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// BanSlack is how far a layer's idea of a ban's end may be from ours.
const BanSlack = 5 * time.Second

// BanLayers says of the layers that hold a policy whether any has been given a ban, and whether any has not.
type BanLayers struct{ Given, Bare bool }

func (a *application) banLayers() BanLayers { return a.before.banLayers(a.tx != nil, a.hasTable) }

func (r *readings) banLayers(hasFastPath, hasTable bool) BanLayers {
	fast, table := r.fast.HoldsBans, r.table.HoldsBans
	return BanLayers{Given: fast || table, Bare: hasFastPath && !fast || hasTable && !table}
}

// CheckPrivilege returns ErrNoPrivilege to a process that could change no ban.
func (g *Guard) CheckPrivilege() error { return g.do(func() error { return nil }) }

// Flatten turns sorted bans into the layers' form, in which no networks overlap and each address keeps its latest end.
// What is left of the result as time goes by is the result for the bans that are left.
func Flatten(bans []policy.Ban) (flat []policy.Ban) {
	for len(bans) > 0 {
		outer := bans[0]
		var later []policy.Ban
		var holes addrset.Builder
		for bans = bans[1:]; len(bans) > 0 && outer.Prefix.Contains(bans[0].Prefix.Addr()); bans = bans[1:] {
			if inner := bans[0]; inner.Prefix.IsSingleIP() {
				flat = append(flat, inner)
			} else if inner.Outlasts(outer) {
				later = append(later, inner)
				holes.AddPrefix(inner.Prefix)
			}
		}
		if len(later) == 0 {
			flat = append(flat, outer)
			continue
		}
		flat = append(flat, Flatten(later)...)
		for piece := range addrset.Of(outer.Prefix).Without(holes.Set()).Prefixes() {
			flat = append(flat, policy.Ban{Prefix: piece, Until: outer.Until})
		}
	}
	return flat
}

// ChangeBans replaces some flattened bans by others, in both layers. It reads nothing back.
func (g *Guard) ChangeBans(before, after []policy.Ban) error {
	change := layer.BanChange{Lift: banChange(before, after).Lift, Set: after}
	return g.eachLayer(func(l layer.Layer) error { return l.ChangeBans(change) })
}

// banChange returns the least that turns one list into the other.
func banChange(held, want []policy.Ban) (change layer.BanChange) {
	ends := make(map[netip.Prefix]time.Time, len(held))
	for _, ban := range held {
		ends[ban.Prefix] = ban.Until
	}
	for _, ban := range want {
		if end, ok := ends[ban.Prefix]; !ok || end.Sub(ban.Until).Abs() > BanSlack {
			change.Set = append(change.Set, ban)
		}
		delete(ends, ban.Prefix)
	}
	for prefix := range ends {
		change.Lift = append(change.Lift, prefix)
	}
	return change
}

// SpareOwnFlows lets the replies through on the flows that this side had opened to those who are now banned.
func (g *Guard) SpareOwnFlows(banned []policy.Ban) error {
	var b addrset.Builder
	for _, ban := range banned {
		b.AddPrefix(ban.Prefix)
	}
	peers := b.Set()
	if peers.IsEmpty() {
		return nil
	}
	return g.do(func() error {
		// The policy's `addresses` are not at hand, and a flow from an address that is not judged does no harm.
		anywhere := addrset.Of(netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0"))
		flows, err := host.OwnFlows(policy.DefaultPorts, anywhere)
		if flows = slices.DeleteFunc(flows, func(f host.Flow) bool { return !peers.Contains(f.Peer.Addr()) }); len(flows) > 0 {
			err = errors.Join(err, g.eachLayer(func(l layer.Layer) error { return l.ChangeBans(layer.BanChange{Flows: flows}) }))
		}
		if err != nil {
			return fmt.Errorf("replies may be dropped on connections that this node had open to the banned: %w", err)
		}
		return nil
	})
}

// HoldsBans reports whether any layer enforces bans.
func (g *Guard) HoldsBans(h *host.Snapshot) (holds bool) {
	_ = g.eachLayer(func(l layer.Layer) error {
		reading, _ := l.Inspect(layer.Want{Host: h})
		holds = holds || reading.Present && reading.HoldsBans
		return nil
	})
	return holds
}

// HeldBans is the bans of each layer that holds a policy.
type HeldBans map[layer.Layer][]policy.Ban

// HeldBans reads them all back. With an error, it returns the layers that it could read.
func (g *Guard) HeldBans(h *host.Snapshot) (HeldBans, error) {
	held := HeldBans{}
	return held, g.eachLayer(func(l layer.Layer) error {
		reading, err := l.Inspect(layer.Want{Host: h})
		var bans []policy.Ban
		if err == nil && reading.Present && reading.HoldsBans {
			bans, err = l.Bans()
		}
		if err == nil && reading.Present {
			held[l] = bans
		}
		return err
	})
}

// Match reports whether each layer held just these flattened bans.
func (held HeldBans) Match(want []policy.Ban) bool {
	for _, bans := range held {
		if change := banChange(bans, want); len(change.Lift)+len(change.Set) > 0 {
			return false
		}
	}
	return true
}

// Beyond returns what a layer held that the flattened bans lack or end sooner.
func (held HeldBans) Beyond(known []policy.Ban) (beyond []policy.Ban) {
	latest := map[netip.Prefix]policy.Ban{}
	for _, ban := range known {
		latest[ban.Prefix] = ban
	}
	for _, bans := range held {
		for _, ban := range bans {
			if other, ok := latest[ban.Prefix]; !ok || ban.Outlasts(other) && ban.Until.Sub(other.Until).Abs() > BanSlack {
				latest[ban.Prefix], beyond = ban, append(beyond, ban)
			}
		}
	}
	return beyond
}

// MatchBans gives each layer what it lacked of the flattened bans, and lifts the rest.
func (g *Guard) MatchBans(held HeldBans, want []policy.Ban) error {
	var added []policy.Ban
	err := g.eachLayer(func(l layer.Layer) error {
		bans, present := held[l]
		if !present {
			return nil
		}
		change := banChange(bans, want)
		added = append(added, change.Set...)
		return l.ChangeBans(change)
	})
	return errors.Join(err, g.SpareOwnFlows(added))
}
