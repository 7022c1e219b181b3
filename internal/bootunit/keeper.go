package bootunit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"portguard/internal/loader"
	"portguard/internal/state"
)

// keepInterval is well under the timer's hour, so a running pod is never counted as absent for long.
const keepInterval = 5 * time.Minute

// Keeper keeps a node's boot unit installed while its pod runs.
type Keeper struct {
	Node
	gaps atomic.Pointer[[]loader.Gap]
}

// Run installs the unit, and tells it now and then that a pod runs, until ctx ends.
func (k *Keeper) Run(ctx context.Context, log *slog.Logger) {
	missed := missedBoot(k.StateDir, state.Now())
	installed := false
	for {
		var err error
		if !installed || !k.present() {
			err = k.install(ctx)
			installed = err == nil
		}
		if _, missing := os.Stat(folderIn(k.StateDir)); missing == nil {
			err = cmp.Or(err, absence{Until: state.Now()}.write(k.StateDir))
		}
		if ctx.Err() != nil {
			return
		}
		k.report(cmp.Or(err, missed), log)
		select {
		case <-ctx.Done():
			return
		case <-time.After(keepInterval):
		}
	}
}

// missedBoot finds the hosts that take a unit and then do not run it, such as those that rebuild /etc at each boot.
func missedBoot(stateDir string, now state.Instant) error {
	if last := readAbsence(stateDir).Until.Boot; last == "" || last == now.Boot {
		return nil
	}
	return errors.New(restoreService + " did not restore the policy at the last boot; see `journalctl -u " + restoreService + "` on the node")
}

func (k *Keeper) present() bool {
	_, err := os.Stat(programIn(k.StateDir))
	for name := range links {
		_, linkErr := os.Stat(k.unitPath(name))
		err = cmp.Or(err, linkErr)
	}
	return err == nil
}

func (k *Keeper) report(problem error, log *slog.Logger) {
	var gaps []loader.Gap
	if problem != nil {
		gaps = append(gaps, loader.Gap{Name: "boot-unit", Detail: fmt.Sprintf("a reboot may open the ports until the pod runs: %v", problem)})
		if len(k.Gaps()) == 0 {
			log.Warn("a reboot may open the ports until the pod runs", "reason", problem)
		}
	}
	k.gaps.Store(&gaps)
}

// Gaps says why a reboot would open the ports. Any goroutine may ask.
func (k *Keeper) Gaps() []loader.Gap {
	if gaps := k.gaps.Load(); gaps != nil {
		return *gaps
	}
	return nil
}
