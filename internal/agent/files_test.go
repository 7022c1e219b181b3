package agent_test

import (
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const portA, portB, portC = agenttest.PortA, agenttest.PortB, agenttest.PortC

var guarding = agenttest.Policy

// fromZoneFile keeps portA for whoever members.txt lists.
const fromZoneFile = "version: 1\nzones:\n  nodes: {files: [members.txt]}\nrules:\n  - {name: private, ports: [10255], allow: [nodes]}\n"

// The entries overlap and touch.
const members = "10.0.0.0/25\n10.0.0.128/25\n10.0.0.6\nfd00::/64\nfd00::6\n"

func TestEditsAreFollowedWithNoLeakAndNoLoss(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	n.Guards(portA)
	n.Besiege(portA)

	n.Write(n.Config, guarding(portA, portB))
	n.AwaitGuards(portA, portB)

	labtest.Check(t, os.Rename(n.Write(n.Path("new"), guarding(portA, portC)), n.Config))
	n.AwaitGuards(portA, portC)

	n.Write(n.Config, guarding(portA)+"colour: red\n")
	n.AwaitStatus(true, false, "config.yaml:6:1")
	n.Guards(portA, portC)
	n.AwaitHTTP("/readyz", http.StatusOK)

	labtest.Check(t, os.Remove(n.Config))
	n.AwaitStatus(true, false, "there is no policy file")
	n.Guards(portA, portC)

	n.Write(n.Config, guarding(portA))
	n.AwaitStatus(true, true, "")
	n.Guards(portA)
	if reloads, failures := n.Metric("portguard_reloads_total"), n.Metric("portguard_reload_failures_total"); reloads != 4 || failures != 2 {
		t.Errorf("want 4 reloads and 2 failures, got %v and %v", reloads, failures)
	}

	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Guards(portA)
	n.Daemon(guarding(portA))
	if reloads := n.Metric("portguard_reloads_total"); reloads != 0 {
		t.Errorf("a restart made %v reloads", reloads)
	}
}

func TestZoneFilesAreFollowed(t *testing.T) {
	n := newNode(t)
	n.Write(n.Path("members.txt"), members)
	n.Daemon(fromZoneFile)
	n.Guards(portA)

	n.Write(n.Path("members.txt"), members+"203.0.113.9\n2001:db8:bad::9\n")
	n.AwaitGuards()

	n.Write(n.Path("members.txt"), members+"nonsense\n")
	n.AwaitStatus(true, false, "members.txt:6")
	n.Guards()

	n.Write(n.Path("members.txt"), members)
	n.AwaitGuards(portA)
}

func TestTheValidHalfOfAFileIsNotEnforced(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	n.Besiege(portA)

	file, err := os.Create(n.Config)
	labtest.Check(t, err)
	_, err = file.WriteString(guarding(portB))
	labtest.Check(t, err)
	n.AwaitStatus(true, false, "open for writing")
	labtest.Check(t, daemon.Cmd.Process.Signal(syscall.SIGHUP))
	n.Guards(portA)

	_, err = file.WriteString("  - {name: more, ports: [10255], allow: [nodes]}\n")
	labtest.Check(t, err, file.Close())
	n.AwaitGuards(portA, portB)
}

func TestWithNoPolicyTheDaemonWaits(t *testing.T) {
	n := newNode(t)
	n.Config = n.Path("not/yet/config.yaml")
	n.Start("run").AwaitLog("waiting for a policy")
	n.AwaitHTTP("/healthz", http.StatusOK)
	n.AwaitHTTP("/readyz", http.StatusServiceUnavailable)
	n.AwaitStatus(false, false, "waiting for a policy")
	n.Guards()

	n.Write(n.Config, guarding(portA))
	n.AwaitHTTP("/readyz", http.StatusOK)
	n.Guards(portA)
}

func TestDisablingOpensThePortsAndClearsWhatIsSaved(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(guarding(portA))
	n.Write(n.Config, guarding(portA)+"mode: disabled\n")
	n.AwaitStatus(true, true, "")
	n.Guards()
	if !n.HasGap("disabled") {
		t.Error("status does not say that nothing is guarded")
	}
	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Expect(0, "Nothing to restore", "restore")
}

func TestAViaOnAnEnslavedPortIsRefusedButStillRestoredAndRepaired(t *testing.T) {
	n := newNode(t)
	labtest.Keep(t, func() (*lab.Tap, error) { return n.Node.Tap("port0") })
	text := strings.Replace(guarding(portA), "zones:\n", "zones:\n  lab: {cidrs: [192.0.2.0/24], via: [port0]}\n", 1)
	text = strings.Replace(text, "[nodes]", "[nodes, lab]", 1)
	n.Apply(text)
	labtest.Check(t, n.Node.Bridge("br7", "port0"))
	n.Expect(2, "br7", "apply")
	n.Reboot()
	n.Expect(0, "Restored", "restore")
	n.Guards(portA)

	n.Daemon(strings.Replace(text, "10255", "10250", 1))
	n.AwaitStatus(true, false, "br7")
	flushRuleset(t, n)
	awaitRepair(t, n, 0)
	n.Guards(portA)
}

func TestAFailedChangeIsTriedAgainWhileTheOldPolicyStays(t *testing.T) {
	n := newNode(t)
	bpffs := n.BPFFS
	n.BPFFS = n.Path("bpffs")
	labtest.Check(t, os.Mkdir(n.BPFFS, 0o700))
	n.Daemon(guarding(portA))
	n.Besiege(portA)

	n.Write(n.Config, guarding(portA, portB)+"fallback: none\n")
	n.AwaitStatus(true, false, "no layer can enforce")
	n.Guards(portA)

	labtest.Check(t, os.Remove(n.BPFFS), os.Symlink(bpffs, n.BPFFS))
	n.AwaitStatus(true, true, "")
	n.Guards(portA, portB)
}
