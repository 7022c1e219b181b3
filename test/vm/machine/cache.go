// Package machine builds Debian guests and runs them under qemu, for tests.
//
// Everything comes from Debian 12 through apt, and is kept in a cache folder that
// several test runs can share.
package machine

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Tool runs a program on the host and returns its standard output. It ends the test on failure.
func Tool(t testing.TB, dir, name string, args ...string) string {
	t.Helper()
	cmd := exec.Command(name, args...)
	cmd.Dir = dir
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

// Repository returns the top folder of the source tree.
func Repository(t testing.TB) string {
	t.Helper()
	return filepath.Dir(strings.TrimSpace(Tool(t, "", "go", "env", "GOMOD")))
}

// Cached returns the cache's folder for name, and has build fill it if it is new.
// Another recipe gives another folder, so the recipe holds all that build depends on.
func Cached(t testing.TB, name string, recipe any, build func(dir string)) string {
	t.Helper()
	sum := sha256.Sum256(fmt.Append(nil, recipe))
	dir := filepath.Join(cacheDir(t), fmt.Sprintf("%s-%x", name, sum[:4]))
	defer lock(t, dir).Close()
	if _, err := os.Stat(dir); err == nil {
		return dir
	}
	partial := dir + ".partial"
	check(t, os.RemoveAll(partial))
	check(t, os.Mkdir(partial, 0o755))
	build(partial)
	check(t, os.Rename(partial, dir))
	return dir
}

func cacheDir(t testing.TB) string {
	t.Helper()
	dir := os.Getenv("PORTGUARD_VM_CACHE")
	if dir == "" {
		dir = filepath.Join(Repository(t), ".cache", "vm")
	}
	dir, err := filepath.Abs(dir)
	check(t, err)
	check(t, os.MkdirAll(dir, 0o755))
	// Recipes hold paths in the cache, which must not depend on the way to it.
	dir, err = filepath.EvalSymlinks(dir)
	check(t, err)
	return dir
}

// lock waits until it alone holds path. Closing the file lets go.
func lock(t testing.TB, path string) *os.File {
	t.Helper()
	file, err := os.Create(path + ".lock")
	check(t, err)
	check(t, unix.Flock(int(file.Fd()), unix.LOCK_EX))
	return file
}

// WriteFile writes a file, and makes the folders above it.
func WriteFile(t testing.TB, path, text string, mode os.FileMode) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte(text), mode))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
