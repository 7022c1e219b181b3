package kube

import (
	"fmt"
	"net/netip"
	"runtime"
	"runtime/debug"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// fleet returns the lists of dual-stack Nodes, no two of which have neighbouring addresses or ranges.
func fleet(size int) map[string]list {
	machines, pods := list{Named: true}, list{}
	owned := func(i int, cidrs ...string) group {
		g := group{Owner: fmt.Sprint("node", i)}
		for _, cidr := range cidrs {
			g.Members = append(g.Members, netip.MustParsePrefix(cidr))
		}
		return g
	}
	for i := range size {
		high, low := 2*i/256, 2*i%256
		machines.Groups = append(machines.Groups,
			owned(i, fmt.Sprintf("172.16.%d.%d/32", high, low), fmt.Sprintf("fd00:16::%x/128", 2*i+2), fmt.Sprintf("10.%d.%d.1/32", 64+high, low)))
		pods.Groups = append(pods.Groups, owned(i, fmt.Sprintf("10.%d.%d.0/24", 64+high, low), fmt.Sprintf("fd00:64:0:%x::/64", 2*i)))
	}
	return map[string]list{zoneList + policy.ZoneNodes: machines, podRangeList: pods, zoneList + policy.ZoneControlPlane: {Groups: machines.Groups[:3]}}
}

// BenchmarkJoin follows the 5,001st Node from its shard to the kernel, and reports each step's CPU time. It needs no API server.
func BenchmarkJoin(b *testing.B) {
	const size = 5000
	defer debug.SetGCPercent(debug.SetGCPercent(50)) // as the daemon does
	ns, bpffs, saved := labtest.Topology(b).Node.Namespace, labtest.BPFFS(b), &state.Store{Dir: b.TempDir()}
	guard := labtest.Keep(b, func() (*loader.Guard, error) {
		return lab.Get(ns, func() (*loader.Guard, error) { return loader.New(bpffs) })
	})
	here, err := lab.Get(ns, host.Read)
	labtest.Check(b, err)
	request, err := config.Request{Text: config.NewBlob([]byte("{version: 1, kubernetes: {enabled: true}, profiles: [kubernetes, flannel]}"))}.
		Parse(new(config.Cache), config.ReadFile)
	labtest.Check(b, err)

	var joins [][publication.Shards]publication.Encoded
	var splitter publication.Splitter
	for i := range b.N + 1 {
		shards, err := splitter.Split(fleet(size + i))
		labtest.Check(b, err)
		joins = append(joins, shards)
	}
	s, spent := newSubscriber(b), map[string]time.Duration{}
	s.digests = make([]string, publication.Shards)
	step := func(name string, do func()) {
		var before, after unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &before)
		do()
		_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &after)
		spent[name] += time.Duration(after.Nano() - before.Nano())
	}
	for i, shards := range joins {
		step("1-shard", func() { s.publish(shards) })
		var revision *state.Revision
		step("2-index", func() { s.writeIndex(0, append(s.needs.neededLists(), podAddressList)...) })
		step("3-compile", func() { revision, err = state.Resolve(request, s.Facts()) })
		labtest.Check(b, err)
		step("4-load", func() { _, err = guard.Apply(revision.Ruleset, here) })
		labtest.Check(b, err)
		step("5-save", func() { labtest.Check(b, saved.Save(state.State{Good: revision})) })
		if i == 0 {
			clear(spent)
			runtime.GC()
			b.ResetTimer()
		}
	}
	for name, total := range spent {
		b.ReportMetric(total.Seconds()*1000/float64(b.N), "cpu-ms/"+name)
	}
}
