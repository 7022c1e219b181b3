package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	metav1apply "k8s.io/client-go/applyconfigurations/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/members/kube/publication"
)

const (
	// The index is renewed to show that the controller is alive. Every daemon hears of it, so this is not done often.
	renewEvery = time.Minute
	validFor   = 3 * renewEvery
	// firstListTime is how long a new leader waits for complete lists before it publishes what it has.
	firstListTime = time.Minute
	retryTime     = time.Second
	// Each write makes the API send an event to every node. This bounds them, in events a second and in a burst.
	eventRate, eventBurst = 10_000, 200_000
)

// publisher keeps the publication in step with the cluster, for one term of a leader.
type publisher struct {
	options    kube.Options
	policies   policies
	configMaps corev1client.ConfigMapInterface
	lease      *lease
	cluster    *kube.Cluster
	events     *rate.Limiter

	splitter publication.Splitter
	// index is as it was last written.
	index   *publication.Index
	failing bool
}

func newPublisher(options kube.Options, wanted policies, configMaps corev1client.ConfigMapInterface, lock *lease) *publisher {
	return &publisher{
		options: options, policies: wanted,
		configMaps: configMaps, lease: lock, events: rate.NewLimiter(eventRate, eventBurst),
	}
}

// follow starts the watches.
func (p *publisher) follow(ctx context.Context) (err error) {
	p.options.Needs = p.policies.needs(ctx, publication.Selectors{}, time.Now())
	p.cluster, err = kube.Start(ctx, p.options)
	return err
}

func (p *publisher) run(ctx context.Context) {
	for began := time.Now(); ctx.Err() == nil; {
		wait := retryTime
		// A first publication of partial lists would be safe, and would have every daemon fetch every shard twice.
		if survey := p.survey(ctx); survey.Published != nil && (p.index != nil || isFinal(survey) || time.Since(began) > firstListTime) {
			if err := p.publish(ctx, survey); p.succeeded(ctx, err) {
				wait = time.Until(p.index.Renewed.Add(renewEvery))
			} else {
				sleep(ctx, retryTime, nil)
				continue
			}
		}
		sleep(ctx, wait, p.options.Wake)
	}
}

func (p *publisher) survey(ctx context.Context) kube.Survey {
	var published publication.Selectors
	if p.index != nil {
		published = p.index.Selectors
	} else if found := p.cluster.Survey(); found.Published == nil {
		return found
	} else if part := found.Published[p.options.Publication]; part != nil && part.Index != nil {
		published = part.Index.Selectors
	}
	p.cluster.SetNeeds(p.policies.needs(ctx, published, time.Now()))
	return p.cluster.Survey()
}

// isFinal reports whether waiting would bring no more: every list is complete, or the API has refused one.
func isFinal(survey kube.Survey) bool {
	return !slices.ContainsFunc(slices.Collect(maps.Values(survey.Lists)), func(l publication.List) bool { return !l.Complete }) ||
		slices.ContainsFunc(survey.Notes, func(n kube.Note) bool { return n.Name == kube.NoteAPI || n.Name == kube.NotePodsUnread })
}

// succeeded logs a failure once.
func (p *publisher) succeeded(ctx context.Context, err error) bool {
	switch {
	case err == nil && p.failing:
		p.options.Logger.Info("publishing again")
		p.failing = false
	case err != nil && ctx.Err() == nil && !p.failing:
		p.options.Logger.Error("cannot publish", "error", err)
		p.failing = true
	}
	return err == nil
}

// publish writes what differs from the API's copy: the shards, and then the index that makes them whole.
func (p *publisher) publish(ctx context.Context, survey kube.Survey) error {
	shards, err := p.splitter.Split(survey.Lists)
	if err != nil {
		return err
	}
	index, writes := indexOf(survey, shards), map[string]publication.Encoded{}
	for number, shard := range shards {
		name := publication.ShardName(p.options.Publication, number)
		if have := survey.Published[name]; have == nil || have.Digest != shard.Digest {
			writes[name] = shard
		}
	}
	if err := p.write(ctx, writes); err != nil {
		return err
	}
	if have := survey.Published[p.options.Publication]; have == nil || !p.isCurrent(have.Index, index) {
		encoded, err := publication.Encode(index)
		if err == nil {
			err = p.write(ctx, map[string]publication.Encoded{p.options.Publication: encoded})
		}
		if err != nil {
			return err
		}
		if p.index == nil {
			p.options.Logger.Info("published", "name", p.options.Namespace+"/"+p.options.Publication, "nodes", survey.Nodes)
		}
		p.index, writes[p.options.Publication] = index, encoded
	}
	p.awaitEcho(ctx, writes)
	_ = p.events.WaitN(ctx, min(len(writes)*survey.Nodes, eventBurst)) // it fails only with ctx
	return nil
}

func indexOf(survey kube.Survey, shards [publication.Shards]publication.Encoded) *publication.Index {
	index := &publication.Index{
		Version: publication.Version, Renewed: time.Now(), ValidSeconds: int(validFor.Seconds()),
		Selectors: survey.Selectors, Unmatched: survey.Unmatched, Gaps: survey.Notes,
	}
	for name, list := range survey.Lists {
		if list.Complete {
			index.Complete = append(index.Complete, name)
		}
	}
	slices.Sort(index.Complete)
	for _, shard := range shards {
		index.Shards = append(index.Shards, shard.Digest)
	}
	return index
}

// isCurrent reports whether the API's index is this leader's last, says what is wanted, and is not due for renewal.
func (p *publisher) isCurrent(have, want *publication.Index) bool {
	if have == nil || p.index == nil || !have.Renewed.Equal(p.index.Renewed) || time.Since(p.index.Renewed) >= renewEvery {
		return false
	}
	same := *want
	same.Renewed = p.index.Renewed
	return reflect.DeepEqual(&same, p.index)
}

var errNotLeading = errors.New("the lease has not been renewed in time")

// write uses server-side apply, with which RBAC can limit even the creation of objects to their names.
func (p *publisher) write(ctx context.Context, parts map[string]publication.Encoded) error {
	const atOnce = 4
	var writers errgroup.Group
	writers.SetLimit(atOnce)
	for name, part := range parts {
		writers.Go(func() error {
			uid, held := p.lease.held()
			if !held {
				return errNotLeading
			}
			// The publication goes with the Lease, which is how an uninstall removes it.
			owner := metav1apply.OwnerReference().WithAPIVersion("coordination.k8s.io/v1").WithKind("Lease").WithName(p.options.Publication).WithUID(uid)
			object := corev1apply.ConfigMap(name, p.options.Namespace).WithOwnerReferences(owner).
				WithLabels(map[string]string{publication.Label: p.options.Publication}).
				WithBinaryData(map[string][]byte{publication.Key: part.Data})
			if _, err := p.configMaps.Apply(ctx, object, metav1.ApplyOptions{FieldManager: "portguard", Force: true}); err != nil {
				return fmt.Errorf("write the ConfigMap %s: %w", name, err)
			}
			return nil
		})
	}
	return writers.Wait()
}

// awaitEcho waits for the watch to bring the writes back, so that the next round does not make them again.
func (p *publisher) awaitEcho(ctx context.Context, writes map[string]publication.Encoded) {
	const patience = 2 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for name, written := range writes {
		for ctx.Err() == nil {
			if have := p.cluster.Survey().Published[name]; have != nil && have.Digest == written.Digest {
				break
			}
			p.options.Wake.Wait(ctx)
		}
	}
	if len(writes) > 0 {
		p.options.Wake.Raise() // in place of any that was taken above
	}
}

func sleep(ctx context.Context, d time.Duration, wake members.Signal) {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
}
