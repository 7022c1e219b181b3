package members

import (
	"errors"
	"os"
	"time"

	"portguard/internal/policy/config"

	"golang.org/x/sys/unix"
)

// stamp changes whenever what a path holds may have. It is zero for a path that leads nowhere.
type stamp struct {
	device, inode     uint64
	size              int64
	modified, changed unix.Timespec
}

func stampOf(path string) stamp {
	if dir, isPattern := config.PatternDir(path); isPattern {
		path = dir
	}
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return stamp{}
	}
	return stamp{stat.Dev, stat.Ino, stat.Size, stat.Mtim, stat.Ctim}
}

// written is the earlier of the two times: a chmod moves one, and a copy from another machine can set the other.
func (s stamp) written() time.Time { return time.Unix(0, min(s.modified.Nano(), s.changed.Nano())) }

// stamps records the state in which files were read.
type stamps map[string]stamp

// stale reports whether a file has changed since it was read.
func (s stamps) stale() bool {
	for path, then := range s {
		if stampOf(path) != then {
			return true
		}
	}
	return false
}

// unsettled returns how long it will be until no file has changed for the settle time.
func (s stamps) unsettled() time.Duration {
	var wait time.Duration
	for path := range s {
		changed := stampOf(path).changed
		// A time in the future comes from another clock, and says nothing.
		if age := time.Since(time.Unix(changed.Unix())); age >= 0 {
			wait = max(wait, settleTime-age)
		}
	}
	return wait
}

// openForWriting asks the kernel, which refuses a read lease on a file that anyone has open for writing.
// It gives no answer on some network filesystems, or for another user's file without CAP_LEASE.
func openForWriting(path string) (open, known bool) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return false, true
	}
	defer file.Close()
	var filesystem unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &filesystem) == nil && refusesLeases(uint32(filesystem.Type)) {
		return false, false
	}
	if _, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK); err == nil {
		_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		return false, true
	}
	refused := errors.Is(err, unix.EAGAIN)
	return refused, refused
}

// refusesLeases names the filesystems that also refuse a lease when their server has granted none.
func refusesLeases(magic uint32) bool {
	return magic == unix.NFS_SUPER_MAGIC || magic == unix.CIFS_SUPER_MAGIC || magic == unix.SMB2_SUPER_MAGIC
}
