package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"portguard/internal/policy"
	"portguard/internal/wording"

	"go.yaml.in/yaml/v4"
)

func (r *reader) rules(n *yaml.Node, earlier int) []*policy.RuleSpec {
	var rules []*policy.RuleSpec
	for i, item := range items(n) {
		if earlier+i > policy.MaxRules {
			break // Check reports the first rule beyond the limit
		}
		if item.Kind != yaml.MappingNode {
			r.Failf(r.at(item), "a rule must be a mapping, such as {name: kubelet, ports: [10250], allow: [cluster]}")
			continue
		}
		rules = append(rules, r.rule(item))
	}
	return rules
}

func (r *reader) rule(n *yaml.Node) *policy.RuleSpec {
	fields := r.fields(n, "a rule", "name", "ports", "allow", "mode", "onNodes", "needsListedMembers", "description", "to", "via", "rate", "action")
	ru := &policy.RuleSpec{
		At:    r.at(n),
		Name:  r.ruleName(fields["name"], r.at(n)),
		Mode:  value(r, fields["mode"], "mode", policy.Enforce, parseRuleMode),
		Scope: r.scope(fields),
		Rate:  value(r, fields["rate"], "rate", policy.Rate{}, parseRate),
		Reject: value(r, fields["action"], "action", false, func(text string) (bool, error) {
			action, err := parseChoice("action", text, "drop", "reject")
			return action == "reject", err
		}),
		NeedsListedMembers: value(r, fields["needsListedMembers"], "needsListedMembers", false, parseBool),
		Description:        value(r, fields["description"], "description", "", parseDescription),
	}
	r.ports(ru, fields["ports"])
	if isNull(fields["allow"]) {
		r.Failf(ru.At, "the rule has no `allow`: list zones or addresses, or write [] for localhost only, or [any] for everyone")
	}
	r.allow(ru, r.words(fields["allow"], "allow"))
	if n := fields["onNodes"]; n != nil {
		_, ru.OnNodes = r.selector(n, "onNodes", ofNodes)
	}
	return ru
}

func parseRuleMode(text string) (policy.Mode, error) {
	return parseChoice("rule mode", text, policy.Enforce, policy.Audit)
}

func (r *reader) scope(fields map[string]*yaml.Node) policy.Scope {
	before := r.Failures
	to := r.destinations(fields["to"], "to", policy.MaxToRanges)
	if fields["to"] != nil && to.IsEmpty() && r.Failures == before {
		r.Failf(r.at(fields["to"]), "`to` names no address: name one of the node's, or remove `to` for all of them")
	}
	return policy.Scope{To: to, Via: r.via(fields["via"])}
}

func parseRate(text string) (policy.Rate, error) {
	number, unit, _ := strings.Cut(strings.ToLower(text), "/")
	unit = trim(unit)
	count, err := parseDecimal(trim(number), "the count", 1, policy.MaxRate)
	for name, per := range policy.RateUnits {
		if err == nil && unit != "" && strings.HasPrefix(name+"s", unit) { // as in 10/s and 10/min
			return policy.Rate{Count: uint32(count), Per: per}, nil
		}
	}
	return policy.Rate{}, fmt.Errorf("bad rate %s: %w", wording.Quote(text), cmp.Or(err, errors.New("write N/second, N/minute or N/hour")))
}

func (r *reader) ruleName(n *yaml.Node, ruleAt policy.Position) string {
	if n == nil {
		r.Failf(ruleAt, "the rule has no `name`: give it one, under which its packets are counted")
		return ""
	}
	w, _ := r.text(n, "name")
	switch {
	case len(w.text) > MaxNameBytes:
		r.Failf(w.at, "the name %s is longer than %d bytes: shorten it", wording.Quote(w.text), MaxNameBytes)
	case strings.ContainsFunc(w.text, func(c rune) bool { return unicode.In(c, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) }):
		r.Failf(w.at, "the name %s holds a control character: remove it", wording.Quote(w.text))
	case slices.Contains(policy.ReservedNames, w.text):
		r.Failf(w.at, "the name %q is reserved for packets that no rule decides: choose another", w.text)
	}
	return w.text
}

// parseDescription makes one line of a text that may have been written over several.
func parseDescription(text string) (string, error) {
	const longest = 1024
	if len(text) > longest {
		return "", fmt.Errorf("the description is longer than %d bytes: move some of it to a comment", longest)
	}
	return strings.Join(strings.Fields(text), " "), nil
}

func (r *reader) ports(ru *policy.RuleSpec, n *yaml.Node) {
	before := r.Failures
	var ranges []policy.PortRange
	for _, w := range r.words(n, "ports") {
		if ports, err := parsePortEntry(w.text, r.nodePorts); err == nil {
			ranges = append(ranges, ports...)
			if slices.Contains(policy.EssentialPorts, ports[0]) {
				ru.NamedAlone = policy.NewPortSet(ru.NamedAlone, ports[:1])
			}
		} else if r.Failf(w.at, "%v", err); r.Exhausted() {
			break
		}
	}
	if r.Failures > before {
		return // part of a list could make the rule seem hidden by an earlier one
	}
	if len(ranges) == 0 {
		r.Failf(ru.At, "the rule has no `ports`, so it can never match: list some, such as [10250, 53/udp]")
	}
	ru.Ports = policy.NewPortSet(ranges)
}

func (r *reader) allow(ru *policy.RuleSpec, entries []word) {
	var addresses []word
	for _, w := range entries {
		ru.Allow = append(ru.Allow, w.text)
		switch {
		case w.text == policy.ZoneAny:
			ru.Public = true
		case looksLikeAddress(w.text):
			addresses = append(addresses, w)
		case len(ru.Zones) <= MaxZones+policy.MaxFindings && !slices.ContainsFunc(ru.Zones, func(z policy.ZoneRef) bool { return z.Name == w.text }):
			ru.Zones = append(ru.Zones, policy.ZoneRef{Name: w.text, At: w.at})
		}
	}
	ru.Inline = r.addresses(addresses)
}
