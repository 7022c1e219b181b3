package advise

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// SuggestionsYAML returns the entries as parts of a policy file, or "" if there are none.
func SuggestionsYAML(rules []Suggestion) string {
	rules = slices.DeleteFunc(slices.Clone(rules), func(r Suggestion) bool { return len(r.Entries) == 0 })
	var zones, own strings.Builder
	for i, r := range rules {
		sameZone := func(other Suggestion) bool { return other.Zone == r.Zone }
		switch {
		case r.Zone == "":
			writeRule(&own, r)
		case !slices.ContainsFunc(rules[:i], sameZone):
			writeZone(&zones, slices.DeleteFunc(slices.Clone(rules), func(other Suggestion) bool { return !sameZone(other) }))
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
func writeZone(text *strings.Builder, rules []Suggestion) {
	opened := []string{scalar(rules[0].Name)}
	for _, name := range rules[0].AlsoOpens {
		opened = append(opened, scalar(name))
	}
	text.WriteString("  # Add to what the zone has. Its members pass these rules:\n")
	for names := range slices.Chunk(opened, 3) {
		fmt.Fprintf(text, "  #   %s\n", strings.Join(names, ", "))
	}
	fmt.Fprintf(text, "  %s:\n", scalar(rules[0].Zone))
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

func writeRule(text *strings.Builder, r Suggestion) {
	switch {
	case r.NewRule == "":
		fmt.Fprintf(text, "  # The rule's new allow list.\n  - name: %s\n", scalar(r.Name))
	case r.Port == "":
		fmt.Fprintf(text, "  # A new rule, since the profile's %s allows no zone.\n", r.Name)
	case r.Omitted > 0:
		text.WriteString("  # A new rule. If the port is for the public, allow `any` instead.\n")
	default:
		text.WriteString("  # A new rule.\n")
	}
	if r.NewRule != "" {
		fmt.Fprintf(text, "  - name: %s\n    ports: %s\n", r.NewRule, flowList(r.ports.Texts()))
	}
	text.WriteString("    allow:\n")
	for _, allowed := range r.rule.Allow {
		writeEntry(text, "      ", Entry{Text: allowed})
	}
	for _, entry := range r.Entries {
		writeEntry(text, "      ", entry)
	}
}

func writeEntry(text *strings.Builder, indent string, entry Entry) {
	fmt.Fprintf(text, "%s- %s", indent, scalar(entry.Text))
	if entry.Note != "" {
		text.WriteString("  # " + entry.Note)
	}
	text.WriteString("\n")
}

var (
	plainScalar = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9./_-]*$`)
	yamlWord    = regexp.MustCompile(`^(?i:null|true|false)$`)
)

// scalar quotes text unless YAML is sure to read it as it stands. Go's escapes are YAML's too.
func scalar(text string) string {
	if plainScalar.MatchString(text) && !yamlWord.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}
