package agent

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// BackupSuffix names the copy of the daemon's policy file that confirming leaves beside it.
const BackupSuffix = ".previous"

// reach goes only through our own state directory: anyone who is root in this namespace can claim another.
func (n Node) reach(ctx context.Context, holder *state.Holder) (client, *report, error) {
	dir, err := state.Open(n.StateDir)
	if err != nil {
		return client{}, nil, err
	}
	daemon := client{dir.Dir}
	report, err := daemon.report(ctx)
	if err != nil {
		err = fmt.Errorf("the daemon, %s, holds the guard and keeps its state in %s; give the same --state-dir: %w", holder, holder.StateDir, err)
	}
	return daemon, report, err
}

// handOver has the daemon try a policy as if its own file held it, or enforce its file though that is held.
// Any other change would not last, and fails with busy.
func (n Node) handOver(ctx context.Context, request *config.Request, options Options, busy error) (out Outcome, err error) {
	holder := DaemonIn(busy)
	daemon, report, err := n.reach(ctx, holder)
	ownFile := err == nil && request.Path != "" && members.Resolved(request.Path) == members.Resolved(report.Config)
	switch trial := options.ConfirmWithin > 0; {
	case err == nil && report.Follows != "":
		return out, errRolledOut(report.Follows)
	case ownFile && (report.Held || options.Force && !trial || report.OnTrial && trial):
	case !trial && holder.Config != "" && holder.PID != 0:
		return out, fmt.Errorf("%w\nto try a change safely, make it in a copy and run `portguard apply --config COPY --confirm-within 60s`", busy)
	case !trial:
		return out, busy
	case err != nil:
		return out, err
	case ownFile:
		return out, fmt.Errorf("the daemon enforces %s as soon as it is written; to try a change, make it in a copy of that file", report.Config)
	}
	if err := checkLasts(request, report, ownFile); err != nil {
		return out, err
	}
	out, err = n.withTimer(options, func(options Options) (Outcome, error) {
		return daemon.ask(ctx, call{Verb: verbApply, Text: request.Text.Bytes(), Options: options})
	})
	if err != nil {
		return out, err
	}
	// The daemon's facts and flags make it what it is, but the operator knows it by this path.
	if report, err = daemon.report(ctx); err == nil {
		request, err = request.Reparse(report.Overrides)
	}
	if err == nil {
		saved, _ := (&state.Store{Dir: daemon.dir}).Load()
		if saved.Trial != nil {
			saved.Good = saved.Trial.Revision
		}
		out.Revision, err = state.Resolve(request, withAnswersOf(report.Facts, cmp.Or(saved.Good, disabled()).Facts))
	}
	return out, err
}

// checkLasts refuses a change that would not last through a restart of the daemon.
func checkLasts(here *config.Request, report *report, ownFile bool) error {
	switch {
	case report.Config == "":
		return errors.New("the daemon runs with --cluster, so it has no file in which a confirmed policy could last; give it one")
	case here.Overrides.Changes(report.Overrides):
		return fmt.Errorf("the daemon would not keep %s; set that in the file instead", here.Overrides)
	case report.Overrides.Mode == policy.Disabled:
		return errors.New("the daemon runs with --mode disabled, so it would not enforce the policy; start it without that")
	case report.ConfigDirectory == "" && directoryID(filepath.Dir(report.Config)) != "":
		return fmt.Errorf("the daemon does not see the directory of %s, or is of another release than this command; restart it", report.Config)
	case directoryID(filepath.Dir(report.Config)) != report.ConfigDirectory:
		return fmt.Errorf("the daemon's %s is not the one that this command sees; change it where it comes from, in audit mode first", report.Config)
	case ownFile:
		return nil
	}
	target := members.Resolved(report.Config)
	if err := unix.Access(filepath.Dir(target), unix.W_OK); err != nil {
		return fmt.Errorf("confirming would have to replace %s (%w); change it where it comes from, in audit mode first", target, err)
	}
	// In the daemon's file its relative paths may lead elsewhere.
	there, err := config.Request{Path: report.Config, Text: here.Text}.Parse(new(config.Cache), config.ReadFile)
	if err != nil || !slices.Equal(here.Policy.Files, there.Policy.Files) || !slices.Equal(here.Policy.HealthChecks, there.Policy.HealthChecks) {
		return errors.Join(err, fmt.Errorf("confirming would copy the policy to %s, where it does not mean the same; "+
			"keep it in that directory, or make the paths in it absolute", report.Config))
	}
	return nil
}

// directoryID identifies a directory across mount namespaces. It is empty if there is none.
func directoryID(path string) string {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return ""
	}
	return fmt.Sprintf("%d:%d", stat.Dev, stat.Ino)
}

// install puts a text in the daemon's file, with that file's owner and mode, and keeps the old text.
func install(path string, text []byte) error {
	target := members.Resolved(path)
	old, err := os.ReadFile(target)
	if err == nil && bytes.Equal(old, text) {
		return nil
	}
	if err == nil {
		err = writeLike(target, target+BackupSuffix, old)
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = writeLike(target, target, text)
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
