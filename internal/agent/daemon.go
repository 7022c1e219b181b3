package agent

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"portguard/internal/control"
	"portguard/internal/filewatch"
	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/lock"
	"portguard/internal/members/kube"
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

// Options sets up the daemon.
type Options struct {
	Node
	Source Source
	// Endpoints has its address and certificates set. With no address nothing listens.
	Endpoints server.Options
	// Kube has what the flags give.
	Kube    kube.Options
	Version string
	Logger  *slog.Logger
	// SummaryInterval is the time between log lines about dropped packets; zero means never.
	SummaryInterval time.Duration
	// Reloads delivers SIGHUP.
	Reloads <-chan os.Signal
}

// daemon is the loop's state. Other goroutines use only the options, the channels and the atomic fields.
type daemon struct {
	Options
	*Writer
	// config is the absolute path of the file that is followed, or empty.
	config    string
	files     *filewatch.Follower[*Loaded]
	cluster   *clusterLink
	saver     *saver
	trialAsks chan trialAsk

	policies
	progress

	published atomic.Pointer[published]
	server    atomic.Pointer[server.Server]
	// busySince is when the pass under way began, or nil between passes.
	busySince atomic.Pointer[time.Time]
}

// Run enforces the policy and keeps the kernel in step with the file, the host and the cluster until ctx ends.
// The whole process must be in the namespace that it guards. Returning opens nothing.
func Run(ctx context.Context, options Options) (err error) {
	d := &daemon{Options: options, trialAsks: make(chan trialAsk)}
	if len(d.Source.Cluster) > 0 {
		// Unlike a file, a mistake in a flag will not be mended while we run.
		_, err = d.Source.Load()
	} else {
		d.config, err = filepath.Abs(d.Source.Path)
	}
	if err != nil {
		return err
	}
	if d.Writer, err = d.lockAs(ctx, lock.Holder{Command: "run", Daemon: true, Config: d.config}); err != nil {
		return err
	}
	defer d.Close()
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	d.Logger.Info("starting", "version", d.Version, "policy", (&state.Inputs{Path: d.config}).Origin(), "state", d.Store.Dir)
	d.saver = newSaver(d.Store)
	d.cluster = &clusterLink{options: d.Kube, log: d.Logger}
	var cache config.Cache
	d.files = filewatch.Follow(ctx, d.Logger, config.ReadFile, func(read filewatch.ReadFunc) (*Loaded, error) {
		return d.Source.load(&cache, read)
	})
	d.published.Store(&published{Report: control.Report{Reason: "the daemon is starting"}})
	d.readState()
	for _, job := range []func(context.Context){d.saver.run, d.serveControl, d.serveEndpoints, d.feedWatchdog, d.logSummaries} {
		background.Go(func() { job(ctx) })
	}
	return d.loop(ctx)
}

func (d *daemon) loop(ctx context.Context) error {
	hostChanged, tableChanged := d.watch(ctx, "the host", host.Watch), d.watch(ctx, "nftables", d.guard.Watch)
	select {
	case result := <-d.files.Results():
		d.fileRead(result)
	case <-time.After(firstReadTime):
	}
	for first := true; ctx.Err() == nil; first = false {
		started := time.Now()
		d.busySince.Store(&started)
		err := d.reconcile(ctx)
		d.busySince.Store(nil)
		// On a kernel that has neither layer, trying again is of no use.
		if first && d.enforced == nil && errors.Is(err, layer.ErrUnavailable) {
			return err
		}
		d.publish()
		d.await(ctx, min(max(restFactor*time.Since(started), minRest), maxRest), hostChanged, tableChanged)
	}
	notify("STOPPING=1")
	d.Logger.Info("stopping; the kernel goes on enforcing")
	return nil
}

// await returns when there is a reason for another pass.
func (d *daemon) await(ctx context.Context, rest time.Duration, hostChanged, tableChanged <-chan struct{}) {
	due, rested := time.After(d.nextPass()), time.After(rest)
	var onHost, onTable <-chan struct{}
	for {
		select {
		case <-rested:
			onHost, onTable = hostChanged, tableChanged
			continue
		case <-d.Reloads:
			d.reloading, d.announced = true, false
			notifyReloading()
			d.files.Reload()
			continue
		case result := <-d.saver.results:
			d.saveFinished(result)
			d.publish()
			continue
		case result := <-d.files.Results():
			d.fileRead(result)
		case ask := <-d.trialAsks:
			d.beginTrial(ask)
		case <-d.cluster.changed():
			d.cluster.readFacts()
		case <-d.cluster.syncing:
			d.cluster.markSynced()
		case _, open := <-onHost:
			if !open { // The watch has failed, and the timer takes over.
				onHost = nil
				continue
			}
		case _, open := <-onTable:
			if !open {
				onTable = nil
				continue
			}
		case <-due:
		case <-ctx.Done():
		}
		return
	}
}

// watch subscribes to the kernel's notices. Without them the timer still finds every change.
func (d *daemon) watch(ctx context.Context, what string, subscribe func(context.Context) (<-chan struct{}, error)) <-chan struct{} {
	notices, err := subscribe(ctx)
	if err != nil {
		d.Logger.Warn("changes are polled, not watched", "in", what, "every", checkInterval, "error", err)
	}
	return notices
}

// readState picks up what an earlier process left.
func (d *daemon) readState() {
	var err error
	if d.saved, err = d.Store.Load(); err == nil {
		d.cluster.facts = d.saved.Facts
	} else if !errors.Is(err, state.ErrNotFound) {
		d.Logger.Error("the saved policy cannot be used", "error", err)
	}
	d.resumeTrial()
}
