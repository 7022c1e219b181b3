package agent_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/agent"
	"portguard/internal/agent/agenttest"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// newNode also ends any timer that the test leaves, which would outlive it.
func newNode(t *testing.T) *agenttest.Node {
	t.Helper()
	n := agenttest.NewParallel(t)
	t.Cleanup(func() { signalTimers(n, syscall.SIGKILL) })
	return n
}

// signalTimers signals the timers that this node's commands started, and returns their number.
func signalTimers(n *agenttest.Node, signal syscall.Signal) (count int) {
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if line, _ := os.ReadFile(path); bytes.Contains(line, []byte(agent.TimerCommand+"\x00--state-dir\x00"+n.StateDir+"\x00")) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			_ = syscall.Kill(pid, signal)
			count++
		}
	}
	return count
}

func awaitNoTimer(t *testing.T, n *agenttest.Node) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if signalTimers(n, 0) > 0 {
			return errors.New("a timer is still running")
		}
		return nil
	})
}

// try puts a policy on trial from a file of its own.
func try(n *agenttest.Node, text, within string) {
	n.Expect(0, "On trial", "apply", "--config", n.Write(n.Path("new.yaml"), text), "--confirm-within", within)
}

func TestAnUnconfirmedTrialIsUndone(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	n.Besiege(portA)
	try(n, guarding(portA, portB), "1h")
	n.Guards(portA, portB)
	if status := n.AwaitStatus(true, true, "", "--config="); status.Trial == nil || !n.HasGap("trial") {
		t.Errorf("status does not show the trial: %+v", status)
	}
	n.Expect(1, "drop", "explain", "--config=", "--from", "203.0.113.9", "--port", fmt.Sprint(portB))

	// The second trial goes back to what came before the first.
	try(n, guarding(portA, portC), "1s")
	awaitNoTimer(t, n)
	n.Guards(portA)
	n.AwaitStatus(true, true, "")
	n.Expect(2, "no policy is on trial", "confirm")
}

func TestWithNoPolicyBeforeItUndoingRemovesTheGuard(t *testing.T) {
	n := newNode(t)
	try(n, guarding(portA), "1h")
	n.Guards(portA)
	n.Expect(0, "the trial is undone", "restore")
	n.Guards()
	try(n, guarding(portA), "1s")
	awaitNoTimer(t, n)
	n.Guards()
}

func TestOnlyAConfirmedTrialIsSavedForBoot(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	try(n, guarding(portB), "1h")
	n.Reboot()
	n.Expect(2, "does not hold", "confirm")
	n.Expect(0, "Restored", "restore")
	n.Guards(portA)

	try(n, guarding(portB), "1h")
	n.Expect(0, "Confirmed", "confirm")
	awaitNoTimer(t, n)
	n.Guards(portB)
	n.Reboot()
	n.Expect(0, "Restored", "restore")
	n.Guards(portB)
}

func TestDisablingCanBeTried(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	n.Expect(0, "On trial", "apply", "--mode", "disabled", "--confirm-within", "1h")
	n.Guards()
	signalTimers(n, syscall.SIGTERM)
	awaitNoTimer(t, n)
	n.Guards(portA)

	n.Expect(0, "On trial", "apply", "--mode", "disabled", "--confirm-within", "1h")
	n.Expect(0, "Confirmed", "confirm")
	n.Expect(0, "Nothing to restore", "restore")
}

func TestATrialIsUndoneThoughItsCommandIsKilled(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	// The command blocks on its output, as on a terminal that has gone dead, and dies with its process group.
	reader, writer, err := os.Pipe()
	labtest.Check(t, err)
	defer reader.Close()
	defer writer.Close()
	go func() { _, _ = writer.Write(make([]byte, 1<<20)) }()
	cmd := n.Command("apply", "--config", n.Write(n.Path("new.yaml"), guarding(portB)), "--confirm-within", "1h")
	cmd.Stdout, cmd.SysProcAttr = writer, &syscall.SysProcAttr{Setsid: true}
	apply := labtest.Start(t, n.Node.Namespace, cmd)
	n.AwaitGuards(portB)
	labtest.Check(t, syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL))
	if apply.Wait() == nil {
		t.Fatal("the command ended by itself")
	}
	signalTimers(n, syscall.SIGHUP)
	n.Guards(portB)

	// systemd-logind sends these two when it ends a session.
	signalTimers(n, syscall.SIGTERM)
	signalTimers(n, syscall.SIGHUP)
	awaitNoTimer(t, n)
	n.Guards(portA)
}

func TestApplyingOrStartingTheDaemonEndsATrial(t *testing.T) {
	n := newNode(t)
	try(n, guarding(portB), "1h")
	n.Apply(guarding(portA))
	awaitNoTimer(t, n)
	n.Guards(portA)

	try(n, guarding(portB), "1h")
	n.Daemon("rules: [")
	awaitNoTimer(t, n)
	n.Guards(portA)
}

func TestATrialWithNoWayBackIsRefused(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	labtest.Check(t, os.RemoveAll(n.StateDir))
	n.Expect(2, "no way back", "apply", "--config", n.Write(n.Path("new.yaml"), guarding(portB)), "--confirm-within", "1h")
	n.Guards(portA)
}

func TestTheDaemonUndoesATrial(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	n.Besiege(portA)
	try(n, guarding(portA, portB), "3s")
	signalTimers(n, syscall.SIGKILL)
	daemon.AwaitLog("not confirmed in time")
	n.AwaitStatus(true, true, "")
	n.Guards(portA)
	n.Expect(2, "no policy is on trial", "confirm")

	try(n, guarding(portA, portB), "1h")
	n.Guards(portA, portB)
	n.Write(n.Config, guarding(portA, portC))
	n.AwaitStatus(true, true, "")
	n.Guards(portA, portC)
	awaitNoTimer(t, n)
}

func TestATrialIsUndoneThoughTheDaemonIsKilled(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	try(n, guarding(portB), "1h")
	_ = daemon.Stop(syscall.SIGKILL)
	n.Guards(portB)
	signalTimers(n, syscall.SIGTERM)
	n.AwaitGuards(portA)
}

func TestATrialConfirmedToTheDaemonLastsThroughRestarts(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	labtest.Check(t, os.Chmod(n.Config, 0o640))
	try(n, guarding(portB), "1h")
	n.Besiege(portB)
	_ = daemon.Stop(syscall.SIGKILL)
	daemon = n.Start("run")
	daemon.AwaitLog("msg=ready")
	n.AwaitStatus(true, false, "on trial")

	n.Expect(0, "It is now in "+n.Config, "confirm")
	for path, want := range map[string]string{n.Config: guarding(portB), n.Config + agent.BackupSuffix: guarding(portA)} {
		text, readErr := os.ReadFile(path)
		info, err := os.Stat(path)
		if labtest.Check(t, readErr, err); string(text) != want || info.Mode().Perm() != 0o640 {
			t.Errorf("%s has mode %s and holds:\n%s", path, info.Mode(), text)
		}
	}
	_ = daemon.Stop(syscall.SIGKILL)
	n.Expect(0, "Unchanged", "restore")
	n.Start("run").AwaitLog("msg=ready")
	n.AwaitStatus(true, true, "")
	n.Guards(portB)
}

func TestTheDaemonIsGivenNoTrialThatCouldNotLast(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	refuse := func(reason, config string, flags ...string) {
		t.Helper()
		n.Expect(2, reason, append([]string{"apply", "--confirm-within", "1h", "--config", config}, flags...)...)
	}
	candidate := n.Write(n.Path("new.yaml"), guarding(portB))
	refuse("make it in a copy", n.Config)
	refuse("would not keep --mode audit", candidate, "--mode", "audit")
	refuse("give the same --state-dir", candidate, "--state-dir", t.TempDir())
	n.Write(n.Path("members.txt"), "0.0.0.0/1\n")
	n.Write(n.Path("elsewhere/members.txt"), "10.0.0.6\n")
	relative := strings.Replace(guarding(portB), "zones:\n", "zones:\n  more: {files: [members.txt]}\n", 1)
	refuse("does not mean the same", n.Write(n.Path("elsewhere/new.yaml"), relative))
	n.Guards(portA)

	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	volume := t.TempDir()
	labtest.Check(t, syscall.Mount("tmpfs", volume, "tmpfs", syscall.MS_RDONLY, ""))
	t.Cleanup(func() { _ = syscall.Unmount(volume, syscall.MNT_DETACH) })
	daemon = n.Start("run", "--config", volume+"/config.yaml")
	daemon.AwaitLog("msg=ready")
	refuse("read-only file system", candidate)

	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Start("run", "--cluster", lab.Nodes4).AwaitLog("msg=ready")
	n.AwaitStatus(true, true, "")
	refuse("runs with --cluster", candidate)
}

func TestAnSSHConnectionIsCutOnlyByForce(t *testing.T) {
	n := newNode(t)
	labtest.Keep(t, func() (io.Closer, error) { return n.Node.Echo("tcp", 22) })
	ssh := labtest.Keep(t, func() (net.Conn, error) {
		return n.Outsider.DialContext(t.Context(), "tcp", netip.AddrPortFrom(n.Node.V4, 22).String())
	})
	labtest.Check(t, lab.Exchange(ssh, lab.Patience))
	n.Write(n.Config, guarding(22, portA))

	n.Expect(2, "would cut the SSH connection from 203.0.113.9", "apply")
	n.Expect(2, "would cut the SSH connection", "apply", "--confirm-within", "1h")
	n.Guards()
	n.Expect(0, "audit mode", "apply", "--mode", "audit")

	n.Expect(0, "cuts the SSH connection", "apply", "--force", "--confirm-within", "1h")
	n.Guards(portA)
	if agenttest.Knock(n.Outsider.Namespace, n.Node.V4, 22) == nil {
		t.Error("the forced policy is not enforced")
	}
	signalTimers(n, syscall.SIGTERM)
	awaitNoTimer(t, n)
	labtest.Check(t, lab.Exchange(ssh, lab.Patience))

	n.Expect(0, "Applied", "apply", "--force")
	n.Expect(0, "Unchanged", "apply")
}

func TestATrialWhoseStateIsLostStillEndsEarly(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	for _, end := range []func(){
		func() { n.Expect(0, "Rolled back", "rollback") },
		func() { n.Start("run") },
	} {
		try(n, guarding(portB), "1h")
		labtest.Check(t, os.RemoveAll(n.StateDir))
		end()
		awaitNoTimer(t, n)
		n.AwaitStatus(true, true, "")
		n.Guards(portA)
	}
}
