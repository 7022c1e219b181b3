package host

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// threadNamespace is the calling thread's. /proc/self would give the main thread's.
const threadNamespace = "/proc/thread-self/ns/net"

// Namespace is a network namespace, held open. It is safe for concurrent use until Close.
type Namespace struct {
	handle netns.NsHandle
	inode  uint64
	id     string
}

// CurrentNamespace opens the calling thread's network namespace. It needs no privileges.
func CurrentNamespace() (*Namespace, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handle, err := netns.GetFromPath(threadNamespace)
	if err != nil {
		return nil, fmt.Errorf("open %s (is /proc mounted?): %w", threadNamespace, err)
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(handle), &stat); err != nil {
		_ = handle.Close()
		return nil, fmt.Errorf("read %s: %w", threadNamespace, err)
	}
	id, err := namespaceID(stat.Ino)
	if err != nil {
		_ = handle.Close()
		return nil, fmt.Errorf("identify the network namespace: %w", err)
	}
	return &Namespace{handle: handle, inode: stat.Ino, id: id}, nil
}

// namespaceID prefers the cookie (Linux 5.14), because the kernel gives a dead namespace's inode to the next.
func namespaceID(inode uint64) (string, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(fd) }()
	cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if errors.Is(err, unix.ENOPROTOOPT) {
		return "inode-" + strconv.FormatUint(inode, 10), nil
	}
	return "net-" + strconv.FormatUint(cookie, 10), err
}

// ID names the namespace, uniquely during this boot. It is fit for a directory's name, in bpffs too.
func (n *Namespace) ID() string { return n.id }

// Inode is the number that /proc and lsns show for the namespace.
func (n *Namespace) Inode() uint64 { return n.inode }

// Close lets go of the namespace.
func (n *Namespace) Close() error { return n.handle.Close() }

// Do runs f on a thread inside the namespace. Goroutines that f starts are not inside it.
// It needs CAP_SYS_ADMIN only if the process is elsewhere.
func (n *Namespace) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if n.holdsThread() {
		return f()
	}
	// The caller's thread is never moved: if it could not come back, nothing could discard it.
	done := make(chan error)
	go func() {
		err := errors.New("the function ended its goroutine")
		defer func() { done <- err }()
		err = n.visit(f)
	}()
	return <-done
}

func (n *Namespace) holdsThread() bool {
	var stat unix.Stat_t
	return unix.Stat(threadNamespace, &stat) == nil && stat.Ino == n.inode
}

// visit must be the last thing that its goroutine does: a thread that cannot return
// stays locked, so that the runtime ends it along with the goroutine.
func (n *Namespace) visit(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if n.holdsThread() {
		return f()
	}
	home, err := netns.GetFromPath(threadNamespace)
	if err != nil {
		return fmt.Errorf("open %s: %w", threadNamespace, err)
	}
	defer func() { _ = home.Close() }()
	if err := netns.Set(n.handle); err != nil {
		return fmt.Errorf("enter network namespace %d, which needs CAP_SYS_ADMIN: %w", n.inode, err)
	}
	defer func() {
		if netns.Set(home) != nil {
			runtime.LockOSThread() // Locks nest, so this outlasts the deferred unlock.
		}
	}()
	return f()
}
