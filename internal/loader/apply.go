package loader

import (
	"errors"
	"fmt"
	"slices"

	"portguard/internal/host"
	"portguard/internal/loader/fastpath"
	"portguard/internal/loader/layer"
	"portguard/internal/loader/nft"
	"portguard/internal/policy"
)

// Apply makes the kernel match rs on the given host. It loads, follows the host and repairs, and
// costs little when there is nothing to do. If it fails, the policy that the kernel held is whole.
func (g *Guard) Apply(rs *policy.Ruleset, h *host.Snapshot) (Result, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	a := &application{Guard: g, want: layer.Want{Ruleset: rs, Host: h}}
	err := g.do(func() error {
		a.before = g.read(a.want)
		if rs.Mode == policy.Disabled {
			a.result.Reloaded, g.applied = a.before.present(), layer.Want{}
			return g.eachLayer(layer.Layer.Remove)
		}
		return a.run()
	})
	if err != nil {
		return Result{}, err
	}
	return a.result, nil
}

// application is one call of Apply.
//
// A packet passes only if every layer passes it, so the layers may switch at different moments:
// what both policies drop or allow is treated alike throughout. What matters is that a layer comes
// before another goes, and that the one step that cannot be undone, the table's, comes last.
type application struct {
	*Guard
	want   layer.Want
	before readings
	result Result

	hasTable  bool
	madeTable bool
	tx        *fastpath.Transaction
	noFast    error
}

func (a *application) run() error {
	a.classify()
	seeding := a.mayLackFlows()
	if seeding {
		a.seeded = false
		a.want.Flows, _ = ownFlows(a.want.Ruleset) // seedLateFlows reports the trouble.
	}
	a.want.FastPathAudits = a.before.fast.Audits
	a.hasTable, a.noTable = a.want.Ruleset.Fallback == policy.Nftables && a.before.tableErr == nil, a.before.tableErr
	// The program may leave packets to the table.
	if a.hasTable && !a.before.table.Present {
		if err := a.applyTable(); err != nil {
			return err
		}
		a.madeTable = a.hasTable
	}
	if err := a.switchLayers(); err != nil {
		return errors.Join(err, a.undo())
	}
	if seeding || len(a.result.Repairs) > 0 {
		a.seedLateFlows()
	}
	a.finish()
	return nil
}

// classify says whether the change will be a reload, a repair, or only follow the host.
func (a *application) classify() {
	digest := a.want.Ruleset.Digest()
	appliedBefore := a.applied.Ruleset != nil && a.applied.Ruleset.Digest() == digest
	if a.result.Reloaded = a.before.holdsOtherThan(digest) || !a.before.present() && !appliedBefore; a.result.Reloaded {
		return
	}
	if a.before.fastErr == nil {
		a.repaired(a.before.fast.Drift...)
	}
	// The table also follows the host, so only a difference from what it was given is damage.
	// If another process gave it that, the table says so itself when it is changed.
	switch table := a.before.table; {
	case a.before.tableErr != nil || len(table.Drift) == 0:
	case table.Digest == "" || a.want.Ruleset.Fallback != policy.Nftables:
		a.repaired(table.Drift...)
	case appliedBefore:
		if asGiven, err := a.table.Inspect(a.applied); err == nil {
			a.repaired(asGiven.Drift...)
		}
	}
}

// repaired notes damage. Each layer looks again as it is changed, and mends what came after the first reading too.
func (a *application) repaired(damage ...string) {
	for _, text := range damage {
		if !a.result.Reloaded && !slices.Contains(a.result.Repairs, text) {
			a.result.Repairs = append(a.result.Repairs, text)
		}
	}
}

func (a *application) step(name string) error {
	if a.BeforeStep == nil {
		return nil
	}
	return a.BeforeStep(name)
}

func (a *application) switchLayers() error {
	// Filling the table's sets takes about as long as verifying the programs, so the kernel does both at once.
	// A table that audits has to wait, and hear where the fast path does.
	if a.result.Reloaded && a.hasTable && !a.madeTable && !a.want.Ruleset.Audits() {
		return a.noteTable(a.table.ApplyAfter(func() error {
			if err := a.switchFastPath(); err != nil {
				return err
			}
			return a.step(changeTable)
		}, a.want))
	}
	for _, step := range []func() error{a.switchFastPath, a.checkEnforced, a.switchTable} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

const changeTable = "change the table"

func (a *application) noteTable(result nft.Result, err error) error {
	a.result.Warnings = append(a.result.Warnings, result.Warnings...)
	a.repaired(result.Repairs...)
	return err
}

func (a *application) applyTable() error {
	err := a.step(changeTable)
	if err == nil {
		err = a.noteTable(a.table.Apply(a.want))
	}
	if errors.Is(err, layer.ErrUnavailable) && !a.before.table.Present {
		a.hasTable, a.noTable = false, err
		return nil
	}
	return err
}

func (a *application) switchFastPath() (err error) {
	a.want.FastPathAudits = nil
	if a.noFast = a.before.fastErr; a.noFast != nil || a.want.Ruleset.FastPath == policy.NoFastPath {
		return nil //nolint:nilerr // A layer that cannot be read must not stop the other; checkEnforced has the last word.
	}
	if err := a.step("change the fast path"); err != nil {
		return err
	}
	a.tx, err = a.fast.Begin(a.want, a.hasTable, a.step)
	// With no old policy to go back to, as at boot, the table alone is better than nothing.
	if errors.Is(err, layer.ErrUnavailable) || err != nil && a.madeTable && !a.before.present() {
		a.noFast = err
		return nil
	}
	if err != nil {
		return err
	}
	a.want.FastPathAudits = a.tx.Audits
	if a.repaired(a.tx.Repairs...); a.tx.Reloaded && a.before.fast.Digest == a.want.Ruleset.Digest() {
		a.repaired("the fast path was unloaded")
	}
	return nil
}

// checkEnforced refuses a change after which ports would be open in silence.
func (a *application) checkEnforced() error {
	switch {
	case a.hasTable:
		return nil
	case a.noFast != nil || a.noTable != nil && a.tx == nil:
		return fmt.Errorf("no layer can enforce the policy:\n%w", errors.Join(a.noFast, a.noTable))
	case a.tx == nil:
		return errors.New("no layer is switched on: set fastPath to tc, or fallback to nftables")
	case len(a.tx.Unguarded) > 0 && a.tx.Reloaded:
		return fmt.Errorf("there is no fallback, and %s; set fallback to nftables, or leave the interface out of `interfaces`",
			a.tx.Unguarded[0])
	}
	return nil
}

func (a *application) switchTable() error {
	switch {
	case a.madeTable:
		// The table holds the policy already, and only has to learn where the fast path audits.
		a.warn(a.applyTable())
		return nil
	case a.hasTable:
		return a.applyTable()
	case !a.before.table.Present:
		return nil
	}
	if err := a.step("remove the table"); err != nil {
		return err
	}
	return a.table.Remove()
}

func (a *application) undo() (err error) {
	if a.tx != nil {
		err = a.tx.Rollback()
	}
	// A table that repairs the policy in the kernel stays.
	if a.madeTable && a.before.fast.Digest != a.want.Ruleset.Digest() {
		err = errors.Join(err, a.table.Remove())
	}
	return err
}

func (a *application) retireFastPath() error {
	if err := a.step("detach the fast path"); err != nil {
		return err
	}
	return a.fast.Retire()
}

// finish clears away the old policy. The new one is enforced by now, so trouble is only a warning.
func (a *application) finish() {
	var err error
	digest := a.want.Ruleset.Digest()
	a.applied, a.applied.Flows, a.result.Bans = a.want, nil, a.banLayers()
	if a.hasTable {
		// The table puts the counts that it last read back after another tool's flush.
		_, err = a.table.Counts()
	}
	switch {
	case a.tx != nil:
		a.result.Warnings = slices.Concat(a.result.Warnings, a.tx.Warnings, a.tx.Unguarded)
		err = errors.Join(err, a.tx.Commit())
	case a.before.fast.Unfinished, a.before.fast.Present && (a.noFast == nil || a.before.fast.Digest != digest):
		// The fast path is switched off, or cannot be given this policy. It must not go on enforcing another.
		err = errors.Join(err, a.retireFastPath())
	}
	a.warn(a.noFast, a.noTable, err)
	if rs := a.want.Ruleset; rs.FastPath == policy.XDP && slices.ContainsFunc(rs.Rules, func(r policy.Rule) bool { return r.Profile == "calico" }) {
		a.warn(errors.New("fastPath is xdp beside the calico profile: Calico tries to remove XDP programs that are not its own, " +
			"and cannot attach its own while portguard's is there; set fastPath to tc"))
	}
}

func (a *application) warn(troubles ...error) {
	for _, trouble := range troubles {
		if trouble != nil {
			a.result.Warnings = append(a.result.Warnings, trouble.Error())
		}
	}
}
