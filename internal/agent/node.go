package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/members"
	"portguard/internal/members/feed"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// turnTime bounds the wait for another command that is changing the guard.
const turnTime = time.Minute

// Node is the guard of this network namespace, as a command sees it.
type Node struct {
	StateDir, BPFFS string
}

// session is a reconciler on the real kernel and state directory.
type session struct {
	reconciler
	guard *loader.Guard
	dir   *state.Store
	lock  *state.Lock
	bans  banKeeper
}

func (n Node) newSession() (s *session, err error) {
	s = new(session)
	if s.dir, err = state.Open(n.StateDir); err != nil {
		return nil, err
	}
	if s.guard, err = loader.New(n.BPFFS); err != nil {
		return nil, err
	}
	s.bans = banKeeper{kernel: s.guard, dir: s.dir}
	s.machine = machine{
		kernel: s.guard, store: s.dir, readHost: host.Read, readFile: config.ReadFile, cuts: n.Cuts,
		now: state.Now, wallClock: time.Now, stopTimers: state.StopTimers, keepBans: s.bans.keep,
	}
	s.loaded = func(*state.Revision, loader.Result) {}
	return s, nil
}

// write waits its turn to change the guard. Beside a daemon it fails with a state.BusyError.
func (n Node) write(ctx context.Context, self state.Holder, timers *state.Trial) (*session, error) {
	s, err := n.newSession()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, turnTime)
	defer cancel()
	// A command that cannot succeed leaves no mark in the state directory.
	if _, err = s.guard.Counts(); !errors.Is(err, loader.ErrNoPrivilege) {
		s.lock, err = s.dir.Lock(ctx, self)
	}
	if err == nil {
		err = s.open(timers)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// forApply takes no lock for a dry run, which leaves no mark in the state directory either.
func (n Node) forApply(ctx context.Context, dryRun bool) (*session, error) {
	if !dryRun {
		return n.write(ctx, state.Holder{Command: "apply"}, nil)
	}
	if daemon, _ := state.Daemon(); daemon != nil {
		return nil, &state.BusyError{Holder: *daemon}
	}
	s, err := n.newSession()
	if err != nil {
		return nil, err
	}
	if err := s.open(nil); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// close releases the lock. What the kernel enforces stays.
func (s *session) close() {
	_ = s.guard.Close()
	if s.lock != nil {
		s.lock.Release()
	}
}

// lockWarnings tells of a lock that is weaker than it should be.
func (s *session) lockWarnings() []string {
	if s.lock == nil || s.lock.FileErr == nil {
		return nil
	}
	return []string{fmt.Sprintf("a portguard that runs as another user is not locked out: %v", s.lock.FileErr)}
}

// DaemonIn returns the daemon whose lock made a command fail, or nil.
func DaemonIn(err error) *state.Holder {
	if busy, ok := errors.AsType[*state.BusyError](err); ok && busy.Holder.Daemon {
		return &busy.Holder
	}
	return nil
}

// Resolve reads a policy and compiles it with what was last known of the cluster. It needs no privileges.
func (n Node) Resolve(source config.Source) (*state.Revision, error) {
	request, err := source.Read()
	if err != nil {
		return nil, err
	}
	var facts policy.Facts
	if request.Policy.TakesFacts() {
		dir, err := state.Open(n.StateDir)
		if err != nil {
			return nil, err
		}
		// Without saved facts the Ruleset itself says which zones are not known.
		if saved, _ := dir.Load(); saved.Good != nil {
			facts = saved.Good.Facts
		}
	}
	return state.Resolve(request, facts)
}

// AskForMembers returns what the API and the feeds say now of a policy's members. Where they do not answer, the
// known facts stand; unanswered says why the API did not. With force, a list is taken even if it has shrunk.
func AskForMembers(ctx context.Context, p *policy.Policy, known policy.Facts, options kube.Options, force bool) (in members.Inputs, unanswered error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	options.Logger = slog.New(slog.DiscardHandler)
	cluster, feeds := &kube.Supplier{Options: options}, new(feed.Supplier)
	if force {
		feeds.AcceptAnyway()
	}
	in = members.Await(ctx, func() members.Inputs {
		return members.Gather(ctx, members.Inputs{Policies: []*policy.Policy{p}, Facts: known}, cluster, feeds)
	})
	if in.Incomplete {
		unanswered = errors.New("the Kubernetes API gave no complete list")
		for _, gap := range in.Gaps {
			if gap.Name != feed.Gap {
				unanswered = fmt.Errorf("%w; %s", unanswered, gap.Detail)
			}
		}
	}
	return in, unanswered
}

// Apply enforces a policy, and saves it unless it is on trial.
func (n Node) Apply(ctx context.Context, source config.Source, options Options, cluster kube.Options) (out Outcome, err error) {
	request, err := source.Read()
	if err != nil {
		return out, err
	}
	s, err := n.forApply(ctx, options.DryRun)
	if DaemonIn(err) != nil {
		return n.handOver(ctx, request, options, err)
	}
	if err != nil {
		return out, err
	}
	defer s.close()
	warnings := s.lockWarnings()
	var unanswered error
	if s.in, unanswered = AskForMembers(ctx, request.Policy, s.in.Facts, cluster, options.Force); unanswered != nil {
		warnings = append(warnings, fmt.Sprintf("only saved members of the cluster are known: %v", unanswered))
	}
	if err = errors.Join(ctx.Err(), s.readKernelAndHost()); err == nil {
		out, err = n.withTimer(options, func(options Options) (Outcome, error) { return s.apply(request, options) })
	}
	out.Warnings = append(warnings, out.Warnings...)
	return out, err
}

// Confirm makes the policy on trial the last good one. If the daemon took the trial, its file is replaced.
func (n Node) Confirm(ctx context.Context) (out Outcome, err error) {
	err = n.direct(ctx, "confirm", func(ask func(call) (Outcome, error)) error {
		if out, err = ask(call{Verb: verbConfirm, Options: Options{DryRun: true}}); err != nil {
			return err
		}
		if out.Target != "" {
			if err := install(out.Target, out.Text); err != nil {
				return err
			}
		}
		_, err := ask(call{Verb: verbConfirm})
		return err
	})
	return out, err
}

// Rollback undoes a trial at once.
func (n Node) Rollback(ctx context.Context) (out Outcome, err error) {
	undone := n.undoLostTrial(ctx)
	err = n.direct(ctx, "rollback", func(ask func(call) (Outcome, error)) error {
		out, err = ask(call{Verb: verbRollback})
		return err
	})
	out.Changed = out.Changed || undone
	return out, err
}

// direct gives a command the reconciler that is in charge: the daemon's, or one of its own.
func (n Node) direct(ctx context.Context, command string, use func(ask func(call) (Outcome, error)) error) error {
	s, err := n.write(ctx, state.Holder{Command: command}, nil)
	if holder := DaemonIn(err); holder != nil {
		daemon, _, err := n.reach(ctx, holder)
		if err != nil {
			return err
		}
		return use(func(c call) (Outcome, error) { return daemon.ask(ctx, c) })
	}
	if err != nil {
		return err
	}
	defer s.close()
	return use(s.settle)
}

// Restore enforces the last good policy. With nothing saved the error is ErrNothingSaved.
func (n Node) Restore(ctx context.Context, source config.Source, force bool) (Outcome, error) {
	s, err := n.write(ctx, state.Holder{Command: "restore"}, nil)
	if err != nil {
		return Outcome{}, err
	}
	defer s.close()
	s.overrides = source.Overrides
	return s.restore(force, source.Read)
}

// Remove takes away the guard and all that is saved.
func (n Node) Remove(ctx context.Context) (Outcome, error) {
	s, err := n.write(ctx, state.Holder{Command: "remove"}, nil)
	if err != nil {
		return Outcome{}, err
	}
	defer s.close()
	out, err := s.remove()
	if err == nil {
		var found bool
		found, err = s.dir.Forget()
		out.Changed = out.Changed || found
	}
	return out, err
}
