package labtest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// BinaryVariable names a portguard that is already built, for machines with no Go or no source.
const BinaryVariable = "PORTGUARD_TEST_BINARY"

// Binary returns the path of the portguard command, which is built at most once for a test process.
// The path is valid until that process ends. To run it as another user, copy it first.
func Binary(t testing.TB) string {
	t.Helper()
	if path := os.Getenv(BinaryVariable); path != "" {
		return path
	}
	NeedProgram(t, "go")
	file, err := buildOnce()
	Check(t, err)
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd())
}

// buildOnce keeps the binary only as an open file, so that it needs no cleaning up after the last test.
var buildOnce = sync.OnceValues(func() (*os.File, error) {
	dir, err := os.MkdirTemp("", "portguard-build-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	path := filepath.Join(dir, "portguard")
	build := exec.CommandContext(context.Background(),
		"go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s", "-o", path, "portguard/cmd/portguard")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("build portguard: %w\n%s", err, output)
	}
	return os.Open(path)
})
