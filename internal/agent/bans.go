package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/state"
)

var errTooManyBans = fmt.Errorf("that would pass the limit of %d bans, so nothing was banned; put long lists under `block`", policy.MaxBans)

// BanOptions says how addresses are banned.
type BanOptions struct {
	// For is zero for a ban that never ends.
	For    time.Duration
	Reason string
	// Force bans an SSH peer too.
	Force bool
	// SSHConnection is the variable of that name.
	SSHConnection string
}

// BanOutcome is what `ban` or `unban` did. Its warnings count also when there is an error.
type BanOutcome struct {
	// Changed holds the prefixes whose bans are not as they were.
	Changed  []netip.Prefix
	Warnings []string
}

func (out *BanOutcome) warn(err error) {
	if err != nil {
		out.Warnings = append(out.Warnings, err.Error())
	}
}

// Ban bans all of the prefixes or none, and shortens no ban. It takes neither the guard's lock nor the daemon's time.
func (n Node) Ban(ctx context.Context, prefixes []netip.Prefix, options BanOptions) (out BanOutcome, err error) {
	s, err := n.newSession()
	if err != nil {
		return out, err
	}
	defer s.close()
	saved, err := s.checkBan(prefixes, options, &out)
	if err != nil || len(prefixes) == 0 {
		return out, err
	}
	after, err := s.bans.edit(ctx, prefixes, &out, func(prefix netip.Prefix, old *state.Ban) *state.Ban {
		ban := state.Ban{Ban: policy.Ban{Prefix: prefix}, Since: s.bans.now, Reason: options.Reason}
		if options.For > 0 {
			ban.Until = ban.Since.Add(options.For)
		}
		if old == nil || ban.Outlasts(old.Ban) || ban.Until.Equal(old.Until) && ban.Reason != "" && ban.Reason != old.Reason {
			return &ban
		}
		return nil
	})
	if err != nil {
		return out, err
	}
	out.warn(s.guard.SpareOwnFlows(forKernel(after, s.bans.now)))
	if h, err := host.Read(); err == nil && !s.guard.HoldsBans(h) {
		out.warn(errors.New("the ban is saved, but drops nothing until the policy is in the kernel; `portguard status` says why it is not"))
	} else if saved.Mode == policy.Audit {
		out.warn(errors.New("the mode is audit, so bans drop nothing"))
	}
	return out, nil
}

func (s *session) checkBan(prefixes []netip.Prefix, options BanOptions, out *BanOutcome) (state.Glance, error) {
	saved, err := s.dir.Glance(prefixes)
	switch privilege := s.guard.CheckPrivilege(); {
	case privilege != nil:
		return saved, privilege
	case !saved.Saved:
		return saved, fmt.Errorf("a ban needs a policy, and none is saved in %s; apply one, or give the --state-dir that it was applied with", s.dir.Dir)
	case saved.InCluster.IsValid() && saved.InCluster.IsSingleIP():
		return saved, fmt.Errorf("%s is a member of the zone `cluster`, which no ban may cut off; nothing was banned", saved.InCluster.Addr())
	case saved.InCluster.IsValid():
		return saved, fmt.Errorf("%s holds a member of the zone `cluster`, which no ban may cut off; nothing was banned", saved.InCluster)
	case err != nil: // The layers spare the members in any case.
		out.warn(fmt.Errorf("members of `cluster` were not looked for: %w", err))
	}
	if options.Force {
		return saved, nil
	}
	peer, err := inventory.SSHPeerAmong(addrset.Of(prefixes...), options.SSHConnection)
	if peer.IsValid() {
		return saved, fmt.Errorf("that would cut the SSH connection from %s, so nothing was banned; to go ahead, add --force", peer)
	} else if err != nil {
		out.warn(fmt.Errorf("SSH connections were not checked: %w", err))
	}
	return saved, nil
}

// Unban lifts the bans on just these prefixes. With a reason it lifts only bans that carry it, and with nil prefixes all of those.
func (n Node) Unban(ctx context.Context, prefixes []netip.Prefix, reason string) (out BanOutcome, err error) {
	s, err := n.newSession()
	if err != nil {
		return out, err
	}
	defer s.close()
	if err := s.guard.CheckPrivilege(); err != nil {
		return out, err
	}
	if prefixes == nil {
		list, err := s.dir.ReadBans(time.Now(), nil)
		if err != nil {
			return out, err
		}
		for _, ban := range list.Bans {
			if ban.Reason == reason {
				prefixes = append(prefixes, ban.Prefix)
			}
		}
	}
	if len(prefixes) == 0 {
		return out, nil
	}
	if saved, _ := s.dir.Glance(nil); !saved.Saved && !s.dir.HasBanLog() {
		if h, err := host.Read(); err == nil && s.guard.HoldsBans(h) {
			return out, fmt.Errorf("the kernel's bans are not saved in %s; give the --state-dir that they were made with", s.dir.Dir)
		}
		return out, nil
	}
	after, err := s.bans.edit(ctx, prefixes, &out, func(prefix netip.Prefix, old *state.Ban) *state.Ban {
		if old == nil || reason != "" && old.Reason != reason {
			return nil
		}
		return new(state.Lifted(prefix))
	})
	lifted := addrset.Of(prefixes...)
	if i := slices.IndexFunc(after, func(ban state.Ban) bool { return lifted.Overlaps(ban.Prefix) }); i >= 0 && reason == "" {
		out.warn(fmt.Errorf("the ban on %s stays, and holds some of the same addresses", after[i].Prefix))
	}
	return out, err
}

// Bans returns the bans that have not ended.
func (n Node) Bans() (state.BanList, error) { return n.readBans(nil) }

// BanOn returns the ban that keeps an address out longest, or nil.
func (n Node) BanOn(addr netip.Addr) (longest *state.Ban, err error) {
	list, err := n.readBans(func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
	for i, ban := range list.Bans {
		if longest == nil || ban.Outlasts(longest.Ban) {
			longest = &list.Bans[i]
		}
	}
	return longest, err
}

func (n Node) readBans(keep func(netip.Prefix) bool) (state.BanList, error) {
	dir, err := state.Open(n.StateDir)
	if err != nil {
		return state.BanList{}, err
	}
	return dir.ReadBans(time.Now(), keep)
}

// edit changes the bans on some prefixes, in the log and then in the kernel. decide gives the record to add, or nil.
// It returns the bans that now lie around the prefixes.
func (k *banKeeper) edit(ctx context.Context, prefixes []netip.Prefix, out *BanOutcome, decide func(netip.Prefix, *state.Ban) *state.Ban) (after []state.Ban, err error) {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	prefixes = slices.Compact(prefixes)
	log, err := k.lock(ctx, turnTime)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, log.Close()) }()
	before, err := k.around(prefixes)
	if err == nil && mayLackBans(before) {
		out.warn(k.mend(log, nil))
		before, err = k.around(prefixes)
	}
	if err != nil {
		return nil, err
	}

	live := slices.DeleteFunc(slices.Clone(before.Bans), func(ban state.Ban) bool { return !ban.LastsBeyond(k.now) })
	var records []state.Ban
	for _, prefix := range prefixes {
		var old *state.Ban
		if i, found := slices.BinarySearchFunc(live, prefix, func(ban state.Ban, p netip.Prefix) int { return ban.Prefix.Compare(p) }); found {
			old = &live[i]
		}
		if record := decide(prefix, old); record != nil {
			records = append(records, *record)
		}
	}
	after = state.LatestBans(slices.Concat(live, records), k.now)
	was, flat := forKernel(before.Bans, k.now), forKernel(after, k.now)
	// Only near the limit does it take all the bans to tell.
	if len(after) > len(live) && before.Records+max(len(records), len(flat)) > policy.MaxBans {
		if err := k.checkLimit(records); err != nil {
			return nil, err
		}
		log.Untidy = true
	}
	if err := log.Append(records); err != nil {
		return nil, fmt.Errorf("%w; nothing was changed", err)
	}
	for _, record := range records {
		out.Changed = append(out.Changed, record.Prefix)
	}
	if err := k.kernel.ChangeBans(was, flat); err != nil {
		return nil, fmt.Errorf("the change is saved, and the daemon or `portguard restore` tries it again, but a layer has refused it: %w", err)
	}
	return after, nil
}

// around returns the bans on the sorted prefixes, and the networks that are flattened together with them.
// Those that have just ended are among them, since a layer may still hold them.
func (k *banKeeper) around(prefixes []netip.Prefix) (list state.BanList, err error) {
	for region := addrset.Of(prefixes...); ; {
		list, err = k.dir.ReadBans(k.now.Add(-loader.BanSlack), func(prefix netip.Prefix) bool {
			keep := region.Overlaps(prefix)
			if keep && prefix.IsSingleIP() {
				_, keep = slices.BinarySearchFunc(prefixes, prefix, netip.Prefix.Compare)
			}
			return keep
		})
		var found addrset.Builder
		for _, ban := range list.Bans {
			found.AddPrefix(ban.Prefix)
		}
		wider := region.Union(found.Set())
		if wider.Equal(region) {
			return list, err
		}
		region = wider
	}
}

func (k *banKeeper) checkLimit(records []state.Ban) error {
	list, err := k.dir.ReadBans(k.now, nil)
	if all := state.LatestBans(append(list.Bans, records...), k.now); len(all) > policy.MaxBans || len(forKernel(all, k.now)) > policy.MaxBans {
		return errTooManyBans
	}
	return err
}
