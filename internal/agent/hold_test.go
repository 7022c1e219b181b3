package agent_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// changes runs a command that must succeed, and checks its JSON field `changed`.
func changes(t *testing.T, n *agenttest.Node, want bool, args ...string) {
	t.Helper()
	cmd := n.Command(append(args, "-o", "json")...)
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	var result struct{ Changed *bool }
	if err := n.Node.Run(cmd); err != nil || json.Unmarshal([]byte(stdout.String()), &result) != nil || result.Changed == nil || *result.Changed != want {
		t.Fatalf("portguard %q: want changed %t, got %v and:\n%s%s", args, want, err, &stdout, &stderr)
	}
}

func awaitHeld(t *testing.T, n *agenttest.Node, reason string) {
	t.Helper()
	if n.AwaitStatus(true, false, reason); !n.HasGap("held") {
		t.Fatalf("status has no gap for the hold: %+v", n.Status().Gaps)
	}
}

const (
	listedCluster = "version: 1\nzones: {cluster: [10.0.0.0/24, \"fd00::/64\"]}\nprofiles: [kubernetes]\n"
	// No API answers in the lab.
	awaitedCluster = listedCluster + "kubernetes: {enabled: true}\n"
)

func TestApplyHoldsAPolicyThatWouldOnlyAudit(t *testing.T) {
	n := newNode(t)
	n.Apply(listedCluster)
	n.Write(n.Config, awaitedCluster)
	n.Expect(2, "10255/tcp", "apply")
	if output, _ := n.Exec(n.Command("apply")); strings.Count(output, "RBAC") != 1 || strings.Contains(output, "only audits") {
		t.Errorf("want the advice once, and no word of a rule that audits:\n%s", output)
	}
	n.Guards(portA, portB, portC)
	n.Reboot()
	n.Expect(2, "are not known yet", "apply", "--dry-run")
	n.Expect(0, "Restored", "restore")
	n.Guards(portA, portB, portC)

	n.Expect(0, "only auditing", "apply", "--force")
	n.Guards()
}

func TestTheDaemonHoldsAPolicyThatWouldOnlyAudit(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(listedCluster)
	n.Besiege(portA)
	n.Write(n.Config, awaitedCluster)
	awaitHeld(t, n, "10255/tcp")
	flushRuleset(t, n)
	awaitRepair(t, n, 0)

	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Daemon(awaitedCluster)
	awaitHeld(t, n, "are not known yet")
	n.Guards(portA, portB, portC)
}

func TestATrialThatWasUndoneIsNotEnforcedFromItsFile(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA))
	n.Write(n.Config, guarding(portB))
	n.Expect(0, "On trial", "apply", "--confirm-within", "1s")
	awaitNoTimer(t, n)
	awaitHeld(t, n, "was undone")

	n.Reboot()
	daemon := n.Daemon(guarding(portB))
	labtest.Check(t, daemon.Cmd.Process.Signal(syscall.SIGHUP))
	awaitHeld(t, n, "was undone")
	n.Guards(portA)

	changes(t, n, true, "apply")
	n.AwaitStatus(true, true, "")
	n.Guards(portB)
}

func TestAnUntouchedFileDoesNotUndoALaterPolicy(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA) + "mode: audit\n")
	try(n, guarding(portA), "1h")
	n.Expect(0, "Confirmed", "confirm")
	n.Reboot()
	daemon := n.Start("run")
	awaitHeld(t, n, "would open 10255/tcp")
	n.Guards(portA)

	labtest.Check(t, daemon.Cmd.Process.Signal(syscall.SIGHUP))
	n.AwaitGuards()
	labtest.Check(t, daemon.Stop(syscall.SIGTERM))

	// A flag is part of the word, and the word stands even if the state is lost.
	n.Expect(0, "Applied", "apply", "--mode", "enforce")
	daemon = n.Start("run")
	awaitHeld(t, n, "would open 10255/tcp")
	awaitHeld(t, n, "with --mode enforce")
	labtest.Check(t, daemon.Stop(syscall.SIGTERM), os.RemoveAll(n.StateDir))
	daemon = n.Start("run")
	n.AwaitStatus(false, false, "it is left as it is")
	n.Guards(portA)

	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Daemon(guarding(portB))
	n.Guards(portB)
}

func TestKeepingACopySaysThatADaemonFollowsItsOwnFile(t *testing.T) {
	n := newNode(t)
	n.Apply(guarding(portA, portB))
	note := "A daemon that starts enforces " + n.Config
	try(n, guarding(portA), "1h")
	n.Expect(0, note, "confirm")
	n.Expect(0, note, "apply", "--config", n.Path("new.yaml"))
	if output, _ := n.Exec(n.Command("apply")); strings.Contains(output, note) {
		t.Errorf("the daemon's own file needs no note:\n%s", output)
	}
}

func TestTheDaemonHoldsAnEditThatCutsSSH(t *testing.T) {
	n := newNode(t)
	labtest.Keep(t, func() (io.Closer, error) { return n.Node.Echo("tcp", 22) })
	connect := func() net.Conn {
		return labtest.Keep(t, func() (net.Conn, error) {
			return n.Outsider.DialContext(t.Context(), "tcp", netip.AddrPortFrom(n.Node.V4, 22).String())
		})
	}
	n.Daemon(guarding(portA))
	for _, release := range []func(net.Conn){
		func(ssh net.Conn) { labtest.Check(t, ssh.Close()) },
		func(net.Conn) { n.Expect(0, "cuts the SSH connection", "apply", "--force") },
	} {
		ssh := connect()
		labtest.Check(t, os.Rename(n.Write(n.Path("new"), guarding(22, portB)), n.Config))
		awaitHeld(t, n, "would cut the SSH connection from 203.0.113.9")
		n.Expect(2, "would cut the SSH connection", "apply")
		labtest.Check(t, lab.Exchange(ssh, lab.Patience))

		release(ssh)
		n.AwaitStatus(true, true, "")
		n.Guards(portB)
		n.Write(n.Config, guarding(portA))
		n.AwaitGuards(portA)
	}
}

func TestTheDaemonHoldsADefaultOrABlockThatCutsSSH(t *testing.T) {
	n := newNode(t)
	labtest.Echo(t, n.Node.Namespace, "tcp", 22)
	n.Daemon(guarding(portA))
	ssh := dial(t, n.Outsider, n.Node.V4, 22)
	for rule, more := range map[string]string{
		"(blocked)": "block: [203.0.113.0/24]\n",
		"(default)": "  - {name: ssh, ports: [ssh], allow: [any], to: [192.0.2.1]}\ndefault: drop\n",
	} {
		n.Write(n.Config, guarding(portA)+more)
		awaitHeld(t, n, fmt.Sprintf("rule %q would cut the SSH connection from 203.0.113.9", rule))
		labtest.Check(t, lab.Exchange(ssh, lab.Patience))
	}
}

func TestCommandsCanBeRepeatedAndSayWhatChanged(t *testing.T) {
	n := newNode(t)
	twice := func(args ...string) {
		t.Helper()
		changes(t, n, true, args...)
		changes(t, n, false, args...)
	}
	trial := []string{"apply", "--config", n.Write(n.Path("new.yaml"), guarding(portB)), "--confirm-within", "1h"}
	tryTwiceAndKeep := func() {
		t.Helper()
		changes(t, n, true, append(trial, "--dry-run")...)
		n.Guards(portA)
		twice(trial...)
		twice("rollback")
		n.Guards(portA)
		n.Expect(2, "no policy is on trial", "confirm")
		n.Expect(0, "Applied 1 rule from "+n.Path("new.yaml"), trial...)
		twice("confirm")
		changes(t, n, false, trial...)
		n.Expect(0, "Unchanged", "confirm")
		awaitNoTimer(t, n)
		n.Guards(portB)
	}
	n.Write(n.Config, guarding(portA))
	changes(t, n, true, "apply", "--dry-run")
	if _, err := os.Stat(n.StateDir); err == nil {
		t.Error("a dry run made the state directory")
	}
	n.Guards()
	twice("apply")
	changes(t, n, false, "apply", "--dry-run")
	tryTwiceAndKeep()
	n.Expect(0, "enforces "+n.Config+" again", "remove")
	changes(t, n, false, "remove")

	n.Daemon(guarding(portA))
	tryTwiceAndKeep()
}

func TestAZoneFileEditedDuringATrialIsUndoneWithIt(t *testing.T) {
	n := newNode(t)
	n.Write(n.Path("members.txt"), members)
	n.Daemon(fromZoneFile)
	n.Besiege(portA)
	try(n, fromZoneFile+"  - {name: more, ports: [10250], allow: [nodes]}\n", "1h")
	n.Write(n.Path("members.txt"), "203.0.113.9\n")
	n.Expect(0, "Rolled back", "rollback")
	awaitHeld(t, n, "was undone")
	n.Guards(portA)

	n.Write(n.Path("members.txt"), members+"10.0.1.1\n")
	n.AwaitStatus(true, true, "")
}

func TestWarningsShowInStatusAndMetrics(t *testing.T) {
	n := newNode(t)
	n.Write(n.Path("members.txt"), members)
	n.Daemon(strings.Replace(fromZoneFile, "[members.txt]", "[members.txt], via: [eht0]", 1))
	n.Write(n.Path("members.txt"), "")
	n.AwaitStatus(true, true, "")
	n.Expect(0, "lists no address", "status")

	n.Write(n.Path("members.txt"), members)
	if status := n.AwaitStatus(true, true, ""); !strings.Contains(fmt.Sprint(status.Warnings), "matches no interface") || n.Metric("portguard_warnings") != 1 {
		t.Errorf("got %v", status.Warnings)
	}
	n.Write(n.Config, fromZoneFile)
	if status := n.AwaitStatus(true, true, ""); len(status.Warnings) > 0 || n.Metric("portguard_warnings") != 0 {
		t.Errorf("got %v", status.Warnings)
	}
}

func TestALogThatNobodyReadsHoldsNothingUp(t *testing.T) {
	n := newNode(t)
	reader, writer, err := os.Pipe()
	labtest.Check(t, err)
	defer reader.Close()
	defer writer.Close()
	go func() { _, _ = writer.Write(slices.Repeat([]byte("\n"), 1<<20)) }()
	n.Write(n.Config, guarding(portA)+"fastPath: none\n")
	cmd := n.Command("run")
	cmd.Stderr = writer
	daemon := labtest.Start(t, n.Node.Namespace, cmd)
	n.AwaitHTTP("/readyz", http.StatusOK)
	n.Write(n.Config, guarding(portB)+"fastPath: none\n")
	n.AwaitGuards(portB)
	flushRuleset(t, n)
	awaitRepair(t, n, 0)
	n.Guards(portB)
	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
}
