package labtest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
)

// BinaryVariable names a portguard that is already built, for machines with no Go or no source.
const BinaryVariable = "PORTGUARD_TEST_BINARY"

// RaceOptions makes a command that was built with the race detector die of a race, and exit without a pause.
const RaceOptions = "GORACE=halt_on_error=1 atexit_sleep_ms=0"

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
	// Most of the concurrency is in the daemon, so it is built with the race detector whenever the test is.
	race, cgo := "-race=false", "CGO_ENABLED=0"
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		race, cgo = "-race", "CGO_ENABLED=1"
	}
	build := exec.CommandContext(context.Background(),
		"go", "build", race, "-trimpath", "-buildvcs=false", "-ldflags=-s", "-o", path, "portguard/cmd/portguard")
	build.Env = append(os.Environ(), cgo)
	if output, err := build.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("build portguard: %w\n%s", err, output)
	}
	return os.Open(path)
})
