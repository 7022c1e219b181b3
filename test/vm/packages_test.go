//go:build vm

// Package vm tests portguard on real kernels and under real systemd, in qemu guests.
package vm

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"portguard/test/vm/machine"
)

const kernelFacingPackages = "./test/conformance/... ./internal/loader/... ./internal/host/..."

var (
	kernelNames = flag.String("kernels", "", "kernels to boot, out of 6.1,6.12,arm64 (default all)")
	packages    = flag.String("packages", "", "packages to test in the guests (default "+kernelFacingPackages+")")
	tests       = flag.String("tests", "", "run only the tests that match, as with -run")
	timeout     = flag.Duration("guest-timeout", 20*time.Minute, "time allowed for one package in one guest")
)

func selectedKernels(t *testing.T) []machine.Kernel {
	if *kernelNames == "" {
		return machine.Kernels
	}
	var selected []machine.Kernel
	for name := range strings.SplitSeq(*kernelNames, ",") {
		i := slices.IndexFunc(machine.Kernels, func(k machine.Kernel) bool { return k.Name == name })
		if i < 0 {
			t.Fatalf("unknown kernel %q: choose from 6.1, 6.12 and arm64", name)
		}
		selected = append(selected, machine.Kernels[i])
	}
	return selected
}

// TestImages checks that the kernels and the root disk can be built, which fills the cache.
func TestImages(t *testing.T) {
	paths := []string{machine.RootImage(t)}
	for _, k := range machine.Kernels {
		paths = append(paths, filepath.Join(k.Fetch(t), "vmlinuz"))
	}
	t.Log(machine.Tool(t, "", "du", append([]string{"-h"}, paths...)...))
}

// goBuild runs a go command that builds static binaries for the kernel's architecture.
func goBuild(t *testing.T, k machine.Kernel, verb string, args ...string) {
	t.Helper()
	command := []string{"CGO_ENABLED=0", "GOARCH=" + k.Arch, "go", verb, "-trimpath", "-ldflags=-s -w"}
	machine.Tool(t, machine.Repository(t), "env", append(command, args...)...)
}

// TestPackages runs each package's tests on each kernel, in a guest of their own.
func TestPackages(t *testing.T) {
	t.Parallel()
	repository := machine.Repository(t)
	list := []string{"list", "-f", "{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}"}
	list = append(list, strings.Fields(cmp.Or(*packages, kernelFacingPackages))...)
	paths := strings.Fields(machine.Tool(t, repository, "go", list...))
	if len(paths) == 0 {
		t.Fatal("none of these packages has tests")
	}
	var passed atomic.Int64
	t.Cleanup(func() {
		if passed.Load() == 0 {
			t.Error("no test passed in any guest")
		}
	})
	for _, path := range paths {
		dir := strings.TrimPrefix(path, "portguard/")
		for _, k := range selectedKernels(t) {
			t.Run(k.Name+"/"+dir, func(t *testing.T) {
				t.Parallel()
				passed.Add(testInGuest(t, k, repository, dir))
			})
		}
	}
}

// testInGuest runs the tests of the package in dir, and returns how many passed.
func testInGuest(t *testing.T, k machine.Kernel, repository, dir string) int64 {
	files := t.TempDir()
	workDir := filepath.Join("/src", dir)
	goBuild(t, k, "test", "-c", "-vet=off", "-o", filepath.Join(files, workDir, "test"), "./"+dir)
	testdata := filepath.Join(repository, dir, "testdata")
	if _, err := os.Stat(testdata); err == nil {
		machine.Tool(t, "", "cp", "-r", testdata, filepath.Join(files, workDir))
	}

	guest := machine.BootShell(t, machine.Config{Kernel: k, MemoryMiB: 2048, CPUs: 1, Files: files})
	output := &testOutput{kernel: k.Name}
	script := fmt.Sprintf("uname -srm; cd %s; PORTGUARD_TEST_VM=1 CI=true ./test -test.v -test.timeout=%s -test.run=%s",
		workDir, *timeout, machine.Quote(*tests))
	status, err := guest.Stream(script, output, *timeout+2*time.Minute)
	switch {
	case err != nil:
		t.Error(err)
	case status != 0:
		t.Errorf("the tests ended with exit status %d", status)
	case !output.finished:
		t.Error("the tests ended without a result")
	}
	return output.passed
}

// testOutput prints a guest's lines under its kernel's name, and notes the results in them.
type testOutput struct {
	kernel   string
	passed   int64
	finished bool
}

func (o *testOutput) Write(line []byte) (int, error) {
	text := strings.TrimRight(string(line), "\n")
	o.finished = o.finished || text == "PASS"
	if strings.HasPrefix(text, "--- PASS") {
		o.passed++
	}
	if text != "" && !strings.HasPrefix(text, "=== ") {
		fmt.Printf("[%s] %s\n", o.kernel, text)
	}
	return len(line), nil
}
