package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"portguard/internal/control"
	"portguard/internal/state"
)

// trialAsk carries a trial from the control socket to the loop.
type trialAsk struct {
	control.TrialRequest
	loaded *Loaded
	answer chan error
}

// Try implements control.Daemon.
func (d *daemon) Try(ctx context.Context, request control.TrialRequest) error {
	loaded, err := Parse(state.Inputs{Path: d.config, Text: state.NewBlob(request.Text), Overrides: d.Source.Overrides})
	if err != nil {
		return err
	}
	ask := trialAsk{request, loaded, make(chan error, 1)}
	select {
	case d.trialAsks <- ask:
	case <-ctx.Done():
	}
	select {
	case err := <-ask.answer:
		return err
	case <-ctx.Done():
		return errors.New("the daemon is stopping; try again")
	}
}

// beginTrial records a trial before the next pass enforces it, so that it is undone even if we are killed.
func (d *daemon) beginTrial(ask trialAsk) {
	record := &state.Trial{
		Inputs: ask.loaded.Inputs, ID: ask.ID, Deadline: state.DeadlineIn(ask.Within),
		Unguarded: d.good == nil, Target: d.config,
	}
	record.Facts = d.cluster.facts
	if current := cmp.Or(d.file, d.good); current != nil {
		record.TargetSum = current.latest.Text.Sum()
	}
	var err error
	switch kernel, _ := d.Kernel(); {
	case d.asker != nil:
		err = errors.New("another trial is just starting; try again")
	case record.TargetSum == record.Text.Sum():
		err = fmt.Errorf("the daemon already has this policy from %s; to try a change, make it in a copy of that file", d.config)
	case kernel.Present && d.enforced == nil:
		err = fmt.Errorf("there would be no way back: %w", errUnknownInKernel)
	default:
		err = d.Store.BeginTrial(record)
	}
	if err != nil {
		ask.answer <- err
		return
	}
	d.trial, d.onTrial, d.asker = newCandidate(ask.loaded), record, ask.answer
	d.Logger.Info("trying a policy; `portguard confirm` keeps it", "within", ask.Within)
}

// resumeTrial goes on with the trial of the daemon before us. Any other ends with the first pass.
func (d *daemon) resumeTrial() {
	record, err := d.Store.LoadTrial()
	if errors.Is(err, state.ErrNotFound) {
		return
	}
	if err != nil || !record.Deadline.ThisBoot() {
		d.complain("trial", "an old trial cannot be cleared", d.Store.EndTrial())
		return
	}
	d.onTrial = record
	if record.Target != d.config || d.config == "" {
		return
	}
	if loaded, err := Replay(record.Inputs, d.Source.Overrides); err == nil {
		d.trial = newCandidate(loaded)
	}
}

// expireTrial drops the trial once its time is up or the file has changed, which is also how it is confirmed.
func (d *daemon) expireTrial() {
	switch {
	case d.trial == nil:
		return
	case d.file != nil && d.file.latest.Text.Same(d.onTrial.Text):
		d.Logger.Info("the trial is confirmed")
		d.file.proven = d.trial.proven
	case d.file != nil && d.file.latest.Text.Sum() != d.onTrial.TargetSum:
		d.Logger.Warn("the policy file was edited, which ends the trial")
	case d.onTrial.Deadline.Left() == 0:
		d.Logger.Warn("the trial was not confirmed in time; going back")
	default:
		return
	}
	d.trial = nil
}

// settleTrial answers whoever asked for the trial, and forgets a trial that is out of the kernel.
func (d *daemon) settleTrial() {
	var failure error
	switch {
	case d.asker != nil && d.trial == nil:
		failure = errors.New("the trial ended before it was enforced; allow it more time")
	case d.trial != nil && d.trial.proven == nil:
		if failure = cmp.Or(d.trial.problem(), d.passErr); errors.Is(failure, errAwaitingCluster) {
			return
		}
		d.trial = nil
	}
	undone := d.passErr == nil || errors.Is(d.passErr, errNoPolicy) && d.onTrial != nil && d.onTrial.Unguarded
	if d.onTrial != nil && d.trial == nil && undone {
		d.complain("trial", "the trial's record cannot be cleared", d.Store.EndTrial())
		d.onTrial = nil
	}
	if d.asker != nil {
		d.publish()
		d.asker <- failure
		d.asker = nil
	}
}
