package loader

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"portguard/internal/host"
	"portguard/internal/loader/fastpath"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// readings is both layers, read back.
type readings struct {
	fast  fastpath.Reading
	table layer.Reading
	// noTable says why there can be no table, or is nil.
	noTable error
}

func (g *Guard) read(want layer.Want) (r readings, err error) {
	if r.fast, err = g.fast.Read(want); err != nil {
		return r, err
	}
	want.FastPathAudits = r.fast.Audits
	if want.Ruleset != nil && want.Ruleset.Fallback != policy.Nftables {
		want.Ruleset = nil
		r.table, err = g.table.Inspect(want)
		if r.table.Drift = nil; r.table.Present {
			r.table.Drift = []string{"the nftables table is there, though the policy has no fallback"}
		}
		return r, unlessUnavailable(err)
	}
	r.table, err = g.table.Inspect(want)
	if errors.Is(err, layer.ErrUnavailable) || err == nil && !r.table.Present && g.noTable != nil {
		r.table, r.noTable, err = layer.Reading{}, cmp.Or(err, g.noTable), nil
	}
	return r, err
}

func (r *readings) present() bool { return r.fast.Present || r.table.Present }

// holdsOtherThan is false for a layer too damaged to say what it holds.
func (r *readings) holdsOtherThan(digest string) bool {
	return cmp.Or(r.fast.Digest, digest) != digest || cmp.Or(r.table.Digest, digest) != digest
}

func (r *readings) drift() []string { return slices.Concat(r.fast.Drift, r.table.Drift) }

// Status reads the kernel back and compares it with rs, which may be nil.
func (g *Guard) Status(rs *policy.Ruleset, h *host.Snapshot) (status Status, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if rs != nil && rs.Mode == policy.Disabled {
		rs = nil
	}
	err = g.do(func() error {
		r, err := g.read(layer.Want{Ruleset: rs, Host: h})
		if err != nil {
			return err
		}
		counts, err := g.Counts()
		status = r.status(rs, h, counts)
		return err
	})
	return status, err
}

func (r *readings) status(rs *policy.Ruleset, h *host.Snapshot, counts map[policy.RuleID]layer.Count) Status {
	s := Status{
		Present: r.present(), Fallback: policy.NoFallback, HiddenPorts: counts[policy.IDOf(policy.HiddenPorts)].Dropped,
		Interfaces: []InterfaceStatus{}, Rules: []RuleStatus{}, Drift: append([]string{}, r.drift()...), Gaps: []Gap{},
	}
	if digest := cmp.Or(r.fast.Digest, r.table.Digest); !r.holdsOtherThan(digest) {
		s.Digest = digest
	}
	if r.table.Present {
		s.Fallback, s.Conntrack = policy.Nftables, readConntrackUse()
	} else {
		// With nothing behind it, what the fast path does not know of is open.
		s.Drift = append(s.Drift, r.fast.Lag...)
	}
	for _, iface := range r.fast.Interfaces {
		s.Interfaces = append(s.Interfaces, InterfaceStatus{Name: iface.Name, FastPath: iface.Hook, Reason: iface.Reason})
	}
	if rs == nil {
		return s
	}
	for i := range rs.Rules {
		rule := &rs.Rules[i]
		s.Rules = append(s.Rules, RuleStatus{Name: rule.Name, Mode: rule.Mode, Count: counts[rule.ID()]})
	}
	s.Enforcing = s.Digest == rs.Digest() && len(s.Drift) == 0
	if s.Present {
		s.Gaps = r.gaps(rs, h, s.Conntrack)
	}
	return s
}

func readConntrackUse() *ConntrackUse {
	var use ConntrackUse
	for name, into := range map[string]*int{"count": &use.Entries, "max": &use.Limit} {
		text, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_" + name)
		if err != nil {
			return nil
		}
		*into, _ = strconv.Atoi(strings.TrimSpace(string(text)))
	}
	return &use
}
