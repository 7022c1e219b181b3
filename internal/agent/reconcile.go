package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"portguard/internal/filewatch"
	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/state"
)

// clusterGrace is how long a new policy waits for the API before it is enforced with rules that only audit.
const clusterGrace = 10 * time.Second

var (
	errNoPolicy        = errors.New("waiting for a policy, as none is saved")
	errNotRead         = errors.New("the policy file has not been read yet")
	errAwaitingCluster = errors.New("the new policy waits for the first answer of the Kubernetes API")
	errUnknownInKernel = errors.New("the kernel holds a policy that is not the saved one; " +
		"it is left as it is until the policy file, and the cluster if that is followed, can be read")
)

// policies holds what the daemon can choose from.
type policies struct {
	// trial, file and good are in order of preference. Each may be nil, and file is often good.
	trial, file, good *candidate
	// saved is the last good policy from before this process, until a candidate takes its place.
	saved *state.Saved
	// onTrial is the record of a trial, which stays until the kernel no longer holds that policy.
	onTrial *state.Trial
	// asker waits for the trial's first pass.
	asker chan<- error

	fileErr    error
	fileStamps filewatch.Stamps
}

// progress holds what the passes have achieved.
type progress struct {
	// enforced is the policy that the kernel last accepted; readBack is set while it is known to hold it.
	enforced *Loaded
	readBack bool
	host     *host.Snapshot
	// passErr says why the last pass enforced nothing.
	passErr error
	repair  backoff
	// unsaved is set from a change of policy until the first attempt to save it.
	unsaved bool
	saveErr error
	// reloading is set from SIGHUP until the file has been read; announced, while systemd knows that we are up.
	reloading, announced bool
	warnings             []string
	logged               map[string]string

	reloads, reloadFailures, repairs uint64
}

func (d *daemon) fileRead(result filewatch.Result[*Loaded]) {
	d.fileErr, d.fileStamps = result.Err, result.Stamps
	d.reloading = d.reloading && !result.Requested
	switch {
	case result.Err != nil:
		d.file = nil
		d.complain("file", "the policy file cannot be used; nothing is changed", result.Err)
		neverThere := errors.Is(result.Err, ErrNoFile) && d.good == nil && d.saved == nil
		if !neverThere && !errors.Is(result.Err, filewatch.ErrBeingWritten) {
			d.reloadFailures++
		}
		return
	case d.good != nil && d.good.latest.SamePolicy(&result.Value.Inputs):
		d.file = d.good
	default:
		d.file = newCandidate(result.Value)
	}
	d.complain("file", "", nil)
}

// reconcile is one pass: it makes the kernel hold the most preferred policy that it will take.
func (d *daemon) reconcile(ctx context.Context) error {
	d.passErr = d.enforceBest(ctx)
	if d.passErr == nil || errors.Is(d.passErr, errNoPolicy) {
		d.repair = backoff{}
		d.complain("pass", "", nil)
	} else {
		d.repair.fail()
		d.complain("pass", "the kernel is not in step with the policy", d.passErr)
	}
	d.settleTrial()
	return d.passErr
}

func (d *daemon) enforceBest(ctx context.Context) error {
	snapshot, err := host.Read()
	if err != nil {
		return err
	}
	d.host = snapshot
	d.expireTrial()
	if d.saved != nil && d.file != nil && d.saved.SamePolicy(&d.file.latest.Inputs) {
		d.inherit(d.file)
	}
	d.cluster.follow(ctx, d.trial, d.file, d.good)
	for _, c := range []*candidate{d.trial, d.file} {
		if done, err := d.try(c); done {
			return err
		}
	}
	d.replaySaved()
	d.cluster.follow(ctx, d.trial, d.file, d.good)
	if done, err := d.try(d.good); done {
		return err
	}
	if d.onTrial != nil && d.onTrial.Unguarded {
		d.enforced, d.readBack = nil, false
		if err := d.Unguard(); err != nil {
			return err
		}
	}
	cause := cmp.Or(d.fileErr, errNotRead)
	if d.file != nil {
		cause = d.file.problem()
	}
	return fmt.Errorf("%w: %w", errNoPolicy, cause)
}

// replaySaved parses the saved policy, which is needed only when the file cannot be enforced.
func (d *daemon) replaySaved() {
	if d.good != nil || d.saved == nil {
		return
	}
	loaded, err := Replay(d.saved.Inputs, d.Source.Overrides)
	if err != nil {
		d.Logger.Error("the saved policy cannot be used", "error", err)
		d.saved = nil
		return
	}
	d.inherit(newCandidate(loaded))
}

// inherit takes a candidate with the saved policy as proven: nothing that would refuse a new policy stops it.
func (d *daemon) inherit(c *candidate) {
	if d.good != nil {
		return
	}
	if proven, err := c.latest.WithFacts(d.saved.Facts); err == nil {
		c.proven, d.good = proven, c
	}
}

// try enforces a candidate's latest version, or else its proven one. done is false if it has neither to offer.
func (d *daemon) try(c *candidate) (done bool, err error) {
	if c == nil {
		return false, nil
	}
	c.offer(d.cluster.facts, d.cluster.factsNumber)
	if d.kernelKnowsBetter(c) {
		return true, errUnknownInKernel
	}
	if c.latest != c.proven && d.change(c) {
		return true, nil
	}
	if c.proven == nil {
		return false, nil
	}
	if err := d.load(c, c.proven); err != nil {
		d.readBack = d.holds(c.proven)
		return true, err
	}
	return true, nil
}

// change gives the kernel a version that it has not accepted yet, unless it is too soon to try again.
func (d *daemon) change(c *candidate) bool {
	somethingToLose := d.saved != nil || d.good != nil && !d.blind(d.good)
	if c.proven == nil && d.blind(c) && somethingToLose && time.Since(c.born) < clusterGrace {
		c.failure = errAwaitingCluster
		return false
	}
	if !c.retry.due() {
		return false
	}
	c.failure = nil
	if c.proven == nil {
		c.failure = cmp.Or(c.factsErr, d.host.CheckVia(c.latest.Ruleset))
	}
	if c.failure == nil {
		c.failure = d.load(c, c.latest)
	}
	d.complain("change", "the change failed, and will be tried again; the last good policy stays", c.failure)
	if c.failure != nil {
		d.reloadFailures++
		c.retry.fail()
		return false
	}
	c.proven, c.retry = c.latest, backoff{}
	return true
}

// blind reports whether a candidate only audits for lack of an answer that the API may be about to give.
func (d *daemon) blind(c *candidate) bool {
	return len(c.latest.Ruleset.Waiting) > 0 && !d.cluster.synced
}

// kernelKnowsBetter guards the first change after state was lost or not saved in time. The kernel then holds the
// newest policy there is, and a saved one, or one that does not know the cluster yet, could open its ports.
func (d *daemon) kernelKnowsBetter(c *candidate) bool {
	secondBest := d.blind(c) || c != d.file && !d.cluster.synced
	if d.enforced != nil || d.onTrial != nil || !secondBest {
		return false
	}
	kernel, err := d.guard.Status(nil, d.host)
	known := []string{"", c.latest.Digest()}
	if d.saved != nil {
		known = append(known, d.saved.Digest)
	}
	return err == nil && !slices.Contains(known, kernel.Digest)
}

// load applies one version of a candidate and, if the kernel takes it, makes it the last good policy.
func (d *daemon) load(c *candidate, loaded *Loaded) error {
	result, err := enforceOn(d.guard, loaded, d.host)
	if err != nil {
		return err
	}
	previous := d.enforced
	d.enforced = loaded
	if c != d.trial {
		d.good, d.saved = c, nil
	}
	if loaded != previous && c != d.trial {
		d.unsaved = d.unsaved || previous == nil || previous.Policy != loaded.Policy
		d.saver.save(loaded)
	}
	if loaded != previous || !d.readBack || result.Reloaded || len(result.Repairs) > 0 {
		d.readBack = d.holds(loaded)
	}
	d.account(previous, result)
	return nil
}

// holds reads the kernel back.
func (d *daemon) holds(loaded *Loaded) bool {
	if loaded.Disabled() {
		kernel, err := d.guard.Status(nil, d.host)
		return err == nil && !kernel.Present
	}
	kernel, err := d.guard.Status(loaded.Ruleset, d.host)
	return err == nil && kernel.Enforcing
}

// account counts and logs what a pass did.
func (d *daemon) account(previous *Loaded, result loader.Result) {
	now := d.enforced
	changed := previous == nil || previous != now && previous.Digest() != now.Digest()
	switch {
	case changed && now.Disabled():
		d.Logger.Warn("the mode is disabled; no port is guarded")
	case changed:
		d.Logger.Info("enforcing", "policy", now.Origin(), "mode", now.Ruleset.Mode, "rules", len(now.Ruleset.Rules), "digest", now.Digest())
	}
	if changed && result.Reloaded {
		d.reloads++
	}
	if len(result.Repairs) > 0 || result.Reloaded && !changed {
		d.repairs++
		d.Logger.Warn("repaired the guard", "damage", strings.Join(result.Repairs, "; "))
	}
	warnings := slices.Concat(result.Warnings, now.Ruleset.Waiting)
	for _, warning := range now.Ruleset.Warnings {
		warnings = append(warnings, warning.String())
	}
	for _, warning := range warnings {
		if !slices.Contains(d.warnings, warning) {
			d.Logger.Warn(warning)
		}
	}
	d.warnings = warnings
}

// nextPass returns how long the loop may sleep if nothing wakes it.
func (d *daemon) nextPass() time.Duration {
	wait := checkInterval
	if d.repair.delay > 0 {
		wait = min(wait, d.repair.delay)
	}
	for _, c := range []*candidate{d.file, d.good} {
		if c != nil && !c.retry.due() {
			wait = min(wait, time.Until(c.retry.next))
		}
	}
	if d.trial != nil {
		wait = min(wait, d.onTrial.Deadline.Left())
	}
	return wait
}

// complain logs an error when it first appears under its topic, not on every pass. A nil error clears the topic.
func (d *daemon) complain(topic, message string, err error) {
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
