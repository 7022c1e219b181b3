package agent

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"portguard/internal/state"
)

// TimerCommand is the hidden command that must call RunTimer with its one argument.
const TimerCommand = "undo-unconfirmed"

const (
	timerPoll = 500 * time.Millisecond
	// daemonPatience is how long a timer stays, in case the daemon is stopped before it has undone the trial.
	daemonPatience = time.Minute
	// undoTime bounds the wait for a timer that was told to hurry.
	undoTime = 20 * time.Second
)

// withTimer first starts, for a trial, a copy of this program that undoes it. The copy has a session
// of its own, so that it outlives us and our terminal.
func (n Node) withTimer(options Options, apply func(Options) (Outcome, error)) (Outcome, error) {
	if options.ConfirmWithin == 0 || options.DryRun {
		return apply(options)
	}
	options.TrialID = rand.Text()
	stateDir, stateErr := filepath.Abs(n.StateDir)
	bpffs, bpffsErr := filepath.Abs(n.BPFFS)
	timer := &exec.Cmd{
		Path:        "/proc/self/exe",
		Args:        []string{"portguard", TimerCommand, "--state-dir", stateDir, "--bpffs", bpffs, options.TrialID},
		Dir:         "/",
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	applying, applyingErr := timer.StdinPipe()
	progress, progressErr := timer.StdoutPipe()
	err := errors.Join(stateErr, bpffsErr, applyingErr, progressErr)
	if err == nil {
		err = timer.Start()
	}
	if err == nil {
		_, err = progress.Read(make([]byte, 1))
	}
	if err != nil {
		return Outcome{}, fmt.Errorf("start the process that would undo the trial, without which nothing is changed: %w", err)
	}
	defer func() {
		_ = applying.Close()
		_, _ = io.Copy(io.Discard, progress)
		go func() { _ = timer.Wait() }() // A daemon outlives it.
	}()
	return apply(options)
}

// RunTimer undoes a trial when its time runs out, unless a writer has stopped the timer by then. When it gets SIGTERM,
// as when systemd-logind ends the session that it came from, it undoes the trial at once: later it could not.
// It writes to progress once it runs, and closes that once it needs the state directory no more.
func (n Node) RunTimer(id string, applying io.Reader, progress io.WriteCloser) error {
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	ended, end := context.WithCancel(context.Background())
	defer end()
	signalled, release := signal.NotifyContext(ended, os.Interrupt, syscall.SIGTERM)
	defer release()
	hurried, hurry := context.WithCancel(signalled)
	defer hurry()
	var trouble atomic.Value
	trouble.Store("")
	listener, err := state.AnswerAsTimer(id, end, hurry, func() string { return trouble.Load().(string) })
	if err != nil {
		return err
	}
	defer listener.Close()
	if _, err := io.WriteString(progress, "\n"); err != nil {
		return err
	}
	trial, err := n.awaitTrial(id, applying)
	if _ = progress.Close(); trial == nil {
		return err
	}
	// A sleep does not count the time for which the machine is suspended.
	for hurried.Err() == nil && state.Now().Until(trial.Deadline) > 0 {
		select {
		case <-hurried.Done():
		case <-time.After(min(timerPoll, state.Now().Until(trial.Deadline))):
		}
	}
	for due := time.Now(); ended.Err() == nil; time.Sleep(timerPoll) {
		err := n.undo(ended, trial)
		if err == nil || DaemonIn(err) != nil && (hurried.Err() != nil || time.Since(due) > daemonPatience) {
			break
		}
		trouble.Store(err.Error())
	}
	return nil
}

// awaitTrial returns the trial once it is recorded, or nil if the command has ended without that.
func (n Node) awaitTrial(id string, applying io.Reader) (*state.Trial, error) {
	dir, err := state.Open(n.StateDir)
	if err != nil {
		return nil, err
	}
	applied := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, applying)
		close(applied)
	}()
	for last := false; !last; {
		select {
		case <-applied:
			last = true
		case <-time.After(timerPoll):
		}
		if saved, _ := dir.Load(); saved.Trial != nil && saved.Trial.ID == id {
			return saved.Trial, nil
		}
	}
	return nil, nil
}

func (n Node) undo(ended context.Context, trial *state.Trial) error {
	state.ResumeWriters()
	turn, cancel := context.WithTimeout(ended, timerPoll)
	defer cancel()
	s, err := n.write(turn, state.Holder{Command: TimerCommand}, trial)
	if err != nil {
		return err
	}
	defer s.close()
	if ended.Err() == nil && s.Trial != nil && s.Trial.ID == trial.ID {
		_, err = s.rollback()
	}
	return err
}

// undoLostTrial has a trial whose record is lost undone by its timer, which alone still knows the way back.
// It reports whether there was one, and it is over.
func (n Node) undoLostTrial(ctx context.Context) bool {
	if len(state.TimerTrouble()) == 0 {
		return false
	}
	// With the lock, no command is between starting its timer and recording its trial.
	s, err := n.write(ctx, state.Holder{Command: "rollback"}, nil)
	if err != nil {
		return false
	}
	lost := s.Trial == nil && s.unknown != nil
	if s.close(); !lost {
		return false
	}
	state.HurryTimers()
	for deadline := time.Now().Add(undoTime); ctx.Err() == nil && time.Now().Before(deadline); time.Sleep(timerPoll / 10) {
		if len(state.TimerTrouble()) == 0 {
			return true
		}
	}
	return false
}
