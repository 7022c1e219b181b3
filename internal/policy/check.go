package policy

import (
	"slices"

	"portguard/internal/wording"
)

// Check finishes a Policy that has been read. It adds the mistakes and warnings that span several keys to
// those of the reading, and returns all mistakes. Compile repeats the checks that an override can upset.
func (p *Policy) Check(f *Findings) error {
	p.derived = &derivedSets{}
	if f.checkNesting(p) && p.Mode != Disabled {
		if f.Failures == 0 { // a mistake may have cost the policy its rules
			f.checkHasRules(p)
			f.checkNoLockOut(p)
		}
		f.checkLayers(p, p.FallbackAt)
		f.checkZonesResolve(p)
	}
	f.checkRules(p)
	if err := f.Err(); err != nil {
		return err
	}
	p.markBlockLists()
	f.advise(p)
	p.Warnings = inTextOrder(f.warnings)
	return nil
}

func (f *Findings) checkHasRules(p *Policy) {
	if len(p.specs()) == 0 {
		f.Failf(p.Start, "the policy has no rule or profile, so it guards nothing: add `profiles: [kubernetes]` or `rules`, or set `mode: disabled`")
	}
}

func (f *Findings) checkLayers(p *Policy, at Position) {
	for _, ru := range p.Rules {
		if ru.Reject && p.Fallback == NoFallback {
			f.Failf(ru.At, "the rule %s has `action: reject`, which only the fallback can send: remove that, or set `fallback: nftables`", wording.Quote(ru.Name))
		}
	}
	if p.FastPath == NoFastPath && p.Fallback == NoFallback {
		f.Failf(at, "the fast path and the fallback are both none, so nothing enforces: switch one on, or set `mode: disabled`")
	}
}

// checkZonesResolve refuses to guess at a well-known zone that nothing supplies.
func (f *Findings) checkZonesResolve(p *Policy) {
	if p.Kubernetes {
		return
	}
	zones := newResolver(p, Facts{})
	reported := map[Position]bool{} // all the rules of a profile share one place
	for _, ru := range p.specs() {
		for _, ref := range ru.Zones {
			// Any other zone is missing for its `fromNodes` or `fromPods`, which has been reported.
			missing := slices.DeleteFunc(slices.Clone(zones.resolve(ref.Name).missing), func(name string) bool {
				return !slices.Contains(WellKnownZones, name)
			})
			if len(missing) == 0 || reported[ref.At] {
				continue
			}
			reported[ref.At] = true
			subject := "the rule " + wording.Quote(ru.Name)
			if ru.Profile != "" {
				subject = "this profile"
			}
			fix := "list the node and pod ranges under `zones.cluster`"
			if slices.Equal(missing, []string{ZonePods}) {
				fix = "list the pod ranges under `zones.pods` ([] if there are none)"
			} else if p.Zones[ZonePods] != nil {
				fix = "list the nodes under `zones.nodes`"
			}
			f.Failf(ref.At, "%s needs the zone %q, and the file does not say who the %s are: %s, or add `kubernetes: {enabled: true}`",
				subject, ref.Name, wording.Enumerate(missing, "and"), fix)
			break
		}
	}
}

func (f *Findings) checkRules(p *Policy) {
	known := p.zoneNames()
	byName := map[string]*RuleSpec{}
	scoped := 0
	for i, ru := range p.specs() {
		if ru.Scoped() {
			if scoped++; scoped == MaxScopedRules+1 {
				f.Failf(ru.At, "more than the limit of %d rules have `to` or `via`: merge some, or give the zones a `via`", MaxScopedRules)
			}
		}
		if i == MaxRules && ru != p.Block {
			f.Failf(ru.At, "the policy has more than the limit of %d rules, its profiles' included: merge rules that allow the same sources", MaxRules)
		}
		switch first := byName[ru.Name]; {
		case first == nil || ru.Name == "":
			byName[ru.Name] = ru
		case ru.Profile != "":
			f.Failf(first.At, "the name %q belongs to a rule of the profile %s: choose another", ru.Name, ru.Profile)
		default:
			f.Failf(ru.At, "the name %s is repeated: the rule %s has it, so choose another", wording.Quote(ru.Name), first.At.SeenFrom(ru.At))
		}
		for _, ref := range ru.Zones {
			if _, found := slices.BinarySearch(known, ref.Name); !found && !f.Exhausted() {
				f.Failf(ref.At, "%s", wording.Unknown("zone", ref.Name, known))
			}
		}
		if i < len(p.Rules) && ru.Profile == "" {
			f.checkCanMatch(ru, p.Rules[:i])
		}
	}
}

func (f *Findings) checkCanMatch(ru *RuleSpec, earlier []*RuleSpec) {
	left := ru.Ports
	var takers []string
	for _, other := range earlier {
		if rest := left.Without(other.portsBeside(ru.NamedAlone)); !slices.Equal(rest, left) && other.appliesWherever(ru) {
			left, takers = rest, append(takers, wording.Quote(other.Name))
		}
	}
	if len(left) == 0 && len(takers) > 0 {
		f.Failf(ru.At, "the rule %s can never match: the first rule that names a port decides, and all of its ports go to %s; merge the rules, or move this one up",
			wording.Quote(ru.Name), wording.Enumerate(takers, "and"))
	}
}
