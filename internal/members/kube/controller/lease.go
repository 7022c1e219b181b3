package controller

import (
	"context"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// lease is the lock of the election. It also knows how recently this process was shown to hold it.
type lease struct {
	*resourcelock.LeaseLock
	renewal atomic.Pointer[renewal]
}

type renewal struct {
	began time.Time
	uid   types.UID
}

func newLease(settings rest.Config, namespace, name, identity string) (*lease, error) {
	settings.Timeout = renewDeadline / 2 // so that one request that hangs does not lose the lead
	client, err := coordinationclient.NewForConfig(&settings)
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

// held returns the Lease's UID, if no other replica can have taken over. The election
// alone would let a leader that was frozen write for some seconds after it thaws.
func (l *lease) held() (uid types.UID, held bool) {
	last := l.renewal.Load()
	if last == nil || time.Since(last.began) > renewDeadline {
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

func (c leases) Update(ctx context.Context, lease *coordinationv1.Lease, options metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	began, holder := time.Now(), lease.Spec.HolderIdentity
	ours := holder != nil && *holder == c.lock.Identity()
	if !ours {
		c.lock.renewal.Store(nil)
	}
	written, err := c.LeaseInterface.Update(ctx, lease, options)
	if err == nil && ours {
		c.lock.renewal.Store(&renewal{began, written.UID})
	}
	return written, err
}
