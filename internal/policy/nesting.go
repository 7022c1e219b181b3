package policy

import (
	"maps"
	"slices"
	"strings"

	"portguard/internal/wording"
)

// nested returns the members of the zones that a zone takes in, each with its own via and except and then the outer zone's.
func (r *resolver) nested(z *ZoneSpec) (all resolution) {
	for _, ref := range z.Zones {
		// Each way to a zone can narrow it differently. Past the limit, Compile refuses whatever uses the result.
		if len(all.parts) <= MaxIPSets {
			all = all.plus(r.resolve(ref.Name))
		}
	}
	return r.narrow(all, z)
}

// checkNesting reports whether every zone that a zone takes in exists, and none comes back to itself.
func (f *Findings) checkNesting(p *Policy) bool {
	before := f.Failures
	known := slices.DeleteFunc(p.zoneNames(), func(name string) bool { return name == ZoneAny })
	done := map[string]bool{}
	var visit func(path []string)
	visit = func(path []string) {
		z := p.Zones[path[len(path)-1]]
		if z == nil || done[z.Name] {
			return
		}
		done[z.Name] = true
		for _, ref := range z.Zones {
			switch {
			case ref.Name == ZoneAny:
				f.Failf(ref.At, "a zone cannot take in %q: allow that in the rule, or list 0.0.0.0/0 and ::/0", ZoneAny)
			case !slices.Contains(known, ref.Name):
				f.Failf(ref.At, "%s", wording.Unknown("zone", ref.Name, known))
			case slices.Contains(path, ref.Name):
				f.Failf(ref.At, "the zones take each other in (%s): remove one step", strings.Join(append(path, ref.Name), " > "))
			case slices.Contains(WellKnownZones, ref.Name) && slices.Contains(WellKnownZones, path[0]):
				f.Failf(ref.At, "%s cannot take in %s, since the well-known zones already stand in for each other: use a zone of your own", path[0], ref.Name)
			default:
				visit(append(slices.Clone(path), ref.Name))
			}
		}
	}
	for _, name := range slices.Concat(WellKnownZones, slices.Sorted(maps.Keys(p.Zones))) {
		visit([]string{name})
	}
	return f.Failures == before
}

// zoneNames returns, sorted, every name that a rule may allow.
func (p *Policy) zoneNames() []string {
	names := slices.Concat(slices.Collect(maps.Keys(p.Zones)), WellKnownZones, slices.Collect(maps.Keys(loadBalancerZones)), []string{ZoneAny})
	slices.Sort(names)
	return slices.Compact(names)
}
