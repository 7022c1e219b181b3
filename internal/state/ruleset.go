package state

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"go4.org/netipx"

	"portguard/internal/addrset"
	"portguard/internal/policy"
)

// mostInline is the number of ranges beyond which a set gets a file of its own, so that a change in another does not rewrite it.
const mostInline = 8192

// storedRuleset spells out a policy.Ruleset, so that renaming a field there changes no stored name.
type storedRuleset struct {
	Mode       policy.Mode      `json:"mode"`
	FastPath   policy.FastPath  `json:"fastPath"`
	Fallback   policy.Fallback  `json:"fallback"`
	Interfaces []string         `json:"interfaces,omitempty"`
	IPSets     []storedSet      `json:"ipSets,omitempty"`
	Rules      []storedRule     `json:"rules,omitempty"`
	Addresses  *storedSet       `json:"addresses,omitempty"`
	NamedAlone storedPorts      `json:"namedAlone,omitempty"`
	Cluster    []int            `json:"cluster,omitempty"`
	Block      *storedRule      `json:"block,omitempty"`
	PodGuard   *storedPodGuard  `json:"podGuard,omitempty"`
	Elsewhere  []storedRule     `json:"elsewhere,omitempty"`
	Warnings   []policy.Problem `json:"warnings,omitempty"`
	Waiting    []string         `json:"waiting,omitempty"`
	Hints      []string         `json:"hints,omitempty"`
}

type storedSet struct {
	Name string   `json:"name,omitempty"`
	Zone string   `json:"zone,omitempty"`
	Via  []string `json:"via,omitempty"`
	// Ranges holds "FIRST-LAST" or "ADDRESS" for each range. For a large set they are in the file that Digest names.
	Ranges string `json:"ranges,omitempty"`
	Digest string `json:"digest"`
}

type storedRule struct {
	Name        string      `json:"name"`
	Mode        policy.Mode `json:"mode"`
	Ports       storedPorts `json:"ports,omitempty"`
	Scope       storedScope `json:"scope,omitzero"`
	Rate        storedRate  `json:"rate,omitzero"`
	Reject      bool        `json:"reject,omitempty"`
	Public      bool        `json:"public,omitempty"`
	IPSets      []int       `json:"ipSets,omitempty"`
	Allow       []string    `json:"allow,omitempty"`
	Profile     string      `json:"profile,omitempty"`
	OnNodes     string      `json:"onNodes,omitempty"`
	AuditReason string      `json:"auditReason,omitempty"`
	Description string      `json:"description,omitempty"`
}

type storedScope struct {
	To  []netip.Prefix `json:"to,omitempty"`
	Via []string       `json:"via,omitempty"`
}

type storedRate struct {
	Count uint32        `json:"count"`
	Per   time.Duration `json:"perNanoseconds"`
}

// storedPorts holds the protocol, the first port and the last of each range.
type storedPorts [][3]uint16

func storePorts(ports policy.PortSet) (stored storedPorts) {
	for _, r := range ports {
		stored = append(stored, [3]uint16{uint16(r.Protocol), r.First, r.Last})
	}
	return stored
}

func (stored storedPorts) load() (ports policy.PortSet) {
	for _, r := range stored {
		ports = append(ports, policy.PortRange{Protocol: policy.Protocol(r[0]), First: r[1], Last: r[2]})
	}
	return ports
}

type storedPodGuard struct {
	Pods  storedSet       `json:"pods"`
	Rules []storedPodRule `json:"rules"`
}

type storedPodRule struct {
	Rule     storedRule `json:"rule"`
	Nodes    storedSet  `json:"nodes"`
	Admitted storedSet  `json:"admitted"`
}

func (f files) store(rs *policy.Ruleset) *storedRuleset {
	out := &storedRuleset{
		Mode: rs.Mode, FastPath: rs.FastPath, Fallback: rs.Fallback, Interfaces: rs.Interfaces,
		Warnings: rs.Warnings, Waiting: rs.Waiting, Hints: rs.Hints, NamedAlone: storePorts(rs.NamedAlone), Cluster: rs.Cluster,
	}
	if !rs.Addresses.IsEmpty() {
		out.Addresses = new(f.storeSet(rs.Addresses))
	}
	if rs.Block != nil {
		out.Block = new(storeRule(*rs.Block))
	}
	for _, set := range rs.IPSets {
		stored := f.storeSet(set.Members)
		stored.Name, stored.Zone, stored.Via = set.Name, set.Zone, set.Via
		out.IPSets = append(out.IPSets, stored)
	}
	for _, r := range rs.Rules {
		out.Rules = append(out.Rules, storeRule(r))
	}
	for _, r := range rs.Elsewhere {
		out.Elsewhere = append(out.Elsewhere, storeRule(r))
	}
	if len(rs.PodGuard.Rules) > 0 {
		out.PodGuard = &storedPodGuard{Pods: f.storeSet(rs.PodGuard.Pods)}
		for _, r := range rs.PodGuard.Rules {
			out.PodGuard.Rules = append(out.PodGuard.Rules, storedPodRule{storeRule(r.Rule), f.storeSet(r.Nodes), f.storeSet(r.Admitted)})
		}
	}
	return out
}

func (f files) storeSet(members addrset.Set) storedSet {
	stored := storedSet{Digest: digestOf(members)}
	if members.Len() > mostInline {
		f[stored.Digest] = func() []byte { return spell(members) }
	} else {
		stored.Ranges = string(spell(members))
	}
	return stored
}

func storeRule(r policy.Rule) storedRule {
	return storedRule{
		r.Name, r.Mode, storePorts(r.Ports), storedScope{slices.Collect(r.To.Prefixes()), r.Via}, storedRate(r.Rate), r.Reject,
		r.Public, r.IPSets, r.Allow, r.Profile, r.OnNodes, r.AuditReason, r.Description,
	}
}

func (s *Store) loadRuleset(in *storedRuleset) (_ *policy.Ruleset, failure error) {
	rs := &policy.Ruleset{
		Mode: in.Mode, FastPath: in.FastPath, Fallback: in.Fallback, Interfaces: in.Interfaces,
		Warnings: in.Warnings, Waiting: in.Waiting, Hints: in.Hints, NamedAlone: in.NamedAlone.load(), Cluster: in.Cluster,
	}
	load := func(set storedSet) addrset.Set {
		members, err := s.loadSet(set)
		failure = cmp.Or(failure, err)
		return members
	}
	if in.Addresses != nil {
		rs.Addresses = load(*in.Addresses)
	}
	if in.Block != nil {
		rs.Block = new(in.Block.load())
	}
	for _, set := range in.IPSets {
		rs.IPSets = append(rs.IPSets, policy.IPSet{Name: set.Name, Zone: set.Zone, Via: set.Via, Members: load(set)})
	}
	for _, r := range in.Rules {
		rs.Rules = append(rs.Rules, r.load())
	}
	for _, r := range in.Elsewhere {
		rs.Elsewhere = append(rs.Elsewhere, r.load())
	}
	if in.PodGuard != nil {
		rs.PodGuard.Pods = load(in.PodGuard.Pods)
		for _, r := range in.PodGuard.Rules {
			rs.PodGuard.Rules = append(rs.PodGuard.Rules, policy.PodRule{Rule: r.Rule.load(), Nodes: load(r.Nodes), Admitted: load(r.Admitted)})
		}
	}
	if failure != nil {
		return nil, failure
	}
	return rs, nil
}

func (r storedRule) load() policy.Rule {
	rule := policy.Rule{
		Name: r.Name, Mode: r.Mode, Public: r.Public, IPSets: r.IPSets, Allow: r.Allow, Profile: r.Profile, OnNodes: r.OnNodes, AuditReason: r.AuditReason,
		Description: r.Description, Ports: r.Ports.load(), Scope: policy.Scope{Via: r.Scope.Via}, Reject: r.Reject,
		Rate: policy.Rate(r.Rate),
	}
	if len(r.Scope.To) > 0 {
		rule.To = addrset.Of(r.Scope.To...)
	}
	return rule
}

func (s *Store) loadSet(set storedSet) (_ addrset.Set, err error) {
	text, file := []byte(set.Ranges), filepath.Join(filesName, set.Digest)
	if len(text) == 0 && set.Digest != emptyDigest {
		text, err = s.read(file)
	}
	var b addrset.Builder
	for field := range bytes.FieldsSeq(text) {
		r := parseRange(field)
		if !r.IsValid() {
			break
		}
		b.AddRange(r.From(), r.To())
	}
	members := b.Set()
	if err != nil || digestOf(members) != set.Digest {
		delete(s.sound, file)
		return addrset.Set{}, cmp.Or(err, errChecksum)
	}
	return members, nil
}

var emptyDigest = digestOf(addrset.Set{})

func parseRange(field []byte) netipx.IPRange {
	from, to, isRange := bytes.Cut(field, []byte("-"))
	if !isRange {
		to = from
	}
	first, _ := netip.ParseAddr(string(from))
	last, _ := netip.ParseAddr(string(to))
	return netipx.IPRangeFrom(first, last)
}

func spell(members addrset.Set) (text []byte) {
	for first, last := range members.Ranges() {
		if text = first.AppendTo(text); last != first {
			text = last.AppendTo(append(text, '-'))
		}
		text = append(text, ' ')
	}
	return text
}

func digestOf(members addrset.Set) string {
	digest := members.Digest()
	return hex.EncodeToString(digest[:])
}
