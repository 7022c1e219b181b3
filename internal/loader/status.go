package loader

import (
	"cmp"
	"errors"
	"fmt"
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
	// recordFull is set if the table had no room for a flow.
	recordFull bool
	// noTable says why there can be no table, or is nil.
	noTable error
	// fastErr and tableErr say why a layer could not be read. That never stops the other.
	fastErr, tableErr error
}

func (g *Guard) read(want layer.Want) (r readings) {
	if r.fast, r.fastErr = g.fast.Read(want); r.fastErr != nil {
		r.fastErr = fmt.Errorf("the fast path cannot be read, and may hold another policy: %w", r.fastErr)
		r.fast.Drift = []string{r.fastErr.Error()}
	}
	want.FastPathAudits = r.fast.Audits
	unwanted := want.Ruleset != nil && want.Ruleset.Fallback != policy.Nftables
	if unwanted {
		want.Ruleset = nil
	}
	table, err := g.table.Inspect(want)
	switch {
	case unlessUnavailable(err) != nil:
		r.tableErr = fmt.Errorf("the nftables table cannot be read, and may hold another policy: %w", err)
		r.table.Drift = []string{r.tableErr.Error()}
	case unwanted && table.Present:
		r.table = table
		r.table.Drift = []string{"the nftables table is there, though the policy has no fallback"}
	case unwanted:
	case err != nil || !table.Present && g.noTable != nil:
		r.noTable = cmp.Or(err, g.noTable)
	default:
		r.table = table
	}
	return r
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
		r := g.read(layer.Want{Ruleset: rs, Host: h})
		unread := errors.Join(r.fastErr, r.tableErr)
		if unread != nil && !r.present() {
			return unread // It must not pass for a node with no guard.
		}
		if r.table.Present {
			if r.recordFull, err = g.table.RecordFull(); err != nil {
				return err
			}
		}
		counts, err := g.Counts()
		if unread != nil {
			err = nil // The drift says why counts are missing.
		}
		status = r.status(rs, h, counts)
		return err
	})
	return status, err
}

func (r *readings) status(rs *policy.Ruleset, h *host.Snapshot, counts map[policy.RuleID]layer.Count) Status {
	s := Status{
		Present: r.present(), Fallback: policy.NoFallback, HiddenPorts: counts[policy.IDOf(policy.HiddenPorts)].Dropped,
		Interfaces: []InterfaceStatus{}, Rules: []RuleStatus{}, Drift: append(append([]string{}, r.drift()...), r.fast.Renamed...), Gaps: []Gap{},
	}
	if digest := cmp.Or(r.fast.Digest, r.table.Digest); !r.holdsOtherThan(digest) {
		s.Digest, s.LoadedAt = digest, r.fast.LoadedAt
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
	for _, rule := range rs.Counted() {
		s.Rules = append(s.Rules, RuleStatus{Name: rule.Name, Mode: rule.Mode, Count: counts[rule.ID()], Rate: rule.Rate.String(), Reject: rule.Reject})
	}
	s.Bans = r.banLayers(r.fast.Present, r.table.Present)
	if banned := counts[policy.IDOf(policy.BannedRule)]; s.Bans.Given || banned != (layer.Count{}) {
		s.Rules = append(s.Rules, RuleStatus{Name: policy.BannedRule, Mode: rs.Mode, Count: banned})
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
