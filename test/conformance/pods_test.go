package conformance

import (
	"fmt"
	stdnet "net"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

const (
	chartDefault  = "kubernetes: {enabled: true}\nprofiles: [kubernetes, flannel]\n"
	podsUnguarded = "kubernetes: {enabled: true, guardPods: false}\nprofiles: [kubernetes, flannel]\n"
	scrapersOnly  = chartDefault + `
zones:
  scrapers: {fromPods: {namespaces: team=monitoring}}
rules:
  - {name: read-only, ports: [10255], allow: [scrapers]}
`
)

// scraper is a second pod on the node, which `fromPods` picks. gateway is the node's address on the pods' link.
var (
	scraper = map[family]netip.Addr{v4: ip("10.244.1.8"), v6: ip("fd00:244:0:1::8")}
	gateway = map[family]netip.Addr{v4: ip("10.244.1.1"), v6: ip("fd00:244:0:1::1")}
)

// twoNodes is what the API says of a lab.Topology whose Node is a worker, and whose Member is the control plane.
func twoNodes() policy.Facts {
	worker, controlPlane := policytest.Prefixes("10.0.0.5/32", "fd00::5/128"), policytest.Prefixes("10.0.0.6/32", "fd00::6/128")
	scrapers := policy.PodSelector{Namespaces: "team=monitoring"}.String()
	return policy.Facts{
		Zones: map[string][]netip.Prefix{
			policy.ZoneNodes: slices.Concat(worker, controlPlane), policy.ZoneControlPlane: controlPlane,
			policy.ZonePods: policytest.Prefixes(lab.Pods4, lab.Pods6), policy.ZoneServices: {},
		},
		FromNodes:   map[string][]netip.Prefix{"tier=control-plane": controlPlane, "tier=worker": worker},
		FromPods:    map[string][]netip.Prefix{scrapers: policytest.Prefixes("10.244.1.8/32", "fd00:244:0:1::8/128")},
		PodHosts:    map[string][]netip.Prefix{scrapers: worker},
		Labels:      map[string]string{"tier": "worker"},
		LabelsKnown: true,
	}
}

// withPods is withSockets for a worker that masquerades all that it forwards to eth0.
func withPods(t *testing.T, test func(worker *node, net *lab.Topology), chosen ...layers) {
	t.Helper()
	if len(chosen) == 0 {
		chosen = []layers{bothLayers}
	}
	withSockets(t, func(worker *node, net *lab.Topology) {
		worker.facts = twoNodes()
		worker.foreignRule(worker.Namespace, nftables.Chain{
			Name: "cni", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
		}, &expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("eth0\x00")}, &expr.Masq{})
		test(worker, net)
	}, chosen...)
}

// controlPlane returns the guard of the worker's peer.
func (n *node) controlPlane(net *lab.Topology) *node {
	peer := newNode(n.t, net.Member.Namespace, n.layers, labtest.BPFFS(n.t))
	peer.facts = twoNodes()
	peer.facts.Labels = map[string]string{"tier": "control-plane"}
	return peer
}

func (n *node) startScraper(net *lab.Topology) {
	n.must(net.Pod.Address("eth0", scraper[v4].String()+"/32", scraper[v6].String()+"/128"))
}

func podDials(net *lab.Topology, network string, from, to netip.Addr, port uint16) probe {
	return dialsFrom(net.Pod, network, at(from, 0), at(to, port))
}

func TestAMasqueradedPodPassesForItsNodeUntilItIsGuarded(t *testing.T) {
	withPods(t, func(worker *node, net *lab.Topology) {
		worker.echo(net.Member, 2379, 8472, 10250, openPort)
		worker.echo(net.Node, 2379)
		worker.echo(net.Outsider, 2379)
		wants := dualStack(func(f family) []want {
			return []want{
				podDials(net, "tcp", f.pod, f.member, 2379).droppedBy("etcd/members"),
				podDials(net, "udp", f.pod, f.member, 8472).droppedBy("flannel/vxlan"),
				podDials(net, "tcp", f.pod, f.member, 10250).passes(),
				podDials(net, "udp", f.pod, f.member, 2379).passes(),
				podDials(net, "tcp", f.pod, f.member, openPort).passes(),
				podDials(net, "tcp", f.pod, f.outsider, 2379).passes(),
				dials(net.Node, "tcp", at(f.member, 2379)).passes(),
				dials(net.Node, "udp", at(f.member, 8472)).passes(),
				dialsFrom(net.Node, "tcp", at(gateway[f], 0), at(f.member, 2379)).passes(),
			}
		})
		wants = append(wants, dualStack(func(f family) []want {
			return []want{podDials(net, "tcp", f.pod, f.node, 2379).droppedBy("etcd/members")}
		})...)
		controlPlane := worker.controlPlane(net)
		controlPlane.apply(chartDefault)
		worker.apply(podsUnguarded)
		worker.expect(escaping(wants)...)

		worker.apply(chartDefault)
		worker.forgetFlows()
		worker.expect(wants...)
		worker.inStep()
		if gaps := worker.status().Gaps; slices.ContainsFunc(gaps, func(gap loader.Gap) bool { return gap.Name == "pod-bypass" }) {
			t.Errorf("the gaps are %v", gaps)
		}
		worker.apply(podsUnguarded)
		worker.expect(escaping(wants)...)
		worker.inStep()
	}, bothLayers, nftablesAlone)
}

func TestOnlyPickedPodsPassMasqueradedOrNot(t *testing.T) {
	withPods(t, func(worker *node, net *lab.Topology) {
		worker.startScraper(net)
		worker.echo(net.Member, 10255)
		worker.echo(net.Node, 10255)
		scraping := func(f family, to netip.Addr) []want {
			return []want{podDials(net, "tcp", f.pod, to, 10255).droppedBy("read-only"), podDials(net, "tcp", scraper[f], to, 10255).passes()}
		}
		remote := dualStack(func(f family) []want { return scraping(f, f.member) })
		controlPlane := worker.controlPlane(net)
		controlPlane.check(scrapersOnly, escaping(remote)...)
		worker.check(scrapersOnly, append(dualStack(func(f family) []want { return scraping(f, f.node) }), remote...)...)

		// With no masquerade and no conntrack, the destination sees the pod and judges it.
		worker.nftables(worker.Namespace, func(conn *nftables.Conn) { conn.DelTable(foreignTable) })
		controlPlane.expect(remote...)
	})
}

func TestPodsAreJudgedByTheRulesOfTheirDestination(t *testing.T) {
	const text = `
kubernetes: {enabled: true}
zones:
  scrapers: {fromPods: {namespaces: team=monitoring}, via: eth0}
rules:
  - {name: etcd, ports: [2379], allow: [nodes], onNodes: tier=control-plane}
  - {name: exporter, ports: [9100], allow: [cluster], onNodes: tier=control-plane}
  - {name: workers, ports: [9100, 9200], allow: [nodes], onNodes: tier=worker}
  - {name: trial, ports: [9300], allow: [nodes], mode: audit}
  - {name: tied, ports: [10255], allow: [scrapers]}
  - {name: api, ports: [6443], allow: [nodes]}
`
	withPods(t, func(worker *node, net *lab.Topology) {
		worker.startScraper(net)
		worker.echo(net.Member, 2379, 6443, 9100, 9200, 9300, 10255)
		wants := dualStack(func(f family) []want {
			return []want{
				podDials(net, "tcp", f.pod, f.member, 2379).droppedBy("etcd"),
				podDials(net, "tcp", f.pod, f.member, 9100).passes(),
				podDials(net, "tcp", f.pod, f.member, 9200).passes(),
				podDials(net, "tcp", f.pod, f.member, 9300).auditedBy("trial"),
				podDials(net, "tcp", f.pod, f.member, 6443).passes(),
				podDials(net, "tcp", f.pod, f.member, 10255).droppedBy("tied"),
				podDials(net, "tcp", scraper[f], f.member, 10255).passes(),
			}
		})
		worker.controlPlane(net).apply(text)
		worker.check(text, wants...)
		if rules := worker.status().Rules; !slices.ContainsFunc(rules, func(r loader.RuleStatus) bool { return r.Name == "etcd" && r.Dropped >= 2 }) {
			t.Errorf("status does not count the rule of the other node: %+v", rules)
		}

		worker.apply("mode: audit\n" + text)
		worker.expect(dualStack(func(f family) []want { return []want{podDials(net, "tcp", f.pod, f.member, 2379).auditedBy("etcd")} })...)
	})
}

func TestAServiceIsJudgedWhereItLeads(t *testing.T) {
	withPods(t, func(worker *node, net *lab.Topology) {
		worker.echo(net.Member, 2379, openPort)
		const nodePort = 30379
		for _, f := range families {
			worker.dnat(worker.Namespace, nodePort, at(f.member, 2379))
			worker.dnat(worker.Namespace, 2380, at(f.member, openPort))
		}
		worker.check(chartDefault, dualStack(func(f family) []want {
			return []want{
				podDials(net, "tcp", f.pod, f.spare, nodePort).droppedBy("etcd/members"),
				podDials(net, "tcp", f.pod, f.spare, 2380).passes(),
				dials(net.Outsider, "tcp", at(f.node, nodePort)).passes(),
			}
		})...)
	})
}

func TestAnIPVSServiceIsJudgedWhereItLeads(t *testing.T) {
	needGuest(t)
	withPods(t, func(worker *node, net *lab.Topology) {
		worker.echo(net.Member, 2379)
		worker.must(worker.Add(&netlink.Dummy{LinkAttrs: lab.Named(host.ServiceLink)}, spareAddresses...))
		for _, f := range families {
			worker.ipvs(at(f.spare, 80), at(f.member, 2379))
		}
		worker.must(worker.Sysctl("net.ipv4.vs.conntrack=1"))
		worker.check(chartDefault, dualStack(func(f family) []want {
			return []want{podDials(net, "tcp", f.pod, f.spare, 80).droppedBy("etcd/members")}
		})...)
	})
}

func TestAPodsRepliesToAGuardedPortPass(t *testing.T) {
	withPods(t, func(worker *node, net *lab.Topology) {
		worker.echo(net.Pod, openPort)
		worker.apply(chartDefault)
		for _, f := range families {
			worker.expect(
				dialsFrom(net.Member, "tcp", fromPort(2379), at(f.pod, openPort)).passes(),
				dialsFrom(net.Member, "udp", fromPort(8472), at(f.pod, openPort)).passes(),
			)
		}
	})
}

func TestADroppedPodIsReported(t *testing.T) {
	withPods(t, func(worker *node, net *lab.Topology) {
		worker.apply(chartDefault)
		events := worker.follow()
		for _, f := range families {
			from, to := at(f.pod, 20000), at(f.member, 8472)
			conn := labtest.Keep(t, func() (stdnet.Conn, error) { return net.Pod.DialFrom(t.Context(), "udp", from, to) })
			labtest.Eventually(t, func() error {
				_, _ = conn.Write([]byte("?"))
				if got, _ := eventFrom(events, from); got.Rule != policy.IDOf("flannel/vxlan") || got.Action != policy.Drop || got.Destination != to {
					return fmt.Errorf("the event is %+v", got)
				}
				return nil
			})
		}
	})
}

func TestThePodGuardLeavesConntrackOff(t *testing.T) {
	withSockets(t, func(worker *node, net *lab.Topology) {
		worker.facts = twoNodes()
		worker.echo(net.Member, 2379, 10250)
		worker.controlPlane(net).check(chartDefault, dualStack(func(f family) []want {
			return []want{dials(net.Pod, "tcp", at(f.member, 2379)).droppedBy("etcd/members")}
		})...)
		worker.check(chartDefault, dualStack(func(f family) []want { return []want{dials(net.Pod, "tcp", at(f.member, 10250)).passes()} })...)
		for _, version := range []netlink.InetFamily{netlink.FAMILY_V4, netlink.FAMILY_V6} {
			flows, err := lab.Get(worker.Namespace, func() ([]*netlink.ConntrackFlow, error) {
				return netlink.ConntrackTableList(netlink.ConntrackTable, version)
			})
			if err != nil || len(flows) > 0 {
				t.Errorf("conntrack holds %v: %v", flows, err)
			}
		}
	}, bothLayers)
}

func TestStatusSaysWherePodsEscape(t *testing.T) {
	withPods(t, func(worker *node, _ *lab.Topology) {
		if worker.hasFallback() {
			worker.must(lab.Veth(worker.Namespace, "cilium_host", worker.Namespace, "cilium_net"))
		}
		worker.apply(chartDefault)
		worker.admitsGap("pod-bypass")
	}, bothLayers, tcAlone)
}
