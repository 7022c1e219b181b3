package kube

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"portguard/internal/addrset"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

var balancing = Needs{Selectors: publication.Selectors{LoadBalancers: true}}

// giveMembers lists everything but the Services, as an API that has no ServiceCIDRs does.
func giveMembers(t *testing.T, c *Cluster) {
	t.Helper()
	give(t, c, nodes, fmt.Sprintf(sampleNode, 0))
	give(t, c, apiEndpoints, `{endpoints: [{addresses: [192.0.2.1]}]}`)
	give(t, c, allPods, `{metadata: {name: stray}, spec: {nodeName: other}, status: {podIPs: [{ip: 172.16.3.7}]}}`)
	for _, k := range []kind{ownNode, serviceCIDRs, ciliumNodes, calicoPools, calicoV3Pools} {
		give(t, c, k)
	}
}

func expectBalancers(t *testing.T, c *Cluster, want, gap string) {
	t.Helper()
	got := joined(c.Facts().LoadBalancers)
	if !c.Facts().LoadBalancersKnown {
		got = "unknown"
	}
	notes := slices.DeleteFunc(slices.Clone(c.Notes()), func(n Note) bool { return n.Name != NoteLoadBalancers })
	if got != want || (len(notes) == 0) != (gap == "") || !strings.Contains(fmt.Sprint(notes), gap) {
		t.Errorf("got %.200q and the gaps %v, want %.200q and %q", got, notes, want, gap)
	}
}

func TestAServiceCannotClaimWhatIsTheClusters(t *testing.T) {
	needs := balancing
	needs.Machines, needs.Pods, needs.Services = addrset.MustParse("10.0.0.0/24"), addrset.MustParse("10.64.0.0/16"), addrset.MustParse("10.97.0.0/16")
	c := offline(t, Options{Needs: needs})
	const theirs = "10.0.0.5 192.0.2.1 10.244.1.7 172.16.3.7 10.64.0.7 10.96.0.10 10.97.0.7 169.254.20.10"
	give(t, c, services,
		`{metadata: {name: dns}, spec: {clusterIPs: [10.96.0.10]}}`, `{metadata: {name: headless}, spec: {clusterIPs: [None]}}`,
		`{metadata: {name: claims}, spec: {externalIPs: [192.0.2.80, 10.0.0.9, `+strings.ReplaceAll(theirs, " ", ", ")+`]}}`,
		`{metadata: {name: given}, status: {loadBalancer: {ingress: [{ip: 10.0.0.240}, {hostname: a}, {ip: 192.0.2.81, ipMode: Proxy},
  {ip: `+strings.ReplaceAll(theirs, " ", "}, {ip: ")+`}]}}}`)
	expectBalancers(t, c, "unknown", "")
	giveMembers(t, c)
	expectBalancers(t, c, "10.0.0.240 192.0.2.80", "externalIPs 10.0.0.9; list")

	needs.Addresses = addrset.MustParse("10.0.0.9/32")
	c.SetNeeds(needs)
	expectBalancers(t, c, "10.0.0.9 10.0.0.240 192.0.2.80", "")
}

func TestAFloodOfExternalIPsCrowdsOutNoOtherNamespace(t *testing.T) {
	c := offline(t, Options{Needs: balancing})
	giveMembers(t, c)
	give(t, c, services, `{metadata: {namespace: web, name: a}, spec: {externalIPs: [192.0.2.80]}}`)
	ip := netip.MustParseAddr("2001:db8::")
	for i := range maxServiceAddresses / maxAddresses {
		r := &record{name: fmt.Sprint("flood/", i)}
		for range maxAddresses {
			ip = ip.Next()
			r.claimed = append(r.claimed, netip.PrefixFrom(ip, ip.BitLen()))
		}
		c.view[services].records[r.name] = r
	}
	c.update(func() { c.stale = true })
	if got := c.Facts().LoadBalancers; len(got) > maxServiceAddresses || joined(got[:1]) != "192.0.2.80" || !strings.Contains(fmt.Sprint(c.Notes()), "flood/9 and 0 more") {
		t.Errorf("got %d addresses from %s, and the gaps %v", len(got), got[0], c.Notes())
	}
}

func TestASavedLoadBalancerStaysUntilServicesAreListedOrANodeHasIt(t *testing.T) {
	saved := policy.Facts{LoadBalancersKnown: true, LoadBalancers: []netip.Prefix{netip.MustParsePrefix("10.0.0.5/32"), netip.MustParsePrefix("192.0.2.80/32")}}
	saved.Zones = map[string][]netip.Prefix{policy.ZoneNodes: {}, policy.ZoneControlPlane: {}, policy.ZoneServices: {}}
	c := offline(t, Options{Needs: balancing, Saved: saved})
	expectBalancers(t, c, "10.0.0.5 192.0.2.80", "")
	if giveMembers(t, c); c.Synced() {
		t.Error("a command would not wait for the Services")
	}
	store{c, services, c.view[services]}.setRefused(true, true)
	if c.refresh(); !c.Synced() {
		t.Error("the members wait for a right that is missing")
	}
	expectBalancers(t, c, "192.0.2.80", "grant list and watch")
	store{c, services, c.view[services]}.setRefused(false, false)
	give(t, c, services)
	expectBalancers(t, c, "", "")
}

func TestAPartialPublicationRemovesNoLoadBalancer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubscriber(t)
		s.SetNeeds(balancing)
		all := append(balancing.neededLists(), podAddressList, ingressList, externalIPList)
		publish := func(address string) {
			s.digests[0] = s.write(publication.ShardName(publication.DefaultName, 0), publication.Shard{externalIPList: {netip.MustParsePrefix(address + "/32")}})
		}
		publish("192.0.2.80")
		s.writeShard(1, "10.0.0.2")
		s.writeIndex(0, all...)
		publish("192.0.2.81")
		expectBalancers(t, s.Cluster, "192.0.2.80 192.0.2.81", "")
		s.writeIndex(0, all...)
		expectBalancers(t, s.Cluster, "192.0.2.81", "")
	})
}
