package host_test

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab/labtest"
)

func inodeOf(path string) uint64 {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return stat.Ino
}

func threadIsIn(n *host.Namespace) error {
	if got := inodeOf("/proc/thread-self/ns/net"); got != n.Inode() {
		return fmt.Errorf("the thread is in namespace %d, not %d", got, n.Inode())
	}
	return nil
}

func TestDoEntersFromAnywhereAndLeavesNoThreadBehind(t *testing.T) {
	first, second := labtest.Namespace(t), labtest.Namespace(t)
	own, a, b := labtest.Keep(t, host.CurrentNamespace), in(t, first, host.CurrentNamespace), in(t, second, host.CurrentNamespace)
	defer a.Close()
	defer b.Close()
	if a.ID() == b.ID() || a.ID() == own.ID() || a.Inode() != inodeOf(first.Path()) {
		t.Errorf("got the IDs %s, %s and %s, and inode %d", own.ID(), a.ID(), b.ID(), a.Inode())
	}
	for _, n := range []*host.Namespace{own, a, b} {
		enter := func() error { return n.Do(func() error { return threadIsIn(n) }) }
		labtest.Check(t, enter(), first.Do(func() error { return errors.Join(enter(), threadIsIn(a)) }))
	}
	if err := b.Do(func() error { return io.EOF }); !errors.Is(err, io.EOF) {
		t.Errorf("got %v, not the function's error", err)
	}
	if err := b.Do(func() error { runtime.Goexit(); return nil }); err == nil {
		t.Error("a function that never returned counts as a success")
	}
	threads, err := filepath.Glob("/proc/self/task/*/ns/net")
	labtest.Check(t, err)
	for _, thread := range threads {
		if inodeOf(thread) == b.Inode() {
			t.Errorf("%s was left inside", strings.TrimSuffix(thread, "/ns/net"))
		}
	}
}

func TestNoPrivilegeIsNeededInOwnNamespace(t *testing.T) {
	ns := labtest.Namespace(t)
	labtest.Check(t, ns.Bridge(host.ServiceLink), ns.Address(host.ServiceLink, "10.96.0.1"))
	labtest.Check(t, ns.Do(func() error {
		header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var full [2]unix.CapUserData
		if err := unix.Capget(header, &full[0]); err != nil {
			return err
		}
		none := full
		none[0].Effective, none[1].Effective = 0, 0
		if err := unix.Capset(header, &none[0]); err != nil { // for this thread alone
			return err
		}
		n, err := host.CurrentNamespace()
		if err == nil {
			defer n.Close()
			err = n.Do(func() error {
				_, readErr := host.Read()
				_, watchErr := host.Watch(t.Context())
				return errors.Join(readErr, watchErr, threadIsIn(n))
			})
		}
		return errors.Join(err, unix.Capset(header, &full[0]))
	}))
}
