package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/state"
)

const (
	// The bans are compared again after banRestFactor times as long as that took, so that many cost little.
	banRestFactor = 200
	// banPatience bounds a pass's wait for a command that is changing the bans.
	banPatience = 3 * time.Second
	// The log is compacted once more than mostDeadBans of its records no longer count, and most of them.
	mostDeadBans = 1000
	gapBans      = "bans"
)

// DamagedBans is the warning about a log that could not be read whole.
const DamagedBans = "the saved bans are damaged: those that can be read or that the kernel holds are kept, and any others are lost"

// banKeeper keeps the layers' bans in step with the log. Whoever changes either holds the log's lock.
type banKeeper struct {
	kernel *loader.Guard
	dir    *state.Store
	// now is the moment at which bans are judged to have ended or not.
	now     time.Time
	compare time.Time
	// count and trouble are what the last comparison found.
	count   int
	trouble error
}

func (k *banKeeper) lock(ctx context.Context, patience time.Duration) (*state.BanLog, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	log, err := k.dir.LockBans(ctx)
	k.now = time.Now().Round(0)
	return log, err
}

// keep follows each load of a policy. A layer that is new gets the bans at once; other damage is looked for now and then.
func (k *banKeeper) keep(layers loader.BanLayers, h *host.Snapshot) error {
	started := time.Now()
	switch {
	case !layers.Given && (!layers.Bare || !k.dir.HasBanLog()):
		k.count, k.trouble = 0, nil
	case layers.Bare || !started.Before(k.compare):
		k.trouble = nil
		err := k.match(layers, h)
		if k.compare = started.Add(banRestFactor * time.Since(started)); err != nil {
			k.compare, k.trouble = started, fmt.Errorf("some bans may not be enforced: %w", err)
		}
	}
	return k.trouble
}

// match takes no lock for the slow part. If a command comes between, what it did is only done again.
func (k *banKeeper) match(layers loader.BanLayers, h *host.Snapshot) error {
	var held loader.HeldBans
	var unread error
	if layers.Given {
		held, unread = k.kernel.HeldBans(h)
	}
	now := time.Now()
	list, err := k.dir.ReadBans(now, nil)
	if err != nil {
		return errors.Join(unread, err)
	}
	k.count = len(list.Bans)
	untidy := list.Records-k.count > max(mostDeadBans, k.count)
	if !list.Damaged && !untidy && (layers.Given || k.count == 0) && held.Match(forKernel(list.Bans, now)) {
		return unread
	}
	log, err := k.lock(context.Background(), banPatience)
	if err != nil {
		return errors.Join(unread, err)
	}
	log.Untidy = untidy
	return errors.Join(unread, k.mend(log, held), log.Close())
}

func mayLackBans(list state.BanList) bool { return list.Damaged || list.Records == 0 }

// mend makes the layers hold what the log does. A log that is damaged or lost first takes in what they hold, so that lifts no ban.
// held is read now if it is nil.
func (k *banKeeper) mend(log *state.BanLog, held loader.HeldBans) (trouble error) {
	if held == nil {
		h, err := host.Read()
		if err != nil {
			return err
		}
		held, trouble = k.kernel.HeldBans(h)
	}
	list, err := k.dir.ReadBans(k.now, nil)
	if err != nil {
		return err
	}
	if mayLackBans(list) {
		var found []state.Ban
		for _, ban := range held.Beyond(forKernel(list.Bans, k.now)) {
			found = append(found, state.Ban{Ban: ban, Since: k.now, Reason: "found in the kernel"})
		}
		list.Bans, trouble = state.LatestBans(append(list.Bans, found...), k.now), errors.Join(trouble, log.Append(found))
	}
	if list.Damaged {
		log.Untidy, trouble = true, errors.Join(trouble, errors.New(DamagedBans))
	}
	return errors.Join(trouble, k.kernel.MatchBans(held, forKernel(list.Bans, k.now)))
}

// forKernel flattens sorted bans. A clock that is behind, as it can be at boot, makes none longer than it was at first.
func forKernel(bans []state.Ban, now time.Time) []policy.Ban {
	plain := make([]policy.Ban, len(bans))
	for i, ban := range bans {
		if plain[i] = ban.Ban; !ban.Until.IsZero() && now.Before(ban.Since) {
			plain[i].Until = now.Add(ban.Until.Sub(ban.Since))
		}
	}
	return loader.Flatten(plain)
}
