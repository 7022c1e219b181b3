package policy

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/addrset"
)

// Bounds on the rules that have a Scope, on which the layers rely.
const (
	MaxScopedRules = 32
	MaxToRanges    = 64
)

// Scope is a rule's `to` and `via`. A packet outside it goes on to the next rule. The zero value holds every packet.
type Scope struct {
	// To holds addresses of the node; empty means all.
	To addrset.Set
	// Via holds interface names as IPSet.Via does.
	Via []string
}

// Scoped reports whether the scope leaves out any packet.
func (s Scope) Scoped() bool { return !s.To.IsEmpty() || len(s.Via) > 0 }

// Holds reports whether the packet lies within the scope.
func (s Scope) Holds(p Packet) bool {
	return (s.To.IsEmpty() || s.To.Contains(p.Destination)) && (len(s.Via) == 0 || p.arrivesVia(s.Via))
}

// Where spells the scope, as in "to 192.0.2.1 via eth0".
func (s Scope) Where() string {
	var words []string
	if !s.To.IsEmpty() {
		words = append(words, "to", strings.Join(AddressTexts(s.To), ","))
	}
	if len(s.Via) > 0 {
		words = append(words, "via", strings.Join(s.Via, ","))
	}
	return strings.Join(words, " ")
}

// AddressTexts spells a set as a policy file does.
func AddressTexts(set addrset.Set) []string {
	texts := []string{}
	for prefix := range set.Prefixes() {
		if prefix.IsSingleIP() {
			texts = append(texts, prefix.Addr().String())
		} else {
			texts = append(texts, prefix.String())
		}
	}
	return texts
}

func (s Scope) covers(other Scope) bool {
	return (s.To.IsEmpty() || !other.To.IsEmpty() && other.To.Without(s.To).IsEmpty()) &&
		(len(s.Via) == 0 || len(other.Via) > 0 && len(patternsWithin(other.Via, s.Via)) == len(other.Via))
}

// MatchesVia reports whether one of the patterns, each exact or with one trailing "*", names the interface.
func MatchesVia(patterns []string, iface string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		prefix, wild := strings.CutSuffix(pattern, "*")
		return iface == pattern || wild && strings.HasPrefix(iface, prefix)
	})
}

// waysIn returns a packet for each way in, by destination and interface, that the rulesets' scopes tell apart.
func waysIn(rulesets ...*Ruleset) []Packet {
	var scopes []Scope
	destinations, interfaces := []netip.Addr{{}}, []string{""}
	for _, rs := range rulesets {
		for _, rule := range rs.rules() {
			if rule.Scoped() {
				scopes, interfaces = append(scopes, rule.Scope), append(interfaces, rule.Via...)
			}
			for first, last := range rule.To.Ranges() {
				destinations = append(destinations, first, last.Next())
			}
		}
	}
	// Each packet is known by the scopes that hold it.
	distinct := func(packets []Packet, holds func(Scope, Packet) bool) []Packet {
		byScopes := map[uint64]Packet{}
		for _, p := range packets {
			var held uint64
			for i, scope := range scopes {
				if holds(scope, p) {
					held |= 1 << i
				}
			}
			byScopes[held] = p
		}
		return slices.Collect(maps.Values(byScopes))
	}
	var to, all []Packet
	for _, destination := range destinations {
		to = append(to, Packet{Destination: destination})
	}
	for _, p := range distinct(to, func(s Scope, p Packet) bool { return s.To.Contains(p.Destination) }) {
		for _, p.Interface = range interfaces {
			all = append(all, p)
		}
	}
	return distinct(all, Scope.Holds)
}
