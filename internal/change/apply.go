// Package change makes one change to the guard without locking the operator out: it refuses to cut
// an SSH connection, and it can put a policy on trial, to be undone unless it is confirmed in time.
package change

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"portguard/internal/agent"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/loader"
	"portguard/internal/lock"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/state"
)

// Request is a policy to apply.
type Request struct {
	Node   agent.Node
	Source agent.Source
	Kube   kube.Options
	// Force applies a policy that would otherwise be refused as unsafe.
	Force bool
	// ConfirmWithin makes the change a trial, unless it is zero.
	ConfirmWithin time.Duration
	// SSHConnection is the variable of that name, which finds the operator's connection on any port.
	SSHConnection string
}

// Outcome is what a change did. Its warnings count also when there is an error.
type Outcome struct {
	Loaded *agent.Loaded
	loader.Result
	// Target is the daemon's policy file, if the change went through the daemon.
	Target string
}

func (o *Outcome) warnf(format string, args ...any) {
	o.Warnings = append(o.Warnings, fmt.Sprintf(format, args...))
}

func (o *Outcome) enforce(w *agent.Writer) error {
	result, err := w.Enforce(o.Loaded)
	result.Warnings = append(o.Warnings, result.Warnings...)
	o.Result = result
	if err != nil {
		return fmt.Errorf("%w\nwhat the kernel enforced before is unchanged", err)
	}
	return nil
}

// Apply enforces a policy, and saves it unless it is on trial.
func Apply(ctx context.Context, r Request) (out Outcome, err error) {
	if out.Loaded, err = r.Node.Load(r.Source); err != nil {
		return out, err
	}
	w, err := r.Node.Lock(ctx, "apply")
	if held, ok := errors.AsType[*lock.HeldError](err); ok && held.Holder.Daemon {
		if r.ConfirmWithin > 0 {
			err = r.handOver(ctx, held.Holder, &out)
		} else if held.Holder.Config != "" && held.Holder.PID != 0 {
			err = fmt.Errorf("%w\nto try a change safely, make it in a copy and run `portguard apply --config COPY --confirm-within 60s`", err)
		}
		return out, err
	}
	if err != nil {
		return out, err
	}
	defer w.Close()
	if err = r.askCluster(ctx, w, &out); err == nil {
		err = r.vet(ctx, &out)
	}
	switch {
	case err != nil:
	case r.ConfirmWithin > 0:
		err = r.beginTrial(w, &out)
	default:
		if err = out.enforce(w); err == nil {
			err = w.Keep(out.Loaded)
		}
	}
	return out, err
}

func (r *Request) askCluster(ctx context.Context, w *agent.Writer, out *Outcome) error {
	fresh, unanswered, err := agent.AskCluster(ctx, out.Loaded, r.Kube)
	if err != nil {
		return err
	}
	out.Loaded = fresh
	if unanswered == nil {
		return nil
	}
	out.warnf("only saved members of the cluster are known: %v", unanswered)
	if r.Force || len(fresh.Ruleset.Waiting) == 0 {
		return ctx.Err()
	}
	if _, lost := w.Store.Load(); lost != nil {
		if kernel, _ := w.Kernel(); kernel.Present && kernel.Digest != fresh.Digest() {
			return fmt.Errorf("the cluster is not known, so rules that the kernel may be enforcing would only audit (%w); "+
				"give a working --kubeconfig, or add --force", lost)
		}
	}
	return ctx.Err()
}

// vet refuses a policy that does not fit this host, or would cut an SSH connection to it.
func (r *Request) vet(ctx context.Context, out *Outcome) error {
	if out.Loaded.Disabled() {
		return nil
	}
	snapshot, err := host.Read()
	if err != nil {
		return err
	}
	if err := snapshot.Check(out.Loaded.Ruleset); err != nil {
		return err
	}
	sshCut := func(before *policy.Ruleset) *inventory.Cut {
		cuts, _, err := inventory.Cuts(before, out.Loaded.Ruleset, snapshot, r.SSHConnection)
		if err != nil {
			out.warnf("SSH connections were not checked: %v", err)
		}
		if i := slices.IndexFunc(cuts, func(cut inventory.Cut) bool { return cut.SSH }); i >= 0 {
			return &cuts[i]
		}
		return nil
	}
	cut := sshCut(nil)
	if cut != nil {
		// A connection that is already cut lingers in the kernel's list.
		if before, err := r.Node.KernelPolicy(ctx, r.Source); err == nil {
			cut = sshCut(before.Ruleset)
		}
	}
	switch {
	case cut == nil:
	case r.Force:
		out.warnf("rule %q cuts the SSH connection from %s", cut.Rule, cut.Peer.Addr())
	default:
		return fmt.Errorf("rule %q would cut the SSH connection from %s to %s, so nothing was changed; "+
			"allow that address, or add --force (with --confirm-within 60s to have a way back)", cut.Rule, cut.Peer.Addr(), cut.Port)
	}
	return nil
}

// Restore enforces the last good policy. With nothing saved the error is state.ErrNotFound.
func Restore(ctx context.Context, node agent.Node, source agent.Source) (out Outcome, err error) {
	w, err := node.Lock(ctx, "restore")
	if err != nil {
		return out, err
	}
	defer w.Close()
	out.Loaded, err = w.Saved(source.Overrides)
	if errors.Is(err, state.ErrNotFound) {
		// A trial with no policy before it is undone here too.
		if trial, _ := w.Store.LoadTrial(); trial != nil && trial.Deadline.ThisBoot() {
			out.warnf("the trial is undone")
			err = cmp.Or(rollBack(w), err)
		}
		return out, err
	}
	if err != nil {
		return out, standIn(w, source, err)
	}
	if err := out.enforce(w); err != nil {
		return out, err
	}
	if out.Loaded.Disabled() {
		return out, w.Keep(out.Loaded)
	}
	// The state folder may be read-only this early in a boot, when a trial is void anyway.
	if err := w.Store.EndTrial(); err != nil {
		out.warnf("%v", err)
	}
	return out, nil
}

// standIn closes the ports from the policy file when the saved policy is unusable and the kernel holds none.
func standIn(w *agent.Writer, source agent.Source, unusable error) error {
	if kernel, err := w.Kernel(); err != nil || kernel.Present {
		return fmt.Errorf("%w\nwhat the kernel enforces is unchanged", unusable)
	}
	// The file may be the very policy that was on trial.
	if id, err := w.Store.TrialID(); id != "" || err != nil {
		return unusable
	}
	loaded, err := source.Load()
	if err == nil {
		_, err = w.Enforce(loaded)
	}
	if err != nil {
		return unusable
	}
	return fmt.Errorf("%w\n%s is enforced in its place", unusable, loaded.Origin())
}
