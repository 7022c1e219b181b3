package state

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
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

// BusyError says who has the lock.
type BusyError struct{ Holder Holder }

func (e *BusyError) Error() string {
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

// Lock is the right to change the guard of a network namespace.
//
// A writer listens on an abstract socket, which every process in the namespace can see whatever its
// mounts, and then looks for other writers' sockets. Anyone may take any abstract name, so the name is
// random and only sockets of root, or of our own user, count. A flock in the state directory covers the
// writer that runs as another user with capabilities. The kernel frees both when the process dies.
type Lock struct {
	// FileErr says why there is no flock. A full or read-only disk must not keep the guard from enforcing.
	FileErr  error
	store    *Store
	listener net.Listener
	file     *os.File
}

// Lock takes the lock of the calling thread's network namespace. It waits until ctx ends
// for another writer to finish, but not for a daemon; either way the error is a BusyError.
func (s *Store) Lock(ctx context.Context, self Holder) (*Lock, error) {
	self.StateDir = s.Dir
	for {
		lock, err := s.tryLock(self)
		if busy, ok := errors.AsType[*BusyError](err); !ok || busy.Holder.Daemon {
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

func (s *Store) tryLock(self Holder) (*Lock, error) {
	name := writerPrefix + rand.Text()
	listener, err := net.Listen("unix", name)
	if err != nil {
		return nil, fmt.Errorf("take the guard's lock: %w", err)
	}
	lock := &Lock{store: s, listener: listener}
	rivals, err := findPeers(writerPrefix, name)
	if err == nil && len(rivals) > 0 {
		err = &BusyError{identify(rivals)}
	}
	if err == nil {
		err = lock.lockFile()
	}
	if err != nil {
		_ = listener.Close()
		return nil, err
	}
	// The answer fits the socket's buffer, so a caller that does not read holds nothing up.
	go serve(listener, func(conn net.Conn) { _ = json.NewEncoder(conn).Encode(self) })
	return lock, nil
}

// lockFile takes the flock, in a file that no other user can open.
func (l *Lock) lockFile() error {
	path := l.store.path(lockName)
	if l.FileErr = l.store.Claim(); l.FileErr == nil {
		l.file, l.FileErr = os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	}
	if l.file == nil {
		return nil
	}
	l.FileErr = unix.Flock(int(l.file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	// The last holder may have deleted the file between our opening and locking it.
	if errors.Is(l.FileErr, unix.EWOULDBLOCK) || !sameFile(path, fmt.Sprintf("/proc/self/fd/%d", l.file.Fd())) {
		_ = l.file.Close()
		return &BusyError{}
	}
	return nil
}

// Release lets the next writer in.
func (l *Lock) Release() {
	if l.file != nil {
		_ = os.Remove(l.file.Name())
		_ = l.file.Close()
	}
	l.store.release()
	_ = l.listener.Close()
}

// Daemon returns the daemon of the calling thread's network namespace, or nil if none answers.
func Daemon() (*Holder, error) {
	writers, err := findPeers(writerPrefix, "")
	if holder := identify(writers); holder.Daemon {
		return &holder, nil
	}
	return nil, err
}

// ResumeWriters lets a writer that was stopped, as by Ctrl-Z, go on and so give up the lock.
func ResumeWriters() {
	writers, _ := findPeers(writerPrefix, "")
	for _, w := range writers {
		if w.pid != 0 {
			_ = unix.Kill(w.pid, unix.SIGCONT)
		}
		_ = w.conn.Close()
	}
}

// identify hears the writers out and closes them. Only the one that has the lock answers.
func identify(writers []peer) Holder {
	var holder Holder
	for _, w := range writers {
		if holder.Command == "" {
			holder = Holder{PID: w.pid}
			_ = json.NewDecoder(io.LimitReader(w.conn, longestAnswer)).Decode(&holder)
		}
		_ = w.conn.Close()
	}
	return holder
}
