// Package kube follows the Kubernetes API and reduces it to policy.Facts: the members of the
// zones, and this node's labels. On request it also reports back on the Node.
//
// Mirrors keep a view of the objects. A census of the members is taken from that view, or read from the
// controller's publication of its own census. Facts are the census, made up with what was known wherever it is incomplete.
package kube

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"portguard/internal/host"
	"portguard/internal/members"
	"portguard/internal/policy"
)

// Cluster is a live view of the cluster. Its methods are safe for concurrent use and never wait for the API.
type Cluster struct {
	options  Options
	api      *connection
	reporter *reporter
	problems *problems
	// startMirror fills a store until stop is called.
	startMirror func(store) (stop context.CancelFunc)
	stirred     members.Signal // something was heard from the API
	noted       members.Signal // notes has changed
	// recheck fires when the passing of time changes what the publication is worth.
	recheck *time.Timer

	mu           sync.Mutex
	needs        Needs
	links        []host.Interface
	view         view
	stale        bool // the view or the needs have changed since the census
	subscription subscription
	census       *census
	// held holds the last known members of each list.
	held  map[string][]netip.Prefix
	facts policy.Facts
	// ambiguous holds the externalIPs that were left out of the facts because a machine may have them.
	ambiguous []string
	synced    bool
	notes     []Note
	changes   *changeLog
}

// Start follows the API until ctx ends. It does not wait for the API, and a
// missing kubeconfig or token is no error: it is a Note, and is tried again.
func Start(ctx context.Context, options Options) (*Cluster, error) {
	c, err := newCluster(options)
	if err != nil {
		return nil, err
	}
	ctx = RouteKlog(ctx, c.options.Logger)
	c.startMirror = func(s store) context.CancelFunc {
		ctx, stop := context.WithCancel(ctx)
		go newMirror(s).run(ctx)
		return stop
	}
	c.update(func() {})
	go c.reporter.run(ctx)
	go c.logNotes(ctx)
	go c.run(ctx)
	return c, nil
}

func newCluster(options Options) (_ *Cluster, err error) {
	c := &Cluster{
		stirred: members.NewSignal(), noted: members.NewSignal(),
		needs: options.Needs, stale: true, census: new(census), held: listsIn(options.Saved), facts: options.Saved,
	}
	options.Saved = policy.Facts{} // so that it can be freed
	if c.options, err = options.WithDefaults(); err != nil {
		return nil, err
	}
	c.changes = newChangeLog(c.options.Logger)
	c.problems = &problems{notes: map[string]Note{}, changed: c.stirred}
	c.api = &connection{options: &c.options, problems: c.problems}
	c.recheck = time.AfterFunc(time.Hour, func() { c.update(func() { c.stale = true }) })
	c.recheck.Stop()
	c.reporter, err = newReporter(c, options)
	return c, err
}

// Facts returns what is known now. Callers must not change it.
func (c *Cluster) Facts() policy.Facts {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.facts
}

// Notes returns what the operator should know now. Callers must not change it.
func (c *Cluster) Notes() []Note {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.notes
}

// Synced reports whether Facts rests on a complete answer to all that is needed.
func (c *Cluster) Synced() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.synced
}

// SetNeeds replaces what is needed. Facts reflects that when it returns.
func (c *Cluster) SetNeeds(needs Needs) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.needs.equal(&needs) {
		c.needs, c.stale = needs, true
		c.refresh()
	}
}

// SetLinks gives this node's interfaces, to be held against its Node.
func (c *Cluster) SetLinks(links []host.Interface) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.links = links
	c.stirred.Raise()
}

// run takes in a change at once, then rests, so that a burst of changes takes a bounded share of a core.
func (c *Cluster) run(ctx context.Context) {
	const restPerWork = 4
	defer c.recheck.Stop()
	for c.stirred.Wait(ctx) {
		began := time.Now()
		c.update(func() {})
		sleep(ctx, restPerWork*time.Since(began))
	}
}

func (c *Cluster) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.refresh()
}

// refresh brings the mirrors, the facts and the notes in step with the view. The caller holds mu.
func (c *Cluster) refresh() {
	changed := c.options.Publishing
	if c.stale {
		c.stale = false
		c.adjustMirrors()
		switch {
		case c.needs.OwnNodeOnly:
			c.census = new(census)
		case c.options.Members == Published:
			c.census = c.readPublication(time.Now())
		default:
			c.census = c.takeCensus()
		}
		if !c.options.Publishing {
			facts, synced := c.deriveFacts()
			changed = synced != c.synced || !members.SameFacts(facts, c.facts)
			c.changes.note(c.facts, facts, c.census)
			c.facts, c.synced = facts, synced
		}
	}
	if notes := c.deriveNotes(); !slices.Equal(notes, c.notes) {
		c.notes, changed = notes, true
		c.noted.Raise()
	}
	if changed {
		c.options.Wake.Raise()
	}
}

func (c *Cluster) adjustMirrors() {
	for k := range kinds {
		switch follows := c.follows(k); {
		case follows && c.view[k] == nil:
			c.view[k] = &shelf{records: map[string]*record{}}
			c.view[k].stop = c.startMirror(store{c, k, c.view[k]})
		case !follows && c.view[k] != nil:
			c.view[k].stop()
			c.view[k] = nil
		}
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
