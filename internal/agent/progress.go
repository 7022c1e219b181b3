package agent

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// progress is the daemon's account of its passes, for the log and for those who ask.
type progress struct {
	// readBack is set while the kernel is known to hold the enforced policy whole.
	readBack bool
	// passErr says why the last pass enforced nothing.
	passErr     error
	repairDelay time.Duration
	reading     *members.Reading[*config.Request]
	lastFile    *members.File
	lastTrial   *state.Trial
	// reloadsAsked counts SIGHUPs. announced is set while systemd knows that we are up.
	reloadsAsked int
	announced    bool
	warnings     []string
	logged       map[string]string

	reloads, repairs uint64
}

// reconcile makes one pass, and logs what is new.
func (d *daemon) reconcile() {
	d.noteFile()
	d.noteTrial()
	wasUnsaved := d.saveErr != nil
	d.passErr = d.pass()
	d.noteTrial()
	var failure error
	switch {
	case errors.Is(d.passErr, ErrNothingSaved):
		d.passErr, d.readBack = fmt.Errorf("%w: %w", d.passErr, cmp.Or(d.fileProblem(), errors.New("the policy file has not been read yet"))), false
	case d.passErr != nil:
		failure, d.readBack = d.passErr, d.enforced != nil && d.holds(d.enforced)
	}
	if d.repairDelay = longer(d.repairDelay); failure == nil || isHeld(failure) {
		d.repairDelay = 0
	}
	d.logOnce("pass", "the kernel is not in step with the policy", failure)
	if d.in.File != nil {
		d.logOnce("change", "the change is not made, and will be tried again; the last good policy stays", cmp.Or(d.file.err, d.upkeep.err))
	}
	// The error names a temporary file, which differs each time.
	if d.saveErr != nil && !wasUnsaved {
		d.Logger.Error("the policy is enforced, but a reboot will not bring it back", "error", d.saveErr)
	} else if d.saveErr == nil && wasUnsaved {
		d.Logger.Info("the policy is saved again")
	}
}

func (d *daemon) noteFile() {
	file := d.in.File
	if file == nil || file == d.lastFile {
		return
	}
	d.lastFile = file
	d.logOnce("file", "the policy file cannot be used; nothing is changed", file.Err)
	neverThere := errors.Is(file.Err, config.ErrNoFile) && d.Good == nil
	if file.Err != nil && !neverThere && !errors.Is(file.Err, members.ErrBeingWritten) {
		d.failures++
	}
}

func (d *daemon) noteTrial() {
	last := d.lastTrial
	switch d.lastTrial = d.Trial; {
	case d.Trial != nil && (last == nil || last.ID != d.Trial.ID):
		d.Logger.Info("a policy is on trial; "+confirmerOf(d.Trial)+" keeps it", "left", d.now().Until(d.Trial.Deadline).Round(time.Second))
	case d.Trial != nil || last == nil:
	case d.Good != nil && d.Good.Same(&last.Revision.Request):
		d.Logger.Info("the trial is confirmed")
	case d.now().Until(last.Deadline) == 0:
		d.Logger.Warn("the trial was not confirmed in time, and is undone")
	default:
		d.Logger.Warn("the trial has ended early, and is undone")
	}
}

// fileProblem says why the daemon's file is not enforced, if that is known.
func (d *daemon) fileProblem() error {
	if d.lastFile == nil {
		return nil
	}
	return cmp.Or(d.lastFile.Err, d.file.err)
}

// account counts and logs what the loader did.
func (d *daemon) account(previous *state.Revision, result loader.Result) {
	now := d.enforced
	if now != previous || !d.readBack || result.Reloaded || len(result.Repairs) > 0 {
		changed := d.published.Load().enforced == nil || previous == nil || previous.Digest != now.Digest
		d.readBack = d.holds(now)
		switch {
		case changed && now.Disabled():
			d.Logger.Warn("the mode is disabled; no port is guarded")
		case changed:
			d.Logger.Info("enforcing", "policy", now.Origin(), "mode", now.Ruleset.Mode, "rules", len(now.Ruleset.Rules), "digest", now.Digest)
		}
		if changed && result.Reloaded {
			d.reloads++
		}
		if len(result.Repairs) > 0 || result.Reloaded && !changed {
			d.repairs++
			d.Logger.Warn("repaired the guard", "damage", strings.Join(result.Repairs, "; "))
		}
	}
	warnings := slices.Concat(result.Warnings, now.Ruleset.Waiting)
	for _, warning := range WarningsOn(d.host, now.Ruleset) {
		warnings = append(warnings, warning.String())
	}
	for _, warning := range without(warnings, d.warnings) {
		d.Logger.Warn(warning)
	}
	d.warnings = warnings
}

// WarningsOn returns a policy's own warnings, and those about the interfaces that it names on this host.
func WarningsOn(h *host.Snapshot, rs *policy.Ruleset) []policy.Problem {
	warnings := append([]policy.Problem{}, rs.Warnings...)
	for _, message := range h.UnmatchedVia(rs) {
		warnings = append(warnings, policy.Problem{Message: message})
	}
	return warnings
}

// logOnce logs an error when it first appears under its topic, not on every pass. A nil error clears the topic.
func (d *daemon) logOnce(topic, message string, err error) {
	if d.logged == nil {
		d.logged = map[string]string{}
	}
	if err == nil {
		delete(d.logged, topic)
	} else if d.logged[topic] != err.Error() {
		d.logged[topic] = err.Error()
		d.Logger.Error(message, "error", err)
	}
}
