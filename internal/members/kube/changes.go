package kube

import (
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/time/rate"

	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

// A line names so many Nodes, and lines come at this rate a second once a burst is spent.
const changesNamed, changeRate, changeBurst = 10, 1, 100

// roster says which Node has which addresses, as a census found. It is kept as it came, and searched only for a change.
type roster struct {
	groups []group
	shards []publication.Shard
}

func (r roster) each(use func(node string, addresses []netip.Prefix)) {
	for _, g := range r.groups {
		use(g.Owner, g.Members)
	}
	for _, shard := range r.shards {
		for name, addresses := range shard {
			if node, found := strings.CutPrefix(name, publication.OwnerList); found {
				use(node, addresses)
			}
		}
	}
}

// changeLog names the Nodes that join and leave the zones.
type changeLog struct {
	logger *slog.Logger
	limit  *rate.Limiter
	// unlogged counts the lines that the limit has held back since the last.
	unlogged int
	// whole is the last complete roster. A Node is gone from the present one by the time that it is revoked.
	whole roster
}

func newChangeLog(logger *slog.Logger) *changeLog {
	return &changeLog{logger: logger, limit: rate.NewLimiter(changeRate, changeBurst)}
}

func (l *changeLog) note(before, after policy.Facts, found *census) {
	for _, zone := range []string{policy.ZoneNodes, policy.ZoneControlPlane} {
		l.compare("zone", zone, before.Zones, after.Zones, found.roster)
	}
	for _, selector := range slices.Sorted(maps.Keys(after.FromNodes)) {
		l.compare("fromNodes", selector, before.FromNodes, after.FromNodes, found.roster)
	}
	if found.lists[zoneList+policy.ZoneNodes].Complete {
		l.whole = found.roster
	}
}

func (l *changeLog) compare(kind, key string, before, after map[string][]netip.Prefix, present roster) {
	if after[key] == nil || slices.Equal(before[key], after[key]) {
		return
	}
	if !l.limit.Allow() {
		l.unlogged++
		return
	}
	attrs := []any{kind, key}
	admitted, revoked := difference(before[key], after[key])
	if len(admitted) > 0 {
		attrs = append(attrs, "admitted", nameNodes(admitted, present))
	}
	if len(revoked) > 0 {
		attrs = append(attrs, "revoked", nameNodes(revoked, present, l.whole))
	}
	if l.unlogged > 0 {
		attrs, l.unlogged = append(attrs, "earlierChangesNotLogged", l.unlogged), 0
	}
	l.logger.Info("the members have changed", attrs...)
}

// difference takes sorted lists.
func difference(before, after []netip.Prefix) (added, removed []netip.Prefix) {
	for len(before) > 0 && len(after) > 0 {
		switch {
		case before[0] == after[0]:
			before, after = before[1:], after[1:]
		case before[0].Compare(after[0]) < 0:
			removed, before = append(removed, before[0]), before[1:]
		default:
			added, after = append(added, after[0]), after[1:]
		}
	}
	return append(added, after...), append(removed, before...)
}

// nameNodes gives a bare address where no roster knows the Node, as for one that left while the daemon was down.
func nameNodes(addresses []netip.Prefix, rosters ...roster) string {
	owners := make(map[netip.Prefix]string, len(addresses))
	for _, address := range addresses {
		owners[address] = ""
	}
	for _, r := range rosters {
		r.each(func(node string, has []netip.Prefix) {
			for _, address := range has {
				// The API server's endpoints have a namespace, and are no Node.
				if _, wanted := owners[address]; wanted && !strings.Contains(node, "/") {
					owners[address] = node
				}
			}
		})
	}
	var texts []string
	byNode := map[string][]string{}
	for _, address := range addresses {
		byNode[owners[address]] = append(byNode[owners[address]], address.Addr().String())
	}
	for node, has := range byNode {
		if node != "" {
			texts = append(texts, fmt.Sprintf("%s (%s)", node, wording.Abridge(has, len(has), 3, "")))
		}
	}
	slices.Sort(texts)
	texts = append(texts, byNode[""]...)
	return wording.Abridge(texts, len(texts), changesNamed, "")
}
