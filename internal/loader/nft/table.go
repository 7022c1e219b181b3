// Package nft is the fallback layer: the table inet portguard, kept in step with a Ruleset.
//
// A layout is the table as it should be, a listing is the table as it is, and a diff is
// what lies between. Inspect reports the diff and Apply makes it.
package nft

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/loader/layer"
	"portguard/internal/loader/nfnl"
	"portguard/internal/policy"
)

// attempts bounds how often a reading or a change is tried while other tools commit.
const attempts = 4

// Table is the fallback. It holds no socket, and what it remembers only saves work or restores counters.
type Table struct {
	mu sync.Mutex
	// wanted is the layout of the inputs that have this identity.
	wanted   *layout
	identity string
	// applied is the identity that the table was last brought to.
	applied string
	// found is the last listing, good until the generation changes.
	found *listing
	// compared is the difference between wanted and found, if that is known.
	compared *diff
	// intact names the constant sets whose elements are known to be right. The kernel refuses to edit
	// one that a rule uses, so this holds until somebody adds or deletes a rule or set of ours.
	intact map[string]bool

	counters counters
	watchers watchers
}

var (
	_ layer.Layer = (*Table)(nil)
	_ layer.Bans  = (*Table)(nil)
)

// New returns the fallback. It touches nothing.
func New() *Table { return &Table{intact: map[string]bool{}} }

// session runs do with the lock held and a socket open.
func (t *Table) session(do func(*conn) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return withConn(do)
}

// Inspect reads the table back and compares it with want. A set's elements are read the first time
// that this Table meets it, and again only after somebody else has changed the table.
func (t *Table) Inspect(want layer.Want) (reading layer.Reading, err error) {
	err = t.session(func(c *conn) error {
		if want.Ruleset != nil && want.Ruleset.Mode != policy.Disabled {
			d, err := t.compare(c, want)
			if err != nil {
				return err
			}
			reading.Drift = d.drift
		} else if err := t.relist(c); err != nil {
			return err
		} else if want.Ruleset != nil && t.found.table != nil {
			reading.Drift = []string{fmt.Sprintf("table inet %s is there though the policy is disabled", tableName)}
		}
		reading.Present, reading.Digest = t.found.table != nil, t.found.digest()
		reading.HoldsBans = len(t.found.bans) > 0
		return nil
	})
	return reading, err
}

// relist brings t.found up to date.
func (t *Table) relist(c *conn) error {
	now, err := c.Generation()
	if err != nil || t.found != nil && t.found.generation == now {
		return err
	}
	found, err := c.listTable()
	if err != nil {
		return err
	}
	if t.found == nil || t.found.handles != found.handles {
		clear(t.intact)
	}
	t.found, t.compared = found, nil
	t.counters.remember(found.generation, found.objects)
	return nil
}

func (t *Table) compare(c *conn, want layer.Want) (*diff, error) {
	in := inputsOf(want)
	identity := in.identity()
	for attempt := 1; ; attempt++ {
		if err := t.relist(c); err != nil {
			return nil, err
		}
		if in.bans = t.found.bans; identity != t.identity || !slices.Equal(in.bans, t.wanted.bans) {
			t.wanted, t.identity, t.compared = newLayout(in, t.wanted), identity, nil
		}
		if t.compared != nil {
			return t.compared, nil
		}
		d, err := compareTables(t.wanted, t.found, func(s *set) (bool, error) { return t.verify(c, s) })
		if err != nil {
			return nil, err
		}
		if len(d.drift) == 0 {
			t.compared = d
			return d, nil
		}
		// A listing that a transaction interrupts can skip items, which would look like damage.
		now, err := c.Generation()
		if err == nil && now == t.found.generation {
			t.compared = d
		}
		if err != nil || t.compared != nil || attempt == attempts {
			return d, err
		}
	}
}

func (t *Table) verify(c *conn, s *set) (bool, error) {
	if t.intact[s.name] {
		return true, nil
	}
	listed, err := c.elements(s.name)
	t.intact[s.name] = err == nil && s.holdsExactly(listed)
	return t.intact[s.name], err
}

// Result says what Apply did.
type Result struct {
	Changed bool
	// Repairs says what was wrong with a table that had already been given the same to hold.
	Repairs []string
	// Warnings holds what went wrong after the change was committed.
	Warnings []string
}

// Apply makes the table match want. Packets see the change as one transaction.
// An error means that it was not committed, and that the table is as it was.
func (t *Table) Apply(want layer.Want) (result Result, err error) {
	if want.Ruleset == nil {
		return result, errors.New("nftables: no ruleset to apply")
	}
	if want.Ruleset.Mode == policy.Disabled {
		result.Changed, err = t.remove()
		return result, err
	}
	return t.ApplyAfter(func() error { return nil }, want)
}

// ApplyAfter is Apply, for a policy that is not disabled, once other work has succeeded.
// That runs on the caller's thread while the kernel fills the new sets, and must not use the Table.
func (t *Table) ApplyAfter(work func() error, want layer.Want) (result Result, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var unseeded, workErr error
	once := sync.OnceValue(func() error {
		workErr = work()
		return workErr
	})
	for range attempts {
		err = withConn(func(c *conn) error {
			d, err := t.compare(c, want)
			if err != nil {
				return err
			}
			if len(d.drift) == 0 && len(want.Flows) == 0 {
				return once()
			}
			if unseeded, err = t.commit(c, d, want.Flows, once); err != nil {
				return err
			}
			// A change that takes two steps finds its own leftovers at the second.
			if t.applied == t.identity || !result.Changed && d.found.wasGiven(t.wanted) {
				result.Repairs = append(result.Repairs, d.drift...)
			}
			result.Changed = result.Changed || len(d.drift) > 0
			return t.readBack(c, d, want)
		})
		if workErr != nil {
			return result, workErr
		}
		// These are what another tool's flush or edit in the middle of the change looks like.
		if !isAny(err, errReadBack, unix.ENOENT, unix.EEXIST, unix.EBUSY) {
			break
		}
	}
	if err == nil {
		t.applied = t.identity
	}
	if unseeded != nil {
		result.Warnings = append(result.Warnings, unseeded.Error())
	}
	if err != nil && result.Changed {
		result.Warnings = append(result.Warnings, fmt.Sprintf("table inet %s was changed, but then: %v", tableName, err))
		return result, nil
	}
	return result, explain(err)
}

// commit makes a change. Flows that cannot be recorded do not stop it.
func (t *Table) commit(c *conn, d *diff, flows []host.Flow, work func() error) (unseeded, err error) {
	defer t.watchers.pause()()
	record := func() error {
		return withConn(func(own *conn) error {
			defer func() { c.Commits += own.Commits }()
			return seed(own, flows)
		})
	}
	var staging errgroup.Group
	staging.Go(func() error { return d.stage(c) })
	if err = cmp.Or(work(), staging.Wait()); err == nil {
		unseeded = record()
		err = c.Commit(d.switchOver(t.counters.recall()))
	}
	if err != nil {
		_ = withConn(d.unstage) // Whatever stays is unused, and the next change deletes it.
		return nil, err
	}
	if len(d.damagedSets) > 0 {
		unseeded = record()
	}
	t.counters.keepOnly(t.wanted.counters)
	return unseeded, nil
}

var errReadBack = errors.New("it reads back otherwise than it was written")

// readBack checks the table after d was committed, without reading the elements that were just written.
func (t *Table) readBack(c *conn, d *diff, want layer.Want) error {
	after, err := c.listTable()
	if err != nil {
		return err
	}
	// No rule protected the new sets while they were staged, so trust them only if nobody else committed.
	alone := after.generation.ID == d.found.generation.ID+c.Commits
	for _, s := range slices.Concat(d.newSets, d.damagedSets) {
		t.intact[s.name] = alone
	}
	maps.DeleteFunc(t.intact, func(name string, _ bool) bool { return !t.wanted.named[name] })
	t.found, t.compared = after, nil
	if d, err = t.compare(c, want); err == nil && len(d.drift) > 0 {
		err = fmt.Errorf("%w: %s", errReadBack, strings.Join(d.drift, "; "))
	}
	return err
}

// explain adds the cause and the way out to an error from a change.
func explain(err error) error {
	refused, _ := errors.AsType[*nfnl.Refusal](err)
	switch {
	case err == nil || errors.Is(err, layer.ErrUnavailable):
		return err
	case refused == nil:
	case isAny(err, unix.EPERM):
		return fmt.Errorf("table inet %s belongs to another program (%w); stop the one that `nft list ruleset` names", tableName, err)
	case isAny(err, unix.ENOENT, unix.EOPNOTSUPP, unix.EAFNOSUPPORT, unix.EPROTO) &&
		slices.Contains([]int{unix.NFT_MSG_NEWTABLE, unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_NEWSET, unix.NFT_MSG_NEWOBJ, unix.NFT_MSG_NEWRULE}, refused.Kind):
		return fmt.Errorf("nftables is %w: the kernel lacks a part of it (%w); "+
			"run `modprobe -a nft_chain_nat nft_ct nft_fib_inet nft_limit nft_log nfnetlink_log nft_objref nft_reject_inet`, or set `fallback: none`", layer.ErrUnavailable, err)
	}
	return fmt.Errorf("change table inet %s: %w", tableName, err)
}

// Remove deletes the table, and forgets its counts.
func (t *Table) Remove() error {
	_, err := t.remove()
	return err
}

func (t *Table) remove() (found bool, err error) {
	err = t.session(func(c *conn) error {
		var b nfnl.Batch
		deleteTable(&b)
		err := c.Commit(&b)
		if found = err == nil; !found && !errors.Is(err, unix.ENOENT) {
			return explain(err)
		}
		t.wanted, t.identity, t.applied, t.found, t.compared = nil, "", "", nil, nil
		t.counters.keepOnly(nil)
		return nil
	})
	return found, err
}
