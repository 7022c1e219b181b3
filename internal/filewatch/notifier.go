package filewatch

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	nameEvents  = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	writeEvents = unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB
	maxSymlinks = 40
	// writerPatience ends the wait for a close that never comes, as after truncate(2).
	writerPatience = time.Minute
)

// entry is a name in a watched folder, or with no name a watched file.
type entry struct {
	watch int
	name  string
}

// notifier wakes its owner when a path may lead to something new.
// It uses inotify directly because fsnotify does not report that a writer has closed a file.
type notifier struct {
	inotify *os.File
	fd      int
	wake    chan struct{}

	mu sync.Mutex
	// entries maps each step on the way to a file to "", and the last step to the file's path.
	entries map[entry]string
	// written holds when each file was last written to, if it has not been closed since.
	written map[string]time.Time
}

// newNotifier also returns a usable notifier with an error: one that never wakes.
func newNotifier() (*notifier, error) {
	n := &notifier{fd: -1, wake: make(chan struct{}, 1), written: map[string]time.Time{}}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return n, fmt.Errorf("inotify: %w (see the sysctl fs.inotify.max_user_instances)", err)
	}
	n.fd, n.inotify = fd, os.NewFile(uintptr(fd), "inotify")
	go n.listen()
	return n, nil
}

func (n *notifier) close() {
	if n.inotify != nil {
		_ = n.inotify.Close()
	}
}

// watch replaces what is watched. A watch that cannot be had is left to the owner's timer.
func (n *notifier) watch(files Stamps) {
	n.mu.Lock()
	defer n.mu.Unlock()
	old := n.entries
	n.entries = map[entry]string{}
	kept := map[int]bool{}
	add := func(watched, name string, events uint32, file string) {
		if watch, err := unix.InotifyAddWatch(n.fd, watched, events|unix.IN_MASK_ADD); err == nil {
			kept[watch] = true
			if key := (entry{watch, name}); n.entries[key] == "" {
				n.entries[key] = file
			}
		}
	}
	for file := range files {
		walk(file, func(folder, name string, last bool) {
			if last {
				add(folder, name, nameEvents|writeEvents, file)
			} else {
				add(folder, name, nameEvents, "")
			}
		})
		// A file that is mounted on its own tells its folder nothing.
		add(file, "", writeEvents, file)
	}
	for key := range old {
		if !kept[key.watch] {
			_, _ = unix.InotifyRmWatch(n.fd, uint32(key.watch))
		}
	}
}

// walk visits each name that the kernel looks up to open path, through symbolic links, until one is missing.
func walk(path string, visit func(folder, name string, last bool)) {
	folder, rest := ".", strings.Split(path, "/")
	for links := 0; len(rest) > 0 && links < maxSymlinks; {
		name := rest[0]
		rest = rest[1:]
		if name == "" && folder == "." {
			folder = "/"
		}
		if name == "" {
			continue
		}
		visit(folder, name, len(rest) == 0)
		next := filepath.Join(folder, name)
		target, err := os.Readlink(next)
		if err != nil {
			folder = next
			continue
		}
		links++
		rest = append(strings.Split(target, "/"), rest...)
		if filepath.IsAbs(target) {
			folder = "/"
		}
	}
}

func (n *notifier) listen() {
	buffer := make([]byte, 16<<10)
	for {
		size, err := n.inotify.Read(buffer)
		if err != nil {
			return
		}
		for events := buffer[:size]; len(events) >= unix.SizeofInotifyEvent; {
			watch, mask := int32(binary.NativeEndian.Uint32(events)), binary.NativeEndian.Uint32(events[4:])
			end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[12:])
			n.note(entry{int(watch), unix.ByteSliceToString(events[unix.SizeofInotifyEvent:end])}, mask)
			events = events[end:]
		}
	}
}

func (n *notifier) note(where entry, mask uint32) {
	n.mu.Lock()
	defer n.mu.Unlock()
	file, ours := n.entries[where]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
	case !ours:
		return
	case mask&unix.IN_MODIFY != 0:
		n.written[file] = time.Now()
	case mask&(unix.IN_CLOSE_WRITE|nameEvents) != 0:
		delete(n.written, file)
	}
	select {
	case n.wake <- struct{}{}:
	default:
	}
}

// beingWritten reports whether a writer still has the file open.
func (n *notifier) beingWritten(path string) bool {
	if open, known := openForWriting(path); known {
		return open
	}
	return n.awaitsClose(path)
}

func (n *notifier) awaitsClose(path string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return time.Since(n.written[path]) < writerPatience
}
