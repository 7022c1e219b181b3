package advise

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"portguard/internal/inventory"
	"portguard/internal/policy"
)

// DraftRule is a proposed rule.
type DraftRule struct {
	Name  string   `json:"name"`
	Ports []string `json:"ports"`
	Allow []string `json:"allow"`
	To    []string `json:"to,omitempty"`
	Via   []string `json:"via,omitempty"`
	// Reason is the evidence, in which foreign text is already quoted.
	Reason string `json:"reason"`
}

var anyone = []string{policy.ZoneAny}

// claim is a rule that wants some ports. Of two claims on a port, that with the lower rank has it.
type claim struct {
	DraftRule
	ports policy.PortSet
	rank  int
}

const (
	rankPrivate = iota
	rankRequired
	rankPublic
	rankInside
	rankScoped
)

// proposeRules takes the ports that answer beyond localhost and that no profile guards.
func (d *Draft) proposeRules(h *Host, ports []Port) {
	claims := d.requiredClaims(h)
	for _, port := range ports {
		switch item := (Item{port.Port, describe(port)}); {
		case port.Private || d.Default != "" && !isClient(port):
			claims = append(claims, d.claimFor(h, port))
		case d.Default == "":
			d.Open = appendItem(d.Open, item)
		case !slices.Contains(policy.EssentialPorts, port.ports):
			d.Closed = appendItem(d.Closed, item)
		}
	}
	if len(claims)+len(d.Profiles) == 0 { // A policy must guard something.
		d.Rules = []DraftRule{{
			Name: "databases", Ports: []string{"mysql", "postgres", "redis", "memcached", "mongodb"}, Allow: []string{zoneLAN},
			Reason: "a start: no private port is listening yet",
		}}
	}
	slices.SortStableFunc(claims, func(a, b claim) int { return cmp.Compare(a.rank, b.rank) })
	var taken policy.PortSet
	for i, c := range claims {
		for _, other := range claims[i+1:] { // A service may have a socket for each of its networks.
			if c.rank == other.rank && slices.Equal(c.ports, other.ports) {
				c.Allow, c.Via = union(c.Allow, other.Allow), union(c.Via, other.Via)
			}
		}
		if left := c.ports.Without(taken); len(left) > 0 {
			if c.Ports == nil || !slices.Equal(left, c.ports) {
				c.Ports = left.Texts()
			}
			d.addRule(c.DraftRule)
		}
		if len(c.To) == 0 {
			taken = policy.NewPortSet(taken, c.ports)
		}
	}
}

// requiredClaims are for the ports that a policy with a `default` must name, listening or not, and for the way by which the operator came.
func (d *Draft) requiredClaims(h *Host) (claims []claim) {
	require := func(name, entry, reason string) {
		claims = append(claims, claim{DraftRule{Name: name, Ports: []string{entry}, Allow: anyone, Reason: reason}, portsNamed(entry), rankRequired})
	}
	if d.Default != "" {
		require("ssh", "22/tcp", "so that you are not locked out")
		for _, port := range h.SSHPorts {
			require("ssh", fmt.Sprintf("%d/tcp", port), "someone is logged in on it")
		}
	}
	if d.Default != "" && d.inCluster() {
		require("kube-apiserver", "6443/tcp", "administrators and joining machines need it")
		require("kube-proxy-health", "10256/tcp", "load balancers check it")
		require("nodeports", "nodeports", "the Services that the cluster publishes")
	}
	return claims
}

func (d *Draft) claimFor(h *Host, port Port) claim {
	c := claim{DraftRule{Name: ruleNameFor(port), Allow: d.audienceOf(h, port), Reason: describe(port)}, policy.PortSet{port.ports}, rankInside}
	switch {
	case port.Private:
		c.rank = rankPrivate
	case len(port.Via) > 0 && port.Reach == ByInterfaces: // A DHCP client has no address yet by which to allow it.
		c.Allow, c.Via, c.rank = anyone, port.Via, rankScoped
	case port.ports.First != port.ports.Last: // A range that NAT takes on one address must not open the others.
		c.To, c.rank = destinationsOf(port), rankScoped+1
	case slices.Equal(c.Allow, anyone):
		c.rank = rankPublic
	}
	return c
}

// audienceOf goes by what the service is, and by the addresses on which it listens.
func (d *Draft) audienceOf(h *Host, port Port) []string {
	outward, machines, containers := len(port.Routed) > 0, false, false
	for _, addr := range port.Addresses {
		switch link := h.linkOf(addr); {
		case addr.IsLoopback():
		case link == nil || h.facesOutward(link):
			outward = true
		case carriesPods(link):
			containers = true
		default:
			machines = true
		}
	}
	forNeighbours := servesNeighbours(port)
	switch {
	case port.Service == "ssh": // An administrator may come from any network that is routed here.
		return anyone
	case outward && !port.Private && !forNeighbours:
		return anyone
	case d.inCluster():
		return []string{policy.ZoneCluster}
	case port.Service == "docker": // Whoever reaches it is root.
		return []string{}
	}
	zones := []string{}
	if outward || machines {
		zones = append(zones, zoneLAN)
	}
	if containers || outward && forNeighbours && len(d.Pods) > 0 {
		zones = append(zones, zoneContainers)
	}
	return zones
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

func ruleNameFor(port Port) string {
	process := strings.Trim(notInNames.ReplaceAllString(strings.ToLower(port.Process.Name), "-"), "-")
	if port.Origin != inventory.FromSocket || len(port.ForwardsTo) > 0 {
		process = "published"
	}
	return cmp.Or(port.Service, process, "other")
}

// addRule merges rules that differ only in their ports.
func (d *Draft) addRule(rule DraftRule) {
	const mostReasons = 3
	for name, n := rule.Name, 2; ; n++ {
		i := slices.IndexFunc(d.Rules, func(r DraftRule) bool { return r.Name == rule.Name })
		if i < 0 {
			d.Rules = append(d.Rules, rule)
			return
		}
		if same := &d.Rules[i]; slices.Equal(same.Allow, rule.Allow) && slices.Equal(same.To, rule.To) && slices.Equal(same.Via, rule.Via) {
			if same.Ports = union(same.Ports, rule.Ports); same.Reason != rule.Reason && strings.Count(same.Reason, "; ") < mostReasons-1 {
				same.Reason += "; " + rule.Reason
			}
			return
		}
		rule.Name = fmt.Sprintf("%s-%d", name, n)
	}
}

// union keeps the order.
func union(list, more []string) []string {
	for _, text := range more {
		if !slices.Contains(list, text) {
			list = append(slices.Clip(list), text)
		}
	}
	return list
}

func appendItem(items []Item, item Item) []Item {
	if slices.ContainsFunc(items, func(other Item) bool { return other.Value == item.Value }) {
		return items
	}
	return append(items, item)
}

func describe(port Port) string {
	var words []string
	if port.Service != "" {
		words = append(words, port.Service)
	}
	if port.Process.Name != "" {
		words = append(words, "process "+asciiQuote(port.Process.Name))
	} else if port.Origin != inventory.FromSocket {
		words = append(words, "published by "+strings.ToUpper(string(port.Origin)))
	}
	if len(port.ForwardsTo) > 0 {
		words = append(words, "leads to "+port.ForwardsTo[0])
	}
	return cmp.Or(strings.Join(words, ", "), "it is listening")
}
