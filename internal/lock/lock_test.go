package lock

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

func acquire(ctx context.Context, ns *lab.Namespace, path string, self Holder) (*Lock, error) {
	return lab.Get(ns, func() (*Lock, error) { return Acquire(ctx, path, self) })
}

func mustAcquire(t *testing.T, ns *lab.Namespace, path string, self Holder) *Lock {
	t.Helper()
	lock, err := acquire(t.Context(), ns, path, self)
	labtest.Check(t, err)
	t.Cleanup(lock.Release)
	return lock
}

func impatient(t *testing.T) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	return ctx
}

func TestWritersWithDifferentFoldersNeverOverlap(t *testing.T) {
	ns := labtest.Namespace(t)
	var inside atomic.Int32
	var writers sync.WaitGroup
	for range 8 {
		path := t.TempDir() + "/lock"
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
	ns, daemon := labtest.Namespace(t), Holder{Command: "run", Daemon: true, Config: "/etc/p.yaml", StateDir: "/s", PID: os.Getpid()}
	held := mustAcquire(t, ns, t.TempDir()+"/lock", daemon)
	_, err := acquire(t.Context(), ns, t.TempDir()+"/lock", Holder{Command: "apply"})
	if refusal, ok := errors.AsType[*HeldError](err); !ok || refusal.Holder != daemon {
		t.Errorf("got %v", err)
	}
	if found, err := lab.Get(ns, Daemon); found == nil || *found != daemon {
		t.Errorf("got %v, %v", found, err)
	}
	mustAcquire(t, labtest.Namespace(t), t.TempDir()+"/lock", daemon)

	held.Release()
	if found, err := lab.Get(ns, Daemon); found != nil || err != nil {
		t.Errorf("after the release: got %v, %v", found, err)
	}
}

func TestTheFileAloneKeepsWritersApart(t *testing.T) {
	path := t.TempDir() + "/lock"
	held := mustAcquire(t, labtest.Namespace(t), path, Holder{Command: "apply"})
	if _, err := acquire(impatient(t), labtest.Namespace(t), path, Holder{}); err == nil {
		t.Error("the lock file was taken twice")
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("other users could lock the file: %v, %v", info, err)
	}
	held.Release()
	mustAcquire(t, labtest.Namespace(t), path, Holder{})
}

func TestAFolderThatCannotBeWrittenIsNoObstacle(t *testing.T) {
	mustAcquire(t, labtest.Namespace(t), t.TempDir()+"/missing/lock", Holder{})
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
			return net.Listen("unix", namePrefix+name)
		})
	})
}

func TestAnotherUsersSocketBlocksNothing(t *testing.T) {
	ns := labtest.Namespace(t)
	listenAs(t, ns, 65534, "nobody")
	lock, err := acquire(impatient(t), ns, t.TempDir()+"/lock", Holder{})
	labtest.Check(t, err)
	lock.Release()

	listenAs(t, ns, 0, "root")
	if _, err := acquire(impatient(t), ns, t.TempDir()+"/lock", Holder{}); err == nil {
		t.Error("the same socket does not count for root either")
	}
}
