package fastpath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Transaction is a fast path that has been switched to what is wanted, and can still be switched back.
// Exactly one of Commit and Rollback ends it.
type Transaction struct {
	// Reloaded is set if the kernel held another Ruleset, or none.
	Reloaded bool
	// Repairs says what damage to the same Ruleset this puts right, which may be newer than the last reading.
	Repairs []string
	// Warnings names the interfaces that got tc in place of xdp, and says if there are none to guard.
	Warnings []string
	// Unguarded names each interface that refused every hook, and says why.
	Unguarded []string
	// Audits is the value for layer.Want.FastPathAudits.
	Audits []int

	path       *Path
	plan       *plan
	target     *generation
	beforeStep func(string) error
	// programs holds, by ID, the programs to switch to and back to.
	programs map[ebpf.ProgramID]*ebpf.Program
	kept     []*attachment
	added    []anchor
	switched []*attachment
	usesXDP  bool
}

// Begin makes every wanted interface run want.Ruleset. If it fails, it has changed nothing.
// hasFallback says whether the program may leave packets that it cannot judge to the fallback.
func (p *Path) Begin(want layer.Want, hasFallback bool, beforeStep func(step string) error) (*Transaction, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := errors.Join(p.refused.standingFor(want.Ruleset), p.probe()); err != nil {
		return nil, err
	}
	pl, err := p.plan(want)
	if err != nil {
		return nil, err
	}
	tx := &Transaction{
		path: p, plan: pl, target: pl.current, beforeStep: beforeStep,
		Reloaded: pl.current.Ruleset != want.Ruleset.Digest(), programs: map[ebpf.ProgramID]*ebpf.Program{},
	}
	if !tx.Reloaded {
		tx.Repairs = pl.damage()
	}
	if err := tx.run(want, hasFallback); err != nil {
		err = errors.Join(err, tx.Rollback())
		if errors.Is(err, layer.ErrUnavailable) {
			p.refused = refusal{err, want.Ruleset.Digest(), time.Now().Add(refusalPause)}
			_ = writeNote(p.pin(refusalNote), []byte(err.Error())) // It only improves what `status` says.
		}
		return nil, err
	}
	return tx, nil
}

func (tx *Transaction) run(want layer.Want, hasFallback bool) error {
	if err := tx.prepareTarget(hasFallback); err != nil {
		return err
	}
	if err := errors.Join(tx.follow(want.Host), tx.Record(want.Flows), tx.tellFacts()); err != nil {
		return err
	}
	if unmatched := tx.plan.unmatched(); unmatched != "" {
		tx.Warnings = append(tx.Warnings, unmatched)
	}
	// An answer to a datagram that got in would be recorded as this side's own flow, and let the peer in for
	// good. So recording starts after guarding, unless an older version guards already and records nothing.
	if tx.plan.found.anyAttached() && tx.plan.current.Programs[egress] == 0 && !guardsDatagrams(want.Ruleset, policy.Audit) {
		if err := tx.placeRecorders(); err != nil {
			return err
		}
		return tx.placeGuards()
	}
	if err := tx.placeGuards(); err != nil {
		return err
	}
	if tx.Reloaded && (guardsDatagrams(want.Ruleset, policy.Enforce) || guardsDatagrams(want.Ruleset, policy.Audit)) {
		time.Sleep(settleTime)
	}
	return tx.placeRecorders()
}

func (tx *Transaction) placeGuards() error {
	for _, iface := range tx.plan.interfaces {
		if err := tx.cover(iface); err != nil && !isGone(err) {
			return fmt.Errorf("put the fast path on %q: %w", iface.Name, err)
		}
	}
	return nil
}

// prepareTarget keeps the current generation, or builds the next.
func (tx *Transaction) prepareTarget(hasFallback bool) error {
	if !tx.Reloaded && !tx.needsGeneration(hasFallback) {
		return nil
	}
	// Building discards the pins of a change that did not finish, and Rollback may need its programs.
	tx.holdAttachedPrograms()
	if err := tx.beforeStep("load the program"); err != nil {
		return err
	}
	tx.path.tidied = false
	target, err := tx.path.build(tx.plan.rules, hasFallback)
	if err != nil {
		return errors.Join(err, os.RemoveAll(tx.path.pin(nextDir)))
	}
	tx.target = target
	return nil
}

// needsGeneration reports whether the current one will not do, whatever the Ruleset.
func (tx *Transaction) needsGeneration(hasFallback bool) bool {
	current := tx.plan.current
	if !current.isOwn() || current.HasFallback != hasFallback || !allPinned(tx.path.pin(persistentDir), persistentPinsFor(tx.plan.rules)) {
		return true
	}
	// TCX takes a program only once on an interface, so getting ahead again takes a new one.
	return slices.ContainsFunc(tx.plan.found.all, func(a *attachment) bool { return a.overtaken || a.stray })
}

// follow tells the target generation about the host, before any interface runs it.
func (tx *Transaction) follow(h *host.Snapshot) error {
	if last := &tx.path.followed; !tx.path.hasFollowed(tx.target, h) {
		last.program = 0
		if err := syncHostMap(tx.target, bpfMapDestinations, destinationsOf(h, tx.plan.rules.Addresses)); err != nil {
			return err
		}
		if err := ownAddressesOf(h).write(tx.target, bpfMapOwnAddresses); err != nil {
			return err
		}
		last.program, last.host = tx.target.Programs[policy.TC], h
	}
	if err := ethernetDevicesOf(slices.Concat(tx.plan.interfaces, tx.plan.exits)).write(tx.target, bpfMapEthernetDevices); err != nil {
		return err
	}
	if err := syncHostMap(tx.target, bpfMapForgedSources, tx.plan.forgedSources()); err != nil {
		return err
	}
	return syncHostMap(tx.target, bpfMapInterfaces, tx.plan.entries(tx.target.HasFallback))
}

// cover tries the wanted hook and then tc. An interface that refuses is noted, not an error.
func (tx *Transaction) cover(iface *host.Interface) error {
	hook, reason := tx.plan.hookFor(iface, tx.target)
	refused, err := tx.place(iface, hook)
	if err == nil && refused != "" && hook == policy.XDP {
		hook, reason = policy.TC, refused
		refused, err = tx.place(iface, hook)
	}
	tx.usesXDP = tx.usesXDP || hook == policy.XDP
	switch {
	case err != nil:
		return err
	case refused != "":
		tx.Unguarded = append(tx.Unguarded, fmt.Sprintf("%q has no fast path: %s", iface.Name, refused))
		return nil
	case reason != "":
		tx.Warnings = append(tx.Warnings, fmt.Sprintf("%q gets tc in place of xdp: %s", iface.Name, reason))
	}
	if tx.plan.audits(iface, tx.target.HasFallback) {
		tx.Audits = append(tx.Audits, iface.Index)
	}
	return nil
}

// place makes a hook run the target's program. What that displaces keeps running until Commit.
func (tx *Transaction) place(iface *host.Interface, hook policy.FastPath) (refused string, err error) {
	found := tx.plan.found.interfaces[iface.Index]
	old := found.on(hook)
	if old != nil && !old.overtaken && old.program == tx.target.Programs[hook] {
		tx.kept = append(tx.kept, old)
		return "", nil
	}
	if err := tx.beforeStep("switch " + iface.Name); err != nil {
		return "", err
	}
	tx.holdAttachedPrograms()
	program, err := tx.targetProgram(hook)
	if err != nil {
		return "", err
	}
	if old != nil && !old.overtaken {
		if err := old.Update(program); err != nil {
			return "", err
		}
		tx.kept, tx.switched = append(tx.kept, old), append(tx.switched, old)
		return "", nil
	}

	added, err := tx.path.attach(hook, iface.Index, program)
	notePath := tx.target.refusalPath(hook, iface.Index)
	switch {
	case err == nil:
		tx.added = append(tx.added, added)
		return "", os.RemoveAll(notePath)
	case isGone(err), hook == policy.TC && len(found.ours) > 0, hook == egress && len(found.recorders) > 0:
		return "", err // A refusal must not cost an interface the guard that it has.
	case hook == policy.XDP && slices.ContainsFunc(found.ours, func(a *attachment) bool { return a.hook == hook }):
		return "a stray portguard program held the hook", nil // Commit frees it for the next time.
	}
	refused = fmt.Sprintf("it refuses %s (%v)", hook, err)
	return refused, writeNote(notePath, []byte(refused))
}

func (tx *Transaction) targetProgram(hook policy.FastPath) (*ebpf.Program, error) {
	id := tx.target.Programs[hook]
	if tx.programs[id] == nil {
		program, err := ebpf.LoadPinnedProgram(filepath.Join(tx.target.dir, programNames[hook]), nil)
		if err != nil {
			return nil, fmt.Errorf("open the program: %w", err)
		}
		tx.programs[id] = program
	}
	return tx.programs[id], nil
}

// holdAttachedPrograms opens every pinned program once, whatever the layout that pinned it.
func (tx *Transaction) holdAttachedPrograms() {
	if len(tx.programs) > 0 {
		return
	}
	// Rollback reports a program that it needs and could not get.
	_ = filepath.WalkDir(tx.path.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == tx.path.pin(linksDir) || path == tx.path.pin(persistentDir) {
			return fs.SkipDir
		}
		if entry.IsDir() {
			return nil
		}
		if program, err := ebpf.LoadPinnedProgram(path, nil); err == nil {
			id, _ := programID(program)
			tx.programs[id].Close()
			tx.programs[id] = program
		}
		return nil
	})
}
