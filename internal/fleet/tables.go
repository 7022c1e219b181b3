package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"portguard/internal/console"
	"portguard/internal/wording"
)

// tables prints a report for a terminal.
type tables struct {
	*Report
	out    *console.Printer
	format *Format
}

func (t tables) print() {
	if t.part&PartStatus != 0 {
		t.printStatus()
	} else if lacking := t.lacking(); len(lacking) > 0 {
		t.heading("Not in this answer, or not in full: " + wording.Plural(len(lacking), "node") + ".")
		PrintStandings(t.out, t.format, Standings(lacking), len(t.Nodes))
		t.out.Linef("")
	}
	if len(t.Skipped) > 0 {
		skipped := console.NewTable("SKIPPED", "REASON")
		for _, s := range t.Skipped {
			skipped.Add(console.Red.Cell(s.File), s.Reason)
		}
		t.table(skipped)
	}
	if t.Count(State.Silent) == len(t.Nodes) {
		return
	}
	if t.part&PartPorts != 0 {
		t.printPorts()
	}
	if t.part&(PartDrops|PartSuggestions) != 0 {
		t.printSources()
		t.printBans()
	}
	if t.YAML != "" {
		t.out.Linef("\n%s\n\n%s", t.out.Paint(console.Bold, "To admit those that you know, merge their entries into the policy:"), strings.TrimSpace(t.YAML))
	}
}

func (t tables) lacking() []Node {
	return append(t.partlyRead(), slices.DeleteFunc(slices.Clone(t.Nodes), func(n Node) bool { return !n.State.Silent() })...)
}

func (t tables) heading(text string) { t.out.Linef("%s", t.out.Paint(console.Bold, text)) }

// section starts a part, which in the whole report follows another.
func (t tables) section(heading string) {
	if t.part == Whole {
		t.out.Linef("")
	}
	t.heading(heading)
}

func (t tables) table(table *console.Table) {
	if !table.Empty() {
		t.out.Linef("")
		t.out.Table(table.WithoutEmpty(1))
	}
}

func (t tables) nodes(names []string) string { return t.format.Nodes(names, len(t.Nodes)) }

func (t tables) printStatus() {
	t.heading(t.statusLine())
	if t.Newest.Sub(t.Oldest) > time.Hour || !t.Newest.IsZero() && time.Since(t.Newest) > time.Hour {
		t.out.Linef("The snapshots were taken from %s to %s.", timeText(t.Oldest), timeText(t.Newest))
	}
	if len(t.States) > 0 {
		PrintStandings(t.out, t.format, t.States, len(t.Nodes))
	}
	t.printGaps()
}

func (t tables) printGaps() {
	gaps := console.NewTable("GAP", "NODES", "DETAIL")
	for _, gap := range t.Gaps {
		gaps.Add(console.Yellow.Cell(gap.Name), t.nodes(gap.Nodes), gap.Detail)
	}
	t.table(gaps)
}

// PrintStandings prints an empty line, and a table of some of total nodes.
func PrintStandings(out *console.Printer, format *Format, standings []Standing, total int) {
	table := console.NewTable("STATE", "NODES", "POLICY", "RELEASE", "REASON")
	for _, s := range standings {
		table.Add(colours[s.State.Tone()].Cell(string(s.State)), format.Nodes(s.Nodes, total), s.Policy, s.Release, s.Reason)
	}
	out.Linef("")
	out.Table(table.WithoutEmpty(2))
}

var colours = map[string]console.Colour{"bad": console.Red, "unknown": console.Red, "warn": console.Yellow, "good": console.Green}

// Tone is how a state is coloured.
func (s State) Tone() string {
	switch {
	case s.Silent():
		return "unknown"
	case s == NotGuarded || s == NotReady:
		return "bad"
	case s == Guarded:
		return "good"
	}
	return "warn"
}

// Tone is how an exposure is coloured.
func (e Exposure) Tone() string {
	return map[Exposure]string{Exposed: "bad", Unknown: "unknown", Open: "plain", Limited: "good"}[e]
}

func (r *Report) statusLine() string {
	var counts []string
	for _, state := range worstFirst {
		if count := r.Count(func(s State) bool { return s == state }); count > 0 && state.Silent() {
			counts = append(counts, fmt.Sprintf("%d with %s", count, state))
		} else if count > 0 {
			counts = append(counts, fmt.Sprintf("%d %s", count, state))
		}
	}
	if counts == nil {
		return "No snapshot could be read."
	}
	return wording.Plural(len(r.Nodes), "node") + ": " + strings.Join(counts, ", ") + "."
}

func (r *Report) portsLine() string {
	ports, nodes := r.exposed()
	switch {
	case ports > 0:
		return fmt.Sprintf("Open to anyone: %s, on %s.", wording.Plural(ports, "private port"), wording.Plural(nodes, "node"))
	case r.Incomplete() != nil:
		return "No well-known private port is open to anyone, as far as could be read."
	}
	return "No well-known private port is open to anyone."
}

func (t tables) printPorts() {
	t.section(t.portsLine())
	table, guarded := console.NewTable("PORT", "SERVICE", "PROCESS", "RULE", "REACHABLE BY", "NODES"), map[string]bool{}
	for _, port := range t.Ports {
		reach := colours[port.Exposure.Tone()].Cell(port.ReachableBy)
		if port.Exposure == Exposed {
			reach.Text = "EXPOSED: " + reach.Text
		}
		if port.Exposure == Limited && t.part == Whole && t.format.Name != Wide {
			guarded[port.Port] = true
			continue
		}
		table.Add(port.Port, cmp.Or(port.Service, "-"), strings.Join(port.Processes, ", "), cmp.Or(port.Rule, "-"), reach, t.nodes(port.Nodes))
	}
	t.table(table)
	if t.part == PartPorts {
		t.printGaps()
	}
	if len(guarded) > 0 {
		t.out.Linef("\n-o wide also lists %s.", wording.Plural(len(guarded), "guarded port"))
	}
}

func (r *Report) packets() (dropped, audited uint64) {
	for _, rule := range r.Rules {
		dropped, audited = sum(dropped, rule.Dropped), sum(audited, rule.Audited)
	}
	return dropped, audited
}

func (t tables) printSources() {
	counts := console.NewTable("RULE", "DROPPED", "AUDITED")
	sources := console.NewTable("RULE", "ACTION", "SOURCE", "NAME", "PORTS", "AT LEAST", "LAST SEEN", "NODES")
	var remarks []string
	for _, rule := range t.Rules {
		counts.Add(rule.Name, rule.Dropped, rule.Audited)
		for _, s := range rule.Sources {
			sources.Add(rule.Name, s.Action(), s.Address, s.Name, portsText(s.Ports), wording.Plural(s.Packets, "packet"), timeText(s.Last), t.nodes(s.Nodes))
		}
		if rule.Omitted > 0 {
			remarks = append(remarks, fmt.Sprintf("%q: at least %s left out; see --top.", rule.Name, wording.Plural(rule.Omitted, "quieter source")))
		}
	}
	switch dropped, audited := t.packets(); {
	case t.part == Whole:
		t.section(fmt.Sprintf("%s dropped, and %d audited.", wording.Plural(dropped, "packet"), audited))
		t.table(counts)
	case t.part == PartSuggestions && sources.Empty():
		t.heading("Nobody seen so far would be dropped.")
	case t.part == PartSuggestions:
		t.heading("The policy does not admit these sources.")
	case sources.Empty():
		t.heading("No such packet is on record.")
	default:
		t.heading("Each rule's busiest sources, from a sample of the packets.")
	}
	t.table(sources)
	if remarks != nil {
		t.out.Linef("\n%s", strings.Join(remarks, "\n"))
	}
}

func (t tables) printBans() {
	table := console.NewTable("BANNED", "UNTIL", "NODES", "REASON")
	for _, ban := range t.Bans {
		table.Add(ban.Address, untilText(ban.Until), t.nodes(ban.Nodes), ban.Reason)
	}
	t.table(table)
	if t.BansOmitted > 0 {
		t.out.Linef("\nAt least %s left out; see --top.", wording.Plural(t.BansOmitted, "more ban"))
	}
}

func portsText(ports []string) string {
	if len(ports) > 3 {
		return strings.Join(ports[:3], ", ") + " and more"
	}
	return strings.Join(ports, ", ")
}

func timeText(t time.Time) string { return t.Local().Format(time.DateTime) }

func untilText(t time.Time) string {
	if t.IsZero() {
		return "for ever"
	}
	return timeText(t)
}
