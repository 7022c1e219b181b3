package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// The subjects and works of a load.
const (
	applyCommand = "portguard apply"
	nftCommand   = "nft -f"
	runningGuard = "a running loader"

	wallTime   = "elapsed, ms"
	cpuTime    = "CPU, ms"
	peakMemory = "peak memory, MiB"
	mapMemory  = "fast-path maps, MiB"
	firstLoad  = "first load, CPU ms"
	oneMore    = "one member more, CPU ms"
	noChange   = "no change, CPU ms"
)

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// measureLoads measures how long a zone takes to load and to change, and the memory for it.
func (b *bench) measureLoads(ctx context.Context) error {
	return b.eachZone(ctx, "load", b.families[:1], b.sizesOr(1000, 100_000, 1_000_000), func(z *zone) error {
		ruleset, err := nftFile(z)
		// The larger the zone, the less the noise matters.
		for round := 0; err == nil && round < min(b.rounds, 3, 1_000_000/z.size); round++ {
			err = errors.Join(
				b.timeCommand(ctx, z, nftCommand, "nft", "-f", ruleset),
				b.timeCommand(ctx, z, applyCommand, b.command(z, "apply")...),
				b.withNode(func(n *node) error { return b.timeChanges(n, z) }))
		}
		return err
	})
}

// command returns the words that run portguard on the zone's policy.
func (b *bench) command(z *zone, words ...string) []string {
	return append([]string{b.portguard, "--config", z.config, "--bpffs", b.bpffs, "--state-dir", b.stateDir()}, words...)
}

func (b *bench) stateDir() string { return filepath.Join(b.scratch, "state") }

// timeCommand asks GNU time for the memory: a child of this process would start from this process's peak.
func (b *bench) timeCommand(ctx context.Context, z *zone, subject string, command ...string) error {
	return b.withNode(func(n *node) error {
		report, start := filepath.Join(b.scratch, "peak"), time.Now()
		state, err := n.run(ctx, nil, append([]string{"time", "--format=%M", "--output=" + report}, command...)...)
		if err != nil {
			return err
		}
		b.figures.add(figure{subject, wallTime, z.shape}, milliseconds(time.Since(start)))
		b.figures.add(figure{subject, cpuTime, z.shape}, milliseconds(state.UserTime()+state.SystemTime()))
		text, err := os.ReadFile(report)
		if err != nil {
			return err
		}
		kibibytes, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
		b.figures.add(figure{subject, peakMemory, z.shape}, kibibytes/1024)
		return errors.Join(err, n.checkGuarded(z), os.RemoveAll(b.stateDir()))
	})
}

// checkGuarded checks that members get through and outsiders do not.
func (n *node) checkGuarded(z *zone) error {
	const count = 1000
	few := *z
	few.outsiders = z.outsiders[:count]
	for _, w := range []workload{outsidersUDP, membersUDP} {
		frames, err := w.frames(&few, count)
		if err == nil {
			_, err = n.receive(z.family, frames, 0, count, !w.dropped)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// timeChanges measures the loader alone, with both layers, as the daemon calls it.
func (b *bench) timeChanges(n *node, z *zone) error {
	changed := withMember(z.ruleset, z.outsiders[poolSize-1].IP(z.family))
	for _, step := range []struct {
		work    string
		ruleset *policy.Ruleset
	}{{firstLoad, z.ruleset}, {oneMore, changed}, {noChange, changed}} {
		runtime.GC()
		spent, err := cpuSpent(unix.CLOCK_PROCESS_CPUTIME_ID, func() error { return n.enforce(step.ruleset) })
		if err != nil {
			return fmt.Errorf("%s: %w", step.work, err)
		}
		b.figures.add(figure{runningGuard, step.work, z.shape}, milliseconds(spent))
	}
	maps, err := b.fastPathMaps(n)
	var bytes uint64
	for _, m := range maps {
		info, err := m.Info()
		if err != nil {
			return err
		}
		size, _ := info.Memlock()
		bytes += size
	}
	b.figures.add(figure{runningGuard, mapMemory, z.shape}, float64(bytes)/(1<<20))
	return err
}

func single(ip netip.Addr) netip.Prefix { return netip.PrefixFrom(ip, ip.BitLen()) }

func withMember(rs *policy.Ruleset, member netip.Addr) *policy.Ruleset {
	changed := *rs
	changed.IPSets = slices.Clone(rs.IPSets)
	s := &changed.IPSets[slices.IndexFunc(rs.IPSets, func(s policy.IPSet) bool { return s.Name == "measured" })]
	s.Members = s.Members.Union(addrset.Of(single(member)))
	return &changed
}
