package state

import (
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/policy/config"
)

// Trial is a policy that is enforced until a deadline unless it is confirmed. It is never restored at boot.
type Trial struct {
	Revision *Revision `json:"-"`
	// Previous is the way back, in case the last good policy is lost meanwhile.
	Previous *Revision `json:"-"`
	// Unguarded is set if there was no policy before, so that going back removes the guard.
	Unguarded bool    `json:"unguarded"`
	ID        string  `json:"id"`
	Deadline  Instant `json:"deadline"`
	// Earlier holds other digests that the kernel may show for this trial: those of the revisions before this one.
	Earlier []string `json:"earlier,omitempty"`
	// Target is the daemon's policy file, which confirming replaces. It is empty if there was no daemon.
	Target string `json:"target"`
	// TargetSum is the Blob sum of what Target held. A file that is edited meanwhile wins over the trial.
	TargetSum string `json:"targetSum"`
}

// Unconfirmed remembers what was tried and not confirmed, so that no daemon picks it up from a file.
type Unconfirmed struct {
	// Latest is set while the operator's latest word is such a trial.
	Latest bool `json:"latest"`
	// Keys holds, oldest first, what Keys gave for each request.
	Keys []string `json:"keys"`
}

// Keys names the parts of a request that a trial can change: its text, that text's flags, and that text's zone files.
func Keys(request *config.Request) []string {
	text := request.Text.Sum()
	keys := []string{text, text + " " + request.Overrides.String()}
	for _, file := range request.Files {
		keys = append(keys, text+" "+file.Sum())
	}
	slices.Sort(keys)
	return keys
}

// Instant is a moment that processes agree on and that setting the clock does not move.
type Instant struct {
	Boot   string        `json:"boot"`
	Uptime time.Duration `json:"uptime"`
}

// Now returns the present moment.
func Now() Instant {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // cannot fail for this clock
	return Instant{bootID(), time.Duration(now.Nano())}
}

// Until returns the time until a deadline: zero once it has passed, or the machine has rebooted.
func (now Instant) Until(deadline Instant) time.Duration {
	if now.Boot != deadline.Boot {
		return 0
	}
	return max(0, deadline.Uptime-now.Uptime)
}

// bootID is empty where /proc/sys is hidden.
func bootID() string {
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.ReplaceAll(strings.TrimSpace(string(text)), "-", "")
}
