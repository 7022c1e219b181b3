package agent

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/loader/layer"
	"portguard/internal/members"
	"portguard/internal/members/feed"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/server"
	"portguard/internal/state"
)

const (
	// checkInterval finds the damage of which the kernel tells nobody, such as a detached link.
	checkInterval = 5 * time.Second
	// After a pass the kernel's notices wait for restFactor times as long as it took, within these bounds.
	// That caps the work in a storm of pod links, or a fight with another tool.
	restFactor       = 20
	minRest, maxRest = 100 * time.Millisecond, 600 * time.Millisecond
	// firstReadTime is how long the saved policy waits for the file, which would replace it at once.
	firstReadTime = 3 * time.Second
)

// DaemonOptions sets up the daemon.
type DaemonOptions struct {
	Source config.Source
	// Policy, if set, names the NodeGuardPolicy that takes the place of Source.
	Policy string
	// Server has its address and certificates set. With no address nothing listens.
	Server server.Options
	// Kube has what the flags give.
	Kube    kube.Options
	Version string
	// Logger must never block.
	Logger *slog.Logger
	// SummaryInterval is the time between log lines about dropped packets; zero means never.
	SummaryInterval time.Duration
	// Reloads delivers SIGHUP.
	Reloads <-chan os.Signal
	// Gaps, if set, gives the gaps of work that goes on beside the daemon.
	Gaps func() []loader.Gap
}

// daemon runs the reconciler in a loop. Other goroutines use only the options, the channels and the atomic fields.
type daemon struct {
	DaemonOptions
	*session
	node  Node
	files *members.Files
	// rollout is nil unless there is a Policy.
	rollout *rolloutNode
	cluster *kube.Supplier
	feeds   feed.Supplier
	drops   *dropRecord
	// wake is for news from a supplier, and notices for the kernel's.
	wake, notices members.Signal
	jobs          chan job
	// asked holds the policies of the commands that wait for their members.
	asked []*policy.Policy
	progress
	// returnedAfter is the count of reloads at which memory was last given back.
	returnedAfter uint64

	published atomic.Pointer[published]
	server    atomic.Pointer[server.Server]
	// busySince is when the loop last woke, or nil while it sleeps.
	busySince atomic.Pointer[time.Time]
}

// job is work that another goroutine gives the loop. done is closed once its result is published.
type job struct {
	run  func()
	done chan struct{}
}

// Run enforces the policy and keeps the kernel in step with the file, the host and the cluster until ctx ends.
// The whole process must be in the namespace that it guards. Returning opens nothing.
func (n Node) Run(ctx context.Context, options DaemonOptions) (err error) {
	d := &daemon{DaemonOptions: options, node: n, wake: members.NewSignal(), notices: members.NewSignal(), jobs: make(chan job)}
	if len(d.Source.Cluster) > 0 {
		// Unlike a file, a mistake in a flag will not be put right while we run.
		d.Source.Path = ""
		_, err = d.Source.Read()
	} else {
		d.Source.Path, err = filepath.Abs(d.Source.Path)
	}
	if err != nil {
		return err
	}
	// Once we hold the lock, no timer can.
	n.undoLostTrial(ctx)
	if d.session, err = n.write(ctx, state.Holder{Command: "run", Daemon: true, Config: d.Source.Path}, nil); err != nil {
		return err
	}
	defer d.close()
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	d.Logger.Info("starting", "version", d.Version, "policy", (&config.Request{Path: d.Source.Path}).Origin(), "state", d.dir.Dir)
	for _, warning := range d.lockWarnings() {
		d.Logger.Warn(warning)
	}
	d.logOnce("state", "the saved policy cannot be used", d.damage)
	drops, err := d.dir.LoadDrops()
	d.logOnce("drops", "the record of drops cannot be used", err)
	d.drops, d.loaded = newDropRecord(drops), d.account
	d.becomeDaemon(d.Source)
	d.feeds.Wake, d.Kube.Wake, d.Kube.Logger = d.wake, d.wake, d.Logger
	d.files, d.cluster = members.FollowFiles(ctx, d.Source, d.wake, d.Logger), &kube.Supplier{Options: d.Kube}
	if err := d.joinRollout(ctx); err != nil {
		return err
	}
	d.published.Store(&published{report: report{Reason: "the daemon is starting"}})
	for failure, serve := range map[string]func(context.Context) error{
		"other commands cannot reach the daemon":         d.serveControl,
		"health checks and metrics are not served":       d.serveHTTP,
		"changes to the host are polled, not watched":    d.watching(host.Watch),
		"changes to nftables are polled, not watched":    d.watching(d.guard.Watch),
		"the packets that are dropped are not summed up": d.logSummaries,
		"those who are dropped are not recorded":         d.recordDrops,
	} {
		background.Go(func() { d.keepServing(ctx, failure, serve) })
	}
	background.Go(func() { d.feedWatchdog(ctx) })
	return d.loop(ctx)
}

// becomeDaemon goes on with the trial of the daemon before us. Any other ends with the first pass.
func (r *reconciler) becomeDaemon(source config.Source) {
	r.follows, r.overrides = true, source.Overrides
	if r.Trial != nil && (r.Trial.Target != source.Path || source.Path == "") {
		r.endTrial()
	}
}

func (d *daemon) loop(ctx context.Context) error {
	select {
	case <-d.wake:
	case <-time.After(firstReadTime):
	}
	var next job
	for first := true; ctx.Err() == nil; first = false {
		started := time.Now()
		d.busySince.Store(&started)
		following := d.gather(ctx)
		if next.run != nil {
			next.run()
		}
		d.rollout.around(d.reconcile)
		// On a kernel that has neither layer, trying again is of no use.
		if err := errors.Join(d.passErr, d.file.err); first && d.enforced == nil && errors.Is(err, layer.ErrUnavailable) {
			return err
		}
		if d.publish(); next.done != nil {
			close(next.done)
		}
		if !slices.Equal(following, d.followed()) {
			d.wake.Raise()
		}
		d.busySince.Store(nil)
		next = d.await(ctx, min(max(restFactor*time.Since(started), minRest), maxRest))
	}
	notify("STOPPING=1")
	d.rollout.withdraw()
	d.Logger.Info("stopping; the kernel goes on enforcing")
	return nil
}

// followed returns the policies, apart from the file's, whose members have to be known.
func (d *daemon) followed() []*policy.Policy {
	return slices.DeleteFunc(slices.Concat(d.policies(), d.asked), func(p *policy.Policy) bool { return !p.TakesFacts() })
}

func (d *daemon) gather(ctx context.Context) (following []*policy.Policy) {
	following, d.reading = d.followed(), d.files.Latest()
	var wanted members.Supplier = d.files
	if d.rollout != nil {
		wanted = d.rollout
	}
	d.in = members.Gather(ctx, members.Inputs{Policies: slices.Clone(following), Facts: d.in.Facts}, wanted, d.cluster, &d.feeds)
	return following
}

// await returns when there is a reason for another pass.
func (d *daemon) await(ctx context.Context, rest time.Duration) job {
	due, rested := time.After(d.nextPass()), time.After(rest)
	var notices members.Signal
	for {
		select {
		case <-rested:
			notices = d.notices
			continue
		case <-d.Reloads:
			notifyReloading()
			d.reloadsAsked, d.announced = d.files.Reload(), false
			continue
		case next := <-d.jobs:
			return next
		case <-d.wake:
		case <-notices:
		case <-due:
			d.returnMemory()
		case <-ctx.Done():
		}
		return job{}
	}
}

// returnMemory gives back what a load left behind, once things are quiet. Left to itself, Go takes minutes over that.
func (d *daemon) returnMemory() {
	if d.returnedAfter != d.reloads {
		d.returnedAfter = d.reloads
		debug.FreeOSMemory()
	}
}

// nextPass returns how long the loop may sleep if nothing wakes it.
func (d *daemon) nextPass() time.Duration {
	wait, now := checkInterval, d.now()
	waits := []time.Duration{d.repairDelay, now.Until(d.file.retryAt), now.Until(d.upkeep.retryAt), d.rollout.soakLeft()}
	if d.onTrial() {
		waits = append(waits, max(now.Until(d.Trial.Deadline), time.Millisecond))
	}
	for _, other := range waits {
		if other > 0 {
			wait = min(wait, other)
		}
	}
	return wait
}

// inLoop has the loop call run, and waits for the pass that follows.
func (d *daemon) inLoop(ctx context.Context, run func()) error {
	next := job{run, make(chan struct{})}
	select {
	case d.jobs <- next:
		<-next.done
		return nil
	case <-ctx.Done():
		return errors.New("the daemon is stopping; try again")
	}
}

// carryOut does for a command what that command would do if there were no daemon.
func (d *daemon) carryOut(ctx context.Context, c call) (out Outcome, err error) {
	do := func() { out, err = d.settle(c) }
	if c.Verb == verbApply {
		request, parseErr := config.Request{Path: d.Source.Path, Text: config.NewBlob(c.Text), Overrides: d.Source.Overrides}.
			Parse(new(config.Cache), config.ReadFile)
		if parseErr != nil {
			return out, parseErr
		}
		if c.Options.Force && !c.Options.DryRun {
			d.feeds.AcceptAnyway()
		}
		d.awaitMembers(ctx, request.Policy)
		c.Options.target = d.Source.Path
		do = func() {
			if err = d.readKernelAndHost(); err == nil {
				out, err = d.apply(request, c.Options)
			}
			d.asked = slices.DeleteFunc(d.asked, func(p *policy.Policy) bool { return p == request.Policy })
		}
	}
	if stopping := d.inLoop(ctx, do); stopping != nil {
		return out, stopping
	}
	return out, err
}

// awaitMembers waits until the suppliers know what a policy needs, and the daemon's own file has been read.
func (d *daemon) awaitMembers(ctx context.Context, p *policy.Policy) {
	_ = d.inLoop(ctx, func() { d.asked = append(d.asked, p) })
	members.Await(ctx, func() (in members.Inputs) {
		_ = d.inLoop(ctx, func() {
			in = d.in
			in.Incomplete = in.Incomplete && p.Kubernetes || in.File == nil
		})
		return in
	})
}
