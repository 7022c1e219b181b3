package agent_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// largeDaemon follows a zone file of 100,000 addresses, no two of which touch.
func largeDaemon(b *testing.B) (*agenttest.Node, *agenttest.Process) {
	n := agenttest.New(b)
	n.Write(n.Path("members.txt"), members+string(labtest.ZoneFile(100_000)))
	daemon := n.Daemon(fromZoneFile)
	n.Guards(portA)
	return n, daemon
}

func cpuTime(p *agenttest.Process) (total time.Duration) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.Cmd.Process.Pid))
	for _, path := range threads {
		var running time.Duration
		text, _ := os.ReadFile(path)
		_, _ = fmt.Sscan(string(text), &running)
		total += running
	}
	return total
}

// reportCPU repeats work for the benchmark's time, and reports the daemon's share of a core.
func reportCPU(b *testing.B, daemon *agenttest.Process, work func()) {
	before, started := cpuTime(daemon), time.Now()
	for b.Loop() {
		work()
	}
	b.ReportMetric(100*(cpuTime(daemon)-before).Seconds()/time.Since(started).Seconds(), "%core")
}

func BenchmarkIdle(b *testing.B) {
	_, daemon := largeDaemon(b)
	reportCPU(b, daemon, func() { time.Sleep(time.Second) })
}

// BenchmarkPodLinks replaces the oldest of 100 pod links, 20 times a second at most.
func BenchmarkPodLinks(b *testing.B) {
	n, daemon := largeDaemon(b)
	pod, made := labtest.Namespace(b), 0
	name := func(i int) string { return fmt.Sprintf("cali%011x", i) }
	add := func() {
		veth := &netlink.Veth{LinkAttrs: lab.Named(name(made)), PeerName: name(made), PeerNamespace: netlink.NsFd(pod.FD())}
		labtest.Check(b, n.Node.Add(veth), pod.Up(veth.PeerName))
		made++
	}
	for range 100 {
		add()
	}
	pace := time.Tick(50 * time.Millisecond)
	reportCPU(b, daemon, func() {
		<-pace
		labtest.Check(b, n.Node.Delete(name(made-100)))
		add()
	})
	b.ReportMetric(n.Metric("portguard_reloads_total")-1, "reloads")
}

// BenchmarkRepair times how long a flushed table is missing.
func BenchmarkRepair(b *testing.B) {
	n := agenttest.New(b)
	n.Daemon(guarding(portA))
	conn, err := nftables.New(nftables.WithNetNSFd(n.Node.FD()))
	labtest.Check(b, err)
	var gaps []time.Duration
	for b.Loop() {
		time.Sleep(time.Second)
		conn.FlushRuleset()
		labtest.Check(b, conn.Flush())
		flushed := time.Now()
		for tables := []*nftables.Table{}; len(tables) == 0 && time.Since(flushed) < lab.Patience; tables, _ = conn.ListTables() {
			time.Sleep(time.Millisecond)
		}
		gaps = append(gaps, time.Since(flushed))
	}
	slices.Sort(gaps)
	b.ReportMetric(float64(gaps[len(gaps)/2].Milliseconds()), "median-ms")
	b.ReportMetric(float64(slices.Max(gaps).Milliseconds()), "worst-ms")
}
