package state

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
)

// tenant names a network namespace: "host", which lasts through reboots, or BOOT.INODE.ID.
type tenant string

const hostTenant tenant = "host"

var guestName = regexp.MustCompile(`^([0-9a-f]*)\.([0-9]+)\.([a-z]+-[0-9]+)$`)

func currentTenant() (tenant, error) {
	if inHostNamespace() {
		return hostTenant, nil
	}
	ns, err := host.CurrentNamespace()
	if err != nil {
		return "", err
	}
	defer ns.Close()
	return tenant(fmt.Sprintf("%s.%d.%s", bootID(), ns.Inode(), ns.ID())), nil
}

// inHostNamespace compares us with PID 1. Reading its ns/net takes the right to trace it, which a confined
// service lacks, but each namespace also has its own inodes under net/. A service that sees neither is the host's.
func inHostNamespace() bool {
	var first, ours unix.Stat_t
	if unix.Stat("/proc/1/net/dev", &first) != nil || unix.Stat("/proc/thread-self/net/dev", &ours) != nil {
		return true
	}
	return first.Ino == ours.Ino
}

func (t tenant) valid() bool { return t == hostTenant || guestName.MatchString(string(t)) }

func (t tenant) ofEarlierBoot() bool {
	parts, boot := guestName.FindStringSubmatch(string(t)), bootID()
	return parts != nil && parts[1] != "" && boot != "" && parts[1] != boot
}

// lives reports whether a thread, a descriptor or a mount still holds the namespace.
func (t tenant) lives() bool {
	parts := guestName.FindStringSubmatch(string(t))
	if parts == nil {
		return true
	}
	if t.ofEarlierBoot() {
		return false
	}
	for _, path := range pathsTo("net:[" + parts[2] + "]") {
		// The kernel gives a dead namespace's inode to the next.
		id, err := idAt(path)
		if !os.IsNotExist(err) {
			return err != nil || id == parts[3]
		}
	}
	return false
}

// pathsTo finds the files through which the named namespace can be opened.
func pathsTo(name string) []string {
	var paths []string
	for _, process := range []string{"/proc/thread-self", "/proc/1"} {
		mounts, _ := os.ReadFile(process + "/mountinfo")
		for line := range strings.Lines(string(mounts)) {
			if fields := strings.Fields(line); len(fields) > 4 && fields[3] == name {
				paths = append(paths, process+"/root"+fields[4])
			}
		}
	}
	for _, pattern := range []string{"/proc/[0-9]*/task/*/ns/net", "/proc/[0-9]*/fd/*"} {
		links, _ := filepath.Glob(pattern)
		for _, link := range links {
			if target, _ := os.Readlink(link); target == name {
				paths = append(paths, link)
			}
		}
	}
	return paths
}

// idAt enters the namespace at path, since only a socket inside it can tell its ID.
func idAt(path string) (id string, err error) {
	there, err := netns.GetFromPath(path)
	if err != nil {
		return "", err
	}
	defer there.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		var home netns.NsHandle
		if home, err = netns.Get(); err != nil {
			return
		}
		defer home.Close()
		var ns *host.Namespace
		if err = netns.Set(there); err == nil {
			ns, err = host.CurrentNamespace()
		}
		if err == nil {
			id = ns.ID()
			_ = ns.Close()
		}
		// A thread that cannot go home stays locked, and ends with this goroutine.
		if netns.Set(home) == nil {
			runtime.UnlockOSThread()
		}
	}()
	<-done
	return id, err
}
