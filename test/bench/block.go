package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/lab"
)

const (
	blockSize, heldBans = 1_000_000, 100_000

	banCommand = "portguard ban"
	banDelay   = "from its start to the first drop, ms"
)

var (
	blockedSYNs      = workload{name: "blocked", title: "SYNs from 65,536 blocked sources", port: kubeletPort, members: true, dropped: true}
	fewBlockedSYNs   = workload{name: "few-blocked", title: "SYNs from 100 blocked sources", port: kubeletPort, members: true, dropped: true, sources: 100}
	blockedWorkloads = []workload{blockedSYNs, fewBlockedSYNs}
)

// measureBlock measures the CPU time of a blocked source's packet.
func (b *bench) measureBlock(ctx context.Context) error {
	compared := append([]guard{guardNamed(tcLimit)}, blockingGuards...)
	return b.eachZone(ctx, "block", b.families, b.sizesOr(blockSize), func(z *zone) error {
		return b.withGuarded(ctx, z, compared, func(*node) error { return nil }, func(nodes []*node) error {
			return b.interleave(ctx, z, compared, blockedWorkloads, nodes)
		})
	})
}

// measureBans measures how soon the real command takes effect, beside a large zone and many other bans.
func (b *bench) measureBans(ctx context.Context) error {
	return b.eachZone(ctx, "bans", b.families[:1], b.sizesOr(blockSize), func(z *zone) error {
		var others []byte
		for i := range uint64(min(heldBans, z.size)) {
			// They lie outside the zone, and apart, so that none merge.
			a := byFamily(z.family, addrset.Addr{Lo: 128<<24 + 2*i}, addrset.Addr{Hi: 0x2001<<48 + 2*i})
			others = append(a.IP(z.family).AppendTo(others), '\n')
		}
		rounds := min(b.rounds, 11)
		frames, err := membersUDP.frames(z, rounds)
		if err != nil {
			return err
		}
		return errors.Join(b.withNode(func(n *node) error {
			if _, err = n.run(ctx, nil, b.command(z, "apply")...); err == nil {
				_, err = n.run(ctx, others, b.command(z, "ban", "--for=1h", "-")...)
			}
			for round := 0; err == nil && round < rounds; round++ {
				err = b.timeBan(ctx, n, z, z.someMembers[round], frames[round])
			}
			return err
		}), os.RemoveAll(b.stateDir()))
	})
}

// timeBan sends the source's frame every millisecond, until one is dropped.
func (b *bench) timeBan(ctx context.Context, n *node, z *zone, source addrset.Addr, frame []byte) error {
	send := func(deliver bool) error {
		_, err := n.receive(z.family, [][]byte{frame}, 0, 1, deliver)
		return err
	}
	if err := send(true); err != nil {
		return err
	}
	words := b.command(z, "ban", "--for=1h", source.IP(z.family).String())
	cmd, done, start := exec.CommandContext(ctx, words[0], words[1:]...), make(chan error, 1), time.Now()
	cmd.Stderr = os.Stderr
	go func() { done <- n.Run(cmd) }()
	for send(false) != nil {
		if time.Since(start) > lab.Patience {
			return errors.Join(fmt.Errorf("the ban of %s had no effect", words[len(words)-1]), <-done)
		}
		time.Sleep(time.Millisecond)
	}
	b.figures.add(figure{banCommand, banDelay, z.shape}, milliseconds(time.Since(start)))
	if err := <-done; err != nil {
		return err
	}
	b.figures.add(figure{banCommand, cpuTime, z.shape}, milliseconds(cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime()))
	return nil
}
