// Package agent keeps the kernel in step with the policy. One reconciler does that: a command is one pass of it,
// and the daemon is the same pass in a loop. docs/architecture.md draws its states.
package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"time"

	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/loader"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// ErrNothingSaved means that there is no last good policy.
var ErrNothingSaved = errors.New("waiting for a policy, as none is saved")

// kernel is what the reconciler needs of the loader.
type kernel interface {
	Apply(*policy.Ruleset, *host.Snapshot) (loader.Result, error)
	Status(*policy.Ruleset, *host.Snapshot) (loader.Status, error)
}

// store is what it needs of the state directory.
type store interface {
	Load() (state.State, error)
	Save(state.State) error
}

// machine is all that the reconciler touches.
type machine struct {
	kernel     kernel
	store      store
	readHost   func() (*host.Snapshot, error)
	readFile   config.ReadFunc
	cuts       func(before, after *policy.Ruleset, h *host.Snapshot, sshConnection string) ([]inventory.Cut, inventory.Notes, error)
	now        func() state.Instant
	wallClock  func() time.Time
	stopTimers func(except string)
	keepBans   func(loader.BanLayers, *host.Snapshot) error
}

// reconciler decides which policy the kernel holds. Its owner holds the lock, and uses it from one goroutine.
type reconciler struct {
	machine
	// overrides are this process's flags, which win over the saved ones too.
	overrides config.Overrides
	// follows is set if the last good policy is to be compiled again as the facts change.
	follows bool
	// loaded hears of each policy that the kernel accepts.
	loaded func(previous *state.Revision, result loader.Result)

	state.State
	// damage says why there is no good policy though one is saved, and saveErr why the state is not saved.
	damage, saveErr error
	// trialOver is set from the end of a trial until the kernel no longer holds it.
	trialOver bool
	// enforced is what the kernel last accepted. If that is not known, unknown is what the kernel showed of it.
	enforced *state.Revision
	unknown  *loader.Status

	in   members.Inputs
	host *host.Snapshot
	// file is the policy file's way into the kernel, and upkeep that of the present policy with newer facts.
	file, upkeep attempt
	// parsed is the request of the revision parsedFor, with the overrides.
	parsed    *config.Request
	parsedFor *state.Revision
	// failures counts the changes that could not be made.
	failures uint64
}

// open picks up what earlier processes left. A timer brings its own copy of the trial, in case the state is lost.
func (r *reconciler) open(timers *state.Trial) (err error) {
	r.State, r.damage = r.store.Load()
	r.Trial = cmp.Or(r.Trial, timers)
	if r.host, err = r.readHost(); err != nil {
		return err
	}
	found, err := r.kernel.Status(nil, r.host)
	if err != nil {
		return err
	}
	r.resumeTrial(found)
	switch {
	case r.Trial != nil:
		r.enforced = r.Trial.Revision
	case r.Good != nil && r.Good.HasDigest(found.Digest):
		r.enforced = r.Good
	case found.Present && (found.Digest != "" || r.Good == nil): // With no digest, a change to or from Good was cut short.
		r.unknown = &found
	}
	for _, revision := range []*state.Revision{r.Good, r.enforced} {
		if revision == nil {
			continue
		}
		if revision.Facts.Zones != nil {
			r.in.Facts = withAnswersOf(revision.Facts, r.in.Facts)
		}
		r.in.Facts = withAnswersOf(r.in.Facts, revision.Facts)
	}
	return nil
}

// pass makes the kernel hold the trial, or else the file, or else the last good policy, and saves the result.
func (r *reconciler) pass() (err error) {
	defer r.save()
	err = r.readKernelAndHost()
	if r.judgeTrial(); err != nil {
		// A lock-out ends on time even so, on the host as it was last seen.
		if r.trialOver {
			err = errors.Join(err, r.maintain())
		}
		return err
	}
	if !r.onTrial() && r.followFile() {
		return nil
	}
	return r.maintain()
}

func (r *reconciler) readKernelAndHost() error {
	snapshot, err := r.readHost()
	if err != nil {
		return err
	}
	if r.host = snapshot; r.unknown != nil {
		if found, err := r.kernel.Status(nil, r.host); err == nil && !found.Present {
			r.unknown = nil
		}
	}
	return nil
}

// followFile reports whether it has put a new policy in the kernel.
func (r *reconciler) followFile() bool {
	file := r.in.File
	switch {
	case file == nil || file.Err != nil:
		r.file.err = nil
		return false
	case r.unknown == nil && r.Good != nil && r.Good.Same(file.Request):
		if r.Good.Policy == nil || r.Good.Path != file.Request.Path {
			r.parsed, r.parsedFor = file.Request, r.Good
		}
		r.file = attempt{}
		r.forgetUnconfirmed()
		return false
	case r.in.Fetching && r.Good != nil && len(r.in.Facts.Unfetched(file.Request.Policy)) > 0:
		// Members that have moved to a list would be cut off until it comes.
		return false
	}
	next := r.file.resolve(file.Request, r.in.Facts, time.Time{})
	if next == nil || !r.try(&r.file, change{next: next, intent: r.intentOf(file), waitsFor: &r.file.sshPeers}) {
		return false
	}
	r.keep(next)
	r.stopTimers("")
	r.forgetUnconfirmed()
	return true
}

// current returns the policy that the kernel should hold, or nil.
func (r *reconciler) current() *state.Revision {
	if r.onTrial() {
		return r.Trial.Revision
	}
	return r.Good
}

// maintain enforces the current policy: with the latest facts if it can, and else as it was.
func (r *reconciler) maintain() error {
	base := r.current()
	if base == nil {
		return r.withoutPolicy()
	}
	next := r.refreshed(base)
	if next == base || !r.refresh(base, next) {
		next = base
		if err := r.enforce(change{next: base, base: base}); err != nil {
			return err
		}
	}
	if !r.onTrial() {
		r.Good = next
		r.dropTrial()
	}
	return nil
}

func (r *reconciler) refresh(base, next *state.Revision) bool {
	try := func() bool { return r.try(&r.upkeep, change{next: next, base: base}) }
	if !r.onTrial() {
		return try()
	}
	// Members come and go even if the disk is full.
	before := r.Trial
	r.Trial = succeeding(before, *before, next)
	if r.save(); !try() {
		r.Trial = before
	}
	return r.Trial != before
}

func (r *reconciler) withoutPolicy() error {
	if r.Trial != nil && !r.Trial.Unguarded {
		return fmt.Errorf("the trial cannot be undone, because the policy before it is lost; apply that policy again: %w", cmp.Or(r.damage, ErrNothingSaved))
	}
	if r.Trial != nil {
		if err := r.enforce(change{next: disabled()}); err != nil {
			return err
		}
		r.enforced = nil
		r.dropTrial()
	}
	return ErrNothingSaved
}

// refreshed returns a revision as the latest facts and this process's flags make it, if that opens nothing.
func (r *reconciler) refreshed(base *state.Revision) *state.Revision {
	request := &base.Request
	if r.parsedFor != base && (r.follows && base.Policy == nil || r.overrides.Changes(base.Overrides)) {
		r.upkeep, r.parsedFor = attempt{}, base
		r.parsed, r.upkeep.err = base.Reparse(r.overrides)
	}
	facts := withAnswersOf(r.in.Facts, base.Facts)
	switch {
	case r.parsedFor == base:
		request = r.parsed
	case !r.follows || members.SameFacts(base.Facts, facts.For(base.Policy)):
		r.upkeep = attempt{}
		return base
	}
	if request == nil {
		return base
	}
	next := r.upkeep.resolve(request, facts, base.Applied)
	if next == nil {
		return base
	}
	if err := lacksMembers(next, base); err != nil {
		r.upkeep.err = err
		return base
	}
	return next
}

// withAnswersOf adds what the facts lack of the feeds and the Services, about which only some policies ask.
func withAnswersOf(facts, other policy.Facts) policy.Facts {
	if !facts.LoadBalancersKnown {
		facts.LoadBalancers, facts.LoadBalancersKnown = other.LoadBalancers, other.LoadBalancersKnown
	}
	for key := range other.Feeds {
		if facts.Feeds[key] == nil {
			feeds := maps.Clone(other.Feeds)
			maps.Copy(feeds, facts.Feeds)
			facts.Feeds = feeds
			break
		}
	}
	return facts
}

// enforce is the only way into the kernel.
func (r *reconciler) enforce(c change) error {
	warnings, err := r.check(c)
	if err != nil {
		return err
	}
	result, err := r.kernel.Apply(c.next.Ruleset, r.host)
	if err != nil {
		return err
	}
	previous := r.enforced
	r.enforced, r.unknown = c.next, nil
	result.Warnings = append(warnings, result.Warnings...)
	if err := r.keepBans(result.Bans, r.host); err != nil {
		result.Warnings = append(result.Warnings, err.Error())
	}
	r.loaded(previous, result)
	return nil
}

// try is enforce for a change that is made again until it works. What is held is looked at again on every pass.
func (r *reconciler) try(a *attempt, c change) bool {
	if r.now().Until(a.retryAt) > 0 {
		return false
	}
	if a.err = r.enforce(c); a.err == nil {
		*a = attempt{}
		return true
	}
	if !isHeld(a.err) {
		r.failures++
		a.delay, a.retryAt = longer(a.delay), r.now()
		a.retryAt.Uptime += a.delay
	}
	return false
}

// keep makes a policy that is in the kernel the last good one, in place of any trial.
func (r *reconciler) keep(revision *state.Revision) {
	r.Good, r.damage, r.Trial, r.trialOver = revision, nil, nil, false
}

func (r *reconciler) save() { r.saveErr = r.store.Save(r.State) }

// policies returns those that may be enforced, apart from the file's.
func (r *reconciler) policies() (policies []*policy.Policy) {
	for _, revision := range []*state.Revision{r.Good, r.current()} {
		switch {
		case revision == nil:
		case r.parsedFor == revision && r.parsed != nil:
			policies = append(policies, r.parsed.Policy)
		case revision.Policy != nil:
			policies = append(policies, revision.Policy)
		}
	}
	return policies
}

// holds reads the kernel back.
func (r *reconciler) holds(revision *state.Revision) bool {
	found, err := r.kernel.Status(revision.Ruleset, r.host)
	return err == nil && shows(found, revision)
}

// shows reports whether a status, taken against a revision, finds it whole.
func shows(found loader.Status, revision *state.Revision) bool {
	return found.Enforcing || revision.Disabled() && !found.Present
}

func disabled() *state.Revision {
	return &state.Revision{Request: *config.Disabled(), Ruleset: &policy.Ruleset{Mode: policy.Disabled}}
}
