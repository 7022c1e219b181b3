package agent

import (
	"context"
	"fmt"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
)

// stuckTime is longer than a pass takes with the largest policy on a starved machine.
// The units allow as long to start.
const stuckTime = 2 * time.Minute

// notify does nothing unless systemd started us.
func notify(message string) { _, _ = systemd.SdNotify(false, message) }

func notifyReloading() { notify(systemd.SdNotifyReloading + "\n" + systemd.SdNotifyMonotonicUsec()) }

// live fails while the loop is stuck in a pass. Between passes it waits only on its timer and its channels.
func (d *daemon) live() error {
	if since := d.busySince.Load(); since != nil && time.Since(*since) > stuckTime {
		return fmt.Errorf("a change has been under way for %s", time.Since(*since).Round(time.Second))
	}
	return nil
}

func (d *daemon) feedWatchdog(ctx context.Context) {
	timeout, _ := systemd.SdWatchdogEnabled(false)
	if timeout == 0 {
		return
	}
	_ = every(ctx, timeout/3, func() error {
		if d.live() == nil {
			notify(systemd.SdNotifyWatchdog)
		}
		return nil
	})
}

// every calls job at once, and then at each interval until ctx ends or job fails.
func every(ctx context.Context, interval time.Duration, job func() error) error {
	for ticks := time.Tick(interval); ; {
		if err := job(); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticks:
		}
	}
}
