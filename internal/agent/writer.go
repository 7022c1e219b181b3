package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/lock"
	"portguard/internal/state"
)

// turnTime bounds the wait for another command that is changing the guard.
const turnTime = time.Minute

// Node says where the guard of this network namespace keeps its state.
type Node struct {
	StateDir, BPFFS string
}

// Load reads a policy and compiles it with what was last known of the cluster. It needs no privileges.
func (n Node) Load(source Source) (*Loaded, error) {
	loaded, err := source.Load()
	if err != nil || !loaded.Policy.Kubernetes {
		return loaded, err
	}
	store, err := state.Find(n.StateDir)
	if err != nil {
		return nil, err
	}
	// Without saved facts the Ruleset itself says which zones are not known.
	if saved, err := store.Load(); err == nil {
		return loaded.WithFacts(saved.Facts)
	}
	return loaded, nil
}

// Writer holds the lock, under which the kernel and the state folder are changed.
type Writer struct {
	Store *state.Store
	guard *loader.Guard
	lock  *lock.Lock
}

// Lock waits its turn to write on behalf of the named command. Beside a daemon it fails with a lock.HeldError.
func (n Node) Lock(ctx context.Context, command string) (*Writer, error) {
	return n.lockAs(ctx, lock.Holder{Command: command})
}

func (n Node) lockAs(ctx context.Context, self lock.Holder) (*Writer, error) {
	guard, err := loader.New(n.BPFFS)
	if err != nil {
		return nil, err
	}
	w := &Writer{guard: guard}
	if err := w.acquire(ctx, n.StateDir, self); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *Writer) acquire(ctx context.Context, stateDir string, self lock.Holder) (err error) {
	// A command that cannot succeed leaves no mark in the state folder.
	if _, err := w.guard.Counts(); errors.Is(err, loader.ErrNoPrivilege) {
		return err
	}
	if daemon, _ := lock.Daemon(); daemon != nil {
		return &lock.HeldError{Holder: *daemon}
	}
	if w.Store, err = state.Claim(stateDir); err != nil {
		return err
	}
	self.StateDir = w.Store.Dir
	ctx, cancel := context.WithTimeout(ctx, turnTime)
	defer cancel()
	if w.lock, err = lock.Acquire(ctx, w.Store.LockPath(), self); err != nil {
		return err
	}
	// The writer before us may have given the folder up.
	w.Store, err = state.Claim(stateDir)
	return err
}

// Close releases the lock. What the kernel enforces stays.
func (w *Writer) Close() {
	_ = w.guard.Close()
	if w.lock != nil {
		w.lock.Release()
	}
}

// Enforce makes the kernel hold the policy, and saves nothing.
func (w *Writer) Enforce(loaded *Loaded) (loader.Result, error) {
	snapshot, err := host.Read()
	if err != nil {
		return loader.Result{}, err
	}
	return enforceOn(w.guard, loaded, snapshot)
}

// enforceOn adds to the loader's warnings those about a `via` that the host lacks.
func enforceOn(guard *loader.Guard, loaded *Loaded, snapshot *host.Snapshot) (loader.Result, error) {
	result, err := guard.Apply(loaded.Ruleset, snapshot)
	if err == nil && !loaded.Disabled() {
		result.Warnings = append(result.Warnings, snapshot.UnmatchedVia(loaded.Ruleset)...)
	}
	return result, err
}

// Keep makes a policy that is in the kernel the last good one, and ends any trial.
func (w *Writer) Keep(loaded *Loaded) error {
	if loaded.Disabled() {
		if err := w.Store.Abandon(); err != nil {
			return fmt.Errorf("the guard is out of the kernel, but a reboot may bring it back: %w", err)
		}
		return nil
	}
	// A trial that outlived a failed save would later undo this policy.
	if err := errors.Join(loaded.keepIn(w.Store), w.Store.EndTrial()); err != nil {
		return fmt.Errorf("the policy is enforced, but a reboot will not bring it back: %w", err)
	}
	return nil
}

// Saved returns the last good policy, or state.ErrNotFound.
func (w *Writer) Saved(overrides state.Overrides) (*Loaded, error) {
	saved, err := w.Store.Load()
	if err != nil {
		return nil, err
	}
	return Replay(saved.Inputs, overrides)
}

// Kernel reads back what the kernel holds, whatever policy that is.
func (w *Writer) Kernel() (loader.Status, error) {
	snapshot, err := host.Read()
	if err != nil {
		return loader.Status{}, err
	}
	return w.guard.Status(nil, snapshot)
}

// Unguard takes the guard out of the kernel, and leaves what is saved.
func (w *Writer) Unguard() error { return w.guard.Remove() }

// Remove takes away the guard and all that is saved, and reports whether the kernel held any of it.
// The kernel goes first, so that after a failure the next boot still closes the ports.
func (w *Writer) Remove() (found bool, err error) {
	before, err := w.Kernel()
	found = err != nil || before.Present
	if err := w.Unguard(); err != nil {
		return found, err
	}
	return found, w.Keep(disabled())
}
