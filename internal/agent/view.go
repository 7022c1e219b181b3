package agent

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"sync"

	"portguard/internal/loader"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// view is what a process that holds no lock can find out about the guard. Its reconciler only reads.
type view struct {
	*session
	source config.Source
	// daemon is nil if none runs; report is also nil if its state directory cannot be reached from here.
	daemon *state.Holder
	report *report
	// wanted returns the file's present policy.
	wanted func() (*state.Revision, error)

	// policy is the one in the kernel, or failing that the one that should be. It may be nil.
	policy *state.Revision
	found  loader.Status
}

func (n Node) look(ctx context.Context, source config.Source) (*view, error) {
	// A daemon that has moved on between two of our reads is no sign of trouble.
	for attempts := 3; ; attempts-- {
		s, err := n.newSession()
		if err != nil {
			return nil, err
		}
		v := &view{session: s, source: source}
		err = v.read(ctx)
		if s.close(); err != nil || attempts == 1 || v.enforcing() || v.report == nil || !v.report.Ready {
			return v, err
		}
	}
}

func (v *view) read(ctx context.Context) (err error) {
	if v.daemon, err = state.Daemon(); err != nil {
		return err
	}
	v.report, _ = client{v.dir.Dir}.report(ctx)
	if v.report == nil && v.daemon != nil {
		if v.report, _ = (client{v.daemon.StateDir}).report(ctx); v.report != nil {
			v.dir = &state.Store{Dir: v.daemon.StateDir}
			v.store = v.dir
		}
	}
	if err := v.open(nil); err != nil {
		return err
	}
	if v.report != nil {
		v.in.Facts = withAnswersOf(v.report.Facts, v.in.Facts)
	}
	v.wanted = sync.OnceValues(v.readWanted)
	if v.policy = v.enforced; v.policy == nil {
		v.policy = cmp.Or(v.identify(), v.Good)
	}
	if v.policy == nil {
		v.found, err = v.kernel.Status(nil, v.host)
	} else {
		v.found, err = v.kernel.Status(v.policy.Ruleset, v.host)
	}
	return err
}

// identify looks for the policy in the kernel among those that are not saved. The kernel itself has only a digest.
func (v *view) identify() *state.Revision {
	wanted, _ := v.wanted()
	if v.unknown == nil {
		if wanted != nil && wanted.Disabled() && v.holds(wanted) {
			return wanted
		}
		return nil
	}
	if wanted != nil && wanted.HasDigest(v.unknown.Digest) {
		return wanted
	}
	// The daemon saves new facts only after it has enforced them.
	if v.follows = true; v.Good != nil && v.refreshed(v.Good).HasDigest(v.unknown.Digest) {
		return v.refreshed(v.Good)
	}
	return nil
}

func (v *view) enforcing() bool { return v.policy != nil && shows(v.found, v.policy) }

// daemonJudges reports whether the question is about the daemon's own file, which only it may be able to see.
func (v *view) daemonJudges() bool {
	if v.report == nil || v.source.Overrides.Changes(v.report.Overrides) {
		return false
	}
	path, _ := filepath.Abs(v.source.Path)
	return !v.source.Named || path == v.report.Config || v.report.Config == ""
}

// readWanted reads the file as the last writer would: its path and its flags stand unless others are given.
func (v *view) readWanted() (*state.Revision, error) {
	source := v.source
	if current := v.current(); current != nil && config.IsObject(current.Path) && (v.report == nil && !source.Named || v.daemonJudges() && v.report.Follows != "") {
		return current, nil
	}
	var last config.Request
	if v.report != nil {
		last = config.Request{Path: v.report.Config, Overrides: v.report.Overrides}
	} else if current := v.current(); current != nil {
		last = current.Request
	}
	source.Overrides = source.Overrides.Over(last.Overrides)
	if last.Path != "" && !source.Named {
		source.Path = last.Path
	}
	if v.daemonJudges() && v.report.Config == "" {
		source.Cluster = v.report.Cluster
	}
	request, err := source.Read()
	if errors.Is(err, config.ErrNoFile) && last.Path == "" && len(last.Text.Bytes()) > 0 {
		// With no file, the policy that was given on the command line is the one that is wanted.
		request, err = last.Reparse(source.Overrides)
	}
	if err != nil {
		return nil, err
	}
	return state.Resolve(request, v.in.Facts)
}
