package config

import (
	"slices"

	"portguard/internal/policy"
	"portguard/internal/wording"

	"go.yaml.in/yaml/v4"
)

func (r *reader) zones(n *yaml.Node, kubernetes bool) map[string]*policy.ZoneSpec {
	zones := map[string]*policy.ZoneSpec{}
	for i, p := range r.pairs(n, "zones") {
		name := p.key.text
		switch {
		case i > MaxZones+policy.MaxFindings:
			return zones
		case i == MaxZones:
			r.Failf(p.key.at, "the policy has more than the limit of %d zones: merge some, or list addresses in a rule's `allow`", MaxZones)
		case name == policy.ZoneAny:
			r.Failf(p.key.at, "the zone %q is built in and means every source: choose another name", name)
		case looksLikeAddress(name):
			r.Failf(p.key.at, "the zone name %s looks like an address: write `NAME: [ADDRESS, ...]`", wording.Quote(name))
		case !isIdentifier(name):
			r.Failf(p.key.at, "%s cannot name a zone: %s", wording.Quote(name), identifierRule)
		}
		zones[name] = r.zone(p, kubernetes)
	}
	return zones
}

func (r *reader) zone(p pair, kubernetes bool) *policy.ZoneSpec {
	z := &policy.ZoneSpec{Name: p.key.text, At: p.key.at, Listed: true}
	if isNull(p.value) {
		r.Failf(p.key.at, "the zone %s has no value: list its members, or write [] for none", wording.Quote(z.Name))
		return z
	}
	if rejoinAddress(p.value).Kind != yaml.MappingNode {
		z.Members = r.addresses(r.words(p.value, "a zone"))
		return z
	}
	before := r.Failures
	fields := r.fields(p.value, "a zone", "cidrs", "files", "except", "via", "fromNodes", "fromPods")
	z.Listed = !isNull(fields["cidrs"]) || !isNull(fields["files"]) || fields["fromNodes"] != nil || fields["fromPods"] != nil
	if !z.Listed && r.Failures == before && !slices.Contains(policy.WellKnownZones, z.Name) {
		r.Failf(p.key.at, "the zone %s has no members: give it `cidrs`, `files`, `fromNodes` or `fromPods`", wording.Quote(z.Name))
	}
	z.Members = r.addresses(r.words(fields["cidrs"], "cidrs"))
	for _, item := range items(fields["files"]) {
		if w, ok := r.text(item, "an entry of files"); ok {
			z.Members, z.HasFiles = z.Members.Union(r.zoneFile(w)), true
		}
	}
	z.Except = r.addresses(r.words(fields["except"], "except"))
	z.Members = z.Members.Without(z.Except)
	z.Via = r.via(fields["via"])
	if n := fields["fromNodes"]; n != nil {
		z.FromNodes, _ = r.selector(n, "fromNodes", ofNodes)
	}
	if n := fields["fromPods"]; n != nil {
		z.FromPods = r.podSelector(n)
	}
	for _, key := range []string{"fromNodes", "fromPods"} {
		if fields[key] != nil && !kubernetes {
			r.Failf(r.at(fields[key]), "`%s` needs the Kubernetes API: add `kubernetes: {enabled: true}`, or list the addresses", key)
		}
	}
	return z
}

func (r *reader) via(n *yaml.Node) []string {
	before := r.Failures
	via := r.interfaces(n, "via", checkVia)
	if n != nil && len(via) == 0 && r.Failures == before {
		r.Failf(r.at(n), "`via` names no interface: name one, or remove `via` for all of them")
	}
	if slices.Contains(via, "*") {
		return nil
	}
	return via
}
