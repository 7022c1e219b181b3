package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"portguard/internal/lab"
)

// The daemon's figures.
const (
	daemon  = "portguard run"
	idle    = "idle, % of a core"
	flooded = "under a SYN flood from one core, % of a core"
)

// measureDaemon measures the CPU time of `portguard run`.
func (b *bench) measureDaemon(ctx context.Context) error {
	return b.eachZone(ctx, "daemon", b.families[:1], []int{slices.Max(b.sizesOr(100_000))}, func(z *zone) error {
		frames, err := outsidersSYNs.frames(z, b.packets)
		if err != nil {
			return err
		}
		return b.withNode(func(n *node) error {
			pid, err := b.startDaemon(ctx, n, z)
			if err != nil {
				return err
			}
			// This is the clock that clock_getcpuclockid(3) gives for a process.
			clock := int32(^pid<<3 | 2)
			watch := func(work string, step func() error) error {
				start := time.Now()
				spent, err := cpuSpent(clock, func() (err error) {
					for err == nil && time.Since(start) < b.window {
						err = errors.Join(step(), ctx.Err())
					}
					return err
				})
				b.figures.add(figure{daemon, work, z.shape}, 100*float64(spent)/float64(time.Since(start)))
				return err
			}
			rest := func() error {
				time.Sleep(b.window / 10)
				return nil
			}
			_ = rest() // The daemon is still tidying up after its first load.
			return errors.Join(watch(idle, rest), watch(flooded, func() error {
				_, err := n.receive(z.family, frames, 0, len(frames), false)
				return err
			}))
		})
	})
}

// startDaemon returns when the daemon says that it is ready. It stops with the node.
func (b *bench) startDaemon(ctx context.Context, n *node, z *zone) (pid int, err error) {
	address := &net.UnixAddr{Net: "unixgram", Name: filepath.Join(b.scratch, "notify")}
	notices, err := net.ListenUnixgram(address.Net, address)
	if err != nil {
		return 0, err
	}
	n.keep(notices)
	words := b.command(z, "run")
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	var output bytes.Buffer
	cmd.Env, cmd.Stderr = append(os.Environ(), "NOTIFY_SOCKET="+address.Name), &output
	process, err := n.Start(cmd)
	if err != nil {
		return 0, err
	}
	n.undo = append(n.undo, func() error {
		if err := process.Stop(syscall.SIGTERM); err != nil {
			return fmt.Errorf("the daemon: %w: %s", err, &output)
		}
		return nil
	})
	err = notices.SetReadDeadline(time.Now().Add(lab.Patience))
	for notice := make([]byte, 512); err == nil && !bytes.Contains(notice, []byte("READY=1")); {
		_, err = notices.Read(notice)
	}
	return cmd.Process.Pid, err
}
