// Package proposal writes the parts of a policy that would admit some sources. It builds on every platform.
package proposal

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Entry is an address, CIDR or range as a policy spells it.
type Entry struct {
	Text string `json:"text"`
	// Wider is set if it holds addresses that were not seen.
	Wider bool `json:"wider"`
	// Note says what to weigh before adding it.
	Note string `json:"note"`
}

// Proposal is entries, and where they belong: in Zone, or in the allow list of NewRule, or else in that of the rule.
type Proposal struct {
	// Name is the rule that kept the sources out. Port is set only for the default.
	Name    string  `json:"-"`
	Port    string  `json:"port,omitempty"`
	Entries []Entry `json:"-"`
	// Partial is set if there are more sources than entries were made for.
	Partial bool   `json:"-"`
	Zone    string `json:"zone,omitempty"`
	// AlsoOpens names the other rules that allow Zone.
	AlsoOpens []string `json:"alsoOpens,omitempty"`
	NewRule   string   `json:"newRule,omitempty"`
	// Ports and Allow are the rule's.
	Ports []string `json:"ports,omitempty"`
	Allow []string `json:"allow,omitempty"`
}

// YAML returns the entries as parts of a policy file, or "" if there are none.
func YAML(rules []Proposal) string {
	rules = slices.DeleteFunc(slices.Clone(rules), func(r Proposal) bool { return len(r.Entries) == 0 })
	var zones, own strings.Builder
	byZone := map[string][]Proposal{}
	for _, r := range rules {
		byZone[r.Zone] = append(byZone[r.Zone], r)
	}
	for _, r := range rules {
		if r.Zone == "" {
			writeRule(&own, r)
		} else if sharing, unwritten := byZone[r.Zone]; unwritten {
			writeZone(&zones, sharing)
			delete(byZone, r.Zone)
		}
	}
	var text string
	if zones.Len() > 0 {
		text = "zones:\n" + zones.String()
	}
	if own.Len() > 0 {
		text += "rules:\n" + own.String()
	}
	return text
}

// writeZone writes the entries of rules that share a zone.
func writeZone(text *strings.Builder, rules []Proposal) {
	text.WriteString("  # Add to what the zone has. Its members pass these rules:\n")
	for names := range slices.Chunk(append([]string{rules[0].Name}, rules[0].AlsoOpens...), 3) {
		fmt.Fprintf(text, "  #   %s\n", scalars(names))
	}
	fmt.Fprintf(text, "  %s:\n", Scalar(rules[0].Zone))
	written := map[string]bool{}
	for _, r := range rules {
		for _, entry := range r.Entries {
			if !written[entry.Text] {
				written[entry.Text] = true
				writeEntry(text, "    ", entry)
			}
		}
	}
}

func writeRule(text *strings.Builder, r Proposal) {
	switch {
	case r.NewRule == "":
		fmt.Fprintf(text, "  # The rule's new allow list.\n  - name: %s\n", Scalar(r.Name))
	case r.Port == "":
		fmt.Fprintf(text, "  # A new rule, since the profile's %s allows no zone.\n", r.Name)
	case r.Partial:
		text.WriteString("  # A new rule. If the port is for the public, allow `any` instead.\n")
	default:
		text.WriteString("  # A new rule.\n")
	}
	if r.NewRule != "" {
		fmt.Fprintf(text, "  - name: %s\n    ports: [%s]\n", Scalar(r.NewRule), scalars(r.Ports))
	}
	text.WriteString("    allow:\n")
	for _, allowed := range r.Allow {
		writeEntry(text, "      ", Entry{Text: allowed})
	}
	for _, entry := range r.Entries {
		writeEntry(text, "      ", entry)
	}
}

func writeEntry(text *strings.Builder, indent string, entry Entry) {
	fmt.Fprintf(text, "%s- %s", indent, Scalar(entry.Text))
	if entry.Note != "" {
		text.WriteString("  # " + entry.Note)
	}
	text.WriteString("\n")
}

var (
	plainScalar = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9./_-]*$`)
	yamlWord    = regexp.MustCompile(`^(?i:null|true|false)$`)
)

// Scalar quotes text unless YAML is sure to read it as it stands. Go's escapes are YAML's too.
func Scalar(text string) string {
	if plainScalar.MatchString(text) && !yamlWord.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}

func scalars(texts []string) string {
	quoted := make([]string, len(texts))
	for i, text := range texts {
		quoted[i] = Scalar(text)
	}
	return strings.Join(quoted, ", ")
}
