package controller

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// A lease lasts as long as those of Kubernetes' own controllers, and longer while the API is slow.
// With no leader no new node is admitted, so slowness must not end a term.
const (
	shortestLease = 15 * time.Second
	// requestsPerLease leaves a leader time to renew, and to try again.
	requestsPerLease = 6
	longestLease     = requestsPerLease * requestTime
	retryPeriod      = 2 * time.Second
	// renewDeadline is how long a leader that cannot renew keeps its watches. It stops writing sooner: see held.
	renewDeadline = 3 * requestTime
)

// lease is the lock of the election. It also knows how recently this process was shown to hold it.
type lease struct {
	*resourcelock.LeaseLock
	renewal atomic.Pointer[renewal]
	// latency is the longest that a recent renewal took. Only the elector uses it.
	latency time.Duration
}

type renewal struct {
	safeUntil time.Time
	uid       types.UID
}

func newLease(settings *rest.Config, namespace, name, identity string) (*lease, error) {
	client, err := coordinationclient.NewForConfig(settings)
	if err != nil {
		return nil, err
	}
	l := new(lease)
	l.LeaseLock = &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: namespace, Name: name},
		Client:     leases{client.Leases(namespace), l},
		LockConfig: resourcelock.ResourceLockConfig{Identity: identity},
	}
	return l, nil
}

// campaign stands for election until ctx ends, and runs lead for each term. It then hands the lease over.
func (l *lease) campaign(ctx context.Context, lead func(term context.Context)) error {
	var working sync.Mutex // a term's work may outlast the term
	election := leaderelection.LeaderElectionConfig{
		Lock: l, LeaseDuration: longestLease, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod, ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(term context.Context) {
				working.Lock()
				defer working.Unlock()
				lead(term)
			},
			OnStoppedLeading: func() {},
		},
	}
	for ctx.Err() == nil {
		elector, err := leaderelection.NewLeaderElector(election)
		if err != nil {
			return err
		}
		elector.Run(ctx)
	}
	return nil
}

// held returns the Lease's UID, if no other replica can have taken over. The election
// alone would let a leader that was frozen write after it thaws.
func (l *lease) held() (uid types.UID, held bool) {
	last := l.renewal.Load()
	if last == nil || time.Now().After(last.safeUntil) {
		return "", false
	}
	return last.uid, true
}

// leases is the client of a lease.
type leases struct {
	coordinationclient.LeaseInterface
	lock *lease
}

func (c leases) Leases(string) coordinationclient.LeaseInterface { return c }

// Create goes by PUT, which RBAC can limit to one name. It fails on a Lease that exists, as it names no version.
func (c leases) Create(ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return c.Update(ctx, lease, metav1.UpdateOptions{})
}

// Update sets the lease's duration, which the other replicas go by.
func (c leases) Update(ctx context.Context, lease *coordinationv1.Lease, options metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	if holder := lease.Spec.HolderIdentity; holder == nil || *holder != c.lock.Identity() {
		c.lock.renewal.Store(nil)
		return c.LeaseInterface.Update(ctx, lease, options)
	}
	began, duration := time.Now(), min(max(shortestLease, requestsPerLease*c.lock.latency), longestLease)
	lease.Spec.LeaseDurationSeconds = new(int32(duration.Seconds()))
	written, err := c.LeaseInterface.Update(ctx, lease, options)
	if err == nil {
		c.lock.latency = max(time.Since(began), c.lock.latency*9/10)
		c.lock.renewal.Store(&renewal{began.Add(duration * 2 / 3), written.UID})
	}
	return written, err
}
