package nft

import (
	"fmt"
	"maps"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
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
	l.whereIn(base, arriving.peer, "(pods)", g.Pods, goTo(byPort.name))
	for i, r := range g.Rules {
		decide := accept()
		if !r.Public {
			decide = goTo(l.addPodRule(r))
		}
		byNode := l.chain(fmt.Sprintf("pod_nodes_%d", i))
		l.whereIn(byNode, leaving.peer, "(nodes)", r.Nodes, decide)
		for _, match := range l.matchDestinationPorts(r.Ports) {
			byPort.add(r.Name, match, jump(byNode.name))
		}
	}
}

func (l *layout) addPodRule(r policy.PodRule) string {
	c := l.chain(ruleItem("pod_rule", r.Name))
	l.whereIn(c, arriving.peer, "(admitted)", r.Admitted, accept())
	c.add("the node's own address in the pod range", routeType(expr.Fib{FlagSADDR: true}), equals(hostOrder(unix.RTN_LOCAL)...), accept())
	if r.Enforces() {
		enforce(c, r.Name)
	} else {
		l.countAudited(c, r.Name)
	}
	return c.name
}

// whereIn tries the shards one by one: three searches in a row could nest too deep, and only first packets come here.
func (l *layout) whereIn(c *chain, address func(family) field, label string, members addrset.Set, action code) {
	for _, f := range families {
		for _, part := range l.shardsOf(policy.IPSet{Name: label, Members: members}, f) {
			c.add("", f.load(address), isIn(l.use(part.set)), action)
		}
	}
}

// matchDestinationPorts returns one match for each protocol.
func (l *layout) matchDestinationPorts(ports []policy.PortRange) (matches []code) {
	byProtocol := map[policy.Protocol][]addrset.Range{}
	for _, r := range ports {
		numbers := addrset.Range{First: addrset.Addr{Lo: uint64(r.First)}, Last: addrset.Addr{Lo: uint64(r.Last)}}
		byProtocol[r.Protocol] = append(byProtocol[r.Protocol], numbers)
	}
	for _, protocol := range slices.Sorted(maps.Keys(byProtocol)) {
		match := isProtocol(protocol)
		if protocol.HasPorts() {
			match = join(match, arriving.localPort(), isIn(l.use(intervalSet("pod_ports", portsKey, byProtocol[protocol]))))
		}
		matches = append(matches, match)
	}
	return matches
}
