package change

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"portguard/internal/agent"
	"portguard/internal/lock"
	"portguard/internal/state"
)

var errNoTrial = errors.New("no policy is on trial; one that was not confirmed in time has been undone, so apply it again")

// beginTrial arms the way back before it changes anything.
func (r *Request) beginTrial(w *agent.Writer, out *Outcome) error {
	unguarded, err := wayBack(w)
	if err != nil {
		return err
	}
	trial := &state.Trial{Inputs: out.Loaded.Inputs, ID: rand.Text(), Unguarded: unguarded}
	start, err := armTimer(r.Node, trial.ID)
	if err != nil {
		return err
	}
	defer start()
	trial.Deadline = state.DeadlineIn(r.ConfirmWithin)
	if err := w.Store.BeginTrial(trial); err != nil {
		return err
	}
	if err := out.enforce(w); err != nil {
		// An earlier trial has just lost its record, so it is undone as well.
		return errors.Join(err, rollBack(w))
	}
	return nil
}

// wayBack checks that what the kernel holds can be brought back, and reports whether that is nothing.
func wayBack(w *agent.Writer) (unguarded bool, err error) {
	if earlier, err := w.Store.LoadTrial(); err == nil && earlier.Deadline.ThisBoot() {
		return earlier.Unguarded, nil
	}
	kernel, err := w.Kernel()
	if err != nil || !kernel.Present {
		return true, err
	}
	saved, err := w.Store.Load()
	if err == nil && saved.Digest != kernel.Digest {
		err = errors.New("another one is")
	}
	if err != nil {
		return false, fmt.Errorf("a trial would have no way back, because the policy in the kernel is not saved in %s (%w); "+
			"apply that policy again first", w.Store.Dir, err)
	}
	return false, nil
}

// rollBack brings back what the kernel held before the trial.
func rollBack(w *agent.Writer) error {
	trial, _ := w.Store.LoadTrial()
	previous, err := w.Saved(state.Overrides{})
	switch {
	case trial != nil && trial.Unguarded, errors.Is(err, state.ErrNotFound):
		err = w.Unguard()
	case err == nil:
		_, err = w.Enforce(previous)
	}
	if err != nil {
		return fmt.Errorf("undo the trial: %w", err)
	}
	return w.Store.EndTrial()
}

// Confirm makes the policy on trial the last good one. If the daemon took the trial, its file is replaced.
func Confirm(ctx context.Context, node agent.Node) (out Outcome, err error) {
	w, err := node.Lock(ctx, "confirm")
	if held, ok := errors.AsType[*lock.HeldError](err); ok && held.Holder.Daemon {
		return confirmToDaemon(ctx, node, held.Holder)
	}
	if err != nil {
		return out, err
	}
	defer w.Close()
	trial, err := pendingTrial(w.Store)
	if err != nil {
		return out, err
	}
	if out.Loaded, err = agent.Replay(trial.Inputs, state.Overrides{}); err != nil {
		return out, err
	}
	if kernel, err := w.Kernel(); err != nil {
		return out, err
	} else if kernel.Digest != out.Loaded.Digest() {
		return out, errors.New("the kernel does not hold the policy on trial, so there is nothing to confirm; apply it again")
	}
	if out.Target = trial.Target; out.Target != "" {
		if err := install(trial); err != nil {
			return out, err
		}
	}
	return out, w.Keep(out.Loaded)
}

func pendingTrial(store *state.Store) (*state.Trial, error) {
	trial, err := store.LoadTrial()
	if errors.Is(err, state.ErrNotFound) || err == nil && trial.Deadline.Left() == 0 {
		return nil, errNoTrial
	}
	return trial, err
}
