package policy

import (
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v4"
)

func (r *reader) rules(n *yaml.Node) []*rule {
	var rules []*rule
	for i, item := range items(n) {
		if i == MaxRules {
			r.failf(r.at(item), tooManyRules, MaxRules)
			break
		}
		if item.Kind != yaml.MappingNode {
			r.failf(r.at(item), "a rule must be a mapping, such as {name: kubelet, ports: [10250], allow: [cluster]}")
			continue
		}
		rules = append(rules, r.rule(item))
	}
	return rules
}

const tooManyRules = "the policy has more than the limit of %d rules, its profiles' included: merge rules that allow the same sources"

func (r *reader) rule(n *yaml.Node) *rule {
	fields := r.fields(n, "a rule", "name", "ports", "allow", "mode", "onNodes", "needsListedMembers")
	ru := &rule{
		at:    r.at(n),
		name:  r.ruleName(fields["name"], r.at(n)),
		ports: r.ports(fields["ports"], r.at(n)),
		mode: value(r, fields["mode"], "mode", Enforce, func(text string) (Mode, error) {
			return parseChoice("rule mode", text, Enforce, Audit)
		}),
		needsListedMembers: value(r, fields["needsListedMembers"], "needsListedMembers", false, parseBool),
	}
	if isNull(fields["allow"]) {
		r.failf(ru.at, "the rule has no `allow`: list zones or addresses, or write [] for localhost only, or [any] for everyone")
	}
	r.allow(ru, fields["allow"])
	if n := fields["onNodes"]; n != nil {
		_, ru.onNodes = r.selector(n, "onNodes")
	}
	return ru
}

func (r *reader) ruleName(n *yaml.Node, ruleAt Position) string {
	if n == nil {
		r.failf(ruleAt, "the rule has no `name`: give it one, under which its packets are counted")
		return ""
	}
	w, _ := r.text(n, "name")
	switch {
	case len(w.text) > MaxNameBytes:
		r.failf(w.at, "the name %s is longer than %d bytes: shorten it", quote(w.text), MaxNameBytes)
	case strings.ContainsFunc(w.text, func(c rune) bool { return unicode.In(c, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) }):
		r.failf(w.at, "the name %s holds a control character: remove it", quote(w.text))
	case w.text == HiddenPorts:
		r.failf(w.at, "the name %q is reserved for packets that hide their ports: choose another", w.text)
	}
	return w.text
}

func (r *reader) ports(n *yaml.Node, ruleAt Position) portSet {
	before := r.failures
	var ranges []PortRange
	for _, w := range r.words(n, "ports") {
		if ports, err := ParsePorts(w.text); err == nil {
			ranges = append(ranges, ports)
		} else if r.failf(w.at, "%v", err); r.exhausted() {
			break
		}
	}
	if r.failures > before {
		return nil // part of a list could make the rule seem hidden by an earlier one
	}
	if len(ranges) == 0 {
		r.failf(ruleAt, "the rule has no `ports`, so it can never match: list some, such as [10250, 53/udp]")
	}
	return newPortSet(ranges)
}

func (r *reader) allow(ru *rule, n *yaml.Node) {
	var addresses []word
	for _, w := range r.words(n, "allow") {
		ru.allow = append(ru.allow, w.text)
		switch {
		case w.text == ZoneAny:
			ru.public = true
		case looksLikeAddress(w.text):
			addresses = append(addresses, w)
		case len(ru.zones) <= MaxZones+maxFindings && !slices.ContainsFunc(ru.zones, func(z word) bool { return z.text == w.text }):
			ru.zones = append(ru.zones, w)
		}
	}
	ru.inline = r.addresses(addresses)
}
