package policy

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"time"

	"portguard/internal/addrset"
)

// Feed is a list at a URL, or a DNS name, from which a zone takes members.
type Feed struct {
	URL, Query string
	Name       string
	Refresh    time.Duration
	At         Position
	// OnlyBlocks is set if `block` takes its members and nothing admits them, so that wide entries do no harm.
	OnlyBlocks bool
}

// Key stands for the feed in Facts.Feeds. It is stored, and so must never change.
func (f Feed) Key() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\n%s\n%s\n%t", f.URL, f.Query, f.Name, f.OnlyBlocks))
	return hex.EncodeToString(sum[:16])
}

// Widest returns the shortest prefix lengths that the list may hold. Wider entries could open a port to the world, or close the host to it.
func (f Feed) Widest() (ipv4, ipv6 int) {
	if f.OnlyBlocks {
		return 3, 4
	}
	return 8, 16
}

// markBlockLists sets OnlyBlocks.
func (p *Policy) markBlockLists() {
	var mark func(reached map[string]bool, refs []ZoneRef)
	mark = func(reached map[string]bool, refs []ZoneRef) {
		for _, ref := range refs {
			if z := p.Zones[ref.Name]; z != nil && !reached[z.Name] {
				reached[z.Name] = true
				mark(reached, z.Zones)
			}
		}
	}
	blocked, admitted := map[string]bool{}, map[string]bool{}
	for _, name := range WellKnownZones {
		mark(admitted, []ZoneRef{{Name: name}})
	}
	for _, ru := range p.specs() {
		if ru == p.Block {
			mark(blocked, ru.Zones)
		} else {
			mark(admitted, ru.Zones)
		}
	}
	for name := range blocked {
		for i := range p.Zones[name].Feeds {
			p.Zones[name].Feeds[i].OnlyBlocks = !admitted[name]
		}
	}
}

// String leaves out the parts of a URL that may hold a secret.
func (f Feed) String() string {
	u, err := url.Parse(f.URL)
	if f.URL == "" || err != nil {
		return f.Name
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}).String()
}

// FeedCopy is the last good answer of a feed.
type FeedCopy struct {
	Members addrset.Set `json:"-"`
	Entries int         `json:"entries"`
	// TooWide holds the first few entries that were left out.
	TooWide []string `json:"tooWide,omitempty"`
	// ETag and Modified let the next request be conditional.
	ETag     string `json:"etag,omitempty"`
	Modified string `json:"modified,omitempty"`
}

// Feeds returns every zone's feeds in a stable order, or none if the policy is disabled.
func (p *Policy) Feeds() (feeds []Feed) {
	if p.Mode == Disabled {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(p.Zones)) {
		feeds = append(feeds, p.Zones[name].Feeds...)
	}
	return feeds
}

// TakesFacts reports whether the policy has members that its files do not give.
func (p *Policy) TakesFacts() bool { return p.Kubernetes || len(p.Feeds()) > 0 }

// For returns those of the facts that a policy takes.
func (f Facts) For(p *Policy) Facts {
	all := f.Feeds
	if f.Feeds = nil; !p.Kubernetes {
		f = Facts{}
	}
	for _, feed := range p.Feeds() {
		if fetched := all[feed.Key()]; fetched != nil {
			if f.Feeds == nil {
				f.Feeds = map[string]*FeedCopy{}
			}
			f.Feeds[feed.Key()] = fetched
		}
	}
	return f
}

// Unfetched returns the policy's feeds of which there is no copy.
func (f Facts) Unfetched(p *Policy) []Feed {
	return slices.DeleteFunc(p.Feeds(), func(feed Feed) bool { return f.Feeds[feed.Key()] != nil })
}

// fetched returns what a zone's feeds gave. One that has not answered yet gives nobody: it must not make a rule audit.
func (r *resolver) fetched(z *ZoneSpec) resolution {
	sets := []addrset.Set{z.Except}
	for _, feed := range z.Feeds {
		sets = append(sets, cmp.Or(r.facts.Feeds[feed.Key()], &FeedCopy{}).Members)
	}
	name := z.Name + "/fetched"
	members := r.policy.derived.get("set "+name, sets, func() (all addrset.Set) {
		for _, set := range sets[1:] {
			all = all.Union(set)
		}
		return all.Without(z.Except)
	})
	return resolution{parts: []part{{IPSet: IPSet{Name: name, Zone: z.Name, Members: members, Via: z.Via}}}}
}

func (c *compiler) warnOfFeeds() {
	for _, feed := range c.policy.Feeds() {
		if fetched := c.zones.facts.Feeds[feed.Key()]; fetched == nil {
			c.Warnf(feed.At, "there is no copy of %s yet, so it gives no members; `portguard apply` and the daemon fetch it", feed)
		} else if len(fetched.TooWide) > 0 {
			ipv4, ipv6 := feed.Widest()
			c.Warnf(feed.At, "%s lists %q, wider than /%d (/%d for IPv6), which is left out; if it is meant, list it under `cidrs`", feed, fetched.TooWide, ipv4, ipv6)
		}
	}
}
