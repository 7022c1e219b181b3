package loader_test

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
)

func newGuard(t *testing.T, ns *lab.Namespace, bpffs string) *loader.Guard {
	return labtest.Keep(t, func() (*loader.Guard, error) {
		return lab.Get(ns, func() (*loader.Guard, error) { return loader.New(bpffs) })
	})
}

func TestAFirstLoadKeepsTheTableIfTheFastPathFails(t *testing.T) {
	ns := labtest.Namespace(t)
	guard := newGuard(t, ns, labtest.BPFFS(t))
	guard.BeforeStep = func(step string) error {
		if step == "load the program" {
			return syscall.ENOMEM
		}
		return nil
	}
	status, err := lab.Get(ns, func() (loader.Status, error) { return applyAndRead(guard, policyText("fastPath: tc", oldPort)) })
	if err != nil || status.Fallback != policy.Nftables || status.Enforcing {
		t.Errorf("want the table alone, and not ready; got %+v, %v", status, err)
	}
}

func TestAFailureAfterTheTableHoldsThePolicyUndoesNothing(t *testing.T) {
	ns := labtest.Topology(t).Node.Namespace
	guard := newGuard(t, ns, labtest.BPFFS(t))
	committed := false
	guard.BeforeStep = func(step string) error {
		if step == "change the table" && committed {
			return syscall.ENOMEM
		}
		committed = committed || step == "change the table"
		return nil
	}
	status, err := lab.Get(ns, func() (loader.Status, error) { return applyAndRead(guard, policyText("fastPath: tc", oldPort)) })
	if err != nil || !status.Enforcing {
		t.Errorf("want both layers; got %+v, %v", status, err)
	}
}

func TestAFastPathThatCannotBeReadDoesNotStopTheTable(t *testing.T) {
	net, bpffs := labtest.Topology(t), labtest.BPFFS(t)
	node, port := net.Node.Namespace, netip.AddrPortFrom(net.Node.V4, newPort)
	labtest.Echo(t, node, "udp", newPort)
	guard := newGuard(t, node, bpffs)
	apply := func(port int) (loader.Status, error) {
		return lab.Get(node, func() (loader.Status, error) { return applyAndRead(guard, policyText("fastPath: tc", port)) })
	}
	_, err := apply(oldPort)
	dirs, _ := filepath.Glob(filepath.Join(bpffs, "portguard", "*"))
	labtest.Check(t, err, net.Outsider.Reach("udp", port, lab.Patience), os.MkdirAll(filepath.Join(dirs[0], "links", "not-a-link"), 0o700))

	status, err := apply(newPort)
	if err != nil || status.Enforcing || len(status.Drift) != 1 || !strings.Contains(status.Drift[0], "not-a-link") {
		t.Fatalf("want the fast path's trouble as drift; got %+v, %v", status, err)
	}
	labtest.Check(t, net.Outsider.Send(port))
	labtest.Eventually(t, func() error {
		if counts, err := guard.Counts(); counts[policy.IDOf("r")].Dropped == 0 {
			return errors.Join(errors.New("no drop was counted"), err)
		}
		return nil
	})
}

func TestXDPBesideCalicoIsAWarning(t *testing.T) {
	ns := labtest.Topology(t).Node.Namespace
	guard := newGuard(t, ns, labtest.BPFFS(t))
	h, err := lab.Get(ns, host.Read)
	labtest.Check(t, err)
	for hook, want := range map[string]bool{"tc": false, "xdp": true} {
		rs, err := compile("{version: 1, fastPath: " + hook + ", profiles: [calico], zones: {cluster: [10.0.0.0/24]}}")
		labtest.Check(t, err)
		result, err := guard.Apply(rs, h)
		if err != nil || strings.Contains(strings.Join(result.Warnings, "\n"), "calico") != want {
			t.Errorf("%s: %+v, %v", hook, result, err)
		}
	}
}

func TestAMisspeltInterfaceIsNotReadyWithoutAFallback(t *testing.T) {
	ns := labtest.Topology(t).Node.Namespace
	guard := newGuard(t, ns, labtest.BPFFS(t))
	for name, want := range map[string]bool{"eth0": true, "eht0": false} {
		text := policyText("fallback: none, interfaces: ["+name+"]", oldPort)
		status, err := lab.Get(ns, func() (loader.Status, error) { return applyAndRead(guard, text) })
		if err != nil || status.Enforcing != want {
			t.Errorf("%s: want enforcing = %v; got %+v, %v", name, want, status, err)
		}
	}
}

func TestTheTablesCountsOutlastAFlush(t *testing.T) {
	net := labtest.Topology(t)
	node, port := net.Node.Namespace, netip.AddrPortFrom(net.Node.V4, keptPort)
	labtest.Echo(t, node, "udp", keptPort)
	guard := newGuard(t, node, labtest.BPFFS(t))
	rs, err := compile(policyText("mode: audit", oldPort))
	labtest.Check(t, err)
	pass := func() error {
		h, err := lab.Get(node, host.Read)
		if err == nil {
			_, err = guard.Apply(rs, h)
		}
		return err
	}
	flush := func() error {
		conn := &nftables.Conn{NetNS: node.FD()}
		conn.FlushRuleset()
		return conn.Flush()
	}

	labtest.Check(t, pass(), net.Outsider.Reach("udp", port, lab.Patience), pass(), flush(), pass())
	if counts, err := guard.Counts(); err != nil || counts[policy.IDOf("r")].Audited == 0 {
		t.Errorf("counts after the repair = %v, %v", counts, err)
	}
}

// At boot, one process restores the policy and another finds the host changed.
func TestANewProcessTellsNewsFromDamage(t *testing.T) {
	node, bpffs := labtest.Topology(t).Node.Namespace, labtest.BPFFS(t)
	rs, err := compile(policyText("fastPath: none", oldPort))
	labtest.Check(t, err)
	repairs := func(bridgeNetfilter bool) []string {
		h, err := lab.Get(node, host.Read)
		labtest.Check(t, err)
		h.BridgeNetfilter = bridgeNetfilter
		result, err := newGuard(t, node, bpffs).Apply(rs, h)
		labtest.Check(t, err)
		return result.Repairs
	}
	if repairs(false); len(repairs(true)) > 0 {
		t.Error("br_netfilter's arrival was taken for damage")
	}
	conn := &nftables.Conn{NetNS: node.FD()}
	conn.FlushTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "portguard"})
	if labtest.Check(t, conn.Flush()); len(repairs(true)) == 0 {
		t.Error("damage was taken for news")
	}
}

func TestFollowingIPVSIsNoReloadAndNoRepair(t *testing.T) {
	node := labtest.Topology(t).Node
	guard := newGuard(t, node.Namespace, labtest.BPFFS(t))
	rs, err := compile(policyText("fastPath: tc", 1000))
	labtest.Check(t, err)
	before, err := lab.Get(node.Namespace, host.Read)
	labtest.Check(t, err)
	start, after := time.Now(), *before
	after.Forwarded = []host.Service{{Addr: node.V4, Protocol: policy.UDP, Port: keptPort}}

	if result, err := guard.Apply(rs, before); err != nil || !result.Reloaded {
		t.Fatalf("the first load gave %+v, %v", result, err)
	}
	if result, err := guard.Apply(rs, &after); err != nil || result.Reloaded || len(result.Repairs) > 0 {
		t.Errorf("a new service gave %+v, %v", result, err)
	}
	status, err := guard.Status(rs, &after)
	if err != nil || !status.Enforcing {
		t.Errorf("it was not followed: %+v, %v", status, err)
	}
	if status.LoadedAt.Before(start.Add(-time.Second)) || status.LoadedAt.After(time.Now()) {
		t.Errorf("loaded at %v, in a test that began at %v", status.LoadedAt, start)
	}
}
