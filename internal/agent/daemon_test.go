package agent_test

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/server"
)

func TestWritersBesideTheDaemonAreToldWhoHoldsTheGuard(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	holder := fmt.Sprintf("`portguard run` (pid %d)", daemon.Cmd.Process.Pid)
	for _, command := range []string{"apply", "remove", "run"} {
		n.Expect(2, holder, command)
		n.Expect(2, holder, command, "--state-dir", t.TempDir())
	}
	n.Expect(0, holder, "restore")
	n.Guards(portA)
}

func TestCommandsThatStartTogetherTakeTurns(t *testing.T) {
	n := newNode(t)
	var writers sync.WaitGroup
	for i := range 4 {
		config := n.Write(n.Path(fmt.Sprint(i, ".yaml")), guarding(portA, uint16(20000+i)))
		writers.Go(func() {
			if output, status := n.Exec(n.Command("apply", "--config", config)); status != 0 {
				t.Errorf("status %d: %s", status, output)
			}
		})
	}
	writers.Wait()
	n.Guards(portA)
	if n.AwaitStatus(true, true, "", "--config="); n.HasGap("not-saved") {
		t.Error("the kernel and the state directory hold different writers' policies")
	}
}

func TestStatusTakesTheDaemonsFlagsFromTheDaemon(t *testing.T) {
	n := newNode(t)
	n.Daemon(guarding(portA), "--mode", "audit", "--fast-path", "none")
	n.Guards()
	status := n.AwaitStatus(true, true, "", "--config=", "--state-dir", t.TempDir())
	if !status.Daemon || status.Mode != policy.Audit || status.Rules[0].Audited == 0 || n.HasGap("no-daemon") {
		t.Errorf("got %+v", status)
	}
	n.AwaitStatus(true, false, "differs", "--mode", "enforce")
	n.AwaitStatus(true, false, "differs", "--config", n.Write(n.Path("other.yaml"), guarding(portB)))
}

func TestStatusNamesAnotherFirewall(t *testing.T) {
	n := newNode(t)
	if n.Apply(guarding(portA)); len(n.Status().OtherFirewalls) > 0 {
		t.Errorf("got %q", n.Status().OtherFirewalls)
	}
	editTables(t, n, func(conn *nftables.Conn) {
		conn.AddChain(&nftables.Chain{
			Table: conn.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "firewalld"}), Name: "input", Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter, Policy: new(nftables.ChainPolicyDrop),
		})
	})
	n.Expect(0, "firewalld may also drop", "status")
}

func TestAPortThatIsTakenDoesNotStopTheGuard(t *testing.T) {
	n := newNode(t)
	squatter := labtest.Keep(t, func() (net.Listener, error) { return n.Node.Listen(server.DefaultListen) })
	n.Daemon(guarding(portA)).AwaitLog("are not served")
	n.Guards(portA)
	labtest.Check(t, squatter.Close())
	n.AwaitHTTP("/readyz", http.StatusOK)
}

func TestHealthChecksFollowThePolicy(t *testing.T) {
	n := newNode(t)
	service := labtest.Keep(t, func() (net.Listener, error) { return n.Node.Listen("127.0.0.1:8080") })
	go func() { _ = http.Serve(service, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})) }()
	n.Daemon(guarding(portA))
	n.AwaitHTTP("/healthz/web", http.StatusNotFound)
	n.Write(n.Config, guarding(portA)+"healthChecks: [{name: web, url: \"http://127.0.0.1:8080/\"}]\n")
	n.AwaitHTTP("/healthz/web", http.StatusOK)
}

func TestTheLogSumsUpPackets(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA), "--summary-interval", "200ms")
	labtest.Eventually(t, func() error {
		if n.Guards(portA); !strings.Contains(daemon.Log(), "dropped.private=") {
			return fmt.Errorf("no summary in:\n%s", daemon.Log())
		}
		return nil
	})
}

func TestSystemdIsToldOfReadinessReloadsAndHealth(t *testing.T) {
	n := newNode(t)
	dir, err := os.MkdirTemp("", "notify")
	labtest.Check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	address := &net.UnixAddr{Net: "unixgram", Name: filepath.Join(dir, "socket")}
	socket := labtest.Keep(t, func() (*net.UnixConn, error) { return net.ListenUnixgram("unixgram", address) })
	await := func(prefix string) {
		t.Helper()
		labtest.Check(t, socket.SetReadDeadline(time.Now().Add(lab.Patience)))
		for message := ""; !strings.HasPrefix(message, prefix); {
			buffer := make([]byte, 1024)
			size, err := socket.Read(buffer)
			if message = string(buffer[:size]); err != nil {
				t.Fatalf("waiting for %s: %v", prefix, err)
			}
		}
	}
	n.Env = []string{"NOTIFY_SOCKET=" + address.Name, "WATCHDOG_USEC=1500000"}
	n.Write(n.Config, guarding(portA))
	daemon := n.Start("run")
	await("STATUS=ready, in mode enforce")
	await("READY=1")
	n.Guards(portA)
	await("WATCHDOG=1")

	n.Write(n.Config, guarding(portB))
	labtest.Check(t, daemon.Cmd.Process.Signal(syscall.SIGHUP))
	await("RELOADING=1\nMONOTONIC_USEC=")
	await("READY=1")
	n.Guards(portB)

	labtest.Check(t, daemon.Cmd.Process.Signal(syscall.SIGTERM))
	await("STOPPING=1")
	labtest.Check(t, daemon.Wait())
}
