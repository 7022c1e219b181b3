package state

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

func acquire(ctx context.Context, ns *lab.Namespace, dir string, self Holder) (*Lock, error) {
	return lab.Get(ns, func() (*Lock, error) { return (&Store{Dir: dir}).Lock(ctx, self) })
}

func mustAcquire(t *testing.T, ns *lab.Namespace, dir string, self Holder) *Lock {
	t.Helper()
	lock, err := acquire(t.Context(), ns, dir, self)
	labtest.Check(t, err)
	t.Cleanup(lock.Release)
	return lock
}

func impatient(t *testing.T) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	return ctx
}

func TestWritersWithDifferentDirectoriesNeverOverlap(t *testing.T) {
	ns := labtest.Namespace(t)
	var inside atomic.Int32
	var writers sync.WaitGroup
	for range 8 {
		path := t.TempDir()
		writers.Go(func() {
			for range 10 {
				lock, err := acquire(t.Context(), ns, path, Holder{Command: "apply"})
				if err != nil {
					t.Error(err)
					return
				}
				if inside.Add(1) != 1 {
					t.Error("two writers hold the lock")
				}
				time.Sleep(time.Millisecond)
				inside.Add(-1)
				lock.Release()
			}
		})
	}
	writers.Wait()
}

func TestADaemonIsNamedAndNotWaitedFor(t *testing.T) {
	ns, daemon := labtest.Namespace(t), Holder{Command: "run", Daemon: true, Config: "/etc/p.yaml", StateDir: t.TempDir(), PID: os.Getpid()}
	busy := mustAcquire(t, ns, daemon.StateDir, daemon)
	_, err := acquire(t.Context(), ns, t.TempDir(), Holder{Command: "apply"})
	if refusal, ok := errors.AsType[*BusyError](err); !ok || refusal.Holder != daemon {
		t.Errorf("got %v", err)
	}
	if found, err := lab.Get(ns, Daemon); found == nil || *found != daemon {
		t.Errorf("got %v, %v", found, err)
	}
	mustAcquire(t, labtest.Namespace(t), t.TempDir(), daemon)

	busy.Release()
	if found, err := lab.Get(ns, Daemon); found != nil || err != nil {
		t.Errorf("after the release: got %v, %v", found, err)
	}
}

func TestTheFileAloneKeepsWritersApart(t *testing.T) {
	path := t.TempDir()
	busy := mustAcquire(t, labtest.Namespace(t), path, Holder{Command: "apply"})
	if _, err := acquire(impatient(t), labtest.Namespace(t), path, Holder{}); err == nil {
		t.Error("the lock file was taken twice")
	}
	if info, err := os.Stat(path + "/lock"); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("other users could lock the file: %v, %v", info, err)
	}
	busy.Release()
	mustAcquire(t, labtest.Namespace(t), path, Holder{})
}

func TestADirectoryThatCannotBeWrittenWeakensTheLockAndSaysSo(t *testing.T) {
	ns := labtest.Namespace(t)
	if lock := mustAcquire(t, ns, "/dev/null/state", Holder{Command: "apply"}); !errors.Is(lock.FileErr, unix.ENOTDIR) {
		t.Errorf("the lock does not say that it has no file: %v", lock.FileErr)
	}
	_, err := acquire(impatient(t), ns, "/dev/null/state", Holder{})
	if busy, ok := errors.AsType[*BusyError](err); !ok || busy.Holder.Command != "apply" {
		t.Errorf("a second writer got %v", err)
	}
}

// listenAs makes a writer's socket as a user.
func listenAs(t *testing.T, ns *lab.Namespace, user uintptr, name string) {
	labtest.Keep(t, func() (net.Listener, error) {
		return lab.Get(ns, func() (net.Listener, error) {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			// The raw call changes this thread only.
			const same = ^uintptr(0)
			if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, same, user, same); errno != 0 {
				return nil, errno
			}
			defer func() { _, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, same, 0, same) }()
			return net.Listen("unix", writerPrefix+name)
		})
	})
}

func TestAnotherUsersSocketBlocksNothing(t *testing.T) {
	ns := labtest.Namespace(t)
	listenAs(t, ns, 65534, "nobody")
	lock, err := acquire(impatient(t), ns, t.TempDir(), Holder{})
	labtest.Check(t, err)
	lock.Release()

	listenAs(t, ns, 0, "root")
	if _, err := acquire(impatient(t), ns, t.TempDir(), Holder{}); err == nil {
		t.Error("the same socket does not count for root either")
	}
}
