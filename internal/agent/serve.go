package agent

import (
	"cmp"
	"context"
	"errors"
	"time"

	"portguard/internal/policy"
	"portguard/internal/server"
	"portguard/internal/state"
)

// keepServing starts a helper again whenever it fails, since none of them is a reason to stop enforcing.
func (d *daemon) keepServing(ctx context.Context, failure string, serve func(context.Context) error) {
	for logged, delay := "", time.Duration(0); ; {
		started := time.Now()
		err := serve(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		if time.Since(started) > time.Second {
			logged, delay = "", 0
		}
		if err.Error() != logged {
			logged = err.Error()
			d.Logger.Error(failure+"; trying again", "error", err)
		}
		delay = min(longer(delay), checkInterval)
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
	}
}

// watching passes the kernel's notices on to the loop. Without them its timer still finds every change.
func (d *daemon) watching(subscribe func(context.Context) (<-chan struct{}, error)) func(context.Context) error {
	return func(ctx context.Context) error {
		changed, err := subscribe(ctx)
		if changed == nil {
			return err
		}
		// Something may have changed before we listened.
		d.notices.Raise()
		for range changed {
			d.notices.Raise()
		}
		return errors.New("the kernel's notices have stopped")
	}
}

func (d *daemon) serveHTTP(ctx context.Context) error {
	options := d.Server
	if options.Listen == "" {
		return nil
	}
	options.Ready, options.Live, options.Metrics, options.Logger = d.ready, d.live, server.Metrics(d.metrics), d.Logger
	s, err := server.New(options)
	if err != nil {
		return err
	}
	d.server.Store(s)
	// The loop may publish between our reading and our setting.
	for set := (*published)(nil); set != d.published.Load(); {
		set = d.published.Load()
		s.SetHealthChecks(set.healthChecks())
	}
	d.Logger.Info("serving health checks and metrics", "address", s.Addr())
	return s.Serve(ctx)
}

func (p *published) healthChecks() []policy.HealthCheck {
	if p.enforced == nil || p.enforced.Policy == nil {
		return nil
	}
	return p.enforced.Policy.HealthChecks
}

func (d *daemon) ready() error {
	if now := d.published.Load(); !now.Ready {
		return errors.New(now.Reason)
	}
	return nil
}

// feedEntries goes by zone, since a URL can hold a secret.
func feedEntries(enforced *state.Revision) map[string]int {
	if enforced.Policy == nil {
		return nil
	}
	entries := map[string]int{}
	for name, zone := range enforced.Policy.Zones {
		for _, feed := range zone.Feeds {
			entries[name] += cmp.Or(enforced.Facts.Feeds[feed.Key()], &policy.FeedCopy{}).Entries
		}
	}
	return entries
}

func (d *daemon) metrics() server.Reading {
	now := d.published.Load()
	reading := server.Reading{
		Ready: now.Ready, InSync: now.InSync, Version: d.Version,
		Reloads: now.reloads, ReloadFailures: now.reloadFailures, Repairs: now.repairs, Bans: now.bans,
	}
	if now.guards() {
		reading.Ruleset, reading.Warnings = now.enforced.Ruleset, len(WarningsOn(now.host, now.enforced.Ruleset))
		reading.FeedEntries = feedEntries(now.enforced)
	}
	if now.host != nil {
		// Without the kernel's figures the scrape still shows the daemon's own, readiness among them.
		var err error
		if reading.Status, err = d.guard.Status(reading.Ruleset, now.host); err != nil {
			d.Logger.Error("the metrics lack the kernel's figures", "error", err)
		}
	}
	reading.Status.Gaps = append(reading.Status.Gaps, now.Gaps...)
	return reading
}
