package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

const (
	// packedSize is the one zone that lies inside a single /16 or /64, as a cluster's nodes do.
	packedSize = 5000
	// wideSize is the one zone of prefixes wider than an address: /24 to /31, or /48 to /62.
	wideSize = 120_000
	// poolSize is how many sources take turns.
	poolSize = 1 << 16

	kubeletPort, overlayPort, openPort = 10255, 8472, 9999
)

// zoneSizes are those for which the targets hold.
var zoneSizes = []int{1000, 100_000}

// shape is a zone's family and number of prefixes.
type shape struct {
	family addrset.Family
	size   int
}

func (s shape) String() string { return familyName(s.family) + ", " + s.sizeName() }

func (s shape) sizeName() string {
	return withCommas(s.size) + map[int]string{packedSize: " packed", wideSize: " wide"}[s.size]
}

// byFamily picks what belongs to the family.
func byFamily[T any](f addrset.Family, v4, v6 T) T {
	if f == addrset.IPv4 {
		return v4
	}
	return v6
}

func familyName(f addrset.Family) string { return byFamily(f, "IPv4", "IPv6") }

// randomAddress is odd or even as asked. Members are even, so that no two merge into a range,
// and outsiders are odd, so that they lie among the members.
func (s shape) randomAddress(random *rand.Rand, odd uint64) addrset.Addr {
	a := byFamily(s.family,
		addrset.Addr{Lo: 32<<24 + random.Uint64N(64<<24)},
		addrset.Addr{Hi: 0x2a00<<48 + random.Uint64N(1<<52), Lo: random.Uint64()})
	if s.size == packedSize {
		a = byFamily(s.family, addrset.Addr{Lo: 32<<24 + a.Lo&0xffff}, addrset.Addr{Hi: 0x2a00 << 48, Lo: a.Lo})
	}
	if s.size == wideSize {
		// It is the /24 or /48 that is odd or even.
		return byFamily(s.family, addrset.Addr{Lo: a.Lo&^0x1ff | odd<<8}, addrset.Addr{Hi: a.Hi&^0x1ffff | odd<<16})
	}
	a.Lo = a.Lo&^1 | odd
	return a
}

// prefixAt returns the zone's entry that starts at a member.
func (s shape) prefixAt(member addrset.Addr) netip.Prefix {
	ip := member.IP(s.family)
	if s.size == wideSize {
		return netip.PrefixFrom(ip, byFamily(s.family, 24+int(member.Lo>>9%8), 48+2*int(member.Hi>>17%8)))
	}
	return single(ip)
}

// zone is a set of prefixes, each given by its first address, with a policy file that allows it.
type zone struct {
	shape
	members []addrset.Addr
	// someMembers and outsiders have poolSize sources each, in random order.
	someMembers, outsiders []addrset.Addr
	config                 string
	ruleset                *policy.Ruleset
}

// policyText guards the ports that the peers do. The zone `nodes` is the small one beside the large.
const policyText = `version: 1
zones:
  nodes: [10.0.0.6]
  measured: {files: [zone.txt]}
rules:
  - {name: kubelet, ports: [10248-10252, 10255, 10257-10259], allow: [measured]}
  - {name: overlay, ports: [8472/udp], allow: [measured]}
  - {name: etcd, ports: [2379-2381], allow: [nodes]}
`

// defaultDropText opens the port that policyText leaves unguarded.
const defaultDropText = policyText + `  - {name: open, ports: [22, 9999/udp], allow: [any]}
default: drop
`

const blockText = `version: 1
zones:
  measured: {files: [zone.txt]}
block: [measured]
`

func newZone(s shape, dir string) (*zone, error) {
	z := &zone{shape: s, config: filepath.Join(dir, "config.yaml")}
	random := rand.New(rand.NewPCG(uint64(s.family), uint64(s.size)))
	const mostMembers = 999_999 // With the one in `nodes`, that is all that a policy may list.
	for seen := make(map[addrset.Addr]bool, s.size); len(z.members) < min(s.size, mostMembers); {
		if a := s.randomAddress(random, 0); !seen[a] {
			z.members, seen[a] = append(z.members, a), true
		}
	}
	for i := range poolSize {
		z.someMembers = append(z.someMembers, z.members[i%s.size])
		z.outsiders = append(z.outsiders, s.randomAddress(random, 1))
	}
	err := errors.Join(
		os.WriteFile(z.config, []byte(policyText), 0o600),
		os.WriteFile(filepath.Join(dir, "zone.txt"), z.list("", "\n"), 0o600))
	if err == nil {
		z.ruleset, err = z.compile(policyText)
	}
	return z, err
}

// compile reads a policy that may name the zone's file.
func (z *zone) compile(text string) (*policy.Ruleset, error) {
	path := z.config + ".other"
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		return nil, err
	}
	parsed, err := config.Read(path)
	if err != nil {
		return nil, fmt.Errorf("read the benchmark's policy: %w", err)
	}
	return policy.Compile(parsed, policy.Facts{})
}

// list spells every member between before and after.
func (z *zone) list(before, after string) []byte {
	var text []byte
	for _, a := range z.members {
		text = append(text, before...)
		if prefix := z.prefixAt(a); prefix.IsSingleIP() {
			text = prefix.Addr().AppendTo(text)
		} else {
			text = prefix.AppendTo(text)
		}
		text = append(text, after...)
	}
	return text
}

func (z *zone) nodeAddress() netip.Addr {
	return netip.MustParseAddr(byFamily(z.family, "10.0.0.5", "fd00::5"))
}
