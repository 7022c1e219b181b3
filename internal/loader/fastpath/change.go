package fastpath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cilium/ebpf"

	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Change is a fast path that has been switched to what is wanted, and can still be switched back.
// Exactly one of Commit and Undo ends it.
type Change struct {
	// Reloaded is set if the kernel held another Ruleset, or none.
	Reloaded bool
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
	// amendment is set if the change leaves the current generation in place.
	amendment *amendment
	// programs holds, by ID, the programs to switch to and back to.
	programs map[ebpf.ProgramID]*ebpf.Program
	kept     []*attachment
	added    []anchor
	switched []*attachment
}

// Switch makes every wanted interface run want.Ruleset. If it fails, it has changed nothing.
// hasFallback says whether the program may leave packets that it cannot judge to the fallback.
func (p *Path) Switch(want layer.Want, hasFallback bool, beforeStep func(step string) error) (*Change, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := errors.Join(p.refused, p.probe()); err != nil {
		return nil, err
	}
	pl, err := p.plan(want)
	if err != nil {
		return nil, err
	}
	c := &Change{
		path: p, plan: pl, target: pl.current, beforeStep: beforeStep,
		Reloaded: pl.current.Ruleset != want.Ruleset.Digest(), programs: map[ebpf.ProgramID]*ebpf.Program{},
	}
	if err := c.run(want.Host, hasFallback); err != nil {
		err = errors.Join(err, c.Undo())
		if errors.Is(err, layer.ErrUnavailable) {
			p.refused = err
			_ = writeNote(p.pin(refusalNote), []byte(err.Error())) // It only improves what `status` says.
		}
		return nil, err
	}
	return c, nil
}

func (c *Change) run(h *host.Snapshot, hasFallback bool) error {
	if err := c.prepareTarget(hasFallback); err != nil {
		return err
	}
	if err := c.follow(h); err != nil {
		return err
	}
	if unmatched := c.plan.unmatched(); unmatched != "" {
		c.Warnings = append(c.Warnings, unmatched)
	}
	for _, iface := range c.plan.interfaces {
		if err := c.cover(iface); err != nil && !isGone(err) {
			return fmt.Errorf("put the fast path on %q: %w", iface.Name, err)
		}
	}
	return nil
}

// prepareTarget keeps the current generation, amends it, or builds the next.
func (c *Change) prepareTarget(hasFallback bool) error {
	usable := !c.needsGeneration(hasFallback)
	if usable && !c.Reloaded {
		return nil
	}
	if usable && !c.path.hasNext() {
		if amendment := planAmendment(c.plan.current, c.path.committed, c.plan.rules); amendment != nil {
			if err := c.beforeStep("amend the zones"); err != nil {
				return err
			}
			c.amendment = amendment
			return amendment.begin()
		}
	}
	// Building discards the pins of a change that did not finish, and Undo may need its programs.
	c.holdAttachedPrograms()
	if err := c.beforeStep("load the program"); err != nil {
		return err
	}
	c.path.tidied = false
	target, err := c.path.build(c.plan.rules, hasFallback, c.predecessors(hasFallback))
	if err == nil {
		c.target = target
	}
	return err
}

// needsGeneration reports whether the current one will not do, whatever the Ruleset.
func (c *Change) needsGeneration(hasFallback bool) bool {
	current := c.plan.current
	if current.Amending || !current.isOwn() || current.HasFallback != hasFallback || !allPinned(c.path.pin(lastingDir), lastingPinNames()) {
		return true
	}
	if current.NoConntrack != "" && !current.ConntrackRefused && findConntrack() == nil {
		return true
	}
	// TCX takes a program only once on an interface, so getting ahead again takes a new one.
	return slices.ContainsFunc(c.plan.found.all, func(a *attachment) bool { return a.overtaken || a.stray })
}

// follow tells the target generation about the host, before any interface runs it.
func (c *Change) follow(h *host.Snapshot) error {
	if last := &c.path.followed; !c.path.hasFollowed(c.target, h) {
		last.program = 0
		if err := syncHostMap(c.target, bpfMapDestinations, destinationsOf(h)); err != nil {
			return err
		}
		if err := ownAddressesOf(h).write(c.target, bpfMapOwnAddresses); err != nil {
			return err
		}
		last.program, last.host = c.target.Programs[policy.TC], h
	}
	if err := ethernetDevicesOf(c.plan.interfaces).write(c.target, bpfMapEthernetDevices); err != nil {
		return err
	}
	return syncHostMap(c.target, bpfMapInterfaces, c.plan.entries(c.target.HasFallback))
}

// cover tries the wanted hook and then tc. An interface that refuses is noted, not an error.
func (c *Change) cover(iface *host.Interface) error {
	hook, reason := c.plan.hookFor(iface, c.target)
	refusal, err := c.place(iface, hook)
	if err == nil && refusal != "" && hook == policy.XDP {
		reason = refusal
		refusal, err = c.place(iface, policy.TC)
	}
	switch {
	case err != nil:
		return err
	case refusal != "":
		c.Unguarded = append(c.Unguarded, fmt.Sprintf("%q has no fast path: %s", iface.Name, refusal))
		return nil
	case reason != "":
		c.Warnings = append(c.Warnings, fmt.Sprintf("%q gets tc in place of xdp: %s", iface.Name, reason))
	}
	if c.plan.audits(iface, c.target.HasFallback) {
		c.Audits = append(c.Audits, iface.Index)
	}
	return nil
}

// place makes a hook run the target's program. What that displaces keeps running until Commit.
func (c *Change) place(iface *host.Interface, hook policy.FastPath) (refusal string, err error) {
	found := c.plan.found.interfaces[iface.Index]
	old := found.on(hook)
	if old != nil && !old.overtaken && old.program == c.target.Programs[hook] {
		c.kept = append(c.kept, old)
		return "", nil
	}
	if err := c.beforeStep("switch " + iface.Name); err != nil {
		return "", err
	}
	c.holdAttachedPrograms()
	program, err := c.targetProgram(hook)
	if err != nil {
		return "", err
	}
	if old != nil && !old.overtaken {
		if err := old.Update(program); err != nil {
			return "", err
		}
		c.kept, c.switched = append(c.kept, old), append(c.switched, old)
		return "", nil
	}

	added, err := c.path.attach(hook, iface.Index, program)
	notePath := c.target.refusalPath(hook, iface.Index)
	switch {
	case err == nil:
		c.added = append(c.added, added)
		return "", os.RemoveAll(notePath)
	case isGone(err), hook == policy.TC && len(found.ours) > 0:
		return "", err // A refusal must not cost an interface the guard that it has.
	case hook == policy.XDP && slices.ContainsFunc(found.ours, func(a *attachment) bool { return a.hook == hook }):
		return "a stray portguard program held the hook", nil // Commit frees it for the next time.
	}
	refusal = fmt.Sprintf("it refuses %s (%v)", hook, err)
	return refusal, writeNote(notePath, []byte(refusal))
}

func (c *Change) targetProgram(hook policy.FastPath) (*ebpf.Program, error) {
	id := c.target.Programs[hook]
	if c.programs[id] == nil {
		program, err := ebpf.LoadPinnedProgram(filepath.Join(c.target.dir, programNames[hook]), nil)
		if err != nil {
			return nil, fmt.Errorf("open the program: %w", err)
		}
		c.programs[id] = program
	}
	return c.programs[id], nil
}

// holdAttachedPrograms opens every pinned program once, whatever the layout that pinned it.
func (c *Change) holdAttachedPrograms() {
	if len(c.programs) > 0 {
		return
	}
	// Undo reports a program that it needs and could not get.
	_ = filepath.WalkDir(c.path.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == c.path.pin(linksDir) || path == c.path.pin(lastingDir) {
			return fs.SkipDir
		}
		if entry.IsDir() {
			return nil
		}
		if program, err := ebpf.LoadPinnedProgram(path, nil); err == nil {
			id, _ := programID(program)
			c.programs[id].Close()
			c.programs[id] = program
		}
		return nil
	})
}
