package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
)

// measurePackets measures the CPU time of a packet under each guard.
func (b *bench) measurePackets(ctx context.Context) error {
	return b.eachZone(ctx, "packets", b.families, b.sizesOr(zoneSizes...), func(z *zone) error {
		return b.withGuarded(ctx, z, b.guards, func(*node) error { return nil }, func(nodes []*node) error {
			return b.interleave(ctx, z, b.guards, b.workloads, nodes)
		})
	})
}

// interleave gives every guard and workload a turn in each round, so that a slow spell hits them alike.
func (b *bench) interleave(ctx context.Context, z *zone, guards []guard, workloads []workload, nodes []*node) (err error) {
	frames := make([][][]byte, len(workloads))
	for i, w := range workloads {
		if frames[i], err = w.frames(z, b.packets); err != nil {
			return err
		}
	}
	runtime.GC()
	for round := range b.rounds {
		for i, w := range workloads {
			for j, g := range guards {
				var cost float64
				switch {
				case g.dropsEverything() && !w.dropped:
					continue
				case w.leaves:
					cost, err = nodes[j].transmit(z.family, w.port, w.peers(z, b.packets))
				default:
					cost, err = nodes[j].receive(z.family, frames[i], round*b.packets, b.packets, !w.dropped || g.dropsNothing())
				}
				if err = errors.Join(err, ctx.Err()); err != nil {
					return fmt.Errorf("%s, %s: %w", g.title, w.name, err)
				}
				b.figures.add(figure{g.name, w.name, z.shape}, cost)
			}
		}
	}
	return nil
}
