// Package lock gives one process at a time the right to change the guard of a network namespace.
//
// A writer listens on an abstract socket, which every process in the namespace can see whatever its
// mounts, and then looks for other writers' sockets. Anyone may take any abstract name, so the name is
// random and only sockets of root, or of our own user, count. A flock in the state folder covers the
// writer that runs as another user with capabilities. The kernel frees both when the process dies.
package lock

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"os"
	"time"
)

// Holder describes a writer to those who find it in their way. Every local user can read it.
type Holder struct {
	// Command is the portguard command, such as "run". It is empty if the holder did not say.
	Command string `json:"command"`
	// Daemon is set for a holder that is not worth waiting for.
	Daemon bool `json:"daemon"`
	// Config is the policy file that a daemon follows.
	Config   string `json:"config"`
	StateDir string `json:"stateDir"`
	// PID is in the asker's PID namespace, and is zero if the holder cannot be seen from there.
	PID int `json:"-"`
}

func (h Holder) String() string {
	name := "another portguard"
	if h.Command != "" {
		name = "`portguard " + h.Command + "`"
	}
	switch {
	case h.PID != 0:
		return fmt.Sprintf("%s (pid %d)", name, h.PID)
	case h.Command != "":
		return name + " in another container"
	}
	return name
}

// HeldError says who has the lock.
type HeldError struct{ Holder Holder }

func (e *HeldError) Error() string {
	if !e.Holder.Daemon {
		return fmt.Sprintf("%s holds the guard and has not finished; try again when it has", e.Holder)
	}
	advice := "stop it first (systemctl stop portguard)"
	if e.Holder.PID == 0 {
		advice = "stop it first"
	}
	if e.Holder.Config != "" {
		advice = "edit " + e.Holder.Config + ", which it follows, or " + advice
	}
	return fmt.Sprintf("the daemon, %s, holds the guard; %s", e.Holder, advice)
}

// Lock is the right to write.
type Lock struct {
	listener net.Listener
	file     *os.File
}

// Acquire takes the lock of the calling thread's network namespace, and the lock file at path. It waits
// until ctx ends for another writer to finish, but not for a daemon; either way the error is a HeldError.
func Acquire(ctx context.Context, path string, self Holder) (*Lock, error) {
	for {
		lock, err := try(path, self)
		if held, ok := errors.AsType[*HeldError](err); !ok || held.Holder.Daemon {
			return lock, err
		}
		// Writers that arrive together all step back, so each waits for a different time.
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(10*time.Millisecond + mathrand.N(90*time.Millisecond)):
		}
	}
}

func try(path string, self Holder) (*Lock, error) {
	name := namePrefix + rand.Text()
	listener, err := net.Listen("unix", name)
	if err != nil {
		return nil, fmt.Errorf("take the guard's lock: %w", err)
	}
	lock := &Lock{listener: listener}
	rivals, err := findWriters(name)
	if err != nil {
		lock.Release()
		return nil, err
	}
	if len(rivals) > 0 {
		lock.Release()
		return nil, &HeldError{identify(rivals)}
	}
	if lock.file, err = lockFile(path); err != nil {
		lock.Release()
		return nil, err
	}
	go introduce(listener, self)
	return lock, nil
}

// introduce tells each caller who holds the lock, until the listener is closed.
func introduce(listener net.Listener, self Holder) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond)
			continue
		}
		// The answer fits the socket's buffer, so a caller that does not read holds nothing up.
		_ = json.NewEncoder(conn).Encode(self)
		_ = conn.Close()
	}
}

// Release lets the next writer in.
func (l *Lock) Release() {
	if l.file != nil {
		_ = os.Remove(l.file.Name())
		_ = l.file.Close()
	}
	_ = l.listener.Close()
}

// Daemon returns the daemon of the calling thread's network namespace, or nil if none answers.
func Daemon() (*Holder, error) {
	writers, err := findWriters("")
	if holder := identify(writers); holder.Daemon {
		return &holder, nil
	}
	return nil, err
}
