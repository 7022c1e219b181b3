package state

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	// DefaultRoot is the state folder that the boot unit restores from. Only the host's namespace uses it directly.
	DefaultRoot = "/var/lib/portguard"
	// SocketName is the daemon's socket in its folder.
	SocketName = "daemon.sock"

	subfolders = "namespaces"
	// ownerPrefix starts the name of the empty file that says whose the root is. A full disk can still make one.
	ownerPrefix = "owner."
)

// Find returns the calling thread's network namespace's part of the state folder. It changes nothing.
func Find(root string) (*Store, error) { return open(root, false) }

// Claim is Find for a writer. A folder that cannot be made is no error until something is saved in it.
func Claim(root string) (*Store, error) { return open(root, true) }

func open(root string, claim bool) (*Store, error) {
	root, err := filepath.Abs(root)
	if err != nil {
		return nil, err
	}
	self, err := currentTenant()
	if err != nil {
		return nil, err
	}
	return &Store{Dir: folderOf(root, self, claim)}, nil
}

// folderOf gives the root to the first namespace that used it. When that one is gone the next inherits it,
// as after a reboot, but nothing ever passes between the host's namespace and another.
func folderOf(root string, self tenant, claim bool) string {
	subfolder := filepath.Join(root, subfolders, string(self))
	marker := filepath.Join(root, ownerPrefix+string(self))
	owners := ownersOf(root)
	takeRoot := func() bool { return mark(marker) && len(ownersOf(root)) == 1 }
	switch {
	case isDefault(root) && self == hostTenant:
		if claim {
			mark(marker)
		}
		return root
	case isDefault(root), exists(subfolder):
	case slices.Contains(owners, self):
		return root
	case len(owners) == 0:
		if !claim || takeRoot() || !exists(root) {
			return root
		}
		_ = os.Remove(marker)
	case len(owners) == 1 && self != hostTenant && !owners[0].lives():
		if !claim || os.Rename(filepath.Join(root, ownerPrefix+string(owners[0])), marker) == nil || exists(marker) {
			return root
		}
	}
	if claim {
		_ = os.MkdirAll(subfolder, 0o700)
		pruneEarlierBoots(root)
	}
	return subfolder
}

func ownersOf(root string) []tenant {
	var owners []tenant
	entries, _ := os.ReadDir(root)
	for _, entry := range entries {
		if name, ok := strings.CutPrefix(entry.Name(), ownerPrefix); ok && tenant(name).valid() {
			owners = append(owners, tenant(name))
		}
	}
	return owners
}

func mark(marker string) bool {
	return os.MkdirAll(filepath.Dir(marker), 0o700) == nil && os.WriteFile(marker, nil, 0o600) == nil
}

// disown removes what marks a folder as taken.
func disown(folder string) {
	for _, owner := range ownersOf(folder) {
		_ = os.Remove(filepath.Join(folder, ownerPrefix+string(owner)))
	}
	if parent := filepath.Dir(folder); filepath.Base(parent) == subfolders && tenant(filepath.Base(folder)).valid() {
		_ = os.Remove(folder)
		_ = os.Remove(parent)
	}
}

func pruneEarlierBoots(root string) {
	entries, _ := os.ReadDir(filepath.Join(root, subfolders))
	for _, entry := range entries {
		if tenant(entry.Name()).ofEarlierBoot() {
			_ = os.RemoveAll(filepath.Join(root, subfolders, entry.Name()))
		}
	}
}

func isDefault(root string) bool { return root == DefaultRoot || sameFile(root, DefaultRoot) }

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
