package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"portguard/internal/loader"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
)

// The one list that a command makes has listTime, but only retryTime more once a request has failed.
const listTime, retryTime = 15 * time.Second, 2 * time.Second

// AskCluster compiles a policy with what the API says now. If it does not answer, the facts that the
// policy already has stand, and unanswered says why.
func AskCluster(ctx context.Context, loaded *Loaded, options kube.Options) (fresh *Loaded, unanswered, err error) {
	if !loaded.Policy.Kubernetes || loaded.Disabled() {
		return loaded, nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, listTime)
	defer cancel()
	options.Saved, options.Selectors, options.Logger = loaded.Facts, loaded.Policy.NodeSelectors(), slog.New(slog.DiscardHandler)
	cluster, err := kube.Start(ctx, options)
	if err != nil {
		return nil, nil, err
	}
	go every(ctx, retryTime/10, func() {
		if slices.ContainsFunc(cluster.Notes(), func(note kube.Note) bool { return note.Name == kube.NoteAPI }) {
			time.AfterFunc(retryTime, cancel)
		}
	})
	if cluster.WaitForSync(ctx) != nil {
		unanswered = errors.New("the Kubernetes API gave no complete list")
		for _, note := range cluster.Notes() {
			unanswered = fmt.Errorf("%w; %s", unanswered, note.Detail)
		}
	}
	fresh, err = loaded.WithFacts(cluster.Facts())
	return fresh, unanswered, err
}

// clusterLink follows the Kubernetes API for as long as a policy asks for that.
type clusterLink struct {
	options kube.Options
	log     *slog.Logger

	// facts outlasts the client. factsNumber changes whenever it may have.
	facts       policy.Facts
	factsNumber int

	client    *kube.Cluster
	stop      context.CancelFunc
	err       error
	selectors []string
	// syncing is closed when the API has first answered in full; then synced is set.
	syncing chan struct{}
	synced  bool
}

// follow starts, tunes or stops the client, to suit every policy that might be enforced.
func (l *clusterLink) follow(ctx context.Context, candidates ...*candidate) {
	wanted := false
	var selectors []string
	for _, c := range candidates {
		if c != nil && c.latest.Policy.Kubernetes && !c.latest.Disabled() {
			wanted = true
			selectors = append(selectors, c.latest.Policy.NodeSelectors()...)
		}
	}
	slices.Sort(selectors)
	selectors = slices.Compact(selectors)
	switch {
	case !wanted && l.client != nil:
		l.stop()
		l.client, l.syncing, l.synced = nil, nil, false
	case wanted && l.client == nil && l.err == nil:
		l.start(ctx, selectors)
	case l.client != nil && !slices.Equal(selectors, l.selectors):
		l.client.SetSelectors(selectors)
		l.readFacts()
	}
	l.selectors = selectors
}

func (l *clusterLink) start(ctx context.Context, selectors []string) {
	options := l.options
	options.Saved, options.Selectors, options.Logger = l.facts, selectors, l.log
	ctx, l.stop = context.WithCancel(ctx)
	if l.client, l.err = kube.Start(ctx, options); l.err != nil {
		l.log.Error("the cluster cannot be followed", "error", l.err)
		return
	}
	client, syncing := l.client, make(chan struct{})
	l.syncing = syncing
	go func() {
		if client.WaitForSync(ctx) == nil {
			close(syncing)
		}
	}()
}

func (l *clusterLink) changed() <-chan struct{} {
	if l.client == nil {
		return nil
	}
	return l.client.Changed()
}

func (l *clusterLink) readFacts() {
	l.facts = l.client.Facts()
	l.factsNumber++
}

func (l *clusterLink) markSynced() {
	l.syncing, l.synced = nil, true
	l.readFacts()
}

// report tells the cluster whether this node is guarded, and returns the gaps that only the client knows of.
func (l *clusterLink) report(enforced *Loaded, guarded bool, reason string) []loader.Gap {
	if l.err != nil {
		return []loader.Gap{{Name: "kubernetes-api", Detail: l.err.Error()}}
	}
	if l.client == nil {
		return nil
	}
	l.client.Report(guarded, reason)
	if enforced != nil {
		for _, zone := range enforced.Ruleset.Zones {
			if zone.Name == policy.ZonePods {
				l.client.SetPodZone(zone.Members)
			}
		}
	}
	var gaps []loader.Gap
	for _, note := range l.client.Notes() {
		gaps = append(gaps, loader.Gap{Name: note.Name, Detail: note.Detail})
	}
	return gaps
}
