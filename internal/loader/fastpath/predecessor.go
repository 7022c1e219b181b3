package fastpath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"

	"portguard/internal/policy"
)

// The predecessor map is explained in bpf/tables.h. Each hook has its own, as it holds one type of program.
func predecessorPin(hook policy.FastPath) string { return bpfMapPredecessor + "-" + string(hook) }

// predecessors returns, for each hook, the program of the policy that is being replaced.
func (c *Change) predecessors(hasFallback bool) map[policy.FastPath]*ebpf.Program {
	programs := map[policy.FastPath]*ebpf.Program{}
	if hasFallback && (c.Reloaded || c.plan.current.Amending) && c.plan.current.isOwn() {
		for hook, id := range c.plan.current.Programs {
			programs[hook] = c.programs[id]
		}
	}
	return programs
}

// deferTo makes the program that is loaded next for a hook leave its drops to an old one, if that is not nil.
func (g *generation) deferTo(t *tables, hook policy.FastPath, old *ebpf.Program) error {
	t.maps[bpfMapPredecessor].Close()
	delete(t.maps, bpfMapPredecessor)
	path := filepath.Join(g.dir, predecessorPin(hook))
	if err := os.RemoveAll(path); err != nil || old == nil {
		return err
	}
	// The kernel empties such a map unless it is pinned.
	if err := t.pinNew(bpfMapPredecessor, path); err != nil {
		return err
	}
	return t.maps[bpfMapPredecessor].Put(uint32(0), old)
}

// stopDeferring makes the generation's programs decide alone.
func (g *generation) stopDeferring() error {
	for hook := range g.Programs {
		m, err := g.openMap(predecessorPin(hook))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err == nil {
			// Unpinning would empty it too, but only some time later.
			err = errors.Join(m.Delete(uint32(0)), m.Unpin(), m.Close())
		}
		if err != nil {
			return fmt.Errorf("let go of the old program: %w", err)
		}
	}
	return nil
}
