// Package policy says what a policy means: a Policy and the cluster's facts give a Ruleset, and a Ruleset
// and a packet give a verdict. It knows neither the file's syntax, the kernel nor a Kubernetes client.
package policy

import (
	"cmp"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"portguard/internal/addrset"
)

// Policy is a checked policy file with its zone files read. To override a setting, change a copy.
type Policy struct {
	Mode     Mode
	FastPath FastPath
	Fallback Fallback
	// Interfaces holds path.Match patterns for where the fast path attaches; empty means the default.
	Interfaces []string
	// Labels holds this node's labels, which win over those from Kubernetes.
	Labels map[string]string
	// Kubernetes is set if the API adds members to the zones.
	Kubernetes bool
	// GuardPods is set, only with Kubernetes, if this node judges what its pods send to other nodes.
	GuardPods bool
	// LoadBalancers is set, only with Kubernetes, if the Services' addresses are added to Addresses.
	LoadBalancers bool
	// NodePorts is the TCP part of what `nodeports` stands for.
	NodePorts PortRange
	// Addresses holds destinations that count as this node's although no interface has them.
	Addresses    addrset.Set
	HealthChecks []HealthCheck
	// Files holds the resolved paths of the other files that it names.
	Files []string
	// Prefixes counts the addresses, CIDRs and ranges in all of its files.
	Prefixes int
	Warnings []Problem

	// Start is the place of the whole policy, and FallbackAt that of its `fallback`.
	Start, FallbackAt Position
	Zones             map[string]*ZoneSpec
	// Rules holds the file's own rules, then those of its profiles in their order of precedence.
	Rules []*RuleSpec
	// Default is nil if what no rule names passes. Block is nil or, under Allow, holds whom it drops.
	Default, Block *RuleSpec

	derived *derivedSets
}

// HealthCheck is a local URL whose status is served as /healthz/NAME. Its paths are resolved, and may be empty.
type HealthCheck struct{ Name, URL, CA, Cert, Key string }

// ZoneSpec is a zone as the file defines it.
type ZoneSpec struct {
	Name string
	At   Position
	// Listed is set if the file says who the members are, even if it says "nobody".
	Listed bool
	// HasLists is set if the zone names zone files, feeds or other zones, even empty ones.
	HasLists bool
	Feeds    []Feed
	// Zones holds the zones that it takes in.
	Zones       []ZoneRef
	Description string
	// Members holds the addresses from cidrs and files, with Except taken out.
	Members   addrset.Set
	Except    addrset.Set
	Via       []string
	FromNodes string
	// FromPods is nil if the zone picks no pods.
	FromPods *PodSelector
}

// PodSelector picks pods by their namespace's labels and by their own. An empty selector picks all.
type PodSelector struct {
	Namespaces string `json:"namespaces,omitempty"`
	Pods       string `json:"pods,omitempty"`
}

// String returns the key of Facts.FromPods and Facts.PodHosts, and so must never change.
func (s PodSelector) String() string {
	return fmt.Sprintf("{namespaces: %q, pods: %q}", s.Namespaces, s.Pods)
}

// Compare orders selectors by their texts.
func (s PodSelector) Compare(other PodSelector) int { return cmp.Compare(s.String(), other.String()) }

// RuleSpec is a rule as the file or a profile defines it.
type RuleSpec struct {
	Name    string
	At      Position
	Profile string
	Mode    Mode
	Ports   PortSet
	// NamedAlone holds the EssentialPorts that the rule names outside a range.
	NamedAlone PortSet
	Scope
	Rate   Rate
	Reject bool
	// Allow is the allow list as written; Public, Zones and Inline are what it means.
	Allow  []string
	Public bool
	Zones  []ZoneRef
	Inline addrset.Set
	// OnNodes is nil for a rule that applies everywhere.
	OnNodes            labels.Selector
	NeedsListedMembers bool
	Description        string
}

// ZoneRef is a zone's name, and the place where a rule asks for it.
type ZoneRef struct {
	Name string
	At   Position
}

// specs returns all that names zones: the rules, Default and Block.
func (p *Policy) specs() []*RuleSpec {
	return slices.DeleteFunc(append(slices.Clone(p.Rules), p.Default, p.Block), func(ru *RuleSpec) bool { return ru == nil })
}

// NodeSelectors returns the keys of Facts.FromNodes, sorted: the zones' fromNodes selectors and,
// so that pods are judged by their destination's rules, the rules' onNodes.
func (p *Policy) NodeSelectors() []string {
	var selectors []string
	for _, z := range p.Zones {
		if z.FromNodes != "" {
			selectors = append(selectors, z.FromNodes)
		}
	}
	for _, ru := range p.Rules {
		if p.GuardPods && ru.OnNodes != nil {
			selectors = append(selectors, ru.OnNodes.String())
		}
	}
	slices.Sort(selectors)
	return slices.Compact(selectors)
}

// PodSelectors returns the zones' fromPods selectors, sorted.
func (p *Policy) PodSelectors() []PodSelector {
	var selectors []PodSelector
	for _, z := range p.Zones {
		if z.FromPods != nil {
			selectors = append(selectors, *z.FromPods)
		}
	}
	slices.SortFunc(selectors, PodSelector.Compare)
	return slices.Compact(selectors)
}
