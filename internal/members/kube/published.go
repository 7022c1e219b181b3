package kube

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"portguard/internal/members/kube/publication"
)

// partialGrace is how long a publication may be in pieces before that is a gap. Every change passes through that state.
const partialGrace = 3 * time.Second

// subscription is what a daemon remembers of the publication's past.
type subscription struct {
	// digest is that of the last index, which vouched for the publication at heard.
	digest string
	heard  time.Time
	// brokenSince is when the publication stopped being whole. It stays zero if it has never been.
	whole       bool
	brokenSince time.Time
}

// part returns the index or a shard, or nil if there is none.
func (c *Cluster) part(name string) *publication.Part {
	if r := c.view.record(publishedParts, c.options.Namespace+"/"+name); r != nil {
		return r.part
	}
	return nil
}

// readPublication takes the census from the controller. Its lists are complete only while the shards
// are those that the index names, and the index is fresh. The caller holds mu.
func (c *Cluster) readPublication(now time.Time) *census {
	found := &census{lists: map[string]list{podAddressList: {}}}
	index, flaw := c.readParts(found)
	if !c.view.complete(publishedParts) { // the API's own gap says why
		return found
	}
	s, where := &c.subscription, c.options.Namespace+"/"+c.options.Publication
	if s.whole && flaw != "" {
		s.brokenSince = now
	}
	s.whole = flaw == ""
	const stay = "known members stay, and new ones may not be seen; check that `portguard controller` runs, and read its log"
	if flaw != "" {
		if wait := s.brokenSince.Add(partialGrace).Sub(now); wait > 0 {
			c.recheck.Reset(wait)
			found.unmatched, found.notes = c.census.unmatched, c.census.notes
		} else {
			found.notef(NotePublication, "the publication %s %s; %s", where, flaw, stay)
		}
		return found
	}
	validity := time.Duration(index.Index.ValidSeconds) * time.Second
	left := s.vouchedAt(index, now).Add(validity).Sub(now)
	if left <= 0 {
		found.notef(NotePublication, "the publication %s has not been renewed for over %s; %s", where, validity, stay)
		return found
	}
	c.recheck.Reset(left)
	c.accept(found, index.Index)
	return found
}

// readParts adds the members of every shard that can be read, and says what keeps the publication from being whole.
func (c *Cluster) readParts(found *census) (index *publication.Part, flaw string) {
	for r := range c.view.records(publishedParts) {
		if r.part == nil {
			continue
		}
		found.roster.shards = append(found.roster.shards, r.part.Shard)
		for name, members := range r.part.Shard {
			if !strings.HasPrefix(name, publication.OwnerList) {
				found.lists[name] = list{Groups: append(found.lists[name].Groups, group{Members: members})}
			}
		}
	}
	switch index = c.part(c.options.Publication); {
	case index == nil:
		return nil, "does not exist"
	case index.Err != nil:
		return nil, fmt.Sprintf("cannot be read: %v", index.Err)
	}
	for number, digest := range index.Index.Shards {
		switch shard := c.part(publication.ShardName(c.options.Publication, number)); {
		case shard == nil:
			return nil, fmt.Sprintf("lacks shard %d", number)
		case shard.Err != nil:
			return nil, fmt.Sprintf("has a damaged shard %d: %v", number, shard.Err)
		case shard.Digest != digest:
			return nil, "is half written"
		}
	}
	return index, ""
}

// vouchedAt goes by this node's clock wherever it saw the index change, so that it need not agree with the controller's.
func (s *subscription) vouchedAt(index *publication.Part, now time.Time) time.Time {
	switch {
	case index.Digest == s.digest:
	case s.digest == "" && index.Index.Renewed.Before(now):
		s.heard = index.Index.Renewed
	default:
		s.heard = now
	}
	s.digest = index.Digest
	return s.heard
}

// accept takes the word of an index whose shards are all there.
func (c *Cluster) accept(found *census, index *publication.Index) {
	for _, name := range index.Complete {
		found.lists[name] = list{Groups: found.lists[name].Groups, Complete: true}
	}
	found.unmatched = index.Unmatched
	for _, gap := range index.Gaps {
		found.notef(gap.Name, "the controller says: %s", gap.Detail)
	}
	var missing []string
	for _, text := range c.needs.FromNodes {
		if !slices.Contains(index.Selectors.FromNodes, text) {
			missing = append(missing, fmt.Sprintf("fromNodes %q", text))
		}
	}
	for _, selector := range c.needs.FromPods {
		if !slices.Contains(index.Selectors.FromPods, selector) {
			missing = append(missing, "fromPods "+selector.String())
		}
	}
	if c.needs.LoadBalancers && !index.Selectors.LoadBalancers {
		missing = append(missing, "loadBalancers")
	}
	if len(missing) > 0 {
		found.notef(NotePublication, "the controller does not publish %s; it does once its own policy file asks for that", firstFew(missing))
	}
}

// Survey is what the controller works from. It is immutable.
type Survey struct {
	Lists     map[string]publication.List
	Selectors publication.Selectors
	Unmatched []string
	Notes     []Note
	// Nodes is how many there are.
	Nodes int
	// Published holds the parts that the API has now, by name. It is nil until they have been listed.
	Published map[string]*publication.Part
}

// Survey is for a Cluster that is Publishing.
func (c *Cluster) Survey() Survey {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := Survey{Lists: c.census.lists, Selectors: c.needs.Selectors, Unmatched: c.census.unmatched, Notes: c.notes, Nodes: len(c.view[nodes].records)}
	if !c.view.complete(publishedParts) {
		return s
	}
	s.Published = map[string]*publication.Part{}
	for r := range c.view.records(publishedParts) {
		s.Published[path.Base(r.name)] = r.part
	}
	return s
}
