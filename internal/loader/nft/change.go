package nft

import (
	"fmt"
	"maps"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// change is what it takes to turn the table that was found into the one that is wanted.
type change struct {
	found *survey
	drift []string

	newSets, damagedSets []*set
	// newChains are declared; rewritten ones get their rules anew.
	newChains, rewritten   []*chain
	newCounters            []string
	staleSets, staleChains []string
	staleObjects           []object
}

func (ch *change) note(format string, args ...any) {
	ch.drift = append(ch.drift, fmt.Sprintf(format, args...))
}

// compareTables asks intact about each constant set that is there under its name.
func compareTables(wanted *layout, found *survey, intact func(*set) (bool, error)) (*change, error) {
	ch := &change{found: found}
	if found.flags()&unix.NFT_TABLE_F_DORMANT != 0 {
		ch.note("table inet %s is dormant", tableName)
	}
	remade := ch.compareChains(wanted)
	if err := ch.compareSets(wanted, intact); err != nil {
		return nil, err
	}
	ch.compareCounters(wanted)
	// Nothing can be deleted while a rule refers to it.
	if remade || len(ch.damagedSets) > 0 {
		ch.rewritten = wanted.chains
	}
	const mostLines = 8
	if found.table == nil {
		ch.drift = []string{fmt.Sprintf("table inet %s is missing", tableName)}
	} else if more := len(ch.drift) - mostLines; more > 1 {
		ch.drift = append(ch.drift[:mostLines], fmt.Sprintf("%d more differences", more))
	}
	return ch, nil
}

// compareChains reports whether a chain has to be deleted and made again.
func (ch *change) compareChains(wanted *layout) (remade bool) {
	others := maps.Clone(ch.found.chains)
	for _, c := range wanted.chains {
		found, exists := others[c.name]
		delete(others, c.name)
		switch {
		case !exists:
			ch.note("chain %s is missing", c.name)
			ch.newChains = append(ch.newChains, c)
		case !found.has(c.base) || c.base == nil && found.get(unix.NFTA_CHAIN_HOOK) != nil:
			ch.note("chain %s has another hook, priority or policy", c.name)
			ch.staleChains, ch.newChains, remade = append(ch.staleChains, c.name), append(ch.newChains, c), true
		case !slices.EqualFunc(c.rules, ch.found.rules[c.name], sameRule):
			ch.note("chain %s has other rules", c.name)
		default:
			continue
		}
		ch.rewritten = append(ch.rewritten, c)
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		ch.note("chain %q does not belong", name)
		ch.staleChains = append(ch.staleChains, name)
	}
	return remade
}

func sameRule(wanted rule, found attrs) bool {
	split := func(c code) (expressions []attrs) {
		for _, e := range c.all() {
			expressions = append(expressions, e)
		}
		return expressions
	}
	return slices.EqualFunc(split(found), split(wanted.code), attrs.has)
}

func (ch *change) compareSets(wanted *layout, intact func(*set) (bool, error)) error {
	others := maps.Clone(ch.found.sets)
	for _, s := range wanted.sets {
		found, exists := others[s.name]
		delete(others, s.name)
		if !exists {
			ch.note("set %s is missing", s.name)
			ch.newSets = append(ch.newSets, s)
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
			ch.note("set %s has other flags or elements", s.name)
			ch.staleSets, ch.damagedSets = append(ch.staleSets, s.name), append(ch.damagedSets, s)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		if !wanted.spare[name] {
			ch.note("set %q does not belong", name)
			ch.staleSets = append(ch.staleSets, name)
		}
	}
	return nil
}

func (ch *change) compareCounters(wanted *layout) {
	others := maps.Clone(ch.found.objects)
	for _, name := range wanted.counters {
		if _, exists := others[counterNamed(name)]; !exists {
			ch.note("counter %s is missing", name)
			ch.newCounters = append(ch.newCounters, name)
		}
		delete(others, counterNamed(name))
	}
	ch.staleObjects = slices.Collect(maps.Keys(others))
	if len(others) > 0 {
		ch.note("%d counters or other objects do not belong", len(others))
	}
}

// stage makes the table and the new sets, which no rule uses yet. They cannot wait for the switch:
// some kernels publish a set's intervals a moment after the rules of the same transaction.
// Small transactions also bound the memory of a load, and let other tools commit in between.
func (ch *change) stage(c *conn) error {
	for b := range ch.stagingBatches {
		if err := c.commit(b); err != nil {
			return err
		}
	}
	return nil
}

// stagingBatches yields batches that fit the send buffer that a user namespace allows by default, as the largest piece does.
func (ch *change) stagingBatches(yield func(*batch) bool) {
	const batchSize = 256 << 10
	b := &batch{}
	if ch.found.table == nil || ch.found.flags() != 0 {
		b.add("add the table", unix.NFT_MSG_NEWTABLE, netlink.Create, inTable().uint32(unix.NFTA_TABLE_FLAGS, 0))
	}
	for _, s := range ch.newSets {
		next := &batch{}
		if s.create(next); b.size+next.size <= batchSize {
			b.append(next)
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
func (ch *change) unstage(c *conn) error {
	now, err := c.survey()
	if err != nil || now.table == nil {
		return err
	}
	var b batch
	for _, s := range ch.newSets {
		if now.sets[s.name] != nil {
			deleteSet(&b, s.name)
		}
	}
	if ch.found.table == nil && len(now.chains) == 0 {
		deleteTable(&b)
	}
	return c.commit(&b)
}

// switchOver returns the one transaction that changes what happens to packets.
// A new counter starts from its entry in counts.
func (ch *change) switchOver(counts map[object]attrs) *batch {
	var b batch
	flush := func(chain string) {
		if len(ch.found.rules[chain]) > 0 {
			b.add("flush chain "+chain, unix.NFT_MSG_DELRULE, 0, inTable().text(unix.NFTA_RULE_CHAIN, chain))
		}
	}
	for _, c := range ch.rewritten {
		flush(c.name)
	}
	for _, name := range ch.staleChains {
		flush(name)
	}
	for _, name := range ch.staleSets {
		deleteSet(&b, name)
	}
	for _, name := range ch.staleChains {
		b.add("delete chain "+name, unix.NFT_MSG_DELCHAIN, 0, inTable().text(unix.NFTA_CHAIN_NAME, name))
	}
	for _, o := range ch.staleObjects {
		b.add("delete object "+o.name, unix.NFT_MSG_DELOBJ, 0, o.attrs())
	}

	for _, name := range ch.newCounters {
		counter := counterNamed(name)
		b.add("add counter "+name, unix.NFT_MSG_NEWOBJ, netlink.Create, counter.attrs().nest(unix.NFTA_OBJ_DATA, counts[counter]))
	}
	for _, s := range ch.damagedSets {
		s.create(&b)
	}
	for _, c := range ch.newChains {
		b.add("add chain "+c.name, unix.NFT_MSG_NEWCHAIN, netlink.Create, append(inTable().text(unix.NFTA_CHAIN_NAME, c.name), c.base...))
	}
	for _, c := range ch.rewritten {
		for i, r := range c.rules {
			body := inTable().text(unix.NFTA_RULE_CHAIN, c.name).nest(unix.NFTA_RULE_EXPRESSIONS, r.code)
			if r.comment != "" {
				body = body.bytes(unix.NFTA_RULE_USERDATA, comment(r.comment))
			}
			b.add(fmt.Sprintf("add rule %d of chain %s", i+1, c.name), unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append, body)
		}
	}
	return &b
}

func (o object) attrs() attrs {
	return inTable().text(unix.NFTA_OBJ_NAME, o.name).uint32(unix.NFTA_OBJ_TYPE, o.kind)
}

func deleteSet(b *batch, name string) {
	b.add("delete set "+name, unix.NFT_MSG_DELSET, 0, inTable().text(unix.NFTA_SET_NAME, name))
}

func deleteTable(b *batch) { b.add("delete the table", unix.NFT_MSG_DELTABLE, 0, inTable()) }
