package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// measurePackets measures the CPU time of a packet under each guard.
func (b *bench) measurePackets(ctx context.Context) error {
	return b.eachZone(ctx, "packets", b.families, b.sizesOr(zoneSizes...), func(z *zone) (err error) {
		nodes := make([]*node, len(b.guards))
		for i := range nodes {
			n, failed := b.newNode()
			if failed != nil {
				return failed
			}
			defer func() { err = errors.Join(err, n.close()) }()
			nodes[i] = n
		}
		var installing errgroup.Group
		installing.SetLimit(2) // nft takes a GiB for the largest zone.
		for i, g := range b.guards {
			installing.Go(func() error {
				if err := g.install(ctx, nodes[i], z); err != nil {
					return fmt.Errorf("%s: %w", g.title, err)
				}
				return nil
			})
		}
		if err := installing.Wait(); err != nil {
			return err
		}
		return b.interleave(ctx, z, nodes)
	})
}

// interleave gives every guard and workload a turn in each round, so that a slow spell hits them alike.
func (b *bench) interleave(ctx context.Context, z *zone, nodes []*node) (err error) {
	frames := make([][][]byte, len(b.workloads))
	for i, w := range b.workloads {
		if frames[i], err = w.frames(z, b.packets); err != nil {
			return err
		}
	}
	runtime.GC()
	for round := range b.rounds {
		for i, w := range b.workloads {
			for j, g := range b.guards {
				if !g.canDo(w) || w.cores > runtime.NumCPU() {
					continue
				}
				cost, err := nodes[j].burst(w, z.family, frames[i], round*b.packets, b.packets, !w.dropped || g.name == noGuard)
				if err = errors.Join(err, ctx.Err()); err != nil {
					return fmt.Errorf("%s, %s: %w", g.title, w.name, err)
				}
				b.figures.keepBest(figure{g.name, w.name, z.shape}, cost)
			}
		}
	}
	return nil
}

// onCore runs work on the nth of the cores that this process may use. A lone sender runs wherever there is room.
func onCore(nth, senders int, work func() error) error {
	if senders == 1 {
		return work()
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil {
		return err
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			if nth--; nth < 0 {
				one.Set(cpu)
			}
		}
	}
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		return err
	}
	return errors.Join(work(), unix.SchedSetaffinity(0, &all))
}
