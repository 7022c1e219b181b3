package policy

import (
	"maps"
	"slices"
)

// The checks here span several keys. Compile repeats those that an overridden setting can upset.

func (f *findings) checkHasRules(p *Policy) {
	if len(p.rules) == 0 {
		f.failf(p.start, "the policy has no rule or profile, so it guards nothing: add `profiles: [kubernetes]` or `rules`, or set `mode: disabled`")
	}
}

func (f *findings) checkHasLayer(p *Policy, at Position) {
	if p.FastPath == NoFastPath && p.Fallback == NoFallback {
		f.failf(at, "the fast path and the fallback are both none, so nothing enforces: switch one on, or set `mode: disabled`")
	}
}

// checkZonesResolve refuses to guess at a well-known zone that nothing supplies.
func (f *findings) checkZonesResolve(p *Policy) {
	if p.Kubernetes {
		return
	}
	zones := newResolver(p, Facts{})
	reported := map[Position]bool{} // all the rules of a profile share one place
	for _, ru := range p.rules {
		for _, w := range ru.zones {
			// Any other zone is missing for its `fromNodes`, which has been reported.
			missing := slices.DeleteFunc(slices.Clone(zones.resolve(w.text).missing), func(name string) bool {
				return !slices.Contains(wellKnownZones, name)
			})
			if len(missing) == 0 || reported[w.at] {
				continue
			}
			reported[w.at] = true
			subject := "the rule " + quote(ru.name)
			if ru.profile != "" {
				subject = "this profile"
			}
			fix := "list the node and pod ranges under `zones.cluster`"
			if slices.Equal(missing, []string{ZonePods}) {
				fix = "list the pod ranges under `zones.pods` ([] if there are none)"
			} else if p.zones[ZonePods] != nil {
				fix = "list the nodes under `zones.nodes`"
			}
			f.failf(w.at, "%s needs the zone %q, and the file does not say who the %s are: %s, or add `kubernetes: {enabled: true}`",
				subject, w.text, enumerate(missing, "and"), fix)
			break
		}
	}
}

func (f *findings) checkRules(p *Policy) {
	known := slices.Concat(slices.Collect(maps.Keys(p.zones)), wellKnownZones, slices.Collect(maps.Keys(loadBalancerZones)), []string{ZoneAny})
	slices.Sort(known)
	known = slices.Compact(known)
	byName := map[string]*rule{}
	for i, ru := range p.rules {
		if i == MaxRules {
			f.failf(ru.at, tooManyRules, MaxRules)
		}
		switch first := byName[ru.name]; {
		case first == nil || ru.name == "":
			byName[ru.name] = ru
		case ru.profile != "":
			f.failf(first.at, "the name %q belongs to a rule of the profile %s: choose another", ru.name, ru.profile)
		default:
			f.failf(ru.at, "the name %s is repeated: the rule on line %d has it, so choose another", quote(ru.name), first.at.Line)
		}
		for _, w := range ru.zones {
			if _, found := slices.BinarySearch(known, w.text); !found && !f.exhausted() {
				f.failf(w.at, "%s", unknown("zone", w.text, known))
			}
		}
		if ru.profile == "" {
			f.checkCanMatch(ru, p.rules[:i])
		}
	}
}

func (f *findings) checkCanMatch(ru *rule, earlier []*rule) {
	left := ru.ports
	var takers []string
	for _, other := range earlier {
		if rest := left.without(other.ports); !slices.Equal(rest, left) && other.appliesWherever(ru) {
			left, takers = rest, append(takers, quote(other.name))
		}
	}
	if len(left) == 0 && len(takers) > 0 {
		f.failf(ru.at, "the rule %s can never match: the first rule that names a port decides, and all of its ports go to %s; merge the rules, or move this one up",
			quote(ru.name), enumerate(takers, "and"))
	}
}
