package agent

import (
	"context"
	"errors"
	"time"

	"portguard/internal/control"
	"portguard/internal/policy"
	"portguard/internal/server"
)

// keepServing starts a server again whenever it fails, since none of them is a reason to stop enforcing.
func (d *daemon) keepServing(ctx context.Context, failure string, serve func() error) {
	for logged := ""; ; {
		err := serve()
		if ctx.Err() != nil {
			return
		}
		if err != nil && err.Error() != logged {
			logged = err.Error()
			d.Logger.Error(failure, "error", err, "retry", checkInterval)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(checkInterval):
		}
	}
}

func (d *daemon) serveControl(ctx context.Context) {
	d.keepServing(ctx, "other commands cannot reach the daemon", func() error { return control.Serve(ctx, d.Store.Dir, d) })
}

func (d *daemon) serveEndpoints(ctx context.Context) {
	options := d.Endpoints
	if options.Listen == "" {
		return
	}
	options.Ready, options.Live, options.Metrics, options.Logger = d.ready, d.live, server.Metrics(d.reading), d.Logger
	d.keepServing(ctx, "health checks and metrics are not served", func() error {
		server, err := server.New(options)
		if err != nil {
			return err
		}
		d.server.Store(server)
		// The loop may publish between our reading and our setting.
		for set := (*published)(nil); set != d.published.Load(); {
			set = d.published.Load()
			server.SetHealthChecks(set.healthChecks())
		}
		d.Logger.Info("serving health checks and metrics", "address", server.Addr())
		return server.Serve(ctx)
	})
}

func (p *published) healthChecks() []policy.HealthCheck {
	if p.enforced == nil {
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

func (d *daemon) reading() server.Reading {
	now := d.published.Load()
	reading := server.Reading{
		Ready: now.Ready, InSync: now.InSync, Version: d.Version,
		Reloads: now.reloads, ReloadFailures: now.reloadFailures, Repairs: now.repairs,
	}
	if now.enforced != nil && !now.enforced.Disabled() {
		reading.Ruleset = now.enforced.Ruleset
	}
	if now.host != nil {
		// Without the kernel's figures the scrape still shows the daemon's own, readiness among them.
		reading.Status, _ = d.guard.Status(reading.Ruleset, now.host)
	}
	reading.Status.Gaps = append(reading.Status.Gaps, now.Gaps...)
	return reading
}
