package nft

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/loader/nfnl"
	"portguard/internal/policy"
)

// counters is the last reading of each counter, from which it goes on after somebody's flush.
type counters struct {
	namespace uint64
	values    map[object]attrs
}

func (cs *counters) remember(when nfnl.Generation, objects map[object]attrs) {
	if cs.values == nil || cs.namespace != when.Namespace {
		*cs = counters{when.Namespace, map[object]attrs{}}
	}
	for o, value := range objects {
		if o.kind == unix.NFT_OBJECT_COUNTER {
			cs.values[o] = slices.Clone(value)
		}
	}
}

func (cs *counters) recall() map[object]attrs { return cs.values }

func (cs *counters) keepOnly(names []string) {
	maps.DeleteFunc(cs.values, func(o object, _ attrs) bool { return !slices.Contains(names, o.name) })
}

// Counts returns each rule's counters. Between somebody's flush and the repair, it returns the last reading.
func (t *Table) Counts() (map[policy.RuleID]layer.Count, error) {
	counts := map[policy.RuleID]layer.Count{}
	err := t.session(func(c *conn) error {
		objects, err := c.objects()
		if err != nil {
			return err
		}
		t.counters.remember(c.opened, objects)
		for o, value := range t.counters.recall() {
			kind, id, ok := parseRuleItem(o.name)
			count := counts[id]
			switch packets := value.Number(unix.NFTA_COUNTER_PACKETS); {
			case ok && kind == droppedCounter:
				count.Dropped = packets
			case ok && kind == auditedCounter:
				count.Audited = packets
			default:
				continue
			}
			counts[id] = count
		}
		return nil
	})
	return counts, err
}
