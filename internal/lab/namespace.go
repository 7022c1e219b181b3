// Package lab builds throw-away networks for the tests and the demo. It runs no other program and
// changes nothing in the caller's own network namespace.
package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is a network namespace with no name. Only descriptors hold it, so it vanishes with the process.
type Namespace struct {
	// Netlink acts on this namespace from any goroutine.
	Netlink *netlink.Handle
	handle  netns.NsHandle
}

// quietSysctls make addresses usable at once, and undo what a new namespace inherits from the machine.
var quietSysctls = []string{
	"net.ipv4.ip_forward=0",
	"net.ipv4.conf.all.rp_filter=0",
	"net.ipv4.conf.default.rp_filter=0",
	"net.ipv4.conf.all.route_localnet=0",
	"net.ipv4.conf.default.route_localnet=0",
	"net.ipv6.conf.all.accept_dad=0",
	"net.ipv6.conf.default.accept_dad=0",
	"net.ipv6.conf.default.router_solicitations=0",
}

// NewNamespace makes a namespace that holds only loopback, which is up.
func NewNamespace() (*Namespace, error) {
	ns := &Namespace{handle: netns.None()}
	err := onThread(func() (err error) {
		if ns.handle, err = netns.New(); err != nil {
			return fmt.Errorf("make a network namespace, which needs root: %w", err)
		}
		ns.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	})
	if err == nil {
		err = errors.Join(ns.Sysctl(quietSysctls...), ns.Up("lo"))
	}
	if err != nil {
		return nil, errors.Join(err, ns.Close())
	}
	return ns, nil
}

// Do runs fn on the calling goroutine, with its thread inside the namespace.
// Sockets that fn opens stay in the namespace; goroutines that it starts are outside.
func (ns *Namespace) Do(fn func() error) error {
	return onThread(func() error {
		if err := netns.Set(ns.handle); err != nil {
			return fmt.Errorf("enter the network namespace: %w", err)
		}
		return fn()
	})
}

// Get is Do for a function that returns a value.
func Get[T any](ns *Namespace, fn func() (T, error)) (value T, err error) {
	err = ns.Do(func() error {
		value, err = fn()
		return err
	})
	return value, err
}

// onThread runs fn on a locked thread, and then moves the thread back to the namespace that it was in.
func onThread(fn func() error) (err error) {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("open this thread's network namespace: %w", err)
	}
	defer func() {
		// A thread that cannot go home stays locked, so that no other goroutine runs on it.
		if back := netns.Set(home); back == nil {
			runtime.UnlockOSThread()
		} else if err == nil {
			err = fmt.Errorf("leave the network namespace: %w", back)
		}
		_ = home.Close()
	}()
	return fn()
}

// FD returns the descriptor that holds the namespace. It is valid until Close.
func (ns *Namespace) FD() int { return int(ns.handle) }

// Path returns a file by which other processes can enter the namespace, as with nsenter --net=PATH.
func (ns *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.FD()) }

// Sysctl applies settings such as "net.ipv4.ip_forward=1". A name with slashes keeps its dots.
func (ns *Namespace) Sysctl(settings ...string) error {
	return ns.Do(func() error {
		for _, setting := range settings {
			name, value, _ := strings.Cut(setting, "=")
			if !strings.Contains(name, "/") {
				name = strings.ReplaceAll(name, ".", "/")
			}
			path := filepath.Join("/proc/sys", name)
			if !strings.HasPrefix(path, "/proc/sys/net/") {
				return fmt.Errorf("sysctl %s does not belong to a network namespace", setting)
			}
			if err := os.WriteFile(path, []byte(value), 0o600); err != nil {
				return err
			}
		}
		return nil
	})
}

// Close lets go of the namespace. The kernel removes it when its last socket and process are gone too.
func (ns *Namespace) Close() error {
	if ns.Netlink != nil {
		ns.Netlink.Close()
	}
	if !ns.handle.IsOpen() {
		return nil
	}
	return ns.handle.Close()
}
