package kube

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

func TestACensusOfTheTurnoverAgreesWithAWholeOne(t *testing.T) {
	picked := []policy.PodSelector{{Pods: "app=a0"}, {Namespaces: "team=t0"}}
	c := offline(t, Options{Publishing: true, Needs: Needs{Selectors: publication.Selectors{FromPods: picked}}})
	for k := range kinds {
		if c.view[k] != nil {
			give(t, c, k)
		}
	}
	rng := rand.New(rand.NewPCG(2, 2))
	objects := map[kind]func() string{
		nodes: func() string {
			return fmt.Sprintf(`{metadata: {name: n%d}, spec: {podCIDRs: [10.244.%d.0/24]}}`, rng.IntN(3), rng.IntN(3))
		},
		namespaces: func() string {
			return fmt.Sprintf(`{metadata: {name: s%d, labels: {team: t%d}}}`, rng.IntN(2), rng.IntN(2))
		},
		allPods: func() string {
			return fmt.Sprintf(`{metadata: {name: p%d, namespace: s%d, labels: {app: a%d}}, spec: {nodeName: n%d}, status: {podIPs: [{ip: 10.244.%d.%d}]}}`,
				rng.IntN(4), rng.IntN(2), rng.IntN(2), rng.IntN(3), rng.IntN(3), 1+rng.IntN(200))
		},
	}
	membersOf := func(l list) []netip.Prefix { return slices.Collect(setOf(l).Prefixes()) }
	hadMembers := map[string]bool{}
	for step := range 500 {
		for range 1 + rng.IntN(3) {
			k := []kind{nodes, namespaces, allPods, allPods}[rng.IntN(4)]
			switch s, object := (store{c, k, c.view[k]}), objects[k](); rng.IntN(30) / 2 {
			case 0:
				give(t, c, k, object)
			case 1, 2, 3, 4:
				_ = s.Delete(decode(t, k, object).(metav1.Object))
			default:
				s.put(decode(t, k, object))
			}
		}
		c.refresh()
		whole := (&Cluster{options: c.options, needs: c.needs, view: c.view, census: new(census)}).takeCensus()
		for name, want := range whole.lists {
			got := c.census.lists[name]
			if len(got.Groups) != len(want.Groups) || !slices.Equal(membersOf(got), membersOf(want)) {
				t.Fatalf("step %d: %s is %v, want %v", step, name, got, want)
			}
			hadMembers[name] = hadMembers[name] || len(membersOf(want)) > 0
		}
	}
	for _, name := range []string{podAddressList, fromPodsList + picked[0].String(), fromPodsList + picked[1].String()} {
		if !hadMembers[name] {
			t.Errorf("%s never had a member", name)
		}
	}
}

func TestSortedAgreesWithTheLibrary(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 3))
	for range 200 {
		parts := make([][]netip.Prefix, rng.IntN(8))
		for i := range parts {
			for range rng.IntN(20) {
				parts[i] = append(parts[i], netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(rng.IntN(40))}), 16+rng.IntN(2)))
			}
			if i%2 == 0 {
				slices.SortFunc(parts[i], netip.Prefix.Compare)
			}
		}
		want := slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(parts...)), netip.Prefix.Compare))
		if got := sorted(parts...); got == nil || !slices.Equal(got, want) {
			t.Fatalf("%v came out as %v", parts, got)
		}
	}
}
