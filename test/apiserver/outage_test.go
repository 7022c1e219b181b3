//go:build apiserver

package apiserver

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
)

// savedFacts knows thisNode, and a node at 10.0.0.66 that the API does not have.
func savedFacts() policy.Facts {
	return policy.Facts{
		Zones: map[string][]netip.Prefix{
			policy.ZoneNodes: prefixes("10.0.0.5", "10.0.0.66"),
			policy.ZonePods:  prefixes("10.244.66.0/24"),
		},
		Labels: map[string]string{"role": "saved"}, LabelsKnown: true,
	}
}

// line is a way to the API server on which each connection breaks after so many bytes.
type line struct {
	budget atomic.Int64
	deaf   sync.RWMutex // while it is locked, nothing is heard from the server
}

const unlimited = math.MaxInt64

func newLine(budget int64) *line {
	l := &line{}
	l.budget.Store(budget)
	return l
}

func (l *line) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if l.budget.Load() == 0 {
		return nil, syscall.ECONNREFUSED
	}
	conn, err := control.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return &lineConn{Conn: conn, line: l}, nil
}

type lineConn struct {
	net.Conn
	line *line
	read int64
}

func (c *lineConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.line.deaf.RLock()
	defer c.line.deaf.RUnlock()
	if c.read += int64(n); c.read > c.line.budget.Load() {
		_ = c.Close()
		return 0, io.ErrUnexpectedEOF
	}
	return n, err
}

func TestAnOutageAndAnExpiredWatchLoseNoMember(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5"))
	create(t, nodesPath, node("leaves", "10.0.0.6"))
	define(t, calicoPath, "IPPool")
	create(t, calicoPath, `{apiVersion: crd.projectcalico.org/v1, kind: IPPool, metadata: {name: pool}, spec: {cidr: 192.168.0.0/16}}`)
	way := newLine(unlimited)
	running := follow(t, kube.Options{Dial: way.dial}).synced()
	running.gets(policy.ZoneNodes, "10.0.0.5", "10.0.0.6", apiAddress)
	time.Sleep(time.Second) // a watch that ends sooner is not resumed

	// The follower misses these changes, and the restart wipes the history from which its watch would resume.
	way.budget.Store(0)
	remove(t, nodesPath, "leaves")
	create(t, nodesPath, node("joins", "10.0.0.7"))
	start := stopAPI(t)

	restarted, fresh := follow(t, kube.Options{Saved: savedFacts()}), follow(t, kube.Options{})
	restarted.has(policy.ZoneNodes, "10.0.0.5", "10.0.0.66")
	for _, f := range []*follower{running, restarted, fresh} {
		f.says(kube.NoteAPI, api.Address().String(), "cannot be reached")
	}
	running.has(policy.ZoneNodes, "10.0.0.5", "10.0.0.6", apiAddress)
	restarted.has(policy.ZoneNodes, "10.0.0.5", "10.0.0.66")
	labtest.Check(t, equal("saved label", restarted.Facts().Labels["role"], "saved"))
	fresh.doesNotKnow(policy.ZoneNodes, policy.ZoneControlPlane, policy.ZonePods, policy.ZoneServices)
	if fresh.says(kube.NoteAPI, "connection refused"); fresh.Synced() {
		t.Error("a follower is in sync with an API that is down")
	}

	start()
	// It asked all through the start, when custom resources are not served yet.
	labtest.Check(t, equal("the saved pod range or the pool holds", len(restarted.Facts().Zones[policy.ZonePods]) > 0, true))
	way.budget.Store(unlimited)
	for _, f := range []*follower{running, restarted, fresh} {
		f.gets(policy.ZoneNodes, "10.0.0.5", "10.0.0.7", apiAddress)
		f.gets(policy.ZonePods, "192.168.0.0/16")
		f.saysNothing()
		if loud := strings.Count(f.log(), "\n") - strings.Count(f.log(), "level=DEBUG"); loud > 6 {
			t.Errorf("the outage made %d log lines above the debug level", loud)
		}
	}
	labtest.Check(t, equal("the watch expired", strings.Contains(running.log(), "too old resource version"), true))
}

func TestAPartialListAddsMembersAndRemovesNone(t *testing.T) {
	const bulk, bytesEach = 350, 3000 // several pages, and about 1 MB however it is compressed
	all := []string{apiAddress}
	for i := range bulk {
		all = append(all, fmt.Sprintf("10.1.%d.%d", i/250, i%250+1))
	}
	t.Cleanup(func() { must(t, http.MethodDelete, nodesPath, nil) })
	inParallel(t, bulk, func(i int) error {
		n, filler := node(fmt.Sprintf("bulk-%03d", i), all[i+1]), make([]byte, bytesEach)
		_, _ = rand.Read(filler)
		n.Annotations["filler"] = base64.StdEncoding.EncodeToString(filler)
		_, err := send(http.MethodPost, nodesPath, n)
		return err
	})

	breakOff := func(t *testing.T, wantPages bool) *follower {
		way := newLine(bulk * bytesEach * 2 / 3)
		f, fresh := follow(t, kube.Options{Saved: savedFacts(), Dial: way.dial}), follow(t, kube.Options{Dial: way.dial})
		labtest.Eventually(t, func() error { return equal("members were added", len(f.Facts().Zones[policy.ZoneNodes]) > 50, true) })
		if wantPages {
			labtest.Check(t, equal("the stream was refused", strings.Contains(f.log(), "sendInitialEvents is forbidden"), true))
		}
		time.Sleep(time.Second) // for the list to break off
		seen := f.Facts().Zones[policy.ZoneNodes]
		labtest.Check(t, equal("the saved member holds", slices.Contains(seen, prefixes("10.0.0.66")[0]), true))
		f.has(policy.ZonePods, "10.244.66.0/24")
		fresh.doesNotKnow(policy.ZoneNodes, policy.ZonePods)

		way.budget.Store(unlimited)
		f.gets(policy.ZoneNodes, all...)
		return f.synced()
	}
	t.Run("streamed", func(t *testing.T) { breakOff(t, false) })
	t.Run("paged, on an older API", func(t *testing.T) {
		t.Cleanup(func() { stopAPI(t) })
		stopAPI(t)("--emulated-version=1.31") // no streaming lists, and no ServiceCIDR
		breakOff(t, true).has(policy.ZoneServices)
	})
}

func TestAForbiddenListHoldsOnlyItsOwnZones(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5", "10.244.1.0/24"))
	define(t, calicoPath, "IPPool")
	kubeconfig, err := api.Kubeconfig("limited")
	labtest.Check(t, err)
	grant(t, "limited", "all-but-calico", `[{apiGroups: ["", discovery.k8s.io, networking.k8s.io, cilium.io], resources: ["*"], verbs: [list, watch]}]`)

	f, fresh := follow(t, kube.Options{Kubeconfig: kubeconfig, Saved: savedFacts()}), follow(t, kube.Options{Kubeconfig: kubeconfig})
	f.says(kube.NoteAPI, "cannot list ippools.crd.projectcalico.org", "ClusterRole")
	f.gets(policy.ZoneNodes, "10.0.0.5", apiAddress)
	f.has(policy.ZonePods, "10.244.66.0/24", "10.244.1.0/24")
	fresh.gets(policy.ZoneNodes, "10.0.0.5", apiAddress)
	fresh.doesNotKnow(policy.ZonePods)

	grant(t, "limited", "calico", `[{apiGroups: [crd.projectcalico.org], resources: [ippools], verbs: [list, watch]}]`)
	f.gets(policy.ZonePods, "10.244.1.0/24") // with no right to Calico's other group, which is not served
	f.saysNothing()
}

func TestAKubeconfigMayComeLateAndBeRenewed(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5"))
	path := filepath.Join(t.TempDir(), "late")
	f := follow(t, kube.Options{Kubeconfig: path, Saved: savedFacts()})
	f.says(kube.NoteAPI, path, "--kubeconfig")
	f.has(policy.ZoneNodes, "10.0.0.5", "10.0.0.66")

	writeKubeconfig(t, path, "expired")
	f.says(kube.NoteAPI, "cannot list nodes", "renew the token")
	f.has(policy.ZoneNodes, "10.0.0.5", "10.0.0.66")

	writeKubeconfig(t, path, directToken)
	f.gets(policy.ZoneNodes, "10.0.0.5", apiAddress)
	f.saysNothing()
}
