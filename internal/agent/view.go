package agent

import (
	"context"
	"errors"
	"path/filepath"
	"sync"

	"portguard/internal/control"
	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/lock"
	"portguard/internal/state"
)

// view is what a process that holds no lock can find out about the guard.
type view struct {
	source Source
	store  *state.Store
	// daemon is nil if none runs; report is also nil if its state folder cannot be reached from here.
	daemon *lock.Holder
	report *control.Report
	// saved and trial may be nil. savedErr is set for a record that exists and cannot be used.
	saved    *state.Saved
	savedErr error
	trial    *state.Trial
	// wanted returns the file's present policy.
	wanted func() (*Loaded, error)

	// policy is the one in the kernel, or failing that the one that should be. It may be nil.
	policy *Loaded
	kernel loader.Status
}

func (n Node) look(ctx context.Context, source Source) (*view, error) {
	guard, err := loader.New(n.BPFFS)
	if err != nil {
		return nil, err
	}
	defer guard.Close()
	// A daemon that has moved on between two of our reads is no sign of trouble.
	for attempts := 3; ; attempts-- {
		v := &view{source: source}
		if err := v.readRecords(ctx, n.StateDir); err != nil {
			return nil, err
		}
		if err := v.readKernel(guard); err != nil {
			return nil, err
		}
		if attempts == 1 || v.enforcing() || v.report == nil || !v.report.Ready {
			return v, nil
		}
	}
}

func (v *view) readRecords(ctx context.Context, stateDir string) (err error) {
	if v.store, err = state.Find(stateDir); err != nil {
		return err
	}
	if v.daemon, err = lock.Daemon(); err != nil {
		return err
	}
	v.report, _ = control.Client{Dir: v.store.Dir}.Report(ctx)
	if v.report == nil && v.daemon != nil {
		if v.report, _ = (control.Client{Dir: v.daemon.StateDir}).Report(ctx); v.report != nil {
			v.store = &state.Store{Dir: v.daemon.StateDir}
		}
	}
	if v.saved, err = v.store.Load(); !errors.Is(err, state.ErrNotFound) {
		v.savedErr = err
	}
	if trial, err := v.store.LoadTrial(); err == nil && trial.Deadline.ThisBoot() {
		v.trial = trial
	}
	v.wanted = sync.OnceValues(v.loadWanted)
	return nil
}

// readKernel finds the policy that the kernel holds among those that are known. The kernel itself has only a digest.
func (v *view) readKernel(guard *loader.Guard) error {
	snapshot, err := host.Read()
	if err != nil {
		return err
	}
	if v.kernel, err = guard.Status(nil, snapshot); err != nil {
		return err
	}
	holds := func(l *Loaded) bool {
		return l != nil && l.Digest() == v.kernel.Digest && l.Disabled() != v.kernel.Present
	}
	if v.trial != nil {
		v.policy, _ = v.replay(v.trial.Inputs)
	}
	if !holds(v.policy) && v.saved != nil {
		v.policy, v.savedErr = v.replay(v.saved.Inputs)
	}
	if !holds(v.policy) {
		if wanted, _ := v.wanted(); holds(wanted) {
			v.policy = wanted
		}
	}
	if v.policy != nil && !v.policy.Disabled() {
		v.kernel, err = guard.Status(v.policy.Ruleset, snapshot)
	}
	return err
}

// replay prefers the daemon's facts, since it saves them only after it has enforced them.
func (v *view) replay(in state.Inputs) (*Loaded, error) {
	if v.report != nil && v.report.Facts != nil {
		in.Facts = *v.report.Facts
	}
	return Replay(in, state.Overrides{})
}

func (v *view) enforcing() bool {
	if v.policy != nil && v.policy.Disabled() {
		return !v.kernel.Present
	}
	return v.policy != nil && v.kernel.Enforcing
}

// daemonJudges reports whether the question is about the daemon's own file, which only it may be able to see.
func (v *view) daemonJudges() bool {
	if v.report == nil || v.source.Overrides.Over(v.report.Overrides) != v.report.Overrides {
		return false
	}
	path, _ := filepath.Abs(v.source.Path)
	return !v.source.Named || path == v.report.Config || v.report.Config == ""
}

// loadWanted reads the file as the last writer would: its path and its flags stand unless others are given.
func (v *view) loadWanted() (*Loaded, error) {
	source := v.source
	var last state.Inputs
	switch {
	case v.report != nil:
		last = state.Inputs{Path: v.report.Config, Overrides: v.report.Overrides}
	case v.trial != nil:
		last = v.trial.Inputs
	case v.saved != nil:
		last = v.saved.Inputs
	}
	if v.report != nil && v.report.Facts != nil {
		last.Facts = *v.report.Facts
	}
	source.Overrides = source.Overrides.Over(last.Overrides)
	fromFile := last.Path != ""
	if fromFile && !source.Named {
		source.Path = last.Path
	}
	if v.daemonJudges() && v.report.Config == "" {
		source.Cluster = v.report.Cluster
	}
	loaded, err := source.Load()
	if errors.Is(err, ErrNoFile) && !fromFile && len(last.Text.Bytes()) > 0 {
		// With no file, the policy that was given on the command line is the one that is wanted.
		return Replay(last, source.Overrides)
	}
	if err != nil {
		return nil, err
	}
	return loaded.WithFacts(last.Facts)
}
