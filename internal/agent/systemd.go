package agent

import (
	"context"
	"fmt"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
)

// stuckTime is longer than a pass takes with the largest policy on a starved machine.
const stuckTime = 3 * time.Minute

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
	every(ctx, timeout/3, func() {
		if d.live() == nil {
			notify(systemd.SdNotifyWatchdog)
		}
	})
}

// every calls job at once, and then at each interval until ctx ends.
func every(ctx context.Context, interval time.Duration, job func()) {
	for ticks := time.Tick(interval); ; {
		job()
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
	}
}
