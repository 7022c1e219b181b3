package agent

import (
	"cmp"
	"path/filepath"
	"strings"

	"portguard/internal/control"
	"portguard/internal/filewatch"
	"portguard/internal/host"
)

// published is the loop's state as other goroutines see it. It is immutable.
type published struct {
	control.Report
	enforced *Loaded
	host     *host.Snapshot
	stamps   filewatch.Stamps

	reloads, reloadFailures, repairs uint64
}

// publish tells everyone who asks or listens how things stand.
func (d *daemon) publish() {
	before := d.published.Load()
	notReady, notInSync := d.whyNotReady(before.Ready), d.whyNotInSync()
	now := &published{
		Report:   control.Report{Ready: notReady == "", InSync: notInSync == "", Reason: cmp.Or(notReady, notInSync)},
		enforced: d.enforced, host: d.host, stamps: d.fileStamps,
		reloads: d.reloads, reloadFailures: d.reloadFailures, repairs: d.repairs,
	}
	if d.enforced != nil && d.enforced.Policy.Kubernetes {
		now.Facts = &d.enforced.Facts
	}
	if d.saveErr != nil {
		now.SaveError = d.saveErr.Error()
	}
	if d.trial != nil && d.trial.proven != nil {
		now.Trial = d.onTrial.ID
	}
	now.Gaps = d.cluster.report(d.enforced, now.Ready, notReady)
	d.published.Store(now)

	if server := d.server.Load(); server != nil && now.enforced != before.enforced {
		server.SetHealthChecks(now.healthChecks())
	}
	if now.Ready && !before.Ready {
		d.Logger.Info("ready")
	} else if !now.Ready && !d.unsaved && now.Reason != before.Reason {
		d.Logger.Warn("not ready", "reason", now.Reason)
	}
	if now.statusLine() != before.statusLine() {
		notify("STATUS=" + now.statusLine())
	}
	// Also when not ready: waiting for a policy is a state of a daemon that has started.
	if !d.announced && !d.reloading && !d.unsaved {
		notify("READY=1")
		d.announced = true
	}
}

func (d *daemon) whyNotReady(wasReady bool) string {
	switch {
	case !d.readBack && d.passErr != nil:
		return d.passErr.Error()
	case !d.readBack:
		return "the policy could not be read back from the kernel"
	case len(d.enforced.Ruleset.Waiting) > 0:
		return strings.Join(d.enforced.Ruleset.Waiting, "; ")
	case d.unsaved && !wasReady:
		// Whoever waits for readiness may reboot next.
		return "the policy is being saved"
	}
	return ""
}

func (d *daemon) whyNotInSync() string {
	switch {
	case d.trial != nil:
		return "a policy is on trial; `portguard confirm` keeps it"
	case d.fileErr != nil:
		return d.fileErr.Error()
	case d.file != nil && d.file.problem() != nil:
		return d.file.problem().Error()
	case d.passErr != nil:
		return d.passErr.Error()
	case d.file == nil || d.enforced != d.file.latest || !d.readBack:
		return "the policy file is not enforced yet"
	case d.unsaved:
		return "the policy is being saved"
	}
	return ""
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

// Report implements control.Daemon.
func (d *daemon) Report() control.Report {
	now := d.published.Load()
	report := now.Report
	report.Config, report.Cluster, report.Overrides = d.config, d.Source.Cluster, d.Source.Overrides
	report.ConfigFolder = control.FolderID(filepath.Dir(d.config))
	if report.InSync && now.stamps.Stale() {
		report.InSync, report.Reason = false, cmp.Or(report.Reason, "the policy's files have just changed")
	}
	return report
}

// Reload implements control.Daemon.
func (d *daemon) Reload() { d.files.Reload() }
