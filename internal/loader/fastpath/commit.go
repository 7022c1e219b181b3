package fastpath

import (
	"errors"
	"fmt"
	"os"
	"slices"
)

// Commit keeps the change, and clears away what it displaced and what earlier changes left behind.
// The new Ruleset is enforced even if that fails.
func (tx *Transaction) Commit() error {
	defer tx.close()
	p := tx.path
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := tx.beforeStep("publish the pins"); err != nil {
		return err
	}
	if err := tx.target.publish(p.pin(currentDir)); err != nil {
		return fmt.Errorf("publish the pins: %w", err)
	}
	err := tx.beforeStep("clear the old pins")
	if err != nil {
		return err
	}
	for _, a := range tx.plan.found.all {
		if !slices.Contains(tx.kept, a) {
			err = errors.Join(err, a.detach())
		}
	}
	if !p.tidied {
		err = errors.Join(err, p.freeCounters(tx.plan.rules), removeAllBut(p.pin(persistentDir), persistentPinsFor(tx.plan.rules)...))
		p.tidied = err == nil
	}
	inUse := []string{linksDir, persistentDir, currentDir}
	if tx.usesXDP {
		inUse = append(inUse, dispatcherDir)
	}
	if err = errors.Join(err, removeAllBut(p.dir, inUse...)); err != nil {
		return fmt.Errorf("clear the old pins: %w", err)
	}
	return nil
}

// Rollback puts back the programs that ran before. Repairs to the same generation stay.
func (tx *Transaction) Rollback() (err error) {
	defer tx.close()
	if tx.target == tx.plan.current {
		return nil
	}
	for _, a := range tx.plan.found.all {
		// The links behind the dispatcher all switched with the first.
		if !a.dispatched && !slices.Contains(tx.switched, a) {
			continue
		}
		if old := tx.programs[a.program]; old == nil {
			err = errors.Join(err, fmt.Errorf("program %d is no longer pinned", a.program))
		} else if updateErr := a.Update(old); !isGone(updateErr) {
			err = errors.Join(err, updateErr)
		}
	}
	for _, added := range tx.added {
		err = errors.Join(err, added.detach())
	}
	if err != nil {
		return fmt.Errorf("switch back to the old program: %w", err)
	}
	if len(tx.plan.found.all) == 0 && tx.plan.current.Ruleset == "" {
		return removeAllBut(tx.path.dir, persistentDir)
	}
	return os.RemoveAll(tx.path.pin(nextDir))
}

func (tx *Transaction) close() {
	tx.plan.found.close()
	for _, added := range tx.added {
		added.Close()
	}
	for _, program := range tx.programs {
		program.Close()
	}
}
