package nft

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/nfnl"
)

// Watch wakes when the table may have been changed by somebody else, until ctx ends or the socket fails;
// then it logs any failure and closes the channel.
// Changes to other tables do not wake it, unless they come faster than it can read.
func (t *Table) Watch(ctx context.Context) (<-chan struct{}, error) {
	c, err := dial()
	if err != nil {
		return nil, err
	}
	if err := t.watchers.add(c); err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("watch nftables: %w", err)
	}
	changes := make(chan struct{}, 1)
	go func() {
		defer close(changes)
		defer t.watchers.delete(c)
		err := c.Listen(ctx, func(messages []netlink.Message, overflowed bool) {
			if overflowed || slices.ContainsFunc(messages, mayBeDamage) {
				select {
				case changes <- struct{}{}:
				default:
				}
			}
		})
		if err != nil {
			slog.Warn("stopped watching nftables", "error", err)
		}
	}()
	return changes, nil
}

func mayBeDamage(m netlink.Message) bool {
	return aboutOurTable(m) && !isForBans(int(m.Header.Type&0xff), nfnl.Body(m))
}

// watchers holds the sockets that follow nf_tables' notifications.
type watchers struct {
	mu    sync.Mutex
	conns []*conn
}

func (w *watchers) add(c *conn) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := c.JoinGroup(unix.NFNLGRP_NFTABLES); err != nil {
		return err
	}
	w.conns = append(w.conns, c)
	return nil
}

func (w *watchers) delete(c *conn) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.conns = slices.DeleteFunc(w.conns, func(other *conn) bool { return other == c })
}

// pause stops listening, because while anybody listens the kernel builds a message for every element
// that is loaded. The caller reads the table back after resume, so nothing is missed.
func (w *watchers) pause() (resume func()) {
	w.mu.Lock()
	// Leaving and joining fail only on a socket whose watch has just ended.
	for _, c := range w.conns {
		_ = c.LeaveGroup(unix.NFNLGRP_NFTABLES)
	}
	return func() {
		defer w.mu.Unlock()
		for _, c := range w.conns {
			_ = c.JoinGroup(unix.NFNLGRP_NFTABLES)
		}
	}
}
