package fleet

import (
	"errors"
	"slices"
	"strings"
	"time"

	"portguard/internal/wording"
)

// Report is many snapshots, merged. Its lists have the worst first, and its lists of nodes are sorted.
type Report struct {
	Version int `json:"version"`
	// Oldest and Newest bound when the snapshots were taken.
	Oldest  time.Time   `json:"oldest,omitzero"`
	Newest  time.Time   `json:"newest,omitzero"`
	Nodes   []Node      `json:"nodes"`
	Skipped []Skipped   `json:"skipped"`
	States  []Standing  `json:"states,omitzero"`
	Gaps    []SharedGap `json:"gaps,omitzero"`
	Groups  []Group     `json:"groups,omitzero"`
	Ports   []OpenPort  `json:"ports,omitzero"`
	Rules   []RuleTotal `json:"rules,omitzero"`
	Bans    []SharedBan `json:"bans,omitzero"`
	// BansOmitted is a lower bound.
	BansOmitted int `json:"bansOmitted,omitzero"`
	// YAML would admit the sources that are suggested.
	YAML string `json:"yaml,omitzero"`

	part Part
}

// State is a node in a word or two.
type State string

// The states.
const (
	NoAnswer   State = "no answer"
	NoPod      State = "no pod"
	NotGuarded State = "not guarded"
	NotReady   State = "not ready"
	PartlyRead State = "partly read"
	NotInSync  State = "not in sync"
	Auditing   State = "auditing"
	Guarded    State = "guarded"
)

var worstFirst = []State{NoAnswer, NoPod, NotGuarded, NotReady, PartlyRead, NotInSync, Auditing, Guarded}

func (s State) rank() int { return slices.Index(worstFirst, s) }

// Silent reports whether the node gave no snapshot.
func (s State) Silent() bool { return s == NoAnswer || s == NoPod }

// Sound reports whether the node does what its policy asks.
func (s State) Sound() bool { return s == Auditing || s == Guarded }

// Node is one machine.
type Node struct {
	Name    string    `json:"name"`
	State   State     `json:"state"`
	Reason  string    `json:"reason"`
	Policy  string    `json:"policy"`
	Release string    `json:"release"`
	Taken   time.Time `json:"taken,omitzero"`
	// Unread is as in its snapshot.
	Unread []string `json:"unread,omitempty"`

	// privatePorts is a digest of its private ports and who can reach them.
	privatePorts uint64
}

// Skipped is input that was not used.
type Skipped struct {
	File   string `json:"file"`
	Reason string `json:"reason"`
}

// Standing is the nodes that are in one state for the same kind of reason. Reason is the first one's.
type Standing struct {
	State   State    `json:"state"`
	Reason  string   `json:"reason"`
	Policy  string   `json:"policy"`
	Release string   `json:"release"`
	Nodes   []string `json:"nodes"`
}

// SharedGap is the nodes that have a gap. Detail is the first one's.
type SharedGap struct {
	Gap
	Nodes []string `json:"nodes"`
}

// Group is the nodes that are in one state, and have the same private ports within the same reach.
type Group struct {
	Name  string   `json:"name"`
	State State    `json:"state"`
	Nodes []string `json:"nodes"`
}

// Exposure is how far a port is open.
type Exposure string

// The exposures.
const (
	// Exposed is a private port that anyone can reach, and Open any other that anyone can.
	Exposed Exposure = "exposed"
	Unknown Exposure = "unknown"
	Open    Exposure = "open"
	Limited Exposure = "guarded"
)

func (e Exposure) rank() int { return slices.Index([]Exposure{Exposed, Unknown, Open, Limited}, e) }

// OpenPort is the nodes on which a port answers beyond localhost, within the same reach.
type OpenPort struct {
	Port        string   `json:"port"`
	Service     string   `json:"service"`
	Exposure    Exposure `json:"exposure"`
	Rule        string   `json:"rule"`
	ReachableBy string   `json:"reachableBy"`
	Processes   []string `json:"processes"`
	Nodes       []string `json:"nodes"`
}

// RuleTotal is what a rule has dropped and audited on all nodes.
type RuleTotal struct {
	Name    string       `json:"name"`
	Dropped uint64       `json:"dropped"`
	Audited uint64       `json:"audited"`
	Sources []SeenSource `json:"sources"`
	// Omitted is a lower bound of the quieter sources, for which nothing is proposed.
	Omitted int `json:"omitted"`
}

// SeenSource is a source and the nodes that saw it.
type SeenSource struct {
	Source
	// Name is the Node or the pod that has the address, if that is known.
	Name  string   `json:"name"`
	Nodes []string `json:"nodes"`
}

// Action is what became of its packets.
func (s SeenSource) Action() string {
	if s.Dropped {
		return "dropped"
	}
	return "audited"
}

// SharedBan is the nodes that ban an address for one reason. Until is the last one's.
type SharedBan struct {
	Ban
	Nodes []string `json:"nodes"`
}

// Part is one of the questions that a report answers. Parts add up.
type Part int

// The parts, in the order in which they are shown.
const (
	PartStatus Part = 1 << iota
	PartPorts
	PartDrops
	PartSuggestions
	Whole = PartStatus | PartPorts | PartDrops | PartSuggestions
)

// Count returns how many nodes are in a state that matches.
func (r *Report) Count(matches func(State) bool) (count int) {
	for _, node := range r.Nodes {
		if matches(node.State) {
			count++
		}
	}
	return count
}

// exposed counts the private ports that anyone can reach, and the nodes that have one.
func (r *Report) exposed() (ports, nodes int) {
	seenPorts, seenNodes := map[string]bool{}, map[string]bool{}
	for _, port := range r.Ports {
		if port.Exposure == Exposed {
			seenPorts[port.Port] = true
			for _, node := range port.Nodes {
				seenNodes[node] = true
			}
		}
	}
	return len(seenPorts), len(seenNodes)
}

// bad reports whether the answer is one that calls for action.
// The whole report leaves drops out of that: they are what a firewall is for.
func (r *Report) bad() bool {
	ports, _ := r.exposed()
	return r.part&PartStatus != 0 && r.Count(State.Sound) < len(r.Nodes) || ports > 0 || r.part == PartSuggestions && len(r.Rules) > 0
}

// Incomplete says what the report lacks, or returns nil.
func (r *Report) Incomplete() error {
	var lacks []string
	if silent := r.Count(State.Silent); silent > 0 {
		lacks = append(lacks, "nothing is known of "+wording.Plural(silent, "node"))
	}
	if partial := len(r.partlyRead()); partial > 0 {
		lacks = append(lacks, wording.Plural(partial, "node")+" could be read only in part")
	}
	if len(r.Skipped) > 0 {
		var files []string
		for _, skipped := range r.Skipped {
			files = append(files, skipped.File)
		}
		lacks = append(lacks, "skipped "+wording.Abridge(files, len(files), 3, ""))
	}
	if lacks == nil {
		return nil
	}
	return errors.New("the answer is incomplete: " + strings.Join(lacks, "; "))
}

func (r *Report) partlyRead() (nodes []Node) {
	for _, node := range r.Nodes {
		if len(node.Unread) > 0 {
			nodes = append(nodes, Node{Name: node.Name, State: PartlyRead, Reason: strings.Join(node.Unread, "; ")})
		}
	}
	return nodes
}
