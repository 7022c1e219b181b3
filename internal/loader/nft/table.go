// Package nft is the fallback layer: the table inet portguard, kept in step with a Ruleset.
//
// A layout is the table as it should be, a survey is the table as it is, and a change is
// the difference. Inspect reports the change and Apply makes it.
package nft

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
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
	// found is the last survey, good until the generation changes.
	found *survey
	// settled is the difference between wanted and found if that is known to be none.
	settled *change
	// intact names the constant sets whose elements are known to be right. The kernel refuses to edit
	// one that a rule uses, so this holds until somebody adds or deletes a rule or set of ours.
	intact map[string]bool

	counters counters
	watchers watchers
}

var _ layer.Layer = (*Table)(nil)

// New returns the fallback. It touches nothing.
func New() *Table { return &Table{intact: map[string]bool{}} }

// session runs do with the lock held and a socket open.
func (t *Table) session(do func(*conn) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return withConn(do)
}

func withConn(do func(*conn) error) error {
	c, err := dial()
	if err != nil {
		return err
	}
	// After a transaction, closing waits until the kernel has freed what was deleted.
	defer func() { go c.close() }()
	return do(c)
}

// Inspect reads the table back and compares it with want. A set's elements are read the first time
// that this Table meets it, and again only after somebody else has changed the table.
func (t *Table) Inspect(want layer.Want) (reading layer.Reading, err error) {
	err = t.session(func(c *conn) error {
		if want.Ruleset != nil && want.Ruleset.Mode != policy.Disabled {
			ch, err := t.compare(c, want)
			if err != nil {
				return err
			}
			reading.Drift = ch.drift
		} else if err := t.resurvey(c); err != nil {
			return err
		} else if want.Ruleset != nil && t.found.table != nil {
			reading.Drift = []string{fmt.Sprintf("table inet %s is there though the policy is disabled", tableName)}
		}
		reading.Present, reading.Digest = t.found.table != nil, t.found.digest()
		return nil
	})
	return reading, err
}

// resurvey brings t.found up to date.
func (t *Table) resurvey(c *conn) error {
	now, err := c.generation()
	if err != nil || t.found != nil && t.found.generation == now {
		return err
	}
	found, err := c.survey()
	if err != nil {
		return err
	}
	if t.found == nil || t.found.handles != found.handles {
		clear(t.intact)
	}
	t.found, t.settled = found, nil
	t.counters.remember(found.generation, found.objects)
	return nil
}

func (t *Table) compare(c *conn, want layer.Want) (*change, error) {
	in := inputsOf(want)
	if identity := in.identity(); identity != t.identity {
		t.wanted, t.identity, t.settled = newLayout(in, t.wanted), identity, nil
	}
	for attempt := 1; ; attempt++ {
		if err := t.resurvey(c); err != nil || t.settled != nil {
			return t.settled, err
		}
		ch, err := compareTables(t.wanted, t.found, func(s *set) (bool, error) { return t.verify(c, s) })
		if err != nil {
			return nil, err
		}
		if len(ch.drift) == 0 {
			t.settled = ch
			return ch, nil
		}
		// A listing that a transaction interrupts can skip items, which would look like damage.
		if now, err := c.generation(); err != nil || now == t.found.generation || attempt == attempts {
			return ch, err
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

// Apply makes the table match want, and reports whether that took a change. Packets see the change
// as one transaction. If it fails, the table is as it was.
func (t *Table) Apply(want layer.Want) (changed bool, err error) {
	if want.Ruleset == nil {
		return false, errors.New("nftables: no ruleset to apply")
	}
	if want.Ruleset.Mode == policy.Disabled {
		return t.remove()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for range attempts {
		err = withConn(func(c *conn) error {
			ch, err := t.compare(c, want)
			if err != nil || len(ch.drift) == 0 {
				return err
			}
			if err := t.make(c, ch); err != nil {
				return err
			}
			changed = true
			if ch, err = t.compare(c, want); err == nil && len(ch.drift) > 0 {
				err = fmt.Errorf("%w: %s", errReadBack, strings.Join(ch.drift, "; "))
			}
			return err
		})
		// These are what another tool's flush or edit in the middle of the change looks like.
		if !isAny(err, errReadBack, unix.ENOENT, unix.EEXIST, unix.EBUSY) {
			break
		}
	}
	return changed, explain(err)
}

var errReadBack = errors.New("it reads back otherwise than it was written")

// make carries out a change, and works out which sets need no reading back after it.
func (t *Table) make(c *conn, ch *change) error {
	resume := t.watchers.pause()
	err := ch.stage(c)
	if err == nil {
		err = c.commit(ch.switchOver(t.counters.recall()))
	}
	if err != nil {
		_ = withConn(ch.unstage) // Whatever stays is unused, and the next change deletes it.
	}
	resume()
	if err != nil {
		return err
	}
	t.counters.keepOnly(t.wanted.counters)
	after, err := c.survey()
	if err != nil {
		return err
	}
	// No rule protected the new sets while they were staged, so trust them only if nobody else committed.
	alone := after.generation.id == ch.found.generation.id+c.commits
	for _, s := range slices.Concat(ch.newSets, ch.damagedSets) {
		t.intact[s.name] = alone
	}
	maps.DeleteFunc(t.intact, func(name string, _ bool) bool { return !t.wanted.named[name] })
	t.found = after
	return nil
}

// explain adds the cause and the way out to an error from a change.
func explain(err error) error {
	refused, _ := errors.AsType[*refusal](err)
	switch {
	case err == nil || errors.Is(err, layer.ErrUnavailable):
		return err
	case refused == nil:
	case isAny(err, unix.EPERM):
		return fmt.Errorf("table inet %s belongs to another program (%w); stop the one that `nft list ruleset` names", tableName, err)
	case isAny(err, unix.ENOENT, unix.EOPNOTSUPP, unix.EAFNOSUPPORT, unix.EPROTO) &&
		slices.Contains([]int{unix.NFT_MSG_NEWTABLE, unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_NEWSET, unix.NFT_MSG_NEWOBJ, unix.NFT_MSG_NEWRULE}, refused.kind):
		return fmt.Errorf("nftables is %w: the kernel lacks a part of it (%w); "+
			"run `modprobe -a nft_ct nft_fib_inet nft_limit nft_log nfnetlink_log nft_objref`, or set `fallback: none`", layer.ErrUnavailable, err)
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
		var b batch
		deleteTable(&b)
		err := c.commit(&b)
		if found = err == nil; !found && !errors.Is(err, unix.ENOENT) {
			return explain(err)
		}
		t.wanted, t.identity, t.found, t.settled = nil, "", nil, nil
		t.counters.keepOnly(nil)
		return nil
	})
	return found, err
}
