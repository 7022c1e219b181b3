package agent_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/lab/labtest"
)

func TestATrialIsUndoneWhateverBecomesOfTheState(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(stateDir string) error{
		"policy deleted":    func(dir string) error { return os.Remove(filepath.Join(dir, "policy.json")) },
		"policy truncated":  func(dir string) error { return os.Truncate(filepath.Join(dir, "policy.json"), 20) },
		"directory deleted": os.RemoveAll,
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.Apply(guarding(portA))
			try(n, guarding(portB), "1h")
			labtest.Check(t, damage(n.StateDir))
			signalTimers(n, syscall.SIGTERM)
			awaitNoTimer(t, n)
			n.Guards(portA)
			n.Reboot()
			n.Expect(0, "Restored", "restore")
			n.Guards(portA)
		})
	}
}

func TestOnAReadOnlyDiskATrialIsUndoneOnce(t *testing.T) {
	n := newNode(t)
	smallDisk(t, n)
	n.Apply(guarding(portA))
	try(n, guarding(portB), "1h")
	labtest.Check(t, unix.Mount("", filepath.Dir(n.StateDir), "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	n.Expect(2, "still on trial", "confirm")
	signalTimers(n, syscall.SIGTERM)
	awaitNoTimer(t, n)
	n.Guards(portA)

	n.Expect(2, "a reboot will not bring it back", "apply", "--config", n.Write(n.Path("strict.yaml"), guarding(portA, portC)))
	if !n.HasGap("not-saved") || n.HasGap("trial") {
		t.Errorf("got %+v", n.Status().Gaps)
	}
	n.Expect(2, "could open ports", "restore")
	n.Guards(portA, portC)
	n.Expect(0, "Restored", "restore", "--force")
	n.Guards(portA)
}

func TestAStoppedWriterDoesNotKeepATrialInForce(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	try(n, guarding(portA, portB), "1h")
	// This command holds the lock while it waits for an API, and is then refused.
	waiting := n.Start("apply", "--config", n.Write(n.Path("waits.yaml"), followsCluster))
	labtest.Eventually(t, func() error {
		_, err := os.Stat(filepath.Join(n.StateDir, "lock"))
		return err
	})
	labtest.Check(t, waiting.Cmd.Process.Signal(syscall.SIGSTOP))
	signalTimers(n, syscall.SIGTERM)
	n.AwaitGuards(portA)
}

func TestATrialWhoseTimerIsGoneSaysSo(t *testing.T) {
	n := newNode(t)
	try(n, guarding(portA), "1h")
	if n.HasGap("trial-stuck") {
		t.Error("a healthy trial is called stuck")
	}
	signalTimers(n, syscall.SIGKILL)
	if awaitNoTimer(t, n); !n.HasGap("trial-stuck") {
		t.Errorf("got %+v", n.Status().Gaps)
	}
	n.Expect(0, "Rolled back", "rollback")
	n.Guards()
}

func TestTheDaemonRepairsItsStateDirectory(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	labtest.Eventually(t, func() error { return os.RemoveAll(n.StateDir) }) // The daemon may be putting a file back.
	labtest.Eventually(t, func() error {
		_, err := os.Stat(filepath.Join(n.StateDir, "daemon.sock"))
		return err
	})
	n.AwaitStatus(true, true, "")

	// A daemon that is told to stop as it enforces a change saves that change first.
	n.Write(n.Config, guarding(portB)+"  - {name: more, ports: [1], allow: []}\n")
	daemon.AwaitLog("rules=2")
	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Reboot()
	n.Expect(0, "Restored", "restore")
	n.Guards(portB)
}
