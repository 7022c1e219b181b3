package probe

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

func closed(first, last uint16) []Check {
	return ChecksOf([]policy.PortRange{{Protocol: policy.TCP, First: first, Last: last}}, "r", WantClosed)
}

func TestStates(t *testing.T) {
	top := labtest.Topology(t)
	labtest.Echo(t, top.Node.Namespace, "tcp", 1, 4)
	labtest.Check(t, top.Node.Run(exec.Command(labtest.NeedProgram(t, "nft"), `table inet t { chain in {
		type filter hook input priority 0; tcp dport 4 drop; tcp dport 5 reject with icmpx admin-prohibited; }; }`)))
	run := func(p Prober, addr netip.Addr) (string, Report) {
		p.Timeout, p.Concurrency = 3*time.Second, 8
		reports, err := p.Run(t.Context(), []Target{{Address: addr}}, closed(1, 5))
		labtest.Check(t, err)
		var groups []string
		for _, g := range reports[0].Groups() {
			groups = append(groups, fmt.Sprint(g.Ports, " ", g.State, " ", g.OK))
		}
		return strings.Join(groups, "; "), reports[0]
	}
	for _, addr := range top.Node.Addrs() {
		got, report := run(Prober{Dial: top.Outsider.DialContext}, addr)
		if want := "[1] open false; [2-3] refused true; [4-5] filtered true"; got != want || !report.Answered || report.Error != "" {
			t.Errorf("%s: got %s, want %s; %+v", addr, got, want, report)
		}
	}
	got, report := run(Prober{Dial: labtest.Namespace(t).DialContext}, top.Node.V4)
	if got != "[1-5] unreachable false" || !strings.Contains(report.Error, "unreachable") {
		t.Errorf("with no route: got %s; %+v", got, report)
	}
}

func TestRunTriesEachPortOnceAndFewAtATime(t *testing.T) {
	var mu sync.Mutex
	tried, active, most, reported := map[string]int{}, 0, 0, 0
	p := Prober{Timeout: time.Minute, Concurrency: 3, Progress: func(done, _ int) { reported = done }}
	p.Dial = func(_ context.Context, _, address string) (net.Conn, error) {
		mu.Lock()
		tried[address]++
		active++
		most = max(most, active)
		mu.Unlock()
		time.Sleep(time.Millisecond)
		mu.Lock()
		defer mu.Unlock()
		active--
		return nil, syscall.ECONNREFUSED
	}
	targets, err := Resolve(t.Context(), []string{"192.0.2.1", "::ffff:192.0.2.1", "[2001:db8::1]"})
	labtest.Check(t, err)
	_, err = p.Run(t.Context(), targets, closed(65526, 65535))
	if err != nil || len(tried) != 20 || reported != 20 || tried["[2001:db8::1]:65535"] != 1 || most > p.Concurrency {
		t.Errorf("tried %v, %d at once, and reported %d: %v", tried, most, reported, err)
	}

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if reports, err := p.Run(cancelled, targets, closed(1, 1)); err == nil {
		t.Errorf("an interrupted run gave %+v", reports)
	}
}

func TestResolveRefusesWhatIsNotOneHost(t *testing.T) {
	for _, text := range []string{"", "192.0.2.0/24", "192.0.2.1:22", "https://node", "0.0.0.0", "ff02::1"} {
		if targets, err := Resolve(t.Context(), []string{text}); err == nil {
			t.Errorf("%q: got %v", text, targets)
		}
	}
}

func TestChecks(t *testing.T) {
	rs := policytest.Compile(t, `
version: 1
zones: {nodes: [10.0.0.0/24], pods: [10.244.0.0/16]}
rules:
  - {name: a, ports: [1, 1/udp], allow: [cluster]}
  - {name: b, ports: [2], allow: [nodes], mode: audit}
  - {name: c, ports: [3], allow: []}
  - {name: d, ports: [4], allow: [any]}`)
	for as, want := range map[string]string{
		"":            "[{1 a closed} {2 b closed} {3 c closed}] []",
		"nodes":       "[{1 a allowed} {2 b allowed} {3 c closed}] []",
		"pods":        "[{1 a allowed} {2 b closed} {3 c closed}] []",
		"cluster":     "[{1 a allowed} {3 c closed}] [the rule \"b\" is not checked]",
		"10.244.1.7":  "[{1 a allowed} {2 b closed} {3 c closed}] []",
		"203.0.113.9": "[{1 a closed} {2 b closed} {3 c closed}] []",
	} {
		checks, unsure, err := Checks(rs, as)
		for i := range unsure {
			unsure[i], _, _ = strings.Cut(unsure[i], ",")
		}
		if diff := cmp.Diff(want, fmt.Sprint(checks, unsure)); diff != "" || err != nil {
			t.Errorf("as %q: %v (-want +got):\n%s", as, err, diff)
		}
	}
	if _, _, err := Checks(rs, "node"); err == nil || !strings.Contains(err.Error(), `"nodes"`) {
		t.Errorf("an unknown zone gave %v", err)
	}
}

func TestChecksOfAWholeHost(t *testing.T) {
	rs := policytest.Compile(t, `{version: 1, default: {allow: [10.0.0.0/24]}, block: [10.0.0.9], rules: [
		{name: ssh, ports: [ssh], allow: [any]}, {name: web, ports: [https], allow: [any], to: [192.0.2.80]}]}`)
	for as, want := range map[string]Want{"": WantClosed, "10.0.0.6": WantAllowed, "10.0.0.9": WantClosed} {
		checks, unsure, err := Checks(rs, as)
		wants := map[uint16]Want{}
		for _, check := range checks {
			wants[check.Port] = check.Want
		}
		if err != nil || len(checks) > 100 || wants[5432] != want || wants[22] != "" || wants[443] != "" || !strings.Contains(fmt.Sprint(unsure), "to 192.0.2.80") {
			t.Errorf("as %q: got %v, %q, %v", as, checks, unsure, err)
		}
	}
}
