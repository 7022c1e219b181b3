// Package labtest ties the lab to a test: errors fail it, and what it makes is removed when it ends.
package labtest

import (
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"portguard/internal/lab"
)

// Missing skips the test for lack of a prerequisite. With CI=true it fails instead.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("this test needs %s, and CI=true allows no skipping", what)
	}
	t.Skipf("this test needs %s", what)
}

// NeedRoot is Missing unless the test runs as root.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root, to make network namespaces: run it with `go test -exec sudo`")
	}
}

// NeedProgram returns the path of a program, and is Missing if there is none.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, "the program "+name)
	}
	return path
}

// Check ends the test at the first error.
func Check(t testing.TB, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

// Eventually ends the test unless check returns nil within lab.Patience.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	if err := lab.Await(check); err != nil {
		t.Fatalf("still after %s: %v", lab.Patience, err)
	}
}

// Keep returns what open made, and closes it when the test ends. The test may close it sooner.
func Keep[T io.Closer](t testing.TB, open func() (T, error)) T {
	t.Helper()
	value, err := open()
	Check(t, err)
	t.Cleanup(func() { _ = value.Close() })
	return value
}

// Namespace returns an empty network namespace.
func Namespace(t testing.TB) *lab.Namespace {
	t.Helper()
	NeedRoot(t)
	return Keep(t, lab.NewNamespace)
}

// Topology returns a node with a member, an outsider and a pod.
func Topology(t testing.TB) *lab.Topology {
	t.Helper()
	NeedRoot(t)
	return Keep(t, lab.NewTopology)
}

// BPFFS returns the directory of an empty BPF file system.
func BPFFS(t testing.TB) string {
	t.Helper()
	NeedRoot(t)
	return Keep(t, lab.MountBPFFS).Path
}

// Echo serves "tcp" or "udp" ports in the namespace until the test ends.
func Echo(t testing.TB, ns *lab.Namespace, network string, ports ...uint16) {
	t.Helper()
	for _, port := range ports {
		Keep(t, func() (io.Closer, error) { return ns.Echo(network, port) })
	}
}

// Start starts a command in the namespace, and kills it when the test ends.
func Start(t testing.TB, ns *lab.Namespace, cmd *exec.Cmd) *lab.Process {
	t.Helper()
	process, err := ns.Start(cmd)
	Check(t, err)
	t.Cleanup(func() { _ = process.Stop(syscall.SIGKILL) })
	return process
}
