package fastpath

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

func compile(t testing.TB, text string) *policy.Ruleset {
	t.Helper()
	parsed, err := config.Parse("test.yaml", []byte("version: 1\n"+text), nil)
	labtest.Check(t, err)
	rs, err := policy.Compile(parsed, policy.Facts{})
	labtest.Check(t, err)
	return rs
}

// frameOf takes TCP's flags, or ICMP's type, as its detail.
func frameOf(protocol policy.Protocol, from, to netip.AddrPort, detail byte) []byte {
	transport := append(be.AppendUint16(be.AppendUint16(nil, from.Port()), to.Port()), make([]byte, 16)...)
	if transport[13] = detail; protocol == policy.ICMP || protocol == policy.ICMPv6 {
		transport[0] = detail
	}
	ip := []byte{0x08, 0, 0x45, 0, 0, 40, 0, 0, 0, 0, 64, byte(protocol), 0, 0}
	if from.Addr().Is6() {
		ip = []byte{0x86, 0xdd, 0x60, 0, 0, 0, 0, 20, byte(protocol), 64}
	}
	return slices.Concat(make([]byte, 12), ip, from.Addr().AsSlice(), to.Addr().AsSlice(), transport)
}

// asInterface makes loopback, on which a test run arrives, look like the first interface of h.
func (f *fixture) asInterface(t testing.TB, rs *policy.Ruleset, h *host.Snapshot, edit func(*bpfInterface)) {
	entry := selectInterfaces(rs, h).stackedEntry(&h.Interfaces[0])
	edit(&entry)
	labtest.Check(t, syncHostMap(readGeneration(f.pin(currentDir)), bpfMapInterfaces, map[uint32]bpfInterface{0: entry}))
}

func hostWith(name string) *host.Snapshot {
	return &host.Snapshot{Interfaces: []host.Interface{{Index: 2, Name: name}}}
}

const everyKey = `
fastPath: xdp
default: {allow: [cluster]}
block: [abusers, onEth1]
addresses: [192.0.2.80, "fd80::80"]
zones:
  cluster: [10.0.0.0/24, "fd00::/64"]
  office: {cidrs: [198.51.100.0/24, "2001:db8:1::/48"], via: [eth1]}
  abusers: [10.0.0.0/16, 203.0.113.0/25, "2001:db8:bad::/48"]
  onEth1: {cidrs: [203.0.113.128/25], via: [eth1]}
rules:
  - {name: ssh, ports: [22], allow: [any]}
  - {name: front, ports: [80, 53/udp], allow: [any], to: [192.0.2.80, "fd80::/64"]}
  - {name: wide, ports: [80-81], allow: [], to: [192.0.2.0/24, 10.0.0.0/8], via: [eth1], action: reject}
  - {name: inside, ports: [80-82, ip-proto-47], allow: [office, cluster], via: ["eth*"]}
  - {name: trial, ports: [82-83, 83/sctp], allow: [office], mode: audit}
  - {name: low, ports: [1-600/udp], allow: [office]}
`

func TestProgramsAgreeWithTheReferenceVerdict(t *testing.T) {
	sources := [][]string{
		{"10.0.0.6", "10.0.1.6", "198.51.100.1", "203.0.113.9", "203.0.113.200", "192.0.2.1", "192.0.2.66"},
		{"fd00::6", "2001:db8:1::1", "2001:db8:bad::1", "2001:db8:2::1", "2001:db8:66::1"},
	}
	destinations := [][]string{{"10.0.0.5", "192.0.2.80", "100.0.0.1"}, {"2001:db8::5", "fd80::80"}}
	protocols := []policy.Protocol{policy.TCP, policy.UDP, policy.UDP, policy.SCTP, policy.ICMP, policy.ICMPv6, policy.IGMP, unix.IPPROTO_GRE}
	ports := []uint16{0, 22, 53, 67, 68, 80, 81, 82, 83, 546, 65535}
	types := []uint16{0, 1, 3, 4, 5, 8, 11, 12, 13, 128, 129, 130, 133, 137, 138, 143}
	bans := []policy.Ban{{Prefix: prefix("192.0.2.66/32")}, {Prefix: prefix("10.0.0.0/8")}, {Prefix: prefix("2001:db8:66::/48")}}
	rng := rand.New(rand.NewPCG(3, 3))
	pick := func(texts []string) netip.Addr { return netip.MustParseAddr(texts[rng.IntN(len(texts))]) }

	for _, more := range []string{"", "  - {name: taken, ports: [ping, ip-proto-2, 68/udp, 546/udp], allow: [office]}\n", "mode: audit\n"} {
		f, rs := newFixture(t, labtest.Namespace(t)), compile(t, everyKey+more)
		run := f.judge(t, rs)
		labtest.Check(t, f.ChangeBans(layer.BanChange{Set: bans}))
		want := map[policy.RuleID]layer.Count{}
		for _, name := range []string{"eth0", "eth1", "wg0"} {
			f.asInterface(t, rs, hostWith(name), func(entry *bpfInterface) { entry.Audits = true })
			for range effort(1000) {
				family, protocol := rng.IntN(2), protocols[rng.IntN(len(protocols))]
				p := policy.Packet{
					Source: pick(sources[family]), Destination: pick(destinations[family]), Protocol: protocol, Interface: name,
					Port: ports[rng.IntN(len(ports))], SourcePort: uint16(67 + rng.IntN(2)),
				}
				p.Banned = slices.ContainsFunc(bans, func(ban policy.Ban) bool { return ban.Prefix.Contains(p.Source) })
				detail := byte(syn)
				if protocol == policy.ICMP || protocol == policy.ICMPv6 {
					p.Port = types[rng.IntN(len(types))]
					detail = byte(p.Port)
				}
				if family == 0 && protocol == policy.ICMP && detail == echo {
					p.Protocol = policy.Ping4
				} else if family == 1 && protocol == policy.ICMPv6 && detail == echo6 {
					p.Protocol = policy.Ping6
				}
				verdict := rs.Judge(p)
				for _, hook := range ingressHooks {
					dropped, err := run(hook, frameOf(protocol, netip.AddrPortFrom(p.Source, p.SourcePort), netip.AddrPortFrom(p.Destination, p.Port), detail))
					if err != nil || dropped != (verdict.Action == policy.Drop) {
						t.Fatalf("%s dropped = %v (%v), want %+v, for %+v under\n%s", hook, dropped, err, verdict, p, more)
					}
					tally(want, verdict)
				}
			}
		}
		counts, err := f.Counts()
		labtest.Check(t, err)
		for id, name := range rs.RuleNames() {
			if counts[id] != want[id] {
				t.Errorf("%s counted %+v, want %+v, under\n%s", name, counts[id], want[id], more)
			}
		}
	}
}

func tally(counts map[policy.RuleID]layer.Count, verdict policy.Verdict) {
	if verdict.Action == policy.Pass {
		return
	}
	count := counts[verdict.Rule.ID()]
	if verdict.Action == policy.Drop {
		count.Dropped++
	} else {
		count.Audited++
	}
	counts[verdict.Rule.ID()] = count
}

func TestALowerDeviceLeavesViaToTheOneAbove(t *testing.T) {
	c := conversationUnder(t, `
block: [far]
zones: {far: {cidrs: [203.0.113.0/24], via: [eth0]}}
rules:
  - {name: bridged, ports: [10255], allow: [any], via: [br0]}
  - {name: rest, ports: [10255, 10255/udp], allow: []}`, false)
	h := &host.Snapshot{Interfaces: []host.Interface{{Index: 2, Name: "eth0", Master: 3}, {Index: 3, Name: "br0", Kind: "bridge"}}}
	c.asInterface(t, c.rules, h, func(entry *bpfInterface) { entry.BelowBridge = false })
	c.expect(true, policy.TCP, syn, "what the bridge allows")
	c.expect(false, policy.UDP, 0, "what every device refuses")
}

func TestRejectsAndExpectedPacketsReachTheFallbackUnlessItCanBeBypassed(t *testing.T) {
	skipUnderEmulation(t)
	rs := compile(t, `
rules:
  - {name: told, ports: [10255], allow: [], action: reject}
  - {name: one, ports: [10256], allow: []}
  - {name: range, ports: [20000-30000], allow: []}`)
	for _, c := range []struct {
		helpers, shared bool
		passed          []uint16
	}{{false, false, []uint16{10255}}, {true, false, []uint16{10255, 20000}}, {true, true, nil}} {
		f := newFixture(t, labtest.Namespace(t))
		f.hasFallback = true
		tap := labtest.Keep(t, func() (*lab.Tap, error) { return f.ns.Tap("eth0", "10.0.0.5/24") })
		if c.shared {
			shareTC(t, f.ns, tap.Index)
		}
		h, err := lab.Get(f.ns, host.Read)
		labtest.Check(t, err)
		h.ConntrackHelpers = c.helpers
		labtest.Check(t, f.ns.Do(func() error { return f.switchTo(rs, h) }))
		g := readGeneration(f.pin(currentDir))
		entries, err := readMap[uint32, bpfInterface](g, bpfMapInterfaces)
		labtest.Check(t, err, syncHostMap(g, bpfMapInterfaces, map[uint32]bpfInterface{0: entries[uint32(tap.Index)]}))
		run := f.runnerOf(t, g)
		for _, port := range []uint16{10255, 10256, 20000} {
			dropped, err := run(policy.TC, frameOf(policy.TCP, peer, netip.AddrPortFrom(local.Addr(), port), syn))
			if err != nil || dropped == slices.Contains(c.passed, port) {
				t.Errorf("%+v: port %d dropped = %v (%v)", c, port, dropped, err)
			}
		}
	}
}

// shareTC attaches a program as a CNI would.
func shareTC(t *testing.T, ns *lab.Namespace, ifindex int) {
	labtest.Check(t, ns.Netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: ifindex, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}), ns.Netlink.FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: ifindex, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL, Priority: 1, Handle: 1},
		Fd:          labtest.Keep(t, acceptEverything).FD(), Name: "cni", DirectAction: true,
	}))
}
