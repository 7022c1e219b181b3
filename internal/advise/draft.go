package advise

import (
	"net/netip"
	"slices"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/policy"
)

// The zones of a host that is no part of a cluster.
const zoneLAN, zoneContainers = "lan", "containers"

// Draft is a proposed policy. It only audits.
type Draft struct {
	// Default is the value of that key, or empty if what no rule names stays open.
	Default string `json:"default"`
	// Profiles is empty unless the host is part of a cluster.
	Profiles []Item `json:"profiles"`
	// Nodes and Pods hold the members of NodesZone and PodsZone.
	Nodes     []Item    `json:"nodes"`
	Pods      []Item    `json:"pods"`
	NodesZone DraftZone `json:"nodesZone"`
	PodsZone  DraftZone `json:"podsZone"`
	// Addresses holds the destinations that NAT takes in although no interface has them.
	Addresses []string `json:"addresses"`
	// Rules guard the known private ports that no profile does and, with a Default, admit the others.
	Rules []DraftRule `json:"rules"`
	// Routed holds other networks that the host knows. They are not trusted.
	Routed []Item `json:"routed"`
	// Open and Closed hold the ports that answer beyond localhost and that no rule names, without a Default and with one.
	Open   []Item `json:"open"`
	Closed []Item `json:"closed"`
}

// Item is a value and the evidence for it, in which foreign text is already quoted.
type Item struct {
	Value  string `json:"value"`
	Reason string `json:"reason"`
}

// DraftZone is a zone's name, and the interfaces to which it is tied.
type DraftZone struct {
	Name string   `json:"name"`
	Via  []string `json:"via"`
}

// NewDraft drafts a policy. With defaultDrop, it closes all that does not listen now.
func NewDraft(h *Host, routes []host.Route, defaultDrop bool) *Draft {
	d := &Draft{Profiles: chooseProfiles(h), Rules: []DraftRule{}, Open: []Item{}, Closed: []Item{}}
	switch {
	case defaultDrop && d.inCluster():
		d.Default = "{allow: [cluster]}"
	case defaultDrop:
		d.Default = "drop"
	}
	d.proposeZones(h, routes)

	var byProfiles policy.Ruleset
	for _, profile := range d.Profiles {
		byProfiles.Rules = append(byProfiles.Rules, rulesOf(profile.Value)...)
	}
	for _, l := range h.Listeners {
		byProfiles.Addresses = byProfiles.Addresses.Union(l.Routed)
	}
	d.Addresses = policy.AddressTexts(byProfiles.Addresses)
	d.proposeRules(h, slices.DeleteFunc(Scan(h, &byProfiles), func(port Port) bool { return port.Rule != "" || port.Reach == ByLocalhost }))
	return d
}

func (d *Draft) inCluster() bool { return len(d.Profiles) > 0 }

// destinationsOf returns the addresses on which a port answers, or nil for all of the node's.
func destinationsOf(port Port) []string {
	set := addrset.Of(port.Routed...)
	for _, addr := range port.Addresses {
		if addr.IsUnspecified() {
			return nil
		}
		set = set.Union(addrset.Of(netip.PrefixFrom(addr, addr.BitLen())))
	}
	return policy.AddressTexts(set)
}
