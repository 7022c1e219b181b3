package config

import (
	"slices"

	"portguard/internal/policy"
	"portguard/internal/wording"

	"go.yaml.in/yaml/v4"
)

func (r *reader) addZones(into *policy.Policy, n *yaml.Node) {
	zones := into.Zones
	for _, p := range r.pairs(n, "zones") {
		name := p.key.text
		switch i := len(zones); {
		case zones[name] != nil:
			r.Failf(p.key.at, "the zone %s is defined %s too: merge the two, or give one another name", wording.Quote(name), zones[name].At.SeenFrom(p.key.at))
		case i > MaxZones+policy.MaxFindings:
			return
		case i == MaxZones:
			r.Failf(p.key.at, "the policy has more than the limit of %d zones: merge some, or list addresses in a rule's `allow`", MaxZones)
		case name == policy.ZoneAny:
			r.Failf(p.key.at, "the zone %q is built in and means every source: choose another name", name)
		case looksLikeAddress(name):
			r.Failf(p.key.at, "the zone name %s looks like an address: write `NAME: [ADDRESS, ...]`", wording.Quote(name))
		case !isIdentifier(name):
			r.Failf(p.key.at, "%s cannot name a zone: %s", wording.Quote(name), identifierRule)
		}
		zones[name] = r.zone(p, into.Kubernetes)
	}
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
	fields := r.fields(p.value, "a zone", "cidrs", "files", "urls", "names", "zones", "except", "via", "fromNodes", "fromPods", "query", "refresh", "description")
	has := func(key string) bool { return !isNull(fields[key]) }
	z.Listed = slices.ContainsFunc([]string{"cidrs", "files", "urls", "names", "zones"}, has) || fields["fromNodes"] != nil || fields["fromPods"] != nil
	if !z.Listed && r.Failures == before && !slices.Contains(policy.WellKnownZones, z.Name) {
		r.Failf(p.key.at, "the zone %s has no members: give it `cidrs`, `files`, `urls`, `names`, `zones`, `fromNodes` or `fromPods`", wording.Quote(z.Name))
	}
	z.Members = r.addresses(r.words(fields["cidrs"], "cidrs"))
	r.readLists(z, fields)
	z.Description = value(r, fields["description"], "description", "", parseDescription)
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

func (r *reader) readLists(z *policy.ZoneSpec, fields map[string]*yaml.Node) {
	before := r.Failures
	query := value(r, fields["query"], "query", "", parseQuery)
	if query != "" && isNull(fields["files"]) && isNull(fields["urls"]) {
		r.Failf(r.at(fields["query"]), "`query` picks addresses out of the zone's `files` and `urls`, and it has none: add one")
	}
	queryIsSound := r.Failures == before
	for _, item := range items(fields["files"]) {
		if w, ok := r.text(item, "an entry of files"); ok && queryIsSound {
			z.Members, z.HasLists = z.Members.Union(r.zoneFile(w, query)), true
		}
	}
	for _, w := range r.words(fields["zones"], "zones") {
		if len(z.Zones) <= MaxZones+policy.MaxFindings {
			z.Zones = append(z.Zones, policy.ZoneRef{Name: w.text, At: w.at})
		}
	}
	z.Feeds = r.feeds(fields, query)
	z.HasLists = z.HasLists || len(z.Feeds)+len(z.Zones) > 0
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
