package agent_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

func TestTheSavedPolicyNeedsNoneOfItsFiles(t *testing.T) {
	n := newNode(t)
	n.Write(n.Path("members.txt"), members)
	n.Apply(fromZoneFile, "--fast-path", "none")
	labtest.Check(t, os.Remove(n.Path("members.txt")))
	n.Write(n.Config, "rules: [")

	n.Reboot()
	n.AwaitStatus(false, false, "portguard restore")
	n.Expect(0, "Restored", "restore")
	n.Guards(portA)

	n.Reboot()
	n.Daemon("rules: [")
	n.Guards(portA)
	if status := n.AwaitStatus(true, false, "not valid YAML"); status.Overrides.FastPath != policy.NoFastPath {
		t.Errorf("the saved overrides were lost: %+v", status)
	}
}

func TestKillingTheDaemonDuringChangesOpensNothing(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	n.Besiege(portA)
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 8 {
		daemon := n.Daemon(guarding(portA))
		n.Write(n.Config, guarding(portA, uint16(20000+i)))
		labtest.Check(t, daemon.Cmd.Process.Signal(syscall.SIGHUP))
		time.Sleep(time.Duration(random.IntN(120)) * time.Millisecond)
		_ = daemon.Stop(syscall.SIGKILL)
	}
	n.Daemon(guarding(portA, portB))
	n.AwaitStatus(true, true, "")
	n.Guards(portA, portB)
	if blobs, err := os.ReadDir(filepath.Join(n.StateDir, "files")); len(blobs) != 1 {
		t.Errorf("want one saved file, got %v (%v)", blobs, err)
	}
}

func TestCorruptStateOpensNothing(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	n.Write(filepath.Join(n.StateDir, "policy.json"), `{"format":1,"sha`)
	n.Expect(2, "is corrupt", "restore")
	n.Guards(portA)

	n.Reboot()
	n.Expect(2, "is enforced in its place", "restore")
	n.Besiege(portA)

	n.Write(n.Config, "rules: [")
	n.Start("run").AwaitLog("is corrupt")
	n.AwaitStatus(false, false, "not valid YAML")
	n.Write(n.Config, guarding(portA, portB))
	n.AwaitStatus(true, true, "")
	if n.HasGap("not-saved") {
		t.Error("the daemon did not replace the corrupt state")
	}
}

// smallDisk puts the state directory on a disk of its own, and returns a function that fills it.
func smallDisk(t *testing.T, n *agenttest.Node) (fill func() (filler string)) {
	t.Helper()
	disk := t.TempDir()
	labtest.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=512k"))
	t.Cleanup(func() { _ = unix.Unmount(disk, unix.MNT_DETACH) })
	n.StateDir = filepath.Join(disk, "state")
	return func() string {
		filler := filepath.Join(disk, "filler")
		if err := os.WriteFile(filler, make([]byte, 1<<20), 0o600); err == nil {
			t.Fatal("the disk did not fill up")
		}
		return filler
	}
}

func TestAFullDiskOpensNothing(t *testing.T) {
	n := newNode(t)
	fill := smallDisk(t, n)
	n.Apply(guarding(portA))
	filler := fill()
	n.Write(n.Config, guarding(portA, portB))
	n.Expect(2, "the disk is full", "apply")
	n.Besiege(portB)
	if !n.HasGap("not-saved") {
		t.Error("status does not say that the policy is not saved")
	}

	// What was saved is older than what the kernel holds, and would open portB.
	n.Write(n.Config, "rules: [")
	daemon := n.Start("run")
	n.AwaitStatus(false, false, "it is left as it is")

	n.Write(n.Config, guarding(portB, portC))
	daemon.AwaitLog("the disk is full")
	n.AwaitStatus(true, true, "")
	n.Guards(portB, portC)

	labtest.Check(t, os.Remove(filler))
	daemon.AwaitLog("saved again")
	labtest.Eventually(t, func() error {
		if n.HasGap("not-saved") {
			return errors.New("status says that the policy is not saved")
		}
		return nil
	})
}

// followsCluster has no members of its own, and no API answers in the lab.
const followsCluster = "version: 1\nkubernetes: {enabled: true}\nrules:\n  - {name: private, ports: [10255], allow: [nodes]}\n"

func saveWithFacts(t *testing.T, n *agenttest.Node) {
	t.Helper()
	n.Write(n.Config, followsCluster)
	nodes := []netip.Prefix{netip.PrefixFrom(n.Member.V4, 32), netip.PrefixFrom(n.Member.V6, 128)}
	facts := policy.Facts{Zones: map[string][]netip.Prefix{policy.ZoneNodes: nodes, policy.ZoneControlPlane: {}}}
	request, err := config.Source{Path: n.Config}.Read()
	labtest.Check(t, err)
	good, err := state.Resolve(request, facts)
	labtest.Check(t, err, (&state.Store{Dir: n.StateDir}).Save(state.State{Good: good}))
}

func TestSavedMembersAreEnforcedWhileTheAPIIsDown(t *testing.T) {
	n := newNode(t)
	saveWithFacts(t, n)
	n.Expect(0, "only saved members", "apply")
	n.Besiege(portA)
	daemon := n.Daemon(followsCluster)
	n.Guards(portA)
	labtest.Eventually(t, func() error {
		if !n.HasGap("kubernetes-api") {
			return fmt.Errorf("no gap for the API in %+v", n.Status().Gaps)
		}
		return nil
	})
	n.Expect(0, "10.0.0.6", "check")

	// Without the saved members the rule could only audit, so the kernel's policy is better left alone.
	_ = daemon.Stop(syscall.SIGKILL)
	labtest.Check(t, os.RemoveAll(n.StateDir))
	n.Expect(2, "would only audit", "apply")
	n.Start("run")
	n.AwaitStatus(false, false, "it is left as it is")
	n.Guards(portA)
}

func TestAnUnknownClusterOnlyAudits(t *testing.T) {
	n := newNode(t)
	n.Write(n.Config, followsCluster)
	n.Start("run")
	status := n.AwaitStatus(false, true, "nodes")
	n.Guards()
	if len(status.Rules) != 1 || status.Rules[0].Mode != policy.Audit {
		t.Errorf("want one rule that audits, got %+v", status.Rules)
	}
}

func TestTheDaemonWarnsOfAViaThatMatchesNothing(t *testing.T) {
	n := newNode(t)
	n.Daemon("{version: 1, zones: {z: {cidrs: 10.0.0.6, via: eht0}}, rules: [{name: a, ports: [80], allow: z}]}").
		AwaitLog("matches no interface")
}

func TestWithNoBPFFSTheFallbackEnforces(t *testing.T) {
	n := newNode(t)
	n.BPFFS = t.TempDir()
	n.Write(n.Config, guarding(portA))
	n.Expect(2, "mount", "apply", "--fallback", "none")
	n.Expect(2, "mount", "run", "--fallback", "none")
	n.Guards()
	n.Expect(0, "warning:", "apply")
	n.Guards(portA)
	n.AwaitStatus(true, true, "")
}
