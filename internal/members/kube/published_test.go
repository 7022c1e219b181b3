package kube

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

// subscriber is a daemon's Cluster, and a controller's hand on its two shards.
type subscriber struct {
	*Cluster
	t       testing.TB
	digests []string
}

func newSubscriber(t testing.TB) *subscriber {
	s := &subscriber{Cluster: offline(t, Options{Members: Published}), t: t, digests: make([]string, 2)}
	give(t, s.Cluster, publishedParts)
	return s
}

func (s *subscriber) write(name string, part any) (digest string) {
	encoded, err := publication.Encode(part)
	if err != nil {
		s.t.Fatal(err)
	}
	return s.store(name, encoded)
}

// publish writes the shards that have changed.
func (s *subscriber) publish(shards [publication.Shards]publication.Encoded) {
	for number, shard := range shards {
		if s.digests[number] != shard.Digest {
			s.digests[number] = s.store(publication.ShardName(publication.DefaultName, number), shard)
		}
	}
}

func (s *subscriber) store(name string, encoded publication.Encoded) (digest string) {
	store{s.Cluster, publishedParts, s.view[publishedParts]}.put(&corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.options.Namespace, Name: name, Labels: map[string]string{publication.Label: publication.DefaultName}},
		BinaryData: map[string][]byte{publication.Key: encoded.Data},
	})
	s.update(func() {})
	return encoded.Digest
}

func (s *subscriber) writeShard(number int, address string) {
	shard := publication.Shard{zoneList + policy.ZoneNodes: {netip.MustParsePrefix(address + "/32")}}
	s.digests[number] = s.write(publication.ShardName(publication.DefaultName, number), shard)
}

func (s *subscriber) writeIndex(clockError time.Duration, complete ...string) {
	s.write(publication.DefaultName, &publication.Index{
		Version: publication.Version, Renewed: time.Now().Add(clockError), ValidSeconds: 180, Shards: s.digests, Complete: complete,
	})
}

// expect lets time pass, and then checks the nodes and the gap.
func (s *subscriber) expect(after time.Duration, nodes, gap string) {
	s.t.Helper()
	time.Sleep(after)
	synctest.Wait()
	expectZone(s.t, s.Facts(), policy.ZoneNodes, nodes)
	if notes := s.Notes(); (len(notes) == 0) != (gap == "") || !strings.Contains(fmt.Sprint(notes), gap) {
		s.t.Errorf("got the gaps %v, want %q", notes, gap)
	}
}

func TestOnlyAWholeAndFreshPublicationRemoves(t *testing.T) {
	const all = zoneList + policy.ZoneNodes
	synctest.Test(t, func(t *testing.T) {
		s := newSubscriber(t)
		s.writeShard(0, "10.0.0.1")
		s.writeShard(1, "10.0.0.2")
		s.expect(0, "unknown", "does not exist")
		s.writeIndex(0, all)
		s.write(publication.DefaultName+"-32", publication.Shard{all: {netip.MustParsePrefix("203.0.113.9/32")}})
		s.expect(0, "10.0.0.1 10.0.0.2", "")

		s.writeShard(1, "10.0.0.3")
		s.expect(partialGrace-time.Second, "10.0.0.1 10.0.0.2 10.0.0.3", "")
		s.expect(time.Second, "10.0.0.1 10.0.0.2 10.0.0.3", "half written")
		s.writeIndex(0) // from a controller that could not list every origin
		s.expect(0, "10.0.0.1 10.0.0.2 10.0.0.3", "")
		s.writeIndex(0, all)
		s.expect(179*time.Second, "10.0.0.1 10.0.0.3", "")
		s.expect(time.Second, "10.0.0.1 10.0.0.3", "has not been renewed for over 3m0s")
	})
}

func TestTheControllersClockMayBeWrong(t *testing.T) {
	for _, clockError := range []time.Duration{-time.Hour, time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			s := newSubscriber(t)
			s.writeShard(0, "10.0.0.1")
			s.writeShard(1, "10.0.0.2")
			s.writeIndex(clockError, zoneList+policy.ZoneNodes)
			time.Sleep(time.Minute)
			s.writeIndex(clockError, zoneList+policy.ZoneNodes)
			s.expect(179*time.Second, "10.0.0.1 10.0.0.2", "")
			s.expect(time.Second, "10.0.0.1 10.0.0.2", "has not been renewed")
		})
	}
}

func TestEachSourceFollowsOnlyWhatItNeeds(t *testing.T) {
	direct := []kind{nodes, ownNode, apiEndpoints, serviceCIDRs, calicoPools, ciliumNodes, allPods}
	picking := func(s policy.PodSelector) Needs {
		return Needs{Selectors: publication.Selectors{FromPods: []policy.PodSelector{s}}}
	}
	for name, test := range map[string]struct {
		Options
		want []kind
	}{
		"published":                {Options{Members: Published, Needs: picking(policy.PodSelector{Namespaces: "a"})}, []kind{ownNode, publishedParts}},
		"no members":               {Options{Members: Published, Needs: Needs{OwnNodeOnly: true}}, []kind{ownNode}},
		"direct":                   {Options{}, direct},
		"direct, with pods":        {Options{Needs: picking(policy.PodSelector{Pods: "a"})}, direct},
		"direct, with Services":    {Options{Needs: balancing}, append(direct, services)},
		"published, with Services": {Options{Members: Published, Needs: balancing}, []kind{ownNode, publishedParts}},
		"direct, with spaces":      {Options{Needs: picking(policy.PodSelector{Namespaces: "a"})}, append(direct, namespaces)},
	} {
		c := offline(t, test.Options)
		for k := range kinds {
			if follows := c.view[k] != nil; follows != slices.Contains(test.want, k) {
				t.Errorf("%s: following kind %d (%s) is %t", name, k, &resources[k], follows)
			}
		}
	}
}

// The addresses are all that such a node knows of the pods, and losing them would hold every later change.
func TestPodAddressesOutlastTheRightToListPods(t *testing.T) {
	saved := policy.Facts{
		Zones: map[string][]netip.Prefix{policy.ZonePods: {}}, PodsListed: true, PodAddresses: []netip.Prefix{netip.MustParsePrefix("10.64.0.7/32")},
	}
	c := offline(t, Options{Saved: saved})
	store{c, allPods, c.view[allPods]}.setRefused(true, true)
	for _, k := range []kind{nodes, ciliumNodes, calicoPools, calicoV3Pools} {
		if give(t, c, k); !c.Facts().PodsListed || joined(c.Facts().PodAddresses) != "10.64.0.7" {
			t.Fatalf("after kind %d the facts are %+v", k, c.Facts())
		}
	}
	c.SetNeeds(Needs{ListsPods: true})
	if facts := c.Facts(); facts.PodsListed || len(facts.PodAddresses) > 0 {
		t.Errorf("with a range in the file the facts are %+v", facts)
	}
}

func TestTheControllerDoesNotVouchForAKindThatItIsRefused(t *testing.T) {
	c := offline(t, Options{Publishing: true})
	for _, k := range []kind{nodes, ciliumNodes, apiEndpoints, serviceCIDRs} {
		give(t, c, k)
	}
	for _, err := range []error{nil, apierrors.NewForbidden(corev1.Resource("nodes"), "", errors.New("no rule")), nil} {
		newMirror(store{c, nodes, c.view[nodes]}).note("watch", err)
		c.refresh()
		if lists := c.Survey().Lists; lists[zoneList+policy.ZoneNodes].Complete != (err == nil) || !lists[zoneList+policy.ZoneServices].Complete {
			t.Errorf("after %v the lists are %v", err, lists)
		}
	}
}
