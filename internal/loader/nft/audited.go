package nft

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Each auditing rule has three sets for each family. An element records no time but when it expires,
// so one set is refreshed by every packet and tells the last, and another is not and tells the first.
// Once those are full, the third takes only sources that keep sending, so that a scan cannot crowd them out.
const (
	firstSeenSet = "first"
	lastSeenSet  = "last"
	frequentSet  = "frequent"
	// mostAudited bounds the sources in one set. Later ones are counted, and not recorded.
	mostAudited = 4096
	// A source is forgotten lastSeenTimeout, or frequentTimeout, after its last packet.
	lastSeenTimeout  = 7 * 24 * time.Hour
	firstSeenTimeout = 21 * 24 * time.Hour
	frequentTimeout  = 2 * 24 * time.Hour

	// A source keeps sending if it sends more than fewPackets within candidateTimeout.
	fewPackets       = 10
	candidateTimeout = 10 * time.Minute
	mostCandidates   = 1 << 17

	setExpressionAttr = 17 // NFTA_SET_EXPR
)

func auditedSets(rule string, f family) (first, last, frequent *set) {
	named := func(kind string, timeout time.Duration) *set {
		return dynamicSet(ruleItem(kind+f.suffix, rule), f.key, mostAudited, timeout)
	}
	counter := attrs{}.Text(unix.NFTA_EXPR_NAME, "counter")
	return named(firstSeenSet, firstSeenTimeout), named(lastSeenSet, lastSeenTimeout).with(counter), named(frequentSet, frequentTimeout).with(counter)
}

// with gives each element an expression of its own, which runs when a rule adds, updates or finds the element.
func (s *set) with(expression attrs) *set {
	s.extra = s.extra.Nest(setExpressionAttr, expression)
	return s
}

// keepAuditedSources lets a rule's sources outlast its time in audit mode.
func (l *layout) keepAuditedSources(rule string) {
	for _, f := range families {
		first, last, frequent := auditedSets(rule, f)
		l.kept[first.name], l.kept[last.name], l.kept[frequent.name] = true, true, true
	}
}

// recordAuditedSource returns the chain that records the packet's source.
func (l *layout) recordAuditedSource(rule string) string {
	name := ruleItem("audit", rule)
	if l.named[name] {
		return name
	}
	c := l.chain(name)
	overFew := encode(&expr.Limit{Type: expr.LimitTypePkts, Rate: 1, Unit: expr.LimitTimeHour, Burst: fewPackets, Over: true})
	for _, f := range families {
		source := tuple{arriving.peer(f)}.load()
		in := func(s *set) keyedSet { return keyedSet{l.use(s), source} }
		first, last, frequent := auditedSets(rule, f)
		candidates := dynamicSet("audit_candidates"+f.suffix, f.key, mostCandidates, candidateTimeout).with(overFew.Get(unix.NFTA_LIST_ELEM))
		c.add("", f.matches(), in(last).update(0), in(first).add(0), goBack())
		// Only a lookup that fails leaves the element's counter alone.
		isNew := join(f.matches(), source, notIn(l.use(frequent)))
		c.add("", isNew, in(candidates).add(0), in(frequent).update(0), goBack())
		c.add("", isNew, goBack())
		c.add("", f.matches(), in(frequent).update(0))
	}
	return c.name
}

// AuditedSources returns the audited sources, by rule and then address.
func (t *Table) AuditedSources() (sources []layer.AuditedSource, err error) {
	err = withConn(func(c *conn) error {
		sets, err := c.list(unix.NFT_MSG_GETSET, inTable())
		if err != nil {
			return err
		}
		for _, s := range sets {
			rest, isLast := strings.CutPrefix(s.Name(unix.NFTA_SET_NAME), lastSeenSet)
			if _, id, ok := parseRuleItem(rest); ok && isLast {
				found, err := c.auditedSources(id, rest)
				if err != nil {
					return err
				}
				sources = append(sources, found...)
			}
		}
		return nil
	})
	slices.SortFunc(sources, func(a, b layer.AuditedSource) int {
		return cmp.Or(cmp.Compare(a.Rule, b.Rule), a.Source.Compare(b.Source))
	})
	return sources, err
}

// auditedSources reads the sets whose names end in suffix.
func (c *conn) auditedSources(rule policy.RuleID, suffix string) ([]layer.AuditedSource, error) {
	found := map[netip.Addr]layer.AuditedSource{}
	for _, part := range []struct {
		kind    string
		timeout time.Duration
	}{{lastSeenSet, lastSeenTimeout}, {frequentSet, frequentTimeout}, {firstSeenSet, firstSeenTimeout}} {
		elements, err := c.elements(part.kind + suffix)
		if err != nil {
			return nil, err
		}
		now := time.Now()
		for _, element := range elements {
			address, _ := netip.AddrFromSlice(keyOf(element))
			touched := now.Add(time.Duration(element.Number(unix.NFTA_SET_ELEM_EXPIRATION))*time.Millisecond - part.timeout)
			packets := element.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA).Number(unix.NFTA_COUNTER_PACKETS)
			// A set that grows while it is listed can repeat an element, so counts are not summed.
			if s, known := found[address]; known {
				if s.Packets = max(s.Packets, packets); touched.Before(s.First) {
					s.First = touched
				}
				found[address] = s
			} else if part.kind != firstSeenSet && address.IsValid() {
				found[address] = layer.AuditedSource{Rule: rule, Source: address, Packets: packets, First: touched, Last: touched}
			}
		}
	}
	return slices.Collect(maps.Values(found)), nil
}
