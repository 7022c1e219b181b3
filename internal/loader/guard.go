// Package loader makes the kernel match a Ruleset, and reads it back. It is the only writer to
// the firewall. It takes no lock and saves nothing: that is left to its callers.
package loader

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/loader/fastpath"
	"portguard/internal/loader/layer"
	"portguard/internal/loader/nft"
)

// ErrNoPrivilege is returned to a process that may not touch the firewall, or read it.
var ErrNoPrivilege = errors.New("no privilege: run as root (sudo), or with CAP_NET_ADMIN, CAP_BPF and CAP_PERFMON")

// Guard is both layers in one network namespace. Its methods work from any goroutine.
type Guard struct {
	// BeforeStep lets tests make a step of a change fail, or end the process there.
	BeforeStep func(step string) error

	namespace *host.Namespace
	fast      *fastpath.Path
	table     *nft.Table

	mu sync.Mutex
	// noTable is why the last change had to do without nftables, which a reading may not show.
	noTable error
	// applied is what the last change wanted. It tells damage from news, where the kernel cannot.
	applied layer.Want
	// seeded is set once a change has given the layers this side's flows, until one fails.
	seeded bool
}

// New returns the guard of the calling thread's network namespace. It changes nothing.
func New(bpffs string) (*Guard, error) {
	bpffs, err := filepath.Abs(bpffs)
	if err != nil {
		return nil, fmt.Errorf("find the bpffs: %w", err)
	}
	namespace, err := host.CurrentNamespace()
	if err != nil {
		return nil, err
	}
	return &Guard{namespace: namespace, fast: fastpath.New(bpffs, namespace.ID()), table: nft.New()}, nil
}

// Close frees descriptors. What is in the kernel stays enforced.
func (g *Guard) Close() error { return g.namespace.Close() }

// do runs f in the guard's namespace, if this process has the privilege that every layer needs.
func (g *Guard) do(f func() error) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_NET_ADMIN) == 0 {
		return ErrNoPrivilege
	}
	return g.namespace.Do(f)
}

// eachLayer visits both layers, even if one fails. A layer that the kernel lacks holds nothing.
func (g *Guard) eachLayer(visit func(layer.Layer) error) error {
	return g.do(func() error {
		return errors.Join(unlessUnavailable(visit(g.fast)), unlessUnavailable(visit(g.table)))
	})
}

func unlessUnavailable(err error) error {
	if errors.Is(err, layer.ErrUnavailable) {
		return nil
	}
	return err
}

// Remove takes away everything that portguard put in the kernel.
func (g *Guard) Remove() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.applied = layer.Want{}
	return g.eachLayer(layer.Layer.Remove)
}

// Watch wakes when the nftables table may have been changed. host.Watch covers tc filters;
// nothing reports a change to a TCX or XDP link, so callers also need a timer.
func (g *Guard) Watch(ctx context.Context) (changed <-chan struct{}, err error) {
	err = g.do(func() (err error) {
		changed, err = g.table.Watch(ctx)
		return unlessUnavailable(err)
	})
	return changed, err
}
