package change

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"portguard/internal/agent"
	"portguard/internal/lock"
	"portguard/internal/state"
)

// TimerCommand is the hidden command that must call RunTimer with its one argument.
const TimerCommand = "undo-unconfirmed"

const (
	timerPoll = 500 * time.Millisecond
	// daemonPatience bounds every wait for the daemon.
	daemonPatience = time.Minute
)

// armTimer starts a copy of this program that undoes the trial, in a session of its own so that it outlives
// us and our terminal. It looks for the trial's record once start is called, or this process dies.
func armTimer(node agent.Node, id string) (start func(), err error) {
	stateDir, stateErr := filepath.Abs(node.StateDir)
	bpffs, bpffsErr := filepath.Abs(node.BPFFS)
	timer := &exec.Cmd{
		Path:        "/proc/self/exe",
		Args:        []string{"portguard", TimerCommand, "--state-dir", stateDir, "--bpffs", bpffs, id},
		Dir:         "/",
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	hold, holdErr := timer.StdinPipe()
	armed, armedErr := timer.StdoutPipe()
	if err = errors.Join(stateErr, bpffsErr, holdErr, armedErr); err == nil {
		err = timer.Start()
	}
	if err == nil {
		_, err = armed.Read(make([]byte, 1))
	}
	if err != nil {
		return nil, fmt.Errorf("start the process that would undo the trial, without which nothing is changed: %w", err)
	}
	return func() { _ = hold.Close() }, nil
}

// RunTimer waits for a trial to end, and undoes it if its time runs out. When it is told to stop, as when
// systemd-logind ends the session that it came from, it undoes the trial at once: later it could not.
func RunTimer(node agent.Node, id string, hold io.Reader, armed io.Writer) error {
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	stopped, release := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer release()
	if _, err := io.WriteString(armed, "\n"); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, hold)

	store, err := state.Find(node.StateDir)
	if err != nil {
		return err
	}
	trial, err := store.LoadTrial()
	if errors.Is(err, state.ErrNotFound) {
		return nil
	}
	for err == nil && trial.Deadline.Left() > 0 && stopped.Err() == nil && onTrial(store, id) {
		time.Sleep(min(timerPoll, trial.Deadline.Left()))
	}
	for due := time.Now(); onTrial(store, id); time.Sleep(timerPoll) {
		// A daemon undoes the trial itself, but it may be stopped before it has.
		held, ok := errors.AsType[*lock.HeldError](undo(node, id))
		if ok && held.Holder.Daemon && (stopped.Err() != nil || time.Since(due) > daemonPatience) {
			break
		}
	}
	return nil
}

// onTrial takes a record that cannot be read to be ours.
func onTrial(store *state.Store, id string) bool {
	recorded, err := store.TrialID()
	return err != nil || recorded == id
}

func undo(node agent.Node, id string) error {
	w, err := node.Lock(context.Background(), TimerCommand)
	if err != nil {
		return err
	}
	defer w.Close()
	if !onTrial(w.Store, id) {
		return nil
	}
	return rollBack(w)
}
