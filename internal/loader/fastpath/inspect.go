package fastpath

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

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
	// NoConntrack says why the program cannot ask conntrack about replies; it is empty if it can.
	NoConntrack string
	// Defers is set if the program leaves such packets to the fallback.
	Defers bool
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
	r := Reading{NoConntrack: current.NoConntrack, Defers: current.HasFallback}
	r.Present, r.Digest = current.Ruleset != "" || pl.found.anyAttached(), current.Ruleset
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
		r.Lag = p.lag(pl, want.Host)
		r.MissedFlows = len(r.Lag) > 0
	}
	return r, nil
}

func (r *Reading) addInterface(pl *plan, iface *host.Interface) {
	found, looked := pl.found.interfaces[iface.Index]
	if !looked {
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
		_, status.Reason = pl.hookFor(iface, pl.current)
	case r.Unavailable != "":
		status.Reason = r.Unavailable
	default:
		if status.Reason = pl.current.refusal(policy.TC, iface.Index); status.Reason == "" {
			status.Reason = "not attached; `portguard apply` or the daemon attaches it"
		}
	}
	r.Interfaces = append(r.Interfaces, status)
}

// lag compares the current generation's picture of the host with the host.
func (p *Path) lag(pl *plan, h *host.Snapshot) (lag []string) {
	if unmatched := pl.unmatched(); unmatched != "" {
		lag = append(lag, unmatched)
	}
	if !pl.current.isOwn() {
		return lag // Another version's maps cannot be read.
	}
	for _, iface := range pl.interfaces {
		held, covered := pl.covered[uint32(iface.Index)]
		if !covered {
			lag = append(lag, fmt.Sprintf("%q is new to the fast path", iface.Name))
		} else if held != pl.entryFor(iface, held.Audits) {
			lag = append(lag, fmt.Sprintf("%q has changed since the fast path was told of it", iface.Name))
		}
	}
	if p.hasFollowed(pl.current, h) {
		return lag
	}
	held, err := readMap[bpfDestination, bool](pl.current, bpfMapDestinations)
	if err != nil || !maps.Equal(held, destinationsOf(h)) {
		lag = append(lag, "this node's addresses have changed since the fast path was told of them")
	}
	return lag
}

func (p *Path) hasFollowed(g *generation, h *host.Snapshot) bool {
	last := p.followed
	return last.program == g.Programs[policy.TC] && slices.Equal(last.host.Local, h.Local) && slices.Equal(last.host.Forwarded, h.Forwarded)
}
