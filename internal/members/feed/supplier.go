// Package feed supplies the members that lists at URLs and DNS names give. A feed that fails, or answers
// with something implausible, changes nothing: its last good copy stays.
package feed

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// Gap is the name of the gap for a feed that is not up to date.
const Gap = "feed"

// After a failure a feed is tried again sooner than its refresh, as at a boot before the network is up.
const firstRetry, lastRetry = time.Second, 5 * time.Minute

// Supplier follows the feeds of the policies that may be enforced. The zero value is ready.
type Supplier struct {
	// Wake is raised after each answer. It may be nil.
	Wake members.Signal
	// Client and Resolver default to the standard library's.
	Client   *http.Client
	Resolver *net.Resolver

	mu        sync.Mutex
	followers map[string]*follower
	policies  []*policy.Policy
	// accepting is set while a list that has shrunk is taken all the same.
	accepting bool
}

// follower is one feed. Its supplier's mutex guards it.
type follower struct {
	policy.Feed
	stop  context.CancelFunc
	again members.Signal

	good *policy.FeedCopy
	err  error
	// asked counts the calls for an answer, and answered those that have had one.
	asked, answered int
}

// Supply implements members.Supplier.
func (s *Supplier) Supply(ctx context.Context, in *members.Inputs) {
	s.mu.Lock()
	defer s.mu.Unlock()
	copies := map[string]*policy.FeedCopy{}
	maps.Copy(copies, in.Facts.Feeds)
	if !slices.Equal(s.policies, in.Policies) {
		s.policies = slices.Clone(in.Policies)
		s.follow(ctx, copies)
	}
	for _, key := range slices.Sorted(maps.Keys(s.followers)) {
		f := s.followers[key]
		if in.Fetching = in.Fetching || f.answered < f.asked; f.good != nil {
			copies[key] = f.good
		}
		if f.err != nil {
			in.Gaps = append(in.Gaps, members.Gap{Name: Gap, Detail: f.trouble()})
		}
	}
	in.Facts.Feeds, s.accepting = copies, s.accepting && in.Fetching
}

func (f *follower) trouble() string {
	if f.good == nil {
		return fmt.Sprintf("%s has never been fetched, so it admits nobody: %v", f.Feed, f.err)
	}
	return fmt.Sprintf("%s keeps its last good copy: %v", f.Feed, f.err)
}

// follow starts and stops followers. Where two zones share a feed, the shorter refresh counts.
func (s *Supplier) follow(ctx context.Context, copies map[string]*policy.FeedCopy) {
	wanted := map[string]policy.Feed{}
	for _, p := range s.policies {
		for _, feed := range p.Feeds() {
			if other, shared := wanted[feed.Key()]; !shared || feed.Refresh < other.Refresh {
				wanted[feed.Key()] = feed
			}
		}
	}
	followers := map[string]*follower{}
	for key, f := range s.followers {
		if feed, stays := wanted[key]; !stays {
			f.stop()
			delete(copies, key)
		} else if followers[key] = f; feed.Refresh != f.Refresh {
			f.Refresh = feed.Refresh
			f.again.Raise()
		}
	}
	for key, feed := range wanted {
		if followers[key] == nil {
			ctx, stop := context.WithCancel(ctx)
			followers[key] = &follower{Feed: feed, stop: stop, again: members.NewSignal(), good: copies[key], asked: 1}
			go s.run(ctx, followers[key])
		}
	}
	s.followers = followers
}

// AcceptAnyway asks every feed again, and takes the next answers even if they are empty or have shrunk.
func (s *Supplier) AcceptAnyway() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.accepting = true
	for _, f := range s.followers {
		f.asked++
		f.again.Raise()
	}
}

func (s *Supplier) run(ctx context.Context, f *follower) {
	for retry := firstRetry; ctx.Err() == nil; {
		s.mu.Lock()
		before, accepting := *f, s.accepting
		s.mu.Unlock()
		fetched, err := s.fetch(ctx, before.Feed, before.good)
		if err == nil && !accepting {
			err = checkPlausible(before.Feed, before.good, fetched)
		}
		wait := before.Refresh
		if s.record(f, before.asked, fetched, err) {
			retry = firstRetry
		} else {
			wait, retry = min(wait, retry), min(2*retry, lastRetry)
		}
		s.Wake.Raise()
		select {
		case <-ctx.Done():
		case <-f.again:
		case <-time.After(wait):
		}
	}
}

func checkPlausible(feed policy.Feed, good, fetched *policy.FeedCopy) error {
	const accept = "if that is right, run `portguard apply --force`"
	switch {
	case fetched == good:
	case fetched.Entries == 0:
		return fmt.Errorf("the list is empty; %s", accept)
	case feed.URL != "" && good != nil && 2*fetched.Entries < good.Entries:
		return fmt.Errorf("the list has shrunk from %d entries to %d; %s", good.Entries, fetched.Entries, accept)
	}
	return nil
}

// record reports whether the answer was taken.
func (s *Supplier) record(f *follower, asked int, fetched *policy.FeedCopy, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && fetched != f.good && fetched.Entries > s.roomFor(f) {
		err = fmt.Errorf("with its %d entries the policy would pass the limit of 1,000,000 prefixes", fetched.Entries)
	}
	if f.answered, f.err = asked, err; err == nil {
		f.good = fetched
	}
	return err == nil
}

// roomFor returns the most entries that a feed may have beside the rest of each policy that names it.
func (s *Supplier) roomFor(f *follower) int {
	room := config.MaxPrefixes
	for _, p := range s.policies {
		used, names := p.Prefixes, false
		for _, feed := range p.Feeds() {
			if other := s.followers[feed.Key()]; other == f {
				names = true
			} else if other != nil && other.good != nil {
				used += other.good.Entries
			}
		}
		if names {
			room = min(room, config.MaxPrefixes-used)
		}
	}
	return room
}
