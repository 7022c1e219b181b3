package agent

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"portguard/internal/loader"
	"portguard/internal/members"
	"portguard/internal/members/feed"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// Options says how a policy is applied.
type Options struct {
	// Force applies a policy that would otherwise be held.
	Force bool
	// DryRun gives the same answer, and changes nothing.
	DryRun bool
	// ConfirmWithin makes the change a trial, unless it is zero.
	ConfirmWithin time.Duration
	TrialID       string
	// SSHConnection is the variable of that name.
	SSHConnection string

	// target is the file of the daemon that carries the change out.
	target string
}

// Outcome is what a command did. Its warnings count also when there is an error.
type Outcome struct {
	// Changed is set if the kernel, or what a boot restores, is not as it was.
	Changed bool
	// Revision is the policy that is now enforced, if there is one and the command knows it.
	Revision *state.Revision `json:"-"`
	loader.Result
	OnTrial bool
	// Target is the daemon's policy file, if confirming the trial puts Text there.
	Target string
	Text   []byte
}

// recording gathers what the loader says during a command.
func (r *reconciler) recording(out *Outcome) (stop func()) {
	loaded := r.loaded
	r.loaded = func(previous *state.Revision, result loader.Result) {
		out.Result, out.Revision = result, r.enforced
		out.Warnings = slices.Concat(result.Warnings, r.host.UnmatchedVia(r.enforced.Ruleset))
		out.Changed = out.Changed || result.Reloaded || len(result.Repairs) > 0
		loaded(previous, result)
	}
	return func() { r.loaded = loaded }
}

// apply enforces a request, and keeps it unless it is on trial.
func (r *reconciler) apply(request *config.Request, options Options) (out Outcome, err error) {
	next, err := state.Resolve(request, r.in.Facts)
	if err != nil {
		return out, err
	}
	if len(next.Facts.Unfetched(request.Policy)) > 0 && !options.Force {
		return out, fmt.Errorf("%s\nnothing was changed; to go ahead without those members, add --force", strings.Join(feedTrouble(r.in), "\n"))
	}
	defer func() { out.Warnings = append(out.Warnings, feedTrouble(r.in)...) }()
	next.Applied, out.Revision = r.wallClock(), next
	c := change{next: next, intent: commanded, sshConnection: options.SSHConnection}
	if options.Force {
		c.intent = forced
	}
	alreadyGood, inKernel := r.isGood(next, options), r.holds(next)
	if out.OnTrial = options.ConfirmWithin > 0 && (!alreadyGood || r.unknown != nil); out.OnTrial {
		out.Changed, out.Target = !inKernel || !r.onTrial() || !r.Trial.Revision.Same(request), options.target
	} else {
		out.Changed = !inKernel || !alreadyGood || r.Trial != nil
	}
	if out.Warnings, err = r.check(c); err != nil {
		// The policy's warnings would say that rules only audit, while they enforce as before.
		return Outcome{}, err
	}
	if out.OnTrial && (r.unknown != nil || r.Good == nil && r.Trial != nil && !r.Trial.Unguarded) {
		return out, errors.New("a trial would have no way back, because the policy in the kernel is not saved; apply that policy again first")
	}
	if options.DryRun {
		out.Warnings = append(out.Warnings, r.host.UnmatchedVia(next.Ruleset)...)
		return out, nil
	}
	defer r.recording(&out)()
	if out.OnTrial {
		err = r.beginTrial(c, options)
	} else {
		err = r.enforce(c)
	}
	if err != nil {
		return out, fmt.Errorf("%w\nwhat the kernel enforced before is unchanged", err)
	}
	if out.OnTrial {
		return out, nil
	}
	r.keep(next)
	r.markConfirmed(request)
	if err := r.commit(); out.Changed || err == nil {
		return out, err
	}
	out.Warnings = append(out.Warnings, r.saveErr.Error())
	return out, nil
}

func feedTrouble(in members.Inputs) (details []string) {
	for _, gap := range in.Gaps {
		if gap.Name == feed.Gap {
			details = append(details, gap.Detail)
		}
	}
	return details
}

// isGood reports whether keeping a revision would leave the last good policy, and the daemon's file, as they are.
func (r *reconciler) isGood(next *state.Revision, options Options) bool {
	if file := r.in.File; options.target != "" && (file == nil || file.Err != nil || !file.Request.Same(&next.Request)) {
		return false
	}
	if r.Good == nil {
		return next.Disabled() && r.damage == nil
	}
	return r.Good.Same(&next.Request)
}

// commit saves what a command has kept, and stops the timer of any trial that this ends.
func (r *reconciler) commit() error {
	// The next process could not tell this policy from a trial whose record stays, and would undo it unannounced.
	var passesForTrial bool
	if r.save(); r.saveErr != nil && r.Good != nil {
		stored, _ := r.store.Load()
		passesForTrial = stored.Trial != nil && stored.Trial.Revision.Digest == r.Good.Digest
	}
	if passesForTrial && !r.follows {
		return fmt.Errorf("the policy is still on trial, and will be undone: %w", r.saveErr)
	}
	switch r.stopTimers(""); {
	case r.saveErr == nil:
		return nil
	case passesForTrial:
		return fmt.Errorf("the policy is enforced, but counts as a trial again if the daemon stops before it is saved: %w", r.saveErr)
	case r.Good != nil && r.Good.Disabled():
		return fmt.Errorf("the guard is out of the kernel, but a reboot may bring it back: %w", r.saveErr)
	}
	return fmt.Errorf("the policy is enforced, but a reboot will not bring it back: %w", r.saveErr)
}

// confirm makes the policy on trial the last good one. Confirming again changes nothing.
func (r *reconciler) confirm(dryRun bool) (out Outcome, err error) {
	if r.Trial == nil {
		if r.unknown != nil || r.Unconfirmed == nil && r.Good == nil || r.Unconfirmed != nil && r.Unconfirmed.Latest {
			return out, errNoTrial
		}
		if dryRun {
			return out, nil
		}
		return out, r.commit()
	}
	trial := r.Trial
	if config.IsObject(trial.Target) {
		return out, errRolledOut(trial.Target)
	}
	found, err := r.kernel.Status(nil, r.host)
	if err != nil {
		return out, err
	}
	tried := trial.Revision.HasDigest(found.Digest) || trial.Revision.Disabled() && !found.Present
	if !tried || r.trialOver || r.now().Until(trial.Deadline) == 0 {
		return out, errNoTrial
	}
	out = Outcome{Changed: true, Revision: trial.Revision, Target: trial.Target, Text: trial.Revision.Text.Bytes()}
	if dryRun {
		return out, nil
	}
	r.keepTrial()
	return out, r.commit()
}

// rollback undoes the trial, if there is one.
func (r *reconciler) rollback() (out Outcome, err error) {
	if r.Trial == nil {
		if r.unknown != nil {
			err = errors.New("the kernel holds a policy that is not saved here, and there is no way back from it; " +
				"give the --state-dir that it was applied with, or replace it with `portguard apply`")
		}
		return out, err
	}
	defer r.recording(&out)()
	r.endTrial()
	if err := r.maintain(); r.Trial != nil {
		r.save()
		return out, fmt.Errorf("undo the trial: %w", err)
	}
	out.Changed, out.Revision = true, r.Good
	// What is saved is what the kernel holds again, and the trial's record counts only while the kernel holds that.
	if r.save(); r.saveErr != nil {
		out.Warnings = append(out.Warnings, r.saveErr.Error())
	}
	return out, nil
}

// restore enforces the last good policy. If that is damaged and the kernel is empty, as at boot, it enforces the file.
func (r *reconciler) restore(force bool, readFile func() (*config.Request, error)) (out Outcome, err error) {
	if force {
		r.unknown = nil
	}
	undone := r.Trial != nil
	if undone {
		r.endTrial()
	}
	defer r.recording(&out)()
	err = r.maintain()
	if undone && r.Trial == nil {
		out.Warnings = append(out.Warnings, "the trial is undone")
	}
	if err == nil && r.upkeep.err != nil {
		err = fmt.Errorf("%s is restored as it was saved, without the flags: %w", r.Good.Origin(), r.upkeep.err)
	}
	// The state directory may be read-only this early in a boot.
	if r.save(); r.saveErr != nil {
		out.Warnings = append(out.Warnings, r.saveErr.Error())
	}
	if r.damage == nil || !errors.Is(err, ErrNothingSaved) {
		return out, err
	}
	if request, err := readFile(); err == nil && r.unknown == nil {
		if next, err := state.Resolve(request, r.in.Facts); err == nil && r.enforce(change{next: next, intent: edited}) == nil {
			return out, fmt.Errorf("%w\n%s is enforced in its place", r.damage, next.Origin())
		}
	}
	return out, fmt.Errorf("%w\nwhat the kernel enforces is unchanged", r.damage)
}

// remove takes away the guard and all that is saved. The kernel goes first, so that after a failure a boot still closes the ports.
func (r *reconciler) remove() (out Outcome, err error) {
	out.Changed = r.Good != nil || r.Trial != nil || r.damage != nil
	defer r.recording(&out)()
	next := disabled()
	if err := r.enforce(change{next: next, intent: forced}); err != nil {
		return out, err
	}
	r.keep(next)
	r.Unconfirmed = nil
	return out, r.commit()
}
