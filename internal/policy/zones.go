package policy

import (
	"slices"

	"go.yaml.in/yaml/v4"
)

// The built-in zones. A file may replace those of the load balancers.
const (
	ZoneAny               = "any"
	ZoneGCPHealthChecks   = "gcp-health-checks"
	ZoneAzureHealthChecks = "azure-health-checks"
)

var wellKnownZones = []string{ZoneCluster, ZoneNodes, ZoneControlPlane, ZonePods, ZoneServices}

func (r *reader) zones(n *yaml.Node, kubernetes bool) map[string]*zone {
	zones := map[string]*zone{}
	for i, p := range r.pairs(n, "zones") {
		name := p.key.text
		switch {
		case i > MaxZones+maxFindings:
			return zones
		case i == MaxZones:
			r.failf(p.key.at, "the policy has more than the limit of %d zones: merge some, or list addresses in a rule's `allow`", MaxZones)
		case name == ZoneAny:
			r.failf(p.key.at, "the zone %q is built in and means every source: choose another name", name)
		case looksLikeAddress(name):
			r.failf(p.key.at, "the zone name %s looks like an address: write `NAME: [ADDRESS, ...]`", quote(name))
		case !isIdentifier(name):
			r.failf(p.key.at, "%s cannot name a zone: %s", quote(name), identifierRule)
		}
		zones[name] = r.zone(p, kubernetes)
	}
	r.adviseOnVia(zones)
	return zones
}

func (r *reader) zone(p pair, kubernetes bool) *zone {
	z := &zone{name: p.key.text, at: p.key.at, listed: true}
	if isNull(p.value) {
		r.failf(p.key.at, "the zone %s has no value: list its members, or write [] for none", quote(z.name))
		return z
	}
	if rejoinAddress(p.value).Kind != yaml.MappingNode {
		z.members = r.addresses(r.words(p.value, "a zone"))
		return z
	}
	before := r.failures
	fields := r.fields(p.value, "a zone", "cidrs", "files", "except", "via", "fromNodes")
	z.listed = !isNull(fields["cidrs"]) || !isNull(fields["files"]) || fields["fromNodes"] != nil
	if !z.listed && r.failures == before && !slices.Contains(wellKnownZones, z.name) {
		r.failf(p.key.at, "the zone %s has no members: give it `cidrs`, `files` or `fromNodes`", quote(z.name))
	}
	z.members = r.addresses(r.words(fields["cidrs"], "cidrs"))
	for _, item := range items(fields["files"]) {
		if w, ok := r.text(item, "an entry of files"); ok {
			z.members = z.members.Union(r.zoneFile(w))
		}
	}
	z.except = r.addresses(r.words(fields["except"], "except"))
	z.members = z.members.Without(z.except)
	z.via = r.via(fields["via"])
	if n := fields["fromNodes"]; n != nil {
		z.fromNodes, _ = r.selector(n, "fromNodes")
		if !kubernetes {
			r.failf(r.at(n), "`fromNodes` needs the Kubernetes API: add `kubernetes: {enabled: true}`, or list the addresses")
		}
	}
	return z
}

func (r *reader) via(n *yaml.Node) []string {
	before := r.failures
	via := r.interfaces(n, "via", checkVia)
	if n != nil && len(via) == 0 && r.failures == before {
		r.failf(r.at(n), "`via` names no interface: name one, or remove `via` for all of them")
	}
	if slices.Contains(via, "*") {
		return nil
	}
	return via
}
