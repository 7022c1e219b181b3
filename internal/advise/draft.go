package advise

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// Draft is a proposed policy. It only audits.
type Draft struct {
	Profiles []Item `json:"profiles"`
	Nodes    []Item `json:"nodes"`
	Pods     []Item `json:"pods"`
	// Rules guard the known private ports that no profile does.
	Rules []DraftRule `json:"rules"`
	// Routed holds other private networks to which the host has a route. They are not trusted.
	Routed []Item `json:"routed"`
	// Open holds the ports that answer beyond localhost and stay open.
	Open []Item `json:"open"`
}

// Item is a value and the evidence for it, in which foreign text is already quoted.
type Item struct {
	Value  string `json:"value"`
	Reason string `json:"reason"`
}

// DraftRule gives some ports to the cluster.
type DraftRule struct {
	Name  string   `json:"name"`
	Ports []string `json:"ports"`
}

// NewDraft drafts a policy.
func NewDraft(h *host.Snapshot, routes []host.Route, listeners []inventory.Listener) *Draft {
	d := &Draft{Profiles: chooseProfiles(h, listeners), Rules: []DraftRule{}, Open: []Item{}}
	d.proposeZones(h, routes)
	d.addUnguarded(listeners)
	if len(d.Profiles)+len(d.Rules) == 0 { // A policy must guard something.
		d.Profiles = []Item{{"kubernetes", "a default: nothing that portguard knows is listening yet"}}
	}
	return d
}

func (d *Draft) addUnguarded(listeners []inventory.Listener) {
	var guarded policy.Ruleset
	for _, profile := range d.Profiles {
		guarded.Rules = append(guarded.Rules, rulesOf(profile.Value)...)
	}
	for _, port := range Scan(listeners, &guarded) {
		switch {
		case port.Rule != "" || port.Reach == ByLocalhost:
		case port.Private:
			i := slices.IndexFunc(d.Rules, func(r DraftRule) bool { return r.Name == port.Service })
			if i < 0 {
				d.Rules = append(d.Rules, DraftRule{port.Service, []string{port.Port}})
			} else if !slices.Contains(d.Rules[i].Ports, port.Port) {
				d.Rules[i].Ports = append(d.Rules[i].Ports, port.Port)
			}
		case !slices.ContainsFunc(d.Open, func(item Item) bool { return item.Value == port.Port }):
			d.Open = append(d.Open, Item{port.Port, describe(port)})
		}
	}
}

func describe(port Port) string {
	var words []string
	if port.Service != "" {
		words = append(words, port.Service)
	}
	if port.Process.Name != "" {
		words = append(words, "process "+asciiQuote(port.Process.Name))
	} else if port.Origin != inventory.FromSocket {
		words = append(words, "published by "+strings.ToUpper(string(port.Origin)))
	}
	return strings.Join(words, ", ")
}

// asciiQuote keeps foreign text inside its comment: YAML also ends a line at some characters beyond ASCII.
func asciiQuote(text string) string { return strconv.QuoteToASCII(text) }

// Text returns the policy file.
func (d *Draft) Text() []byte {
	text := fmt.Appendf(nil, `# Written by "portguard init" from what this host shows. Read it before you enforce it.
version: %d

# audit counts and reports, and drops nothing. When "portguard suggest" names
# nobody whom you need, change it to enforce.
mode: audit

# PROPOSALS, from this host's subnets and routes. Everyone in them is trusted.
# Rules allow "cluster", which is both zones together and any entries of its own.
zones:
`, config.Version)
	text = appendList(text, "  ", "nodes", d.Nodes)
	if len(d.Pods) > 0 {
		text = append(text, "  # Only what this host has a route to: put the whole pod network here.\n"...)
	}
	text = appendList(text, "  ", "pods", d.Pods)
	text = appendComments(text, "Other private networks that this host has a route to, which are not trusted:", d.Routed)
	if len(d.Profiles) > 0 {
		text = append(text, "\n# Built-in rules; \"portguard profiles\" shows them.\n"...)
		text = appendList(text, "", "profiles", d.Profiles)
	}
	if len(d.Rules) > 0 {
		text = append(text, "\n# Private ports that are listening and that no profile above guards.\nrules:\n"...)
	}
	for _, rule := range d.Rules {
		text = fmt.Appendf(text, "  - name: %s\n    ports: [%s]\n    allow: [cluster]\n", rule.Name, strings.Join(rule.Ports, ", "))
	}
	return appendComments(text, "These stay open to anyone until a rule names them:", d.Open)
}

func appendList(text []byte, indent, key string, items []Item) []byte {
	if len(items) == 0 {
		return fmt.Appendf(text, "%s%s: []  # none found\n", indent, key)
	}
	text = fmt.Appendf(text, "%s%s:\n", indent, key)
	for _, item := range items {
		value := item.Value
		if strings.Contains(value, ":") {
			value = asciiQuote(value)
		}
		text = fmt.Appendf(text, "%s  - %-18s  # %s\n", indent, value, item.Reason)
	}
	return text
}

func appendComments(text []byte, heading string, items []Item) []byte {
	const shown = 30
	if len(items) == 0 {
		return text
	}
	text = fmt.Appendf(text, "\n# %s\n", heading)
	for _, item := range items[:min(shown, len(items))] {
		text = fmt.Appendf(text, "#   %s\n", strings.TrimSpace(fmt.Sprintf("%-10s  %s", item.Value, item.Reason)))
	}
	if len(items) > shown {
		text = fmt.Appendf(text, "#   and %d more\n", len(items)-shown)
	}
	return text
}
