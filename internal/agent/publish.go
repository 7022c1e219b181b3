package agent

import (
	"cmp"
	"path/filepath"
	"strings"

	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/rollout"
	"portguard/internal/state"
)

const justChanged = "the policy's files have just changed"

// published is the loop's state as other goroutines see it. It is immutable.
type published struct {
	report
	enforced *state.Revision
	host     *host.Snapshot
	reading  *members.Reading[*config.Request]

	reloads, reloadFailures, repairs uint64
	bans                             int
}

func (p *published) guards() bool { return p.enforced != nil && !p.enforced.Disabled() }

// publish tells everyone who asks or listens how things stand.
func (d *daemon) publish() {
	before := d.published.Load()
	notReady, notInSync := d.whyNotReady(), d.whyNotInSync()
	now := &published{
		report: report{
			Ready: notReady == "", InSync: notInSync == "", Reason: cmp.Or(notReady, notInSync),
			Held: isHeld(d.file.err), OnTrial: d.onTrial(), Facts: d.in.Facts, Gaps: d.gaps(),
		},
		enforced: d.enforced, host: d.host, reading: d.reading,
		reloads: d.reloads, reloadFailures: d.failures, repairs: d.repairs, bans: d.bans.count,
	}
	var ruleset *policy.Ruleset
	if d.enforced != nil {
		if ruleset = d.enforced.Ruleset; d.enforced.Facts.Zones != nil {
			now.Facts = d.enforced.Facts
		}
	}
	d.cluster.Report(ruleset, d.host, notReady)
	if now.guards() && now.enforced != before.enforced {
		d.drops.setNames(ruleset.RuleNames())
	}
	d.published.Store(now)

	if server := d.server.Load(); server != nil && now.enforced != before.enforced {
		server.SetHealthChecks(now.healthChecks())
	}
	if now.Ready && !before.Ready {
		d.Logger.Info("ready")
	} else if !now.Ready && now.Reason != before.Reason {
		d.Logger.Warn("not ready", "reason", now.Reason)
	}
	if now.statusLine() != before.statusLine() {
		notify("STATUS=" + now.statusLine())
	}
	// Also when not ready: waiting for a policy is a state of a daemon that has started.
	if reloaded := d.reloadsAsked == 0 || d.rollout != nil || d.lastFile != nil && d.lastFile.Reloads >= d.reloadsAsked; !d.announced && reloaded {
		notify("READY=1")
		d.announced = true
	}
}

func (d *daemon) whyNotReady() string {
	switch {
	case d.readBack:
		return strings.Join(d.enforced.Ruleset.Waiting, "; ")
	case isHeld(d.passErr) && d.file.err != nil:
		return d.file.err.Error()
	case d.passErr != nil:
		return d.passErr.Error()
	}
	return "the policy could not be read back from the kernel"
}

func (d *daemon) whyNotInSync() string {
	problem := cmp.Or(d.fileProblem(), d.upkeep.err, d.passErr)
	switch {
	case d.onTrial():
		return "a policy is on trial; " + confirmerOf(d.Trial) + " keeps it"
	case problem != nil:
		return problem.Error()
	case d.in.File == nil:
		return justChanged
	case !d.readBack || !d.enforced.Same(d.in.File.Request):
		return "the policy file is not enforced yet"
	}
	return ""
}

// gaps returns the exceptions that only the daemon knows of.
func (d *daemon) gaps() (gaps []loader.Gap) {
	for _, err := range []error{d.file.err, d.upkeep.err, d.passErr} {
		if isHeld(err) {
			gaps = append(gaps, loader.Gap{Name: gapHeld, Detail: err.Error()})
			break
		}
	}
	if d.saveErr != nil {
		gaps = append(gaps, loader.Gap{Name: gapNotSaved, Detail: d.saveErr.Error()})
	}
	if d.bans.trouble != nil {
		gaps = append(gaps, loader.Gap{Name: gapBans, Detail: d.bans.trouble.Error()})
	}
	for _, gap := range d.in.Gaps {
		gaps = append(gaps, loader.Gap(gap))
	}
	if d.Gaps != nil {
		gaps = append(gaps, d.Gaps()...)
	}
	return gaps
}

// statusLine is what `systemctl status` shows.
func (p *published) statusLine() string {
	reason, _, _ := strings.Cut(p.Reason, "\n")
	switch {
	case !p.Ready:
		return "not ready: " + reason
	case !p.InSync:
		return "ready, but not in sync: " + reason
	}
	return "ready, in mode " + string(p.enforced.Ruleset.Mode)
}

func (d *daemon) report() report {
	now := d.published.Load()
	r := now.report
	r.Config, r.Cluster, r.Overrides = d.Source.Path, d.Source.Cluster, d.Source.Overrides
	if d.rollout != nil {
		r.Follows = rollout.Origin(d.Policy)
	}
	r.ConfigDirectory = directoryID(filepath.Dir(d.Source.Path))
	if r.InSync && (now.reading == nil || now.reading.Stale()) {
		r.InSync, r.Reason = false, cmp.Or(r.Reason, justChanged)
	}
	return r
}
