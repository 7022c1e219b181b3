package nft

import (
	"fmt"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// podChain translates nothing. It has the type nat because such a chain sees just what a masquerade sees: the first
// packet of each tracked flow, after DNAT and IPVS. So no reply is judged, no other packet pays, and conntrack
// stays off where it is off. It runs before the CNI's chains (priority 100), since the first to translate is the last to run.
const (
	podChain    = "before_masquerade"
	podPriority = -190
)

// addPodGuard judges the flows that pods open to other nodes.
func (l *layout) addPodGuard(g *policy.PodGuard) {
	if len(g.Rules) == 0 {
		return
	}
	base, byPort := l.typedChain("nat", podChain, unix.NF_INET_POST_ROUTING, podPriority), l.chain("pod_ports")
	l.whereIn(base, arriving.peer, policy.IPSet{Name: "(pods)", Zone: policy.ZonePods, Members: g.Pods}, goTo(byPort.name))
	var pings [len(families)]*chain
	for i, f := range families {
		pings[i] = l.chain("pod_ping" + f.suffix)
		byPort.add("", f.icmpIs(f.echoRequest), goTo(pings[i].name))
	}
	for i, r := range g.Rules {
		decide := accept()
		if !r.Public {
			decide = goTo(l.addPodRule(r))
		}
		byNode := l.chain(fmt.Sprintf("pod_nodes_%d", i))
		l.whereIn(byNode, leaving.peer, policy.IPSet{Name: "(nodes)", Members: r.Nodes}, decide)
		for _, protocol := range withPorts(r.Ports) {
			ports := portSet("pod_ports", only(r.Ports, protocol), 0)
			byPort.add(r.Name, isProtocol(protocol), arriving.localPort(), isIn(l.use(ports)), jump(byNode.name))
		}
		if named := withoutPing(portless(r.Ports)); len(named) > 0 {
			byPort.add(r.Name, l.isOneOf(named), jump(byNode.name))
		}
		for i, f := range families {
			if r.Names(f.ping, 0) {
				pings[i].add(r.Name, jump(byNode.name))
			}
		}
	}
}

func (l *layout) addPodRule(r policy.PodRule) string {
	c := l.chain(ruleItem("pod_rule", r.Name))
	l.whereIn(c, arriving.peer, policy.IPSet{Name: "(admitted)", Zone: policy.ZonePods, Members: r.Admitted}, accept())
	c.add("the node's own address in the pod range", routeType(expr.Fib{FlagSADDR: true}), equals(hostOrder(unix.RTN_LOCAL)...), accept())
	if r.Enforces() {
		countDropped(c, r.Name, drop())
	} else {
		l.countAudited(c, r.Name)
	}
	return c.name
}
