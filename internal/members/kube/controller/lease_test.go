package controller

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/client-go/rest"
)

// leaseAPI holds one Lease, and refuses a write that is not based on its last version.
type leaseAPI struct {
	sync.Mutex
	lease coordinationv1.Lease
}

// replica stands for election over a connection of its own.
type replica struct {
	*lease
	api            *leaseAPI
	latency, terms atomic.Int64
	stop           func()
}

func (r *replica) RoundTrip(request *http.Request) (*http.Response, error) {
	select {
	case <-time.After(time.Duration(r.latency.Load())):
	case <-request.Context().Done():
		return nil, request.Context().Err()
	}
	r.api.Lock()
	defer r.api.Unlock()
	answer := httptest.NewRecorder()
	answer.Header().Set("Content-Type", "application/json")
	if request.Method == http.MethodPut {
		var next coordinationv1.Lease
		if err := json.NewDecoder(request.Body).Decode(&next); err != nil {
			return nil, err
		}
		if next.ResourceVersion != r.api.lease.ResourceVersion {
			answer.WriteHeader(http.StatusConflict)
			return answer.Result(), nil
		}
		next.ResourceVersion += "1"
		r.api.lease = next
	}
	err := json.NewEncoder(answer).Encode(r.api.lease)
	return answer.Result(), err
}

func stand(t *testing.T, api *leaseAPI, name string, latency time.Duration) *replica {
	r := &replica{api: api}
	r.latency.Store(int64(latency))
	var err error
	settings := &rest.Config{Transport: r, Timeout: requestTime, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: "application/json"}}
	if r.lease, err = newLease(settings, "kube-system", "members", name); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(logr.NewContext(t.Context(), logr.Discard()))
	var running sync.WaitGroup
	running.Go(func() {
		if err := r.campaign(ctx, func(context.Context) { r.terms.Add(1) }); err != nil {
			t.Error(err)
		}
	})
	r.stop = func() { cancel(); running.Wait() }
	t.Cleanup(r.stop)
	return r
}

func (r *replica) mayWrite() bool {
	_, held := r.held()
	return held
}

func TestASlowAPIHasOneSteadyLeader(t *testing.T) {
	for _, latency := range []time.Duration{0, 6 * time.Second, 20 * time.Second, requestTime - time.Second} {
		synctest.Test(t, func(t *testing.T) {
			api := &leaseAPI{}
			api.lease.Name = "members"
			a, b := stand(t, api, "a", latency), stand(t, api, "b", latency)
			time.Sleep(4*latency + 2*retryPeriod)
			for range 600 {
				if a.mayWrite() == b.mayWrite() || a.terms.Load()+b.terms.Load() != 1 {
					t.Fatalf("at %s a request: may write: %t and %t; terms: %d and %d", latency, a.mayWrite(), b.mayWrite(), a.terms.Load(), b.terms.Load())
				}
				time.Sleep(time.Second)
			}
		})
	}
}

func TestTheStandbyTakesOver(t *testing.T) {
	for name, c := range map[string]struct {
		mishap func(leader *replica)
		within time.Duration
	}{
		"a clean stop": {func(r *replica) { r.stop() }, 3 * retryPeriod},
		"a cut cable":  {func(r *replica) { r.latency.Store(int64(time.Hour)) }, shortestLease + 5*retryPeriod},
	} {
		synctest.Test(t, func(t *testing.T) {
			api := &leaseAPI{}
			api.lease.Name = "members"
			// A slow spell must not lengthen the lease for good.
			leader := stand(t, api, "leader", 20*time.Second)
			time.Sleep(2 * time.Minute)
			leader.latency.Store(0)
			standby := stand(t, api, "standby", 0)
			time.Sleep(2 * time.Minute)
			if !leader.mayWrite() || standby.mayWrite() {
				t.Fatal("the first replica does not lead alone")
			}
			c.mishap(leader)
			for began := time.Now(); !standby.mayWrite(); time.Sleep(100 * time.Millisecond) {
				if time.Since(began) > c.within {
					t.Fatalf("%s after %s, there is no leader", c.within, name)
				}
			}
			if leader.mayWrite() {
				t.Errorf("after %s, both may write", name)
			}
		})
	}
}
