// Package publication is the format in which the controller hands member lists to the daemons: shards that hold
// the members, and an index that says which shards belong together. Each is gzipped JSON in a ConfigMap.
package publication

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"portguard/internal/members"
	"portguard/internal/policy"
)

const (
	// DefaultName is that of the index. The shards add their numbers to it.
	DefaultName = "portguard-members"
	// Label is on the index and on each shard, with the index's name for its value.
	Label = "portguard.internal/publication"
	// Key is where a ConfigMap's binaryData holds the part.
	Key = "members.json.gz"
	// Shards is fixed, so that RBAC can name every object that the controller may write.
	Shards = 32
	// Version changes only if an older daemon would misread the format. New fields and lists do not change it.
	Version = 1
)

// ShardName returns the name of a shard's ConfigMap.
func ShardName(index string, number int) string { return index + "-" + strconv.Itoa(number) }

// Selectors holds what policies pick from the cluster, each sorted.
type Selectors struct {
	FromNodes []string             `json:"fromNodes,omitempty"`
	OnNodes   []string             `json:"onNodes,omitempty"`
	FromPods  []policy.PodSelector `json:"fromPods,omitempty"`
	// LoadBalancers picks the external addresses of all Services.
	LoadBalancers bool `json:"loadBalancers,omitempty"`
}

// Union returns the selectors of both.
func (s Selectors) Union(other Selectors) Selectors {
	pods := slices.Concat(s.FromPods, other.FromPods)
	slices.SortFunc(pods, policy.PodSelector.Compare)
	return Selectors{union(s.FromNodes, other.FromNodes), union(s.OnNodes, other.OnNodes), slices.Compact(pods), s.LoadBalancers || other.LoadBalancers}
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// Index says which shards make up the publication, and what they answer.
type Index struct {
	Version int `json:"version"`
	// Renewed is when the controller last vouched for the publication, which is stale ValidSeconds later.
	Renewed      time.Time `json:"renewed"`
	ValidSeconds int       `json:"validSeconds"`
	// Shards holds the digest of each shard, by its number.
	Shards []string `json:"shards"`
	// Complete names the lists that lack no member. Any other list only adds to what a daemon knows.
	Complete  []string  `json:"complete"`
	Selectors Selectors `json:"selectors"`
	// Unmatched holds the Node selectors that match no Node.
	Unmatched []string `json:"unmatched,omitempty"`
	// Gaps holds the controller's own.
	Gaps []members.Gap `json:"gaps,omitempty"`
}

// Shard holds a part of each list, sorted, by the list's name.
type Shard map[string][]netip.Prefix

// List is the members of one zone or selector.
type List struct {
	Groups []Group
	// Complete is set if every origin of the members was listed in full.
	Complete bool
	// Named is set if each group is also published as a list of its own, so that the daemons can name the owner.
	Named bool
}

// OwnerList starts the name of such a list, and the owner ends it.
const OwnerList = "of/"

// Group is the members that come and go with one Node, or with one other object.
type Group struct {
	Owner   string
	Members []netip.Prefix
}

// Compare orders prefixes that have no host bits as netip.Prefix.Compare does, without masking each one again and again.
func Compare(a, b netip.Prefix) int {
	if order := a.Addr().Compare(b.Addr()); order != 0 {
		return order
	}
	return a.Bits() - b.Bits()
}

// The widest ranges that a publication may hold.
const (
	WidestIPv4 = 8
	WidestIPv6 = 32
)

// Admits reports whether a publication may hold the prefix.
func Admits(p netip.Prefix) bool {
	widest := WidestIPv6
	if p.Addr().Is4() {
		widest = WidestIPv4
	}
	return p.IsValid() && p == p.Masked() && !p.Addr().Is4In6() && p.Bits() >= widest
}

func (s Shard) check() error {
	for name, prefixes := range s {
		if i := slices.IndexFunc(prefixes, func(p netip.Prefix) bool { return !Admits(p) }); i >= 0 {
			return fmt.Errorf("%.64q holds %s, which no cluster has", name, prefixes[i])
		}
	}
	return nil
}

func (x *Index) check() error {
	switch {
	case x.Version != Version:
		return fmt.Errorf("it has the format %d, and this portguard reads %d", x.Version, Version)
	case len(x.Shards) == 0:
		return errors.New("it names no shard")
	}
	return nil
}
