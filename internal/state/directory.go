package state

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"portguard/internal/host"
)

const (
	// DefaultRoot is the state directory that the boot unit restores from. Only the host's namespace uses it directly.
	DefaultRoot = "/var/lib/portguard"
	// SocketName is the daemon's socket in its directory.
	SocketName = "daemon.sock"

	subdirectories = "namespaces"
	// ownerPrefix starts the name of the empty file that says whose the root is. A full disk can still make one.
	ownerPrefix = "owner."
	hostName    = "host"
)

// Open returns the store of the calling thread's network namespace. It changes nothing.
func Open(root string) (*Store, error) {
	root, err := filepath.Abs(root)
	if err != nil {
		return nil, err
	}
	name, err := namespaceName()
	if err != nil {
		return nil, err
	}
	return storeOf(root, name), nil
}

// storeOf keeps the host's state and that of other namespaces apart: whichever comes second gets a subdirectory.
func storeOf(root, name string) *Store {
	subdirectory := filepath.Join(root, subdirectories, name)
	taken := exists(subdirectory) || slices.ContainsFunc(ownersOf(root), func(owner string) bool { return (owner == hostName) != (name == hostName) })
	if root == DefaultRoot || sameFile(root, DefaultRoot) {
		taken = name != hostName
	}
	if taken {
		return &Store{Dir: subdirectory}
	}
	return &Store{Dir: root, owner: name}
}

// namespaceName is "host", which lasts through reboots, or BOOT.INODE.ID.
func namespaceName() (string, error) {
	// Reading PID 1's ns/net takes the right to trace it, which a confined service lacks, but each
	// namespace also has its own inodes under net/. A service that sees neither is the host's.
	var first, ours unix.Stat_t
	if unix.Stat("/proc/1/net/dev", &first) != nil || unix.Stat("/proc/thread-self/net/dev", &ours) != nil || first.Ino == ours.Ino {
		return hostName, nil
	}
	ns, err := host.CurrentNamespace()
	if err != nil {
		return "", err
	}
	defer ns.Close()
	return fmt.Sprintf("%s.%d.%s", bootID(), ns.Inode(), ns.ID()), nil
}

func ownersOf(root string) (owners []string) {
	entries, _ := os.ReadDir(root)
	for _, entry := range entries {
		if name, ok := strings.CutPrefix(entry.Name(), ownerPrefix); ok {
			owners = append(owners, name)
		}
	}
	return owners
}

// Claim makes the directory, and marks it as this namespace's.
func (s *Store) Claim() error {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil || s.owner == "" || len(ownersOf(s.Dir)) > 0 {
		return err
	}
	return os.WriteFile(s.path(ownerPrefix+s.owner), nil, 0o600)
}

// release gives up a directory in which nothing is stored.
func (s *Store) release() {
	if slices.ContainsFunc([]string{goodName, trialName, unconfirmedName, bansName}, func(name string) bool { return exists(s.path(name)) }) {
		return
	}
	_ = os.Remove(s.path(SocketName))
	for _, owner := range ownersOf(s.Dir) {
		_ = os.Remove(s.path(ownerPrefix + owner))
	}
	if parent := filepath.Dir(s.Dir); s.owner == "" && filepath.Base(parent) == subdirectories {
		_ = os.Remove(s.Dir)
		_ = os.Remove(parent)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func sameFile(a, b string) bool {
	first, err := os.Stat(a)
	if err != nil {
		return false
	}
	second, err := os.Stat(b)
	return err == nil && os.SameFile(first, second)
}
