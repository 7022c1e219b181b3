package main

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// serveEmptyPages answers every request to port 2381 with 200.
func serveEmptyPages(t *testing.T, ns *lab.Namespace) {
	t.Helper()
	listener := labtest.Keep(t, func() (net.Listener, error) { return ns.Listen(":2381") })
	go func() { _ = http.Serve(listener, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})) }()
}

func TestHealthRelayRunsWithoutPrivilegesAndFollowsItsFile(t *testing.T) {
	const nobody = 65534
	world := labtest.Topology(t)
	serveEmptyPages(t, world.Node.Namespace)
	serveEmptyPages(t, world.Member.Namespace)

	dir := t.TempDir()
	binary, config, logFile := filepath.Join(dir, "portguard"), filepath.Join(dir, "checks.yaml"), filepath.Join(dir, "log")
	program, err := os.ReadFile(labtest.Binary(t))
	labtest.Check(t, err, os.WriteFile(binary, program, 0o755), os.Chmod(binary, 0o755), os.Chmod(dir, 0o755), os.Chmod(filepath.Dir(dir), 0o755))
	write := func(checks string) {
		labtest.Check(t, os.WriteFile(config, []byte("version: 1\nhealthChecks:\n"+checks), 0o644), os.Chmod(config, 0o644))
	}
	check := func(name string, host any) string {
		return fmt.Sprintf("- {name: %s, url: 'http://%s:2381/'}\n", name, host)
	}
	write(check("loopback", "localhost") + check("own", world.Node.V4) + check("neighbour", world.Member.V4))

	cmd := exec.Command(binary, "health-relay", "--config", config, "--listen", ":9790")
	cmd.Env = []string{"HTTP_PROXY=http://127.0.0.1:1"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	cmd.Stderr = labtest.Keep(t, func() (*os.File, error) { return os.Create(logFile) })
	relay := labtest.Start(t, world.Node.Namespace, cmd)

	await := func(path string, want int) {
		t.Helper()
		labtest.Eventually(t, func() error {
			response, err := world.Outsider.HTTPClient().Get("http://" + netip.AddrPortFrom(world.Node.V4, 9790).String() + path)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			if response.StatusCode != want {
				return fmt.Errorf("%s gives %d, not %d", path, response.StatusCode, want)
			}
			return nil
		})
	}
	awaitLog := func(want string) {
		t.Helper()
		labtest.Eventually(t, func() error {
			if log, _ := os.ReadFile(logFile); !strings.Contains(string(log), want) {
				return fmt.Errorf("the log lacks %q:\n%s", want, log)
			}
			return nil
		})
	}
	await("/healthz/loopback", http.StatusOK)
	await("/healthz/own", http.StatusOK)
	await("/healthz/neighbour", http.StatusServiceUnavailable)
	awaitLog("not an address of this node")
	await("/metrics", http.StatusNotFound)

	write("- {name: broken")
	awaitLog("the earlier health checks stay in use")
	await("/healthz/own", http.StatusOK)

	write(check("renamed", "[::1]"))
	await("/healthz/renamed", http.StatusOK)
	await("/healthz/own", http.StatusNotFound)
	labtest.Check(t, relay.Stop(syscall.SIGTERM))
}
