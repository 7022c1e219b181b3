package fastpath

import (
	"errors"
	"fmt"
	"os"
	"slices"
)

// Commit keeps the change, and clears away what it displaced and what earlier changes left behind.
// The new Ruleset is enforced even if that fails.
func (c *Change) Commit() error {
	defer c.close()
	p := c.path
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := c.beforeStep("publish the pins"); err != nil {
		return err
	}
	if c.amendment != nil {
		if err := c.amendment.finish(); err != nil {
			return err
		}
	} else if c.target != c.plan.current {
		if err := c.target.stopDeferring(); err != nil {
			return err
		}
	}
	if err := c.target.publish(p.pin(currentDir)); err != nil {
		return fmt.Errorf("publish the pins: %w", err)
	}
	p.committed = c.plan.rules
	err := c.beforeStep("clear the old pins")
	if err != nil {
		return err
	}
	for _, a := range c.plan.found.all {
		if !slices.Contains(c.kept, a) {
			err = errors.Join(err, a.detach())
		}
	}
	if !p.tidied {
		err = errors.Join(err, p.freeCounters(c.plan.rules), removeAllBut(p.pin(lastingDir), lastingPinNames()...))
		p.tidied = err == nil
	}
	if err = errors.Join(err, removeAllBut(p.dir, linksDir, lastingDir, currentDir)); err != nil {
		return fmt.Errorf("clear the old pins: %w", err)
	}
	return nil
}

// Undo puts back the programs that ran before. Repairs to the same generation stay.
func (c *Change) Undo() (err error) {
	defer c.close()
	if c.target == c.plan.current && !c.Reloaded {
		return nil
	}
	if c.amendment != nil {
		return c.amendment.undo()
	}
	for _, a := range c.switched {
		if old := c.programs[a.program]; old == nil {
			err = errors.Join(err, fmt.Errorf("program %d is no longer pinned", a.program))
		} else if updateErr := a.Update(old); !isGone(updateErr) {
			err = errors.Join(err, updateErr)
		}
	}
	for _, added := range c.added {
		err = errors.Join(err, added.detach())
	}
	if err != nil {
		return fmt.Errorf("switch back to the old program: %w", err)
	}
	if len(c.plan.found.all) == 0 && c.plan.current.Ruleset == "" {
		return removeAllBut(c.path.dir, lastingDir)
	}
	return os.RemoveAll(c.path.pin(nextDir))
}

func (c *Change) close() {
	c.plan.found.close()
	for _, added := range c.added {
		added.Close()
	}
	for _, program := range c.programs {
		program.Close()
	}
}
