package nft

import (
	"fmt"
	"maps"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/nfnl"
)

// diff is what it takes to turn the table that was found into the one that is wanted.
type diff struct {
	found *listing
	drift []string

	newSets, damagedSets []*set
	// newChains are declared; rewritten ones get their rules anew.
	newChains, rewritten   []*chain
	newCounters            []string
	staleSets, staleChains []string
	staleObjects           []object
	// remakes is set if a chain or set is deleted and made again under its name.
	remakes bool
}

func (d *diff) note(format string, args ...any) {
	d.drift = append(d.drift, fmt.Sprintf(format, args...))
}

// compareTables asks intact about each constant set that is there under its name.
func compareTables(wanted *layout, found *listing, intact func(*set) (bool, error)) (*diff, error) {
	d := &diff{found: found}
	if found.flags()&unix.NFT_TABLE_F_DORMANT != 0 {
		d.note("table inet %s is dormant", tableName)
	}
	remade := d.compareChains(wanted)
	if err := d.compareSets(wanted, intact); err != nil {
		return nil, err
	}
	d.compareCounters(wanted)
	// Nothing can be deleted while a rule refers to it.
	if d.remakes = remade || len(d.damagedSets) > 0; d.remakes {
		d.rewritten = wanted.chains
	}
	const mostLines = 8
	if found.table == nil {
		d.drift = []string{fmt.Sprintf("table inet %s is missing", tableName)}
	} else if more := len(d.drift) - mostLines; more > 1 {
		d.drift = append(d.drift[:mostLines], fmt.Sprintf("%d more differences", more))
	}
	return d, nil
}

// compareChains reports whether a chain has to be deleted and made again.
func (d *diff) compareChains(wanted *layout) (remade bool) {
	others := maps.Clone(d.found.chains)
	for _, c := range wanted.chains {
		found, exists := others[c.name]
		delete(others, c.name)
		switch {
		case !exists:
			d.note("chain %s is missing", c.name)
			d.newChains = append(d.newChains, c)
		case !found.Has(c.base) || c.base == nil && found.Get(unix.NFTA_CHAIN_HOOK) != nil:
			d.note("chain %s has another hook, priority or policy", c.name)
			d.staleChains, d.newChains, remade = append(d.staleChains, c.name), append(d.newChains, c), true
		case !slices.EqualFunc(c.rules, d.found.rules[c.name], sameRule):
			d.note("chain %s has other rules", c.name)
		default:
			continue
		}
		d.rewritten = append(d.rewritten, c)
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		d.note("chain %q does not belong", name)
		d.staleChains = append(d.staleChains, name)
	}
	return remade
}

func sameRule(wanted rule, found attrs) bool {
	split := func(c code) (expressions []attrs) {
		for _, e := range c.All() {
			expressions = append(expressions, e)
		}
		return expressions
	}
	return slices.EqualFunc(split(found), split(wanted.code), attrs.Has)
}

func (d *diff) compareSets(wanted *layout, intact func(*set) (bool, error)) error {
	others := maps.Clone(d.found.sets)
	for _, s := range wanted.sets {
		found, exists := others[s.name]
		delete(others, s.name)
		if !exists {
			d.note("set %s is missing", s.name)
			d.newSets = append(d.newSets, s)
			continue
		}
		same := s.declaredAs(found)
		if same && s.elements != nil {
			var err error
			if same, err = intact(s); err != nil {
				return err
			}
		}
		if !same {
			d.note("set %s has other flags or elements", s.name)
			d.staleSets, d.damagedSets = append(d.staleSets, s.name), append(d.damagedSets, s)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		if !wanted.kept[name] {
			d.note("set %q does not belong", name)
			d.staleSets = append(d.staleSets, name)
		}
	}
	return nil
}

func (d *diff) compareCounters(wanted *layout) {
	others := maps.Clone(d.found.objects)
	for _, name := range wanted.counters {
		if _, exists := others[counterNamed(name)]; !exists {
			d.note("counter %s is missing", name)
			d.newCounters = append(d.newCounters, name)
		}
		delete(others, counterNamed(name))
	}
	d.staleObjects = slices.Collect(maps.Keys(others))
	if len(others) > 0 {
		d.note("%d counters or other objects do not belong", len(others))
	}
}

// stage makes the table and the new sets, which no rule uses yet. They cannot wait for the switch:
// some kernels publish a set's intervals a moment after the rules of the same transaction.
// Small transactions also bound the memory of a load, and let other tools commit in between.
func (d *diff) stage(c *conn) error {
	for b := range d.stagingBatches {
		if err := c.Commit(b); err != nil {
			return err
		}
	}
	return nil
}

// stagingBatches yields batches that fit the send buffer that a user namespace allows by default, as the largest shard does.
func (d *diff) stagingBatches(yield func(*nfnl.Batch) bool) {
	const batchSize = 256 << 10
	b := &nfnl.Batch{}
	if d.found.table == nil || d.found.flags() != 0 {
		b.Add("add the table", unix.NFT_MSG_NEWTABLE, netlink.Create, inTable().Uint32(unix.NFTA_TABLE_FLAGS, 0))
	}
	for _, s := range d.newSets {
		next := &nfnl.Batch{}
		if s.create(next); b.Size()+next.Size() <= batchSize {
			b.Append(next)
			continue
		}
		if !yield(b) {
			return
		}
		b = next
	}
	yield(b)
}

// unstage takes back what stage left, after the change has failed.
func (d *diff) unstage(c *conn) error {
	now, err := c.listTable()
	if err != nil || now.table == nil {
		return err
	}
	var b nfnl.Batch
	for _, s := range d.newSets {
		if now.sets[s.name] != nil {
			deleteSet(&b, s.name)
		}
	}
	if d.found.table == nil && len(now.chains) == 0 {
		deleteTable(&b)
	}
	return c.Commit(&b)
}

// switchOver returns the one transaction that changes what happens to packets.
// A new counter starts from its entry in counts.
func (d *diff) switchOver(counts map[object]attrs) *nfnl.Batch {
	var b nfnl.Batch
	for _, c := range d.rewritten {
		d.flush(&b, c.name)
	}
	if !d.keepsStale() {
		d.deleteStale(&b)
	}

	for _, name := range d.newCounters {
		counter := counterNamed(name)
		b.Add("add counter "+name, unix.NFT_MSG_NEWOBJ, netlink.Create, counter.attrs().Nest(unix.NFTA_OBJ_DATA, counts[counter]))
	}
	for _, s := range d.damagedSets {
		s.create(&b)
	}
	for _, c := range d.newChains {
		b.Add("add chain "+c.name, unix.NFT_MSG_NEWCHAIN, netlink.Create, append(inTable().Text(unix.NFTA_CHAIN_NAME, c.name), c.base...))
	}
	for _, c := range d.rewritten {
		for i, r := range c.rules {
			b.Add(fmt.Sprintf("add rule %d of chain %s", i+1, c.name), unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append, r.in(c.name))
		}
	}
	return &b
}

func (r rule) in(chain string) attrs {
	body := inTable().Text(unix.NFTA_RULE_CHAIN, chain).Nest(unix.NFTA_RULE_EXPRESSIONS, r.code)
	if r.comment != "" {
		body = body.Bytes(unix.NFTA_RULE_USERDATA, comment(r.comment))
	}
	return body
}

// keepsStale is true if a base chain goes while rules change. A packet may have passed one hook under the old rules
// and still be on its way to that one, so what is stale stays for a second change.
func (d *diff) keepsStale() bool {
	isBase := func(name string) bool { return d.found.chains[name].Get(unix.NFTA_CHAIN_HOOK) != nil }
	return !d.remakes && len(d.rewritten) > 0 && slices.ContainsFunc(d.staleChains, isBase)
}

func (d *diff) flush(b *nfnl.Batch, chain string) {
	if len(d.found.rules[chain]) > 0 {
		b.Add("flush chain "+chain, unix.NFT_MSG_DELRULE, 0, inTable().Text(unix.NFTA_RULE_CHAIN, chain))
	}
}

func (d *diff) deleteStale(b *nfnl.Batch) {
	for _, name := range d.staleChains {
		d.flush(b, name)
	}
	for _, name := range d.staleSets {
		deleteSet(b, name)
	}
	for _, name := range d.staleChains {
		b.Add("delete chain "+name, unix.NFT_MSG_DELCHAIN, 0, inTable().Text(unix.NFTA_CHAIN_NAME, name))
	}
	for _, o := range d.staleObjects {
		b.Add("delete object "+o.name, unix.NFT_MSG_DELOBJ, 0, o.attrs())
	}
}

func (o object) attrs() attrs {
	return inTable().Text(unix.NFTA_OBJ_NAME, o.name).Uint32(unix.NFTA_OBJ_TYPE, o.kind)
}

func deleteSet(b *nfnl.Batch, name string) {
	b.Add("delete set "+name, unix.NFT_MSG_DELSET, 0, inTable().Text(unix.NFTA_SET_NAME, name))
}

func deleteTable(b *nfnl.Batch) { b.Add("delete the table", unix.NFT_MSG_DELTABLE, 0, inTable()) }
