package state

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Trial is a policy that is enforced until a deadline unless it is confirmed. It is never restored at boot.
type Trial struct {
	Inputs
	ID       string   `json:"id"`
	Deadline Deadline `json:"deadline"`
	// Unguarded is set if the kernel held no policy before, so that going back removes the guard.
	Unguarded bool `json:"unguarded"`
	// Target is the daemon's policy file, which confirming replaces. It is empty if there was no daemon.
	Target string `json:"target"`
	// TargetSum is the Blob sum of what Target held. A file that is edited meanwhile wins over the trial.
	TargetSum string `json:"targetSum"`
}

// LoadTrial returns the trial, which may be overdue, or ErrNotFound.
func (s *Store) LoadTrial() (*Trial, error) {
	var trial Trial
	if err := s.load(trialName, &trial); err != nil {
		return nil, err
	}
	return &trial, nil
}

// TrialID is a cheap way to tell which trial is recorded. It is empty if there is none.
func (s *Store) TrialID() (string, error) {
	var trial struct {
		ID string `json:"id"`
	}
	if _, err := s.decode(trialName, &trial); err != nil && !errors.Is(err, ErrNotFound) {
		return "", err
	}
	return trial.ID, nil
}

// BeginTrial records a trial in place of any other.
func (s *Store) BeginTrial(trial *Trial) error {
	if err := s.save(trialName, trial); err != nil {
		return fmt.Errorf("record the trial in %s: %w", s.Dir, withAdvice(err))
	}
	return nil
}

// EndTrial forgets the trial, if there is one.
func (s *Store) EndTrial() error { return s.delete(trialName) }

// Deadline is a moment that processes agree on and that setting the clock does not move.
type Deadline struct {
	Boot   string        `json:"boot"`
	Uptime time.Duration `json:"uptime"`
}

// DeadlineIn returns the deadline that is d from now.
func DeadlineIn(d time.Duration) Deadline { return Deadline{bootID(), uptime() + d} }

// Left returns the time until the deadline: zero once it has passed, or the machine has rebooted.
func (d Deadline) Left() time.Duration {
	if !d.ThisBoot() {
		return 0
	}
	return max(0, d.Uptime-uptime())
}

// ThisBoot reports whether the deadline was set since the machine started.
func (d Deadline) ThisBoot() bool { return d.Boot == bootID() }

func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // cannot fail for this clock
	return time.Duration(now.Nano())
}

// bootID is empty where /proc/sys is hidden.
func bootID() string {
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.ReplaceAll(strings.TrimSpace(string(text)), "-", "")
}
