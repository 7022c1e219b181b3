package agent_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const outsider4, outsider6 = "203.0.113.9", "2001:db8:bad::9"

var everyPort = []uint16{portA, portB, portC}

// withCluster guards portA, so only a ban keeps the outsider from the others.
var withCluster = strings.ReplaceAll(guarding(portA), "nodes", "cluster")

type listedBan struct {
	Address, Reason string
	SecondsLeft     *int
}

func listBans(t *testing.T, n *agenttest.Node) []listedBan {
	t.Helper()
	output, _ := n.Exec(n.Command("bans", "-o", "json"))
	var result struct{ Bans []listedBan }
	if err := json.Unmarshal([]byte(output), &result); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	return result.Bans
}

func withInput(t *testing.T, n *agenttest.Node, input string, status int, text string, args ...string) {
	t.Helper()
	cmd := n.Command(args...)
	cmd.Stdin = strings.NewReader(input)
	if output, got := n.Exec(cmd); got != status || !strings.Contains(output, text) {
		t.Fatalf("portguard %q: want status %d and %q, got %d and:\n%s", args, status, text, got, output)
	}
}

func dial(t *testing.T, from *lab.Host, to netip.Addr, port uint16) net.Conn {
	t.Helper()
	conn := labtest.Keep(t, func() (net.Conn, error) {
		return from.DialContext(t.Context(), "tcp", netip.AddrPortFrom(to, port).String())
	})
	labtest.Check(t, lab.Exchange(conn, lab.Patience))
	return conn
}

func TestABanLastsUntilItIsLiftedOrRunsOut(t *testing.T) {
	for name, layers := range map[string]string{"both": "", "tc": "fallback: none\n", "nftables": "fastPath: none\n"} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.Expect(2, "a ban needs a policy", "ban", outsider4)
			n.Apply(withCluster + layers)
			labtest.Echo(t, n.Outsider.Namespace, "tcp", 443)
			theirs, ours := dial(t, n.Outsider, n.Node.V4, portB), dial(t, n.Node, n.Outsider.V4, 443)
			digest := n.Status().Digest

			n.Expect(0, "Banned 2 addresses or networks for 1h", "ban", outsider4, "2001:db8:bad::/48", "--for", "1h", "--reason", "guessing")
			n.Guards(everyPort...)
			if lab.Exchange(theirs, lab.Patience/300) == nil {
				t.Error("the outsider's connection goes on")
			}
			labtest.Check(t, lab.Exchange(ours, lab.Patience))
			dial(t, n.Node, n.Outsider.V6, 443)
			if status := n.Status(); !status.Ready || status.Digest != digest || status.Banned != 2 || n.HasGap("bans") {
				t.Errorf("got %+v", status)
			}
			changes(t, n, false, "ban", outsider4, "--for", "1s")
			changes(t, n, false, "apply")

			n.Apply(strings.Replace(withCluster, "private", "renamed", 1) + layers)
			n.Guards(everyPort...)
			n.Reboot()
			n.Expect(0, "Restored", "restore")
			n.Guards(everyPort...)
			if bans := listBans(t, n); len(bans) != 2 || bans[0].Address != outsider4 || bans[0].Reason != "guessing" || *bans[0].SecondsLeft > 3600 {
				t.Errorf("got %+v", bans)
			}

			changes(t, n, false, "unban", "--reason", "another")
			n.Expect(0, "the ban on 2001:db8:bad::/48 stays", "unban", outsider6)
			changes(t, n, true, "unban", "--reason", "guessing")
			n.Guards(portA)

			n.Expect(0, "Banned", "ban", outsider4, outsider6, "--for", "1")
			n.AwaitGuards(portA)
			n.Expect(0, "Nobody is banned", "bans")
		})
	}
}

func TestABanThatIsRestoredStillRunsOut(t *testing.T) {
	n := newNode(t)
	n.Apply(withCluster)
	n.Reboot()
	n.Expect(0, "drops nothing until the policy is in the kernel", "ban", outsider4, outsider6, "--for", "3s")
	n.Expect(0, "Restored", "restore")
	n.AwaitGuards(portA)
}

func TestTheDaemonKeepsTheBans(t *testing.T) {
	n := newNode(t)
	alone := withCluster + "fastPath: none\n"
	daemon := n.Daemon(alone)
	withInput(t, n, "\ufeff# a list\r\n"+outsider4+", "+outsider6+" ; both\r\n", 0, "for ever", "ban", "-")
	n.Guards(everyPort...)
	labtest.Eventually(t, func() error {
		if bans := n.Metric("portguard_bans"); bans != 2 {
			return fmt.Errorf("the metric is %v", bans)
		}
		return nil
	})
	if n.Metric("portguard_reloads_total") != 1 || n.Metric(repairs) != 0 {
		t.Error("a ban counts as a reload or a repair")
	}
	flushRuleset(t, n)
	awaitRepair(t, n, 0)
	n.Guards(everyPort...)

	// Layers that are new get them, also from the other layer if the log is lost.
	n.Write(n.Config, withCluster+"fallback: none\n")
	n.AwaitStatus(true, true, "")
	n.Guards(everyPort...)
	labtest.Check(t, daemon.Stop(syscall.SIGTERM), os.Remove(filepath.Join(n.StateDir, "bans.log")))
	daemon = n.Daemon(withCluster)
	n.Guards(everyPort...)
	if bans := listBans(t, n); len(bans) != 2 || bans[0].SecondsLeft != nil {
		t.Errorf("got %+v", bans)
	}

	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Expect(0, "", "remove")
	n.Apply(withCluster)
	n.Guards(portA)
}

func TestBansOutlastATrialAndItsRollback(t *testing.T) {
	n := newNode(t)
	n.Apply(withCluster + "fallback: none\n")
	try(n, withCluster+"fastPath: none\n", "1h")
	n.Expect(0, "Banned", "ban", outsider4, outsider6)
	n.Guards(everyPort...)
	n.Expect(0, "Rolled back", "rollback")
	n.Guards(everyPort...)
}

func TestADamagedLogLiftsNoBan(t *testing.T) {
	n := newNode(t)
	n.Apply(withCluster)
	n.Expect(0, "Banned", "ban", outsider4, outsider6)
	labtest.Check(t, os.Truncate(filepath.Join(n.StateDir, "bans.log"), 50))
	if !n.HasGap("bans") {
		t.Error("status has no gap for the damage")
	}
	n.Expect(0, "the saved bans are damaged", "apply")
	n.Reboot()
	n.Expect(0, "Restored", "restore")
	n.Guards(everyPort...)
	if n.HasGap("bans") {
		t.Error("the gap stays")
	}
}

func TestBansThatWouldDoHarmAreRefusedWhole(t *testing.T) {
	n := newNode(t)
	n.Write(n.Path("members.txt"), members+string(labtest.ZoneFile(10_000)))
	n.Apply(strings.ReplaceAll(fromZoneFile, "nodes", "cluster"))
	labtest.Echo(t, n.Node.Namespace, "tcp", 22)
	dial(t, n.Outsider, n.Node.V4, 22)
	for text, args := range map[string][]string{
		"10.0.0.6 is a member":                {"10.0.0.6", "--force"},
		"10.0.0.0/8 holds a member":           {"10.0.0.0/8"},
		"fd00::6 is a member":                 {"fd00::6"},
		"SSH connection from " + outsider4:    {"203.0.113.0/24"},
		"bad address":                         {"example.org"},
		"write a time":                        {"--for", "0"},
		"the reason is longer than the limit": {"--reason", strings.Repeat("x", 256)},
	} {
		n.Expect(2, text, append([]string{"ban", outsider6}, args...)...)
	}
	withInput(t, n, outsider6+"\nnonsense\n", 2, "stdin:2: bad address", "ban", "-")
	withInput(t, n, strings.Repeat("::1-ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe\n", 1000), 2, "limit of 250000 bans", "ban", "-")
	n.Guards(portA)

	n.Expect(0, "Banned", "ban", outsider4, outsider6, "--force")
	n.Guards(everyPort...)
}

func TestBansThatStartTogetherAreAllKept(t *testing.T) {
	n := newNode(t)
	n.Apply(withCluster)
	addresses := []string{"192.0.2.1", "192.0.2.0/24", outsider4, outsider6}
	var commands sync.WaitGroup
	for _, address := range addresses {
		commands.Go(func() {
			if output, status := n.Exec(n.Command("ban", address)); status != 0 {
				t.Errorf("status %d: %s", status, output)
			}
		})
	}
	n.Apply(withCluster + "default: audit\n")
	commands.Wait()
	n.Guards(everyPort...)
	if bans := listBans(t, n); len(bans) != len(addresses) {
		t.Errorf("got %+v", bans)
	}
}

func TestDropsAreOnRecordAcrossRestarts(t *testing.T) {
	n := newNode(t)
	daemon := n.Daemon(withCluster)
	n.Expect(0, "Banned", "ban", outsider6)
	type drop struct {
		Rule, Source, Protocol string
		Port                   uint16
	}
	onRecord := func(flags ...string) []drop {
		cmd := n.Command(append([]string{"drops", "-o", "json"}, flags...)...)
		var stdout strings.Builder
		var result struct{ Drops []drop }
		cmd.Stdout = &stdout
		labtest.Check(t, n.Node.Run(cmd), json.Unmarshal([]byte(stdout.String()), &result))
		return result.Drops
	}
	byRule, byBan := drop{"private", outsider4, "tcp", portA}, drop{"(banned)", outsider6, "tcp", portB}
	labtest.Eventually(t, func() error {
		_, _ = agenttest.Knock(n.Outsider.Namespace, n.Node.V4, portA), agenttest.Knock(n.Outsider.Namespace, n.Node.V6, portB)
		if drops := onRecord(); !slices.Contains(drops, byRule) || !slices.Contains(drops, byBan) {
			return fmt.Errorf("got %+v", drops)
		}
		return nil
	})
	labtest.Check(t, daemon.Stop(syscall.SIGTERM))
	n.Expect(0, "it is not running", "drops")
	n.Daemon(withCluster)
	if drops := onRecord("--rule", "private", "--since", "12h"); !slices.Equal(drops, []drop{byRule}) {
		t.Errorf("got %+v", drops)
	}
	n.Expect(0, `did you mean "private"`, "drops", "--rule", "privat")
	labtest.Eventually(t, func() error {
		if drops := onRecord("--since", "1s"); len(drops) > 0 {
			return fmt.Errorf("got %+v", drops)
		}
		return nil
	})
}
