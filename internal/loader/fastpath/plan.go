package fastpath

import (
	"fmt"
	"slices"

	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// plan is what is wanted beside what the kernel holds: the start of both a change and a reading.
type plan struct {
	*selection
	found   *attached
	current *generation
	// covered holds the interfaces that the current generation was given.
	covered map[uint32]bpfInterface
}

func (p *Path) plan(want layer.Want) (*plan, error) {
	pl := &plan{selection: selectInterfaces(want.Ruleset, want.Host), current: readGeneration(p.pin(currentDir))}
	if pl.current.isOwn() {
		// A writer may have just replaced the generation; an empty map then errs towards "new".
		pl.covered, _ = readMap[uint32, bpfInterface](pl.current, bpfMapInterfaces)
	}
	var err error
	// A node has hundreds of per-pod links, so they are looked at only if a policy has named them.
	pl.found, err = p.readAttached(func(iface *host.Interface) bool {
		return !iface.PerPod || pl.has(iface.Index) || pl.wasCovered(iface)
	})
	return pl, err
}

func (pl *plan) wasCovered(iface *host.Interface) bool {
	_, covered := pl.covered[uint32(iface.Index)]
	return covered
}

// hookFor returns the hook for an interface, and why it is not the one asked for.
func (pl *plan) hookFor(iface *host.Interface, g *generation) (policy.FastPath, string) {
	if pl.rules.FastPath != policy.XDP {
		return policy.TC, ""
	}
	reason := pl.whyNotXDP(iface)
	if id := pl.found.interfaces[iface.Index].foreignXDP; reason == "" && id != 0 {
		reason = fmt.Sprintf("another XDP program (ID %d) is attached; remove it, or set fastPath to tc", id)
	}
	if reason == "" {
		reason = g.refusal(policy.XDP, iface.Index)
	}
	// Some drivers refuse a jumbo MTU while a program is attached, and at boot the guard comes first.
	if reason == "" && pl.found.interfaces[iface.Index].on(policy.XDP) == nil && !pl.isConfigured(iface) {
		reason = "XDP waits until the link is up and has an address"
	}
	if reason != "" {
		return policy.TC, reason
	}
	return policy.XDP, ""
}

// audits reports whether the fast path counts audited packets on an interface. The fallback sees
// each packet once, so it is the better counter, unless a CNI's program may take packets before it.
func (pl *plan) audits(iface *host.Interface, hasFallback bool) bool {
	return pl.rules.Audits() && (!hasFallback || pl.found.interfaces[iface.Index].sharedTC)
}

// entries gives the contents of the interfaces map.
func (pl *plan) entries(hasFallback bool) map[uint32]bpfInterface {
	entries := map[uint32]bpfInterface{0: pl.stackedEntry(&host.Interface{})}
	awaiting, every := pl.matchVia(pl.awaitsInterface), pl.matchVia(func([]string) bool { return true })
	needsFallback := hasRejects(pl.rules) || pl.rules.Default() != nil || pl.host.ConntrackHelpers
	for _, iface := range pl.interfaces {
		entry := pl.stackedEntry(iface)
		entry.Audits, entry.Wire = pl.audits(iface, hasFallback), uint32(pl.host.SameWire(iface)[0].Index)
		if pl.usesVia {
			copy(entry.Name[:], iface.Name)
		}
		// The program knows no names. Where one may yet change, `via` is left to the fallback, which does.
		if hasFallback && !pl.found.interfaces[iface.Index].sharedTC {
			entry.FallbackFollows = needsFallback
			entry.Here.merge(bpfReception{Surely: every, Maybe: awaiting})
			if !iface.Up {
				entry.Here.merge(bpfReception{Surely: pl.receptionOn(&host.Interface{}).Surely, Maybe: every})
			}
		}
		entries[uint32(iface.Index)] = entry
	}
	return entries
}

// damage says what has happened to the current generation's attachments.
func (pl *plan) damage() (damage []string) {
	for _, iface := range pl.interfaces {
		found, exists := pl.found.interfaces[iface.Index]
		if exists && len(found.ours) == 0 && pl.wasCovered(iface) && pl.current.refusal(policy.TC, iface.Index) == "" {
			damage = append(damage, fmt.Sprintf("the fast path was detached from %q", iface.Name))
		}
		if len(found.ours) > 0 && pl.lacksRecorder(iface) && pl.current.isOwn() {
			damage = append(damage, fmt.Sprintf("the egress program was detached from %q", iface.Name))
		}
	}
	for _, iface := range pl.exits {
		found := pl.found.interfaces[iface.Index]
		for _, a := range slices.Concat(found.ours, found.recorders) {
			switch {
			case a.stray:
				damage = append(damage, fmt.Sprintf("a portguard program on %q is pinned in another bpffs, or not at all", iface.Name))
			case a.program != pl.current.Programs[a.hook]:
				damage = append(damage, fmt.Sprintf("the program on %q is from a change that did not finish", iface.Name))
			case a.overtaken:
				damage = append(damage, fmt.Sprintf("another program was placed ahead of the fast path on %q", iface.Name))
			}
		}
	}
	return slices.Compact(damage)
}

// lacksRecorder reports whether an interface could have the egress program, and has not.
func (pl *plan) lacksRecorder(iface *host.Interface) bool {
	found := pl.found.interfaces[iface.Index]
	return len(found.recorders) == 0 && !found.ingressQdisc && pl.current.refusal(egress, iface.Index) == ""
}
