package kube

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"portguard/internal/addrset"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

// The names of lists, or how they start. They are part of the published format.
const (
	zoneList      = "zones/"
	fromNodesList = "fromNodes/"
	fromPodsList  = "fromPods/"
	podHostsList  = "podHosts/"
	// podAddressList holds the pods that lie outside podRangeList.
	podAddressList = "podAddresses"
	podRangeList   = zoneList + policy.ZonePods
	// ingressList holds the addresses that load balancers gave Services, and externalIPList those that Services claim.
	ingressList    = "loadBalancers/ingress"
	externalIPList = "loadBalancers/externalIPs"
)

type (
	list  = publication.List
	group = publication.Group
)

// census is what the view says of the cluster, before that is reconciled with what was known.
type census struct {
	lists map[string]list
	// unmatched holds the Node selectors that are known to match no Node.
	unmatched []string
	notes     []Note
	roster    roster
	// pods holds, by the list's name, the pods that were put on it, and podRanges what podAddressList was held against.
	pods      map[string][]*record
	podRanges addrset.Set
}

// takeCensus counts the members in the objects themselves, for direct mode and for the controller. The caller holds mu.
func (c *Cluster) takeCensus() *census {
	v, found := &c.view, &census{lists: map[string]list{}, pods: map[string][]*record{}}
	var servers, serviceRanges []group
	for r := range v.records(apiEndpoints) {
		servers = append(servers, group{Owner: r.name, Members: r.addresses})
	}
	for r := range v.records(serviceCIDRs) {
		serviceRanges = append(serviceRanges, group{Owner: r.name, Members: r.ranges})
	}
	machines := func(matches func(*record) bool) list {
		return list{Groups: append(v.nodeAddresses(matches), servers...), Complete: v.complete(nodes, ciliumNodes, apiEndpoints)}
	}
	all := machines(func(*record) bool { return true })
	all.Named, found.roster.groups = true, all.Groups
	found.lists[zoneList+policy.ZoneNodes] = all
	found.lists[zoneList+policy.ZoneControlPlane] = machines(func(node *record) bool { return node.controlPlane })
	found.lists[zoneList+policy.ZoneServices] = list{Groups: serviceRanges, Complete: v.complete(serviceCIDRs)}
	c.countSelectedNodes(found)
	c.countPods(found)
	c.countSelectedPods(found)
	v.countLoadBalancers(found)
	if refusals := v.refusals(); len(refusals) > 0 {
		found.notef(NoteRefused, "not taken as members: %s; correct the object, or list the range in the policy file if it is meant", firstFew(refusals))
	}
	v.restartTurnover(allPods, namespaces)
	return found
}

func (s *census) notef(name, format string, args ...any) {
	s.notes = append(s.notes, notef(name, format, args...))
}

// parse returns nil for a text that is no selector, whose zone then stays unknown.
func (s *census) parse(key, text string) labels.Selector {
	selector, err := labels.Parse(text)
	if err != nil {
		s.notef(NoteSelector, "%s %q is not a label selector: %v", key, text, err)
		return nil
	}
	return selector
}

func (c *Cluster) countSelectedNodes(found *census) {
	for _, text := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(c.needs.FromNodes, c.needs.OnNodes)))) {
		selector := found.parse("fromNodes", text)
		if selector == nil {
			continue
		}
		matching := c.view.nodeAddresses(func(node *record) bool { return selector.Matches(&node.labels) })
		if slices.Contains(c.needs.FromNodes, text) {
			found.lists[fromNodesList+text] = list{Groups: matching, Complete: c.view.complete(nodes, ciliumNodes)}
		}
		if len(matching) == 0 && c.view.complete(nodes) {
			found.unmatched = append(found.unmatched, text)
		}
	}
}

// nodeAddresses returns at least one group for each Node that matches.
func (v *view) nodeAddresses(matches func(*record) bool) (groups []group) {
	for node := range v.records(nodes) {
		if matches(node) {
			groups = v.appendNode(groups, node)
		}
	}
	return groups
}

// appendNode adds a Node's addresses. A CiliumNode's count only beside the Node of its name.
func (v *view) appendNode(groups []group, node *record) []group {
	if twin := v.record(ciliumNodes, node.name); twin != nil {
		groups = append(groups, group{Owner: node.name, Members: twin.addresses})
	}
	return append(groups, group{Owner: node.name, Members: node.addresses})
}

func (c *Cluster) countSelectedPods(found *census) {
	v := &c.view
	for _, selector := range c.needs.FromPods {
		ofNamespace, ofPod := found.parse("fromPods", selector.Namespaces), found.parse("fromPods", selector.Pods)
		if ofNamespace == nil || ofPod == nil {
			continue
		}
		pods := list{Complete: v.complete(allPods) && (ofNamespace.Empty() || v.complete(namespaces))}
		hosts := list{Complete: pods.Complete && v.complete(nodes, ciliumNodes)}
		var picked []*record
		for pod := range c.candidatePods(fromPodsList+selector.String(), ofNamespace.Empty() || v.unchanged(namespaces)) {
			if pod.node == "" || !ofPod.Matches(&pod.labels) || !v.namespaceMatches(pod, ofNamespace) {
				continue
			}
			picked, pods.Groups = append(picked, pod), append(pods.Groups, group{Owner: pod.node, Members: pod.addresses})
			if node := v.record(nodes, pod.node); node != nil {
				hosts.Groups = v.appendNode(hosts.Groups, node)
			}
		}
		found.lists[fromPodsList+selector.String()], found.lists[podHostsList+selector.String()] = pods, hosts
		found.pods[fromPodsList+selector.String()] = picked
	}
}

func (v *view) namespaceMatches(pod *record, selector labels.Selector) bool {
	if selector.Empty() {
		return true
	}
	name, _, _ := strings.Cut(pod.name, "/")
	namespace := v.record(namespaces, name)
	return namespace != nil && selector.Matches(&namespace.labels)
}

func (v *view) refusals() (found []string) {
	for _, kind := range append([]kind{apiEndpoints, serviceCIDRs, services}, podRangeKinds...) {
		for r := range v.records(kind) {
			if len(r.refused) > 0 {
				found = append(found, fmt.Sprintf("%s %s: %s", resources[kind].kind, r.name, strings.Join(r.refused, ", ")))
			}
		}
	}
	slices.Sort(found)
	return found
}
