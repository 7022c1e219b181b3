package nft

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// layout is the table as it should be.
//
// It has no verdict map. Deleting one empties it at once, while packets are still on
// their way through the old rules, and those would be let in.
type layout struct {
	chains   []*chain
	sets     []*set
	counters []string
	// judged holds the ports on which a rule can drop or audit.
	judged policy.PortSet
	bans   []banSet
	// kept names the sets that may stay though no rule uses them.
	kept map[string]bool
	// named holds the names of the chains and sets so far.
	named map[string]bool
	// constant spares the kernel copies: the nodes, for one, are a zone and also where pods' flows are judged.
	constant map[contents]*set
	// zones spares the next layout the cutting and hashing of those that have not changed.
	zones, earlierZones map[zoneKey][]shard
}

type contents struct {
	key    keyType
	digest string
}

type chain struct {
	name string
	// base is the hook, type and policy of a base chain.
	base  attrs
	rules []rule
}

type rule struct {
	code    code
	comment string
}

func (c *chain) add(comment string, parts ...code) {
	c.rules = append(c.rules, rule{join(parts...), comment})
}

func (l *layout) chain(name string) *chain {
	c := &chain{name: name}
	l.chains, l.named[name] = append(l.chains, c), true
	return c
}

// shared returns the name of a chain that several rules lead to, and builds it the first time.
func (l *layout) shared(name string, build func(*chain)) string {
	if !l.named[name] {
		build(l.chain(name))
	}
	return name
}

func (l *layout) baseChain(name string, hookNumber uint32, priority int32) *chain {
	return l.typedChain("filter", name, hookNumber, priority)
}

func (l *layout) typedChain(kind, name string, hookNumber uint32, priority int32) *chain {
	c := l.chain(name)
	hook := attrs{}.Uint32(unix.NFTA_HOOK_HOOKNUM, hookNumber).Uint32(unix.NFTA_HOOK_PRIORITY, uint32(priority))
	c.base = attrs{}.Nest(unix.NFTA_CHAIN_HOOK, hook).Text(unix.NFTA_CHAIN_TYPE, kind).
		Uint32(unix.NFTA_CHAIN_POLICY, uint32(expr.VerdictAccept))
	return c
}

// use adds the set unless it is there, or one with the same elements is. It returns the name to go by.
func (l *layout) use(s *set) string {
	if s.digest != "" {
		same := contents{s.key, s.digest}
		if l.constant[same] == nil {
			l.constant[same] = s
		}
		s = l.constant[same]
	}
	if !l.named[s.name] {
		l.sets, l.named[s.name] = append(l.sets, s), true
	}
	return s.name
}

// newLayout takes what it can from earlier, which may be nil.
func newLayout(in inputs, earlier *layout) *layout {
	l := &layout{
		judged: in.judged, bans: in.bans,
		kept: map[string]bool{}, named: map[string]bool{}, constant: map[contents]*set{}, zones: map[zoneKey][]shard{},
	}
	if earlier != nil {
		l.earlierZones = earlier.zones
	}
	l.chain(digestPrefix + in.ruleset.Digest())
	l.addRules(in)
	l.addBarring(in)
	l.addRecording(in)
	l.addArrivals(in)
	l.addDepartures(in)
	l.addPodGuard(&in.ruleset.PodGuard)
	l.chain(l.fingerprint())
	l.earlierZones = nil
	return l
}
