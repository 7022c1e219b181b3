package nft

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/loader/nfnl"
	"portguard/internal/policy"
)

// banSet stands for the hash set of the banned networks of one size, which is made with the first of them.
// A set of intervals would need only one lookup, but each change to it costs more as it grows.
type banSet struct {
	family family
	bits   int
}

func banSetOf(network netip.Prefix) banSet { return banSet{familyOf(network.Addr()), network.Bits()} }

func (b banSet) name() string { return fmt.Sprintf("banned%s_%d", b.family.suffix, b.bits) }

func parseBanSet(name string) (banSet, bool) {
	for _, f := range families {
		if size, is := strings.CutPrefix(name, "banned"+f.suffix+"_"); is {
			bits, _ := strconv.ParseUint(size, 10, 8)
			found := banSet{f, int(bits)}
			return found, found.name() == name && bits <= 8*uint64(f.key.size)
		}
	}
	return banSet{}, false
}

func (b banSet) set() *set {
	return &set{name: b.name(), key: b.family.key, flags: unix.NFT_SET_TIMEOUT, extra: collectedEvery(time.Minute)}
}

func (b banSet) rule(d direction) rule {
	return rule{code: join(b.family.network(d.peer, b.bits), isIn(b.name()), goTo(d.barredChain(policy.BannedRule)))}
}

// waysToBans holds, by base chain, the rule that leads it once there are bans.
var waysToBans = map[string]rule{
	arrivalChain: {code: jump(barringChain)}, trackedArrivalChain: {code: jump(barringChain)}, departureChain: {code: jump(toBarringChain)},
}

// isForBans reports whether a message of that kind is about what ChangeBans makes.
func isForBans(kind int, item attrs) bool {
	switch kind {
	case unix.NFT_MSG_GETSET, unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM:
		_, is := parseBanSet(item.Name(unix.NFTA_SET_NAME))
		return is
	case unix.NFT_MSG_GETRULE:
		return isBanRule(item.Name(unix.NFTA_RULE_CHAIN), item.Get(unix.NFTA_RULE_EXPRESSIONS))
	}
	return false
}

func isBanRule(chain string, expressions attrs) bool {
	way, isBase := waysToBans[chain]
	return isBase && sameRule(way, expressions) || chain == arriving.bansChain() || chain == leaving.bansChain()
}

// ChangeBans lifts and sets bans. A large change takes several transactions.
func (t *Table) ChangeBans(change layer.BanChange) error {
	// One that has ended is lifted.
	ends := map[banSet]map[netip.Addr]time.Time{}
	note := func(network netip.Prefix, end time.Time) {
		if ends[banSetOf(network)] == nil {
			ends[banSetOf(network)] = map[netip.Addr]time.Time{}
		}
		ends[banSetOf(network)][network.Masked().Addr()] = end
	}
	for _, network := range change.Lift {
		note(network, time.Unix(0, 0))
	}
	for _, ban := range change.Set {
		note(ban.Prefix, ban.Until)
	}
	return explain(t.session(func(c *conn) error {
		if present, err := c.has(unix.NFT_MSG_GETTABLE, inTable()); !present {
			return err
		}
		if err := c.prepareBanSets(ends); err != nil {
			return err
		}
		var unseeded error
		if len(change.Flows) > 0 {
			unseeded = withConn(func(own *conn) error { return seed(own, change.Flows) })
		}
		for bans, all := range ends {
			const perTransaction = 512 // They fit one attribute.
			for some := range slices.Chunk(slices.Collect(maps.Keys(all)), perTransaction) {
				if err := c.changeBans(bans, some, all); err != nil {
					return err
				}
			}
		}
		return unseeded
	}))
}

func lasts(end time.Time) bool { return end.IsZero() || time.Until(end) > 0 }

// prepareBanSets makes the sets that are missing, with the rules that lead to them. It deletes from ends those that would stay empty.
func (c *conn) prepareBanSets(ends map[banSet]map[netip.Addr]time.Time) error {
	var b nfnl.Batch
	for bans, all := range ends {
		switch exists, err := c.has(unix.NFT_MSG_GETSET, inTable().Text(unix.NFTA_SET_NAME, bans.name())); {
		case err != nil:
			return err
		case exists:
		case !slices.ContainsFunc(slices.Collect(maps.Values(all)), lasts):
			delete(ends, bans)
		default:
			bans.set().create(&b)
			for _, d := range []direction{arriving, leaving} {
				b.Add("add a rule for "+bans.name(), unix.NFT_MSG_NEWRULE, netlink.Create|netlink.Append, bans.rule(d).in(d.bansChain()))
			}
		}
	}
	if b.Size() == 0 {
		return nil
	}
	for base, way := range waysToBans {
		rules, err := c.list(unix.NFT_MSG_GETRULE, inTable().Text(unix.NFTA_RULE_CHAIN, base))
		if err != nil {
			return err
		}
		if len(rules) > 0 && !sameRule(way, rules[0].Get(unix.NFTA_RULE_EXPRESSIONS)) {
			b.Add("lead chain "+base+" to the bans", unix.NFT_MSG_NEWRULE, netlink.Create, way.in(base))
		}
	}
	return c.Commit(&b)
}

// changeBans adds each element, deletes it, and adds it again if it lasts. Linux 6.1 can neither
// give an element a new timeout nor delete one that may be absent.
func (c *conn) changeBans(bans banSet, networks []netip.Addr, ends map[netip.Addr]time.Time) error {
	// The kernel rounds a timeout down to ticks, and takes none for ever.
	const longestTick = 10 * time.Millisecond
	var all, lasting attrs
	for _, network := range networks {
		element := attrs{}.Nest(unix.NFTA_SET_ELEM_KEY, attrs{}.Bytes(unix.NFTA_DATA_VALUE, network.AsSlice()))
		all = all.Nest(unix.NFTA_LIST_ELEM, element)
		end := ends[network]
		if !end.IsZero() {
			element = element.Uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(max(time.Until(end), longestTick).Milliseconds()))
		}
		if lasts(end) {
			lasting = lasting.Nest(unix.NFTA_LIST_ELEM, element)
		}
	}
	var b nfnl.Batch
	add := func(kind int, flags netlink.HeaderFlags, elements attrs) {
		b.Add("change set "+bans.name(), kind, flags, elementsOf(bans.name()).Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, elements))
	}
	add(unix.NFT_MSG_NEWSETELEM, netlink.Create, all)
	add(unix.NFT_MSG_DELSETELEM, 0, all)
	if len(lasting) > 0 {
		add(unix.NFT_MSG_NEWSETELEM, netlink.Create, lasting)
	}
	for attempt := 1; ; attempt++ {
		// An element may run out between two of the steps, and a hash table may be busy growing.
		if err := c.Commit(&b); attempt == attempts || !isAny(err, unix.ENOENT, unix.EBUSY) {
			return err
		}
		if err := c.redial(); err != nil {
			return err
		}
	}
}

// Bans returns the bans in order.
func (t *Table) Bans() (bans []policy.Ban, err error) {
	err = withConn(func(c *conn) error {
		sets, err := c.list(unix.NFT_MSG_GETSET, inTable())
		if err != nil {
			return err
		}
		for _, s := range sets {
			size, is := parseBanSet(s.Name(unix.NFTA_SET_NAME))
			if !is {
				continue
			}
			elements, err := c.elements(size.name())
			if err != nil {
				return err
			}
			now := time.Now()
			for _, element := range elements {
				address, _ := netip.AddrFromSlice(keyOf(element))
				ban := policy.Ban{Prefix: netip.PrefixFrom(address, size.bits)}
				if element.Number(unix.NFTA_SET_ELEM_TIMEOUT) > 0 {
					ban.Until = now.Add(time.Duration(element.Number(unix.NFTA_SET_ELEM_EXPIRATION)) * time.Millisecond)
				}
				bans = append(bans, ban)
			}
		}
		return nil
	})
	// A set that grows while it is listed can repeat an element.
	slices.SortFunc(bans, func(a, b policy.Ban) int { return a.Prefix.Compare(b.Prefix) })
	return slices.CompactFunc(bans, func(a, b policy.Ban) bool { return a.Prefix == b.Prefix }), err
}
