package advise

import (
	"fmt"
	"strconv"
	"strings"

	"portguard/internal/advise/proposal"
	"portguard/internal/policy/config"
)

// asciiQuote keeps foreign text inside its comment: YAML also ends a line at some characters beyond ASCII.
func asciiQuote(text string) string { return strconv.QuoteToASCII(text) }

// Text returns the policy file.
func (d *Draft) Text() []byte {
	text := fmt.Appendf(nil, `# Written by "portguard init" from what this host shows. Read it before you enforce it.
version: %d

# audit counts and reports, and drops nothing. When "portguard suggest" names
# nobody whom you need, change it to enforce.
mode: audit
`, config.Version)
	if d.Default != "" {
		text = fmt.Appendf(text, "\n# For all that no rule names. Replies, ping, DHCP and what IP itself needs still pass.\ndefault: %s\n", d.Default)
	}
	if len(d.Addresses) > 0 {
		text = fmt.Appendf(text, "\n# No interface has these, but NAT takes them in. Rules apply to them only if they are listed.\naddresses: %s\n", flowList(d.Addresses))
	}
	text = d.appendZones(text)
	text = appendComments(text, "Other networks that this host knows, which are not trusted:", d.Routed)
	if d.inCluster() {
		text = append(text, "\n# Built-in rules; \"portguard profiles\" shows them.\n"...)
		text = appendList(text, "", "profiles", d.Profiles)
	}
	switch {
	case d.Default != "":
		text = append(text, "\n# What is listening now. Narrow each \"any\" that you can, and delete what nobody needs.\nrules:\n"...)
	case len(d.Rules) > 0:
		text = append(text, "\n# Ports that outsiders have no business with.\nrules:\n"...)
	}
	for _, rule := range d.Rules {
		text = rule.appendTo(text)
	}
	text = appendComments(text, "These look like clients' sockets, whose replies need no rule:", d.Closed)
	return appendComments(text, "These stay open to anyone until a rule names them:", d.Open)
}

func (d *Draft) appendZones(text []byte) []byte {
	text = append(text, "\n# PROPOSALS, from this host's subnets and routes. A rule that allows a zone trusts everyone in it.\n"...)
	if d.inCluster() {
		text = append(text, "# Rules allow \"cluster\", which is both zones together and any entries of its own.\n"...)
	}
	text = d.NodesZone.appendTo(append(text, "zones:\n"...), d.Nodes)
	if len(d.Pods) > 0 && d.inCluster() {
		text = append(text, "  # Only what this host has a route to: put the whole pod network here.\n"...)
	}
	if len(d.Pods) > 0 || d.inCluster() {
		text = d.PodsZone.appendTo(text, d.Pods)
	}
	return text
}

func (z DraftZone) appendTo(text []byte, members []Item) []byte {
	if len(z.Via) == 0 {
		return appendList(text, "  ", z.Name, members)
	}
	text = fmt.Appendf(text, "  %s:\n    via: %s  # anywhere else, these addresses may be forged\n", z.Name, flowList(z.Via))
	return appendList(text, "    ", "cidrs", members)
}

func (r DraftRule) appendTo(text []byte) []byte {
	text = fmt.Appendf(text, "  - name: %s  # %s\n    ports: %s\n", proposal.Scalar(r.Name), r.Reason, flowList(r.Ports))
	if len(r.To) > 0 {
		text = fmt.Appendf(text, "    to: %s\n", flowList(r.To))
	}
	if len(r.Via) > 0 {
		text = fmt.Appendf(text, "    via: %s\n", flowList(r.Via))
	}
	return fmt.Appendf(text, "    allow: %s\n", flowList(r.Allow))
}

func flowList(texts []string) string {
	scalars := make([]string, len(texts))
	for i, text := range texts {
		scalars[i] = proposal.Scalar(text)
	}
	return "[" + strings.Join(scalars, ", ") + "]"
}

func appendList(text []byte, indent, key string, items []Item) []byte {
	if len(items) == 0 {
		return fmt.Appendf(text, "%s%s: []  # none found\n", indent, key)
	}
	text = fmt.Appendf(text, "%s%s:\n", indent, key)
	for _, item := range items {
		text = fmt.Appendf(text, "%s  - %-18s  # %s\n", indent, proposal.Scalar(item.Value), item.Reason)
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
