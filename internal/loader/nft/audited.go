package nft

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Each auditing rule has two sets for each family. An element records no time but when it expires,
// so one set is refreshed by every packet and tells the last, and the other is not and tells the first.
const (
	firstSeenSet = "first"
	lastSeenSet  = "last"
	// mostAudited bounds the sources in one set. Later ones are counted, and not recorded.
	mostAudited = 4096
	// A source is forgotten lastSeenTimeout after its last packet.
	lastSeenTimeout  = 7 * 24 * time.Hour
	firstSeenTimeout = 21 * 24 * time.Hour

	setExpressionAttr = 17 // NFTA_SET_EXPR
)

func auditedSets(rule string, f family) (first, last *set) {
	dynamic := func(kind string, timeout time.Duration) *set {
		return &set{
			name: ruleItem(kind+f.suffix, rule), key: f.key, flags: unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL,
			extra: sized(mostAudited).Uint64(unix.NFTA_SET_TIMEOUT, uint64(timeout.Milliseconds())).
				Uint32(unix.NFTA_SET_GC_INTERVAL, uint32(time.Minute.Milliseconds())),
		}
	}
	first, last = dynamic(firstSeenSet, firstSeenTimeout), dynamic(lastSeenSet, lastSeenTimeout)
	last.extra = last.extra.Nest(setExpressionAttr, attrs{}.Text(unix.NFTA_EXPR_NAME, "counter"))
	return first, last
}

// recordSource records the packet's source.
func recordSource(f family, first, last string) code {
	record := func(operation uint32, set string) code {
		return encode(&expr.Dynset{SrcRegKey: register, SetName: set, Operation: operation})
	}
	return join(f.source(), record(unix.NFT_DYNSET_OP_UPDATE, last), f.loadSource(), record(unix.NFT_DYNSET_OP_ADD, first))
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
				found, err := c.auditedSources(id, firstSeenSet+rest, lastSeenSet+rest)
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
	// A set that grows while it is listed can repeat an element.
	return slices.CompactFunc(sources, func(a, b layer.AuditedSource) bool { return a.Rule == b.Rule && a.Source == b.Source }), err
}

func (c *conn) auditedSources(rule policy.RuleID, firstSet, lastSet string) ([]layer.AuditedSource, error) {
	touched := func(element attrs, now time.Time, timeout time.Duration) time.Time {
		return now.Add(time.Duration(element.Number(unix.NFTA_SET_ELEM_EXPIRATION))*time.Millisecond - timeout)
	}
	firsts, err := c.elements(firstSet)
	if err != nil {
		return nil, err
	}
	now, firstSeen := time.Now(), map[string]time.Time{}
	for _, element := range firsts {
		firstSeen[string(keyOf(element))] = touched(element, now, firstSeenTimeout)
	}
	lasts, err := c.elements(lastSet)
	now = time.Now()
	var sources []layer.AuditedSource
	for _, element := range lasts {
		source, ok := netip.AddrFromSlice(keyOf(element))
		if !ok {
			continue
		}
		last := touched(element, now, lastSeenTimeout)
		first, known := firstSeen[string(keyOf(element))]
		if !known || first.After(last) {
			first = last
		}
		packets := element.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA).Number(unix.NFTA_COUNTER_PACKETS)
		sources = append(sources, layer.AuditedSource{Rule: rule, Source: source, Packets: packets, First: first, Last: last})
	}
	return sources, err
}
