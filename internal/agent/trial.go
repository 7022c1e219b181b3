package agent

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"portguard/internal/loader"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// Bounds on what a trial's record remembers.
const mostDigests, mostKeys = 8, 1024

var errNoTrial = errors.New("no policy is on trial: the kernel does not hold one that can still be confirmed; " +
	"if a trial has been undone, apply its policy again")

// errUnconfirmed names the file that has to change: a zone file, if the text is the last good one.
func (r *reconciler) errUnconfirmed(request *config.Request) error {
	culprit := request.Origin()
	if r.Good != nil && r.Good.Text.Same(request.Text) {
		for _, path := range slices.Sorted(maps.Keys(request.Files)) {
			if r.unconfirmed(&config.Request{Text: request.Text, Overrides: r.Good.Overrides, Files: map[string]config.Blob{path: request.Files[path]}}) {
				culprit = path
			}
		}
	}
	return held("what %s holds was part of a trial that was undone; change it, or enforce it with `portguard apply --config %s`", culprit, request.Origin())
}

func (r *reconciler) onTrial() bool { return r.Trial != nil && !r.trialOver }

// resumeTrial keeps a recorded trial only while the kernel holds it, so that it is undone once and over nothing newer.
func (r *reconciler) resumeTrial(found loader.Status) {
	trial := r.Trial
	if trial == nil {
		return
	}
	if r.Good == nil && trial.Previous != nil {
		r.Good, r.damage = trial.Previous, nil
	}
	if r.Good != nil && r.Good.Same(&trial.Revision.Request) {
		// A confirmation was cut short.
		r.Trial = nil
		r.markConfirmed(&r.Good.Request)
		return
	}
	r.markUnconfirmed(&trial.Revision.Request)
	inKernel := trial.Revision.HasDigest(found.Digest) || found.Present && found.Digest == "" ||
		!found.Present && trial.Revision.Disabled() || slices.Contains(trial.Earlier, found.Digest)
	rebooted := trial.Deadline.Boot != r.now().Boot
	if rebooted {
		r.markEditedZoneFiles()
	}
	if !inKernel || rebooted {
		r.Trial = nil
	}
}

// beginTrial records the way back before it changes anything. A second trial goes back to where the first would have.
func (r *reconciler) beginTrial(c change, options Options) error {
	trial := state.Trial{ID: options.TrialID, Deadline: r.now(), Unguarded: r.Good == nil || r.Good.Disabled()}
	if trial.Deadline.Uptime += options.ConfirmWithin; !trial.Unguarded {
		trial.Previous = r.Good
	}
	if options.target != "" {
		trial.Target = options.target
		if file := r.in.File; file != nil && file.Request != nil {
			trial.TargetSum = file.Request.Text.Sum()
		}
	}
	before := r.State
	r.Trial = succeeding(before.Trial, trial, c.next)
	r.markUnconfirmed(&c.next.Request)
	r.save()
	// The checks compare with what the kernel holds, not with the record of what it may come to hold.
	recorded, err := r.State, r.saveErr
	if r.State = before; err == nil {
		err = r.enforce(c)
	}
	if err != nil {
		r.save()
		return err
	}
	r.State, r.trialOver = recorded, false
	r.stopTimers(trial.ID)
	return nil
}

// succeeding returns a trial of next that is also recognised while the kernel still holds the one before it.
func succeeding(before *state.Trial, trial state.Trial, next *state.Revision) *state.Trial {
	trial.Revision = next
	if before != nil {
		trial.Earlier = lastOf(append(slices.Clone(before.Earlier), before.Revision.Digest), mostDigests)
	}
	return &trial
}

// judgeTrial ends the trial once its time is up or the daemon's file has changed, which can also confirm it.
func (r *reconciler) judgeTrial() {
	if !r.onTrial() {
		return
	}
	trial, file := r.Trial, r.in.File
	changed := file != nil && file.Request != nil && file.Request.Text.Sum() != trial.TargetSum
	switch {
	case changed && file.Request.Text.Same(trial.Revision.Text) && r.enforced == trial.Revision:
		r.keepTrial()
		r.stopTimers("")
	case changed:
		r.trialOver = true
	case r.now().Until(trial.Deadline) == 0:
		r.endTrial()
	}
}

func (r *reconciler) keepTrial() {
	confirmed := *r.Trial.Revision
	confirmed.Applied, r.enforced = r.wallClock(), &confirmed
	r.keep(&confirmed)
	r.markConfirmed(&confirmed.Request)
}

// endTrial starts the way back.
func (r *reconciler) endTrial() {
	r.trialOver = true
	r.markEditedZoneFiles()
}

// markEditedZoneFiles undoes, with a trial, the zone files that were edited for it or during it.
func (r *reconciler) markEditedZoneFiles() {
	if r.Good == nil {
		return
	}
	onDisk := r.Good.Request
	onDisk.Files = map[string]config.Blob{}
	for path := range r.Good.Files {
		if data, err := r.readFile(path); err == nil {
			onDisk.Files[path] = config.NewBlob(data)
		}
	}
	r.markUnconfirmed(&onDisk)
}

// dropTrial forgets a trial that is out of the kernel.
func (r *reconciler) dropTrial() {
	if r.Trial != nil {
		r.Trial, r.trialOver = nil, false
		r.stopTimers("")
	}
}

// unconfirmed reports whether a request differs from the last good policy by something that was tried and undone.
func (r *reconciler) unconfirmed(request *config.Request) bool {
	keys := state.Keys(request)
	if r.Good != nil {
		keys = without(keys, state.Keys(&r.Good.Request))
	}
	return r.Unconfirmed != nil && len(without(keys, r.Unconfirmed.Keys)) < len(keys)
}

func (r *reconciler) markUnconfirmed(request *config.Request) {
	known, keys := cmp.Or(r.Unconfirmed, &state.Unconfirmed{}).Keys, state.Keys(request)
	if r.Good != nil {
		keys = without(keys, state.Keys(&r.Good.Request))
	}
	r.setUnconfirmed(true, lastOf(slices.Concat(known, without(keys, known)), mostKeys))
}

func (r *reconciler) markConfirmed(request *config.Request) {
	if r.Unconfirmed != nil {
		r.setUnconfirmed(false, without(r.Unconfirmed.Keys, state.Keys(request)))
	}
}

// forgetUnconfirmed is for a file that holds none of it: to write such a text there later is a new word.
func (r *reconciler) forgetUnconfirmed() {
	if r.Unconfirmed != nil {
		r.setUnconfirmed(r.Unconfirmed.Latest, nil)
	}
}

func (r *reconciler) setUnconfirmed(latest bool, keys []string) {
	if old := r.Unconfirmed; old == nil || old.Latest != latest || !slices.Equal(old.Keys, keys) {
		r.Unconfirmed = &state.Unconfirmed{Latest: latest, Keys: keys}
	}
}

func without(items, others []string) []string {
	return slices.DeleteFunc(slices.Clone(items), func(item string) bool { return slices.Contains(others, item) })
}

func lastOf(items []string, most int) []string { return items[max(0, len(items)-most):] }
