package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

// Merger folds snapshots into a report one by one, and keeps none of them. The order makes no difference.
type Merger struct {
	nodes   map[string]Node
	skipped []Skipped
	gaps    map[string]*SharedGap
	ports   map[portKey]*OpenPort
	rules   map[string]*ruleTally
	bans    map[Ban]*SharedBan
	// mostBans is the most that one node has.
	mostBans int
}

// NewMerger returns a Merger that knows no node.
func NewMerger() *Merger {
	return &Merger{
		nodes: map[string]Node{}, skipped: []Skipped{}, gaps: map[string]*SharedGap{},
		ports: map[portKey]*OpenPort{}, rules: map[string]*ruleTally{}, bans: map[Ban]*SharedBan{},
	}
}

// AddSilent adds a node that gave no snapshot.
func (m *Merger) AddSilent(name string, state State, why error) {
	m.nodes[name] = Node{Name: name, State: state, Reason: oneLine(why.Error())}
}

// Add adds a snapshot that Parse returned. If its name is taken, as among cloned machines, origin tells them apart.
func (m *Merger) Add(s *Snapshot, origin string) {
	name := s.Node
	for try := 1; m.nodes[name].Name != ""; try++ {
		if name = fmt.Sprintf("%s (%s)", s.Node, oneLine(origin)); try > 1 {
			name += fmt.Sprintf(" (%d)", try)
		}
	}
	node := Node{Name: name, State: stateOf(s), Reason: s.Status.Reason, Policy: s.Status.Policy, Release: s.Release, Taken: s.Taken, Unread: s.Unread}
	switch {
	case node.State == PartlyRead:
		node.Reason = strings.Join(s.Unread, "; ")
	case s.Status.Mode == "disabled":
		node.Reason = cmp.Or(node.Reason, "the mode is disabled")
	case node.State == Auditing:
		node.Reason = "the mode is audit, so nothing is dropped"
	}
	node.privatePorts = m.addPorts(name, s.Ports)
	m.nodes[name] = node
	for _, gap := range s.Status.Gaps {
		shared := entry(m.gaps, gap.Name)
		if shared.Nodes = withNode(shared.Nodes, name); shared.Nodes[0] == name {
			shared.Gap = gap
		}
	}
	for _, rule := range s.Rules {
		entry(m.rules, rule.Name).add(name, rule)
	}
	m.mostBans = max(m.mostBans, s.BanCount)
	for _, ban := range s.Bans {
		shared := entry(m.bans, Ban{Address: ban.Address, Reason: ban.Reason})
		if shared.Nodes == nil || !shared.Until.IsZero() && (ban.Until.IsZero() || ban.Until.After(shared.Until)) {
			shared.Ban = ban
		}
		shared.Nodes = withNode(shared.Nodes, name)
	}
}

func stateOf(s *Snapshot) State {
	switch status := s.Status; {
	case !status.Present || status.Mode == "disabled":
		return NotGuarded
	case !status.Ready:
		return NotReady
	case len(s.Unread) > 0:
		return PartlyRead
	case !status.InSync:
		return NotInSync
	case status.Mode != "enforce":
		return Auditing
	}
	return Guarded
}

// DefaultTop is how many of a rule's sources are shown unless --top says otherwise.
const DefaultTop = 20

// Options shapes a report.
type Options struct {
	Part Part
	// Top keeps only each rule's busiest sources, and as many bans; zero keeps all.
	Top int
	// Name, if it is set, returns the Node or the pod that a source is, or "".
	Name func(Source) string
}

// Report returns what has been merged.
func (m *Merger) Report(options Options) *Report {
	r := &Report{Version: Version, Skipped: m.skipped, part: options.Part}
	r.Nodes = slices.AppendSeq([]Node{}, maps.Values(m.nodes))
	slices.SortFunc(r.Nodes, func(a, b Node) int { return compareNames(a.Name, b.Name) })
	for _, node := range r.Nodes {
		if !node.Taken.IsZero() && (r.Oldest.IsZero() || node.Taken.Before(r.Oldest)) {
			r.Oldest = node.Taken
		}
		if node.Taken.After(r.Newest) {
			r.Newest = node.Taken
		}
	}
	if options.Part&PartStatus != 0 {
		r.States = Standings(r.Nodes)
	}
	if options.Part&(PartStatus|PartPorts) != 0 {
		r.Gaps = slices.DeleteFunc(sorted(m.gaps, func(a, b SharedGap) int { return cmp.Compare(a.Name, b.Name) }), func(gap SharedGap) bool {
			return options.Part != Whole && (gap.Name == ScanGap) != (options.Part == PartPorts)
		})
	}
	if options.Part&PartPorts != 0 {
		r.Groups, r.Ports = groupsOf(r.Nodes), sorted(m.ports, comparePorts)
	}
	if options.Part&(PartDrops|PartSuggestions) != 0 {
		r.Rules, r.YAML = m.ruleTotals(options)
	}
	if options.Part == Whole {
		bans := sorted(m.bans, func(a, b SharedBan) int {
			return cmp.Or(len(b.Nodes)-len(a.Nodes), compareNames(a.Address, b.Address), cmp.Compare(a.Reason, b.Reason))
		})
		r.Bans = first(bans, options.Top)
		r.BansOmitted = max(len(bans), m.mostBans) - len(r.Bans)
	}
	return r
}

// entry returns the value under a key, and makes it if there is none.
func entry[K comparable, V any](values map[K]*V, key K) *V {
	if values[key] == nil {
		values[key] = new(V)
	}
	return values[key]
}

func sorted[K comparable, V any](values map[K]*V, compare func(a, b V) int) []V {
	list := make([]V, 0, len(values))
	for _, value := range values {
		list = append(list, *value)
	}
	slices.SortFunc(list, compare)
	return list
}

// first keeps the whole list if most is zero.
func first[T any](list []T, most int) []T {
	if most == 0 {
		return list
	}
	return list[:min(most, len(list))]
}

// withNode adds a name to a sorted set.
func withNode(nodes []string, name string) []string {
	i, found := slices.BinarySearchFunc(nodes, name, compareNames)
	if found {
		return nodes
	}
	return slices.Insert(nodes, i, name)
}

// union adds to a sorted set, and keeps its first few.
func union(set, more []string, most int) []string {
	for _, text := range more {
		set = first(withNode(set, text), most)
	}
	if set == nil {
		return []string{}
	}
	return set
}

// sum does not wrap around, or a false count could hide a true one.
func sum(a, b uint64) uint64 { return a + min(b, math.MaxUint64-a) }
