package change

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"portguard/internal/agent"
	"portguard/internal/control"
	"portguard/internal/lock"
	"portguard/internal/policy"
	"portguard/internal/state"
)

// BackupSuffix names the copy of the daemon's policy file that confirming leaves beside it.
const BackupSuffix = ".previous"

// reachDaemon goes only through our own state folder: anyone who is root in this namespace can claim another.
func reachDaemon(ctx context.Context, node agent.Node, holder lock.Holder) (*state.Store, *control.Report, error) {
	store, err := state.Find(node.StateDir)
	if err != nil {
		return nil, nil, err
	}
	report, err := control.Client{Dir: store.Dir}.Report(ctx)
	if err != nil {
		return nil, nil, fmt.Errorf("the daemon, %s, holds the guard and keeps its state in %s; give the same --state-dir: %w",
			holder, holder.StateDir, err)
	}
	return store, report, nil
}

// handOver has the daemon enforce the policy for a while, as if its own file held it.
func (r *Request) handOver(ctx context.Context, holder lock.Holder, out *Outcome) error {
	store, report, err := reachDaemon(ctx, r.Node, holder)
	if err != nil {
		return err
	}
	if err := r.checkConfirmable(report); err != nil {
		return err
	}
	if out.Loaded, err = asDaemonSeesIt(out.Loaded, report); err != nil {
		return err
	}
	if err := r.vet(ctx, out); err != nil {
		return err
	}
	id := rand.Text()
	start, err := armTimer(r.Node, id)
	if err != nil {
		return err
	}
	defer start()
	out.Target, out.Reloaded = report.Config, true
	return control.Client{Dir: store.Dir}.Try(ctx, control.TrialRequest{ID: id, Text: out.Loaded.Text.Bytes(), Within: r.ConfirmWithin})
}

// checkConfirmable refuses a trial that `confirm` could not make last through a restart of the daemon.
func (r *Request) checkConfirmable(report *control.Report) error {
	target := resolved(report.Config)
	switch {
	case report.Config == "":
		return errors.New("the daemon runs with --cluster, so it has no file in which a confirmed policy could last; give it one")
	case r.Source.Overrides.Over(report.Overrides) != report.Overrides:
		return fmt.Errorf("the daemon would not keep %s; set that in the file instead", r.Source.Overrides)
	case report.Overrides.Mode == policy.Disabled:
		return errors.New("the daemon runs with --mode disabled, so it would not enforce the trial; start it without that")
	case control.FolderID(filepath.Dir(report.Config)) != report.ConfigFolder:
		return fmt.Errorf("the daemon's %s is not the one that this command sees; change it where it comes from, in audit mode first", report.Config)
	}
	if err := unix.Access(filepath.Dir(target), unix.W_OK); err != nil {
		return fmt.Errorf("confirming would have to replace %s (%w); change it where it comes from, in audit mode first", target, err)
	}
	return nil
}

// asDaemonSeesIt reads the policy as if it were in the daemon's file, where its relative paths may lead elsewhere.
func asDaemonSeesIt(here *agent.Loaded, report *control.Report) (*agent.Loaded, error) {
	in := state.Inputs{Path: report.Config, Text: here.Text, Overrides: report.Overrides}
	if report.Facts != nil {
		in.Facts = *report.Facts
	}
	there, err := agent.Parse(in)
	if err != nil || !slices.Equal(here.Policy.Files, there.Policy.Files) || !slices.Equal(here.Policy.HealthChecks, there.Policy.HealthChecks) {
		return nil, errors.Join(err, fmt.Errorf("confirming would copy the policy to %s, where it does not mean the same; "+
			"keep it in that folder, or make the paths in it absolute", report.Config))
	}
	return there, nil
}

// confirmToDaemon replaces the daemon's file, which is all that confirming means to it.
func confirmToDaemon(ctx context.Context, node agent.Node, holder lock.Holder) (out Outcome, err error) {
	store, report, err := reachDaemon(ctx, node, holder)
	if err != nil {
		return out, err
	}
	trial, err := pendingTrial(store)
	if err != nil {
		return out, err
	}
	if report.Trial != trial.ID {
		return out, errNoTrial
	}
	if err := install(trial); err != nil {
		return out, err
	}
	out.Target = trial.Target
	client := control.Client{Dir: store.Dir}
	err = client.Reload(ctx)
	for deadline := time.Now().Add(daemonPatience); err == nil; time.Sleep(50 * time.Millisecond) {
		switch report, err = client.Report(ctx); {
		case err != nil:
		case report.InSync && report.SaveError == "":
			return out, nil
		case report.InSync:
			err = errors.New(report.SaveError)
		case time.Now().After(deadline):
			err = errors.New(report.Reason)
		}
	}
	return out, fmt.Errorf("%s now holds the policy, but the daemon has not saved it; see `portguard status`: %w", trial.Target, err)
}

// install puts the trial's text in the daemon's file, with that file's owner and mode, and keeps the old text.
func install(trial *state.Trial) error {
	target := resolved(trial.Target)
	old, err := os.ReadFile(target)
	if err == nil {
		err = writeLike(target, target+BackupSuffix, old)
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = writeLike(target, target, trial.Text.Bytes())
	}
	if err != nil {
		return fmt.Errorf("replace %s, without which the trial is not confirmed: %w", target, err)
	}
	return nil
}

func writeLike(model, path string, text []byte) error {
	mode, owner, group := fs.FileMode(0o644), -1, -1
	if info, err := os.Stat(model); err == nil {
		stat := info.Sys().(*syscall.Stat_t)
		mode, owner, group = info.Mode().Perm(), int(stat.Uid), int(stat.Gid)
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := file.Write(text); err != nil {
		return err
	}
	if err := file.Chown(owner, group); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// resolved follows symbolic links, so that replacing the file leaves them in place.
func resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}
