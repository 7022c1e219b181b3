package fastpath

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Reading is layer.Reading with what only the fast path has.
type Reading struct {
	layer.Reading
	// Unavailable says why there can be no fast path; it is empty if there can.
	Unavailable string
	// Unfinished is set if a change was cut off half way.
	Unfinished bool
	// Lag says what has changed on the host since the fast path was last brought in step.
	Lag []string
	// MissedFlows is set if this side may have opened flows that the program did not record, and will judge.
	MissedFlows bool
	// LoadedAt is when the current generation was built.
	LoadedAt time.Time
	// Interfaces holds those that are wanted, those that are attached, and all others but per-pod links.
	Interfaces []Interface
	// Audits is the value for layer.Want.FastPathAudits.
	Audits []int
	// Renamed names the interfaces whose names have changed under a policy with `via`.
	Renamed []string
	// Unrecorded says where and why this side's flows are not recorded.
	Unrecorded []string
	// Clsact is set if a tc filter holds the program somewhere.
	Clsact bool
}

// Interface is the fast path on one interface.
type Interface struct {
	Name string
	Hook policy.FastPath
	// Reason says why Hook is not the one asked for.
	Reason string
	// Behind is set if a tc filter that cannot be overtaken runs first.
	Behind bool
}

// Inspect implements layer.Layer.
func (p *Path) Inspect(want layer.Want) (layer.Reading, error) {
	reading, err := p.Read(want)
	return reading.Reading, err
}

// Read is Inspect with details.
func (p *Path) Read(want layer.Want) (Reading, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pl, err := p.plan(want)
	if err != nil {
		return Reading{}, err
	}
	defer pl.found.close()

	current := pl.current
	r := Reading{Unrecorded: pl.unrecorded(current)}
	r.Present, r.Digest = current.Ruleset != "" || pl.found.anyAttached(), current.Ruleset
	r.HoldsBans = p.holdsBans()
	r.Unfinished, r.Unavailable = p.hasNext(), readNote(p.pin(refusalNote))
	if label, err := os.Stat(filepath.Join(current.dir, labelNote)); err == nil {
		r.LoadedAt = label.ModTime()
	}
	if err := p.probe(); err != nil {
		r.Unavailable = err.Error()
	}
	for i := range want.Host.Interfaces {
		r.addInterface(pl, &want.Host.Interfaces[i])
	}

	switch rs := want.Ruleset; {
	case rs == nil:
	case rs.FastPath == policy.NoFastPath:
		if r.Present {
			r.Drift = append(r.Drift, "the fast path is attached, though the policy has none")
		}
	case !r.Present:
		if r.Unavailable == "" {
			r.Drift = append(r.Drift, "the fast path is not loaded")
		}
	case r.Digest == "":
		r.Drift = append(r.Drift, fmt.Sprintf("a portguard program is attached, but its pins are not in %q (--bpffs)", p.bpffs))
	case r.Digest != rs.Digest():
		r.Drift = append(r.Drift, "the fast path holds another policy")
	default:
		r.Drift = pl.damage()
		p.addLag(&r, pl)
	}
	return r, nil
}

func (r *Reading) addInterface(pl *plan, iface *host.Interface) {
	found, looked := pl.found.interfaces[iface.Index]
	if !looked || isLocal(iface) && len(found.ours) == 0 {
		return
	}
	status := Interface{Name: iface.Name, Hook: policy.NoFastPath, Behind: found.behindFilter}
	if len(found.ours) > 0 {
		status.Hook = found.ours[0].hook
		if pl.covered[uint32(iface.Index)].Audits {
			r.Audits = append(r.Audits, iface.Index)
		}
		_, isFilter := found.ours[0].anchor.(*clsactFilter)
		r.Clsact = r.Clsact || isFilter
	}
	switch {
	case pl.rules == nil || status.Hook == pl.rules.FastPath:
	case !pl.has(iface.Index):
		status.Reason = "the policy does not ask for it here"
	case status.Hook != policy.NoFastPath:
		_, reason := pl.hookFor(iface, pl.current)
		status.Reason = cmp.Or(reason, "`portguard apply` or the daemon changes the hook")
	case r.Unavailable != "":
		status.Reason = r.Unavailable
	default:
		if status.Reason = pl.current.refusal(policy.TC, iface.Index); status.Reason == "" {
			status.Reason = "not attached; `portguard apply` or the daemon attaches it"
		}
	}
	r.Interfaces = append(r.Interfaces, status)
}

// addLag compares the current generation's picture of the host with the host.
func (p *Path) addLag(r *Reading, pl *plan) {
	if unmatched := pl.unmatched(); unmatched != "" {
		r.Lag = append(r.Lag, unmatched)
	}
	if !pl.current.isOwn() {
		r.MissedFlows = true
		return // Another version's maps cannot be read.
	}
	r.MissedFlows = slices.ContainsFunc(pl.exits, pl.lacksRecorder)
	entries := pl.entries(pl.current.HasFallback)
	for _, iface := range pl.interfaces {
		held, covered := pl.covered[uint32(iface.Index)]
		wanted := entries[uint32(iface.Index)]
		wanted.Audits = held.Audits
		switch {
		case !covered:
			r.Lag = append(r.Lag, fmt.Sprintf("%q is new to the fast path", iface.Name))
		case held.Name != wanted.Name:
			r.Renamed = append(r.Renamed, fmt.Sprintf("the fast path still knows %q as %q", iface.Name, unix.ByteSliceToString(held.Name[:])))
		case held != wanted:
			r.Lag = append(r.Lag, fmt.Sprintf("%q has changed since the fast path was told of it", iface.Name))
		}
		r.MissedFlows = r.MissedFlows || held != wanted
	}
	if held, err := readMap[bpfForgedPrefix, bool](pl.current, bpfMapForgedSources); err != nil || !maps.Equal(held, pl.forgedSources()) {
		r.Lag = append(r.Lag, "the routes to private addresses have changed since the fast path was told of them")
	}
	if p.hasFollowed(pl.current, pl.host) {
		return
	}
	held, err := readMap[bpfDestination, bool](pl.current, bpfMapDestinations)
	if err != nil || !maps.Equal(held, destinationsOf(pl.host, pl.rules.Addresses)) {
		r.Lag = append(r.Lag, "this node's addresses have changed since the fast path was told of them")
	}
	// Every pod brings a link-local address, on a link that is not guarded.
	r.MissedFlows = r.MissedFlows || slices.ContainsFunc(pl.host.Local, func(local netip.Prefix) bool {
		return !held[destinationOf(local.Addr(), versionBits+local.Bits())] && !local.Addr().IsLinkLocalUnicast()
	})
}

func (p *Path) hasFollowed(g *generation, h *host.Snapshot) bool {
	last := p.followed
	return last.program == g.Programs[policy.TC] && slices.Equal(last.host.Local, h.Local) && slices.Equal(last.host.Forwarded, h.Forwarded)
}
