// Package fastpath loads the eBPF program, keeps it attached and reads it back.
// docs/architecture.md describes the pins and the steps of a change.
package fastpath

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/cilium/ebpf"

	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Path is the fast path of one network namespace. It implements layer.Layer.
type Path struct {
	bpffs, dir string
	// avoidTCX lets tests use clsact on any kernel.
	avoidTCX bool

	mu sync.Mutex
	// knownPrograms says which of the programs met so far are ours.
	knownPrograms map[ebpf.ProgramID]bool
	// followed is the last host written to a generation, so that an idle daemon need not read it back.
	followed struct {
		program ebpf.ProgramID
		host    *host.Snapshot
	}
	// tidied is set while the persistent maps are known to hold nothing for other rules or layouts.
	tidied  bool
	refused refusal
}

// refusalPause spares an idle daemon from building the same program on every pass, only to hear the same.
const refusalPause = 30 * time.Second

// refusal is the last time that the kernel refused the program.
type refusal struct {
	err     error
	ruleset string
	until   time.Time
}

func (r refusal) standingFor(rs *policy.Ruleset) error {
	if time.Now().Before(r.until) && r.ruleset == rs.Digest() {
		return r.err
	}
	return nil
}

var _ layer.Layer = (*Path)(nil)

// New returns the fast path whose pins are in the named namespace's directory of a bpffs.
func New(bpffs, namespaceID string) *Path {
	return &Path{
		bpffs: bpffs, dir: filepath.Join(bpffs, "portguard", namespaceID),
		knownPrograms: map[ebpf.ProgramID]bool{},
	}
}

func (p *Path) pin(name string) string { return filepath.Join(p.dir, name) }

func (p *Path) dispatcher() dispatcher { return dispatcher{p.pin(dispatcherDir)} }

// hasNext reports whether a change has left a generation that it did not get to publish.
func (p *Path) hasNext() bool { return allPinned(p.dir, []string{nextDir}) }

// Program opens the tc program in use, for test runs. The caller closes it.
func (p *Path) Program() (*ebpf.Program, error) {
	return ebpf.LoadPinnedProgram(filepath.Join(p.pin(currentDir), bpfProgPortguardTc), nil)
}

// Retire detaches the program and forgets the bans. The counters stay.
func (p *Path) Retire() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	found, err := p.readAttached(func(*host.Interface) bool { return true })
	if err != nil {
		return err
	}
	defer found.close()
	for _, a := range found.all {
		err = errors.Join(err, a.detach())
	}
	if err != nil {
		return fmt.Errorf("detach the fast path: %w", err)
	}
	return errors.Join(p.forgetBans(), removeAllBut(p.dir, persistentDir, refusalNote))
}

// Remove implements layer.Layer.
func (p *Path) Remove() error {
	if err := p.Retire(); err != nil {
		return err
	}
	if _, err := os.Lstat(p.dir); err != nil {
		return nil //nolint:nilerr // Retire could list it, so it is missing; a read-only /sys would fail the removal.
	}
	if err := os.RemoveAll(p.dir); err != nil {
		return fmt.Errorf("unpin the fast path: %w", err)
	}
	_ = os.Remove(filepath.Dir(p.dir)) // It stays while another namespace has pins in it.
	return nil
}
