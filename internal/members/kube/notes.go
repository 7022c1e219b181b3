package kube

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"portguard/internal/members"
	"portguard/internal/policy"
)

// Note is something that the operator should know, with the way out.
type Note = members.Gap

// The names of notes.
const (
	NoteAPI           = "kubernetes-api"
	NoteWrite         = "kubernetes-write"
	NoteRefused       = "refused-members"
	NotePodsOutside   = "pods-outside-zone"
	NoteNoNode        = "node-not-found"
	NoteSelector      = "bad-selector"
	NotePublication   = "publication"
	NotePodsUnread    = "pods-unread"
	NoteUnlisted      = "unlisted-address"
	NoteLoadBalancers = "load-balancers"
)

func notef(name, format string, args ...any) Note {
	return Note{Name: name, Detail: fmt.Sprintf(format, args...)}
}

// deriveNotes returns the notes in a stable order. The caller holds mu.
func (c *Cluster) deriveNotes() []Note {
	return slices.Concat(c.problems.list(), c.census.notes, ambiguityNotes(c.ambiguous), c.ownNodeNotes())
}

func (c *Cluster) ownNodeNotes() []Note {
	if !c.view.complete(ownNode) {
		return nil
	}
	self := c.view.record(ownNode, c.options.NodeName)
	if self == nil {
		return []Note{notef(NoteNoNode, "the cluster has no Node %q, so its labels are not followed; set --node-name", c.options.NodeName)}
	}
	if unlisted := c.unlistedAddresses(self); len(unlisted) > 0 {
		return []Note{notef(NoteUnlisted, "this node's Node lists no address of the IP version of %s, so other nodes drop what it sends from there; "+
			"give the kubelet's --node-ip both addresses, or list the subnet under `zones.nodes`", firstFew(unlisted))}
	}
	return nil
}

// unlistedAddresses looks at each interface that has an address of the Node, and returns
// its addresses of an IP version that the cluster uses, and in which it has no member.
func (c *Cluster) unlistedAddresses(self *record) (unlisted []string) {
	known, listed := c.facts.Zones[policy.ZoneNodes]
	if !listed || c.needs.OwnNodeOnly {
		return nil
	}
	isListed := func(p netip.Prefix) bool { return holds(self.addresses, p.Addr()) }
	isMember := func(p netip.Prefix) bool {
		return isListed(p) || holds(known, p.Addr()) || c.needs.Machines.Contains(p.Addr())
	}
	for _, link := range c.links {
		if !slices.ContainsFunc(link.Addresses, isListed) {
			continue
		}
		for _, address := range link.Addresses {
			versionHasMember := slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool {
				return p.Addr().Is4() == address.Addr().Is4() && isMember(p)
			})
			if address.Addr().IsGlobalUnicast() && !versionHasMember && c.usesVersionOf(address.Addr()) {
				unlisted = append(unlisted, address.Addr().String())
			}
		}
	}
	return unlisted
}

// usesVersionOf reports whether the API names a node, a pod or a Service range in the address's IP version.
func (c *Cluster) usesVersionOf(ip netip.Addr) bool {
	return slices.ContainsFunc(append(slices.Collect(maps.Values(c.facts.Zones)), c.facts.PodAddresses), func(sorted []netip.Prefix) bool {
		return len(sorted) > 0 && (sorted[0].Addr().Is4() == ip.Is4() || sorted[len(sorted)-1].Addr().Is4() == ip.Is4())
	})
}

// holds reports whether a sorted list has the address as an entry of its own.
func holds(sorted []netip.Prefix, ip netip.Addr) bool {
	_, found := slices.BinarySearchFunc(sorted, netip.PrefixFrom(ip, ip.BitLen()), netip.Prefix.Compare)
	return found
}

func firstFew(items []string) string {
	const few = 3
	if len(items) > few {
		items = append(items[:few:few], fmt.Sprintf("and %d more", len(items)-few))
	}
	return strings.Join(items, "; ")
}

// unreachable is the key of the problem that the API gives no answer.
const unreachable = "unreachable"

// problems holds the notes about requests that fail, each under the key of its request.
type problems struct {
	changed members.Signal

	mu    sync.Mutex
	notes map[string]Note
}

func (p *problems) set(key, name, format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if note := notef(name, format, args...); note != p.notes[key] {
		p.notes[key] = note
		p.changed.Raise()
	}
}

func (p *problems) clear(key string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, present := p.notes[key]; present {
		delete(p.notes, key)
		p.changed.Raise()
	}
}

func (p *problems) has(key string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, present := p.notes[key]
	return present
}

func (p *problems) list() []Note {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Compact(slices.SortedFunc(maps.Values(p.notes), func(a, b Note) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Detail, b.Detail))
	}))
}
