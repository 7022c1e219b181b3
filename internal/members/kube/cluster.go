// Package kube follows the Kubernetes API and reduces it to policy.Facts: the members of the
// well-known zones, and this node's labels. On request it also reports back on the Node.
package kube

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/members"
	"portguard/internal/policy"
)

// Options says how to reach the API, and what to write there.
type Options struct {
	// Kubeconfig is a path; empty means the pod's service account.
	Kubeconfig string
	// NodeName names this machine's Node; empty means the host name in lower case, as for the kubelet.
	NodeName string
	// Saved holds the members that count until the API has given complete lists.
	Saved policy.Facts
	// Selectors holds the policy's fromNodes texts.
	Selectors []string

	// NodeCondition keeps the condition PortguardReady on the Node.
	NodeCondition bool
	// Events records each change of readiness as an Event.
	Events bool
	// LiftTaint is the key of a taint to take off the Node when it is ready.
	LiftTaint string

	// Wake is raised after Facts or Notes has changed. It may be nil.
	Wake members.Signal
	// Logger defaults to slog.Default.
	Logger *slog.Logger
	// Dial opens connections to the API; nil means in the process's own network namespace.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Cluster is a live view of the cluster. Its methods are safe for concurrent use and never wait for the API.
type Cluster struct {
	nodeName string
	logger   *slog.Logger
	api      *connection
	reporter *reporter
	problems *problems
	stirred  members.Signal // something was heard from the API
	changed  members.Signal
	noted    members.Signal // notes has changed

	mu        sync.Mutex
	view      view
	stale     bool // the view has changed since facts was derived
	synced    bool
	saved     policy.Facts
	selectors []string
	podZone   addrset.Set
	facts     policy.Facts
	notes     []Note
}

// Start follows the API until ctx ends. It does not wait for the API, and a
// missing kubeconfig or token is no error: it is a Note, and is tried again.
func Start(ctx context.Context, options Options) (*Cluster, error) {
	c, err := newCluster(options)
	if err != nil {
		return nil, err
	}
	ctx = routeKlog(ctx, c.logger)
	for kind := range kinds {
		go newMirror(c, kind).run(ctx)
	}
	go c.reporter.run(ctx)
	go c.logNotes(ctx)
	go c.run(ctx)
	return c, nil
}

func newCluster(options Options) (_ *Cluster, err error) {
	if options.Logger == nil {
		options.Logger = slog.Default()
	}
	if options.NodeName == "" {
		if options.NodeName, err = os.Hostname(); err != nil {
			return nil, fmt.Errorf("find this node's name: %w; set --node-name", err)
		}
	}
	c := &Cluster{
		nodeName:  strings.ToLower(strings.TrimSpace(options.NodeName)),
		logger:    options.Logger,
		stirred:   members.NewSignal(),
		changed:   options.Wake,
		noted:     members.NewSignal(),
		view:      newView(),
		saved:     options.Saved,
		selectors: slices.Clone(options.Selectors),
	}
	c.problems = &problems{notes: map[string]Note{}, changed: c.stirred}
	c.api = &connection{kubeconfig: options.Kubeconfig, dial: options.Dial, problems: c.problems}
	if c.reporter, err = newReporter(c, options); err != nil {
		return nil, err
	}
	c.facts = c.deriveFacts()
	return c, nil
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

// SetSelectors replaces the fromNodes texts. Facts reflects them when it returns.
func (c *Cluster) SetSelectors(selectors []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(c.selectors, selectors) {
		c.selectors, c.stale = slices.Clone(selectors), true
		c.refresh()
	}
}

// SetPodZone gives the zone `pods` as compiled, so that a pod that the policy file covers is not reported.
func (c *Cluster) SetPodZone(members addrset.Set) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.podZone.Equal(members) {
		c.podZone = members
		c.refresh()
	}
}

// Synced reports whether Facts rests on a complete list of every origin.
func (c *Cluster) Synced() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.synced
}

// run publishes a change at once, then rests, so that a burst of changes takes a bounded share of a core.
func (c *Cluster) run(ctx context.Context) {
	const restPerWork = 4
	for c.stirred.Wait(ctx) {
		c.mu.Lock()
		began := time.Now()
		c.refresh()
		c.mu.Unlock()
		sleep(ctx, restPerWork*time.Since(began))
	}
}

// refresh brings facts and notes in step with the view. The caller holds mu.
func (c *Cluster) refresh() {
	if c.stale {
		c.stale = false
		if facts := c.deriveFacts(); !members.SameFacts(facts, c.facts) {
			c.facts = facts
			c.changed.Raise()
		}
	}
	if notes := c.deriveNotes(); !slices.Equal(notes, c.notes) {
		c.notes = notes
		c.noted.Raise()
		c.changed.Raise()
	}
	if !c.synced && c.view.complete(zoneKinds...) {
		c.synced, c.saved = true, policy.Facts{} // never consulted again
		c.changed.Raise()
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
