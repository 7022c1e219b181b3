package conformance

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"portguard/internal/host"
	"portguard/internal/policy"
)

var seed = flag.Uint64("seed", 1, "seed of the differential test's policies and packets")

// referee gives the reference's verdicts on the packets of one policy, in the order in which they are sent.
type referee struct {
	*policy.Ruleset
	bans []policy.Ban
	// spentOn says where each source has used up each rule's rate.
	spentOn map[string]*wire
	// tally counts the verdicts by what led to them, over all policies.
	tally map[string]int
}

func (r *referee) describe(snapshot *host.Snapshot, p packet, arrivesOn string) policy.Packet {
	seen := snapshot.Packet(p.from, p.protocol, p.port, arrivesOn)
	seen.Destination, seen.SourcePort = p.to, p.sourcePort
	seen.Banned = slices.ContainsFunc(r.bans, func(ban policy.Ban) bool { return ban.Prefix.Contains(p.from) })
	if ping := echoRequest(p.from, p.to); p.protocol == ping.protocol && p.port == ping.port {
		seen.Protocol = map[policy.Protocol]policy.Protocol{policy.ICMP: policy.Ping4, policy.ICMPv6: policy.Ping6}[p.protocol]
	}
	return seen
}

// judge returns a probe with its verdict. One that a rate lets pass is repeated until it is over that rate.
func (r *referee) judge(w *wire, p packet, seen policy.Packet) (wants []want) {
	verdict := r.Judge(seen)
	r.count(seen, verdict)
	switch rule := verdict.Rule; {
	case seen.PortsHidden && verdict.Action == policy.Pass:
		return []want{w.hiding(p).passes()}
	case seen.PortsHidden && verdict.IPSet == nil && !seen.Banned:
		return []want{w.hiding(p).droppedBy(policy.HiddenPorts)}
	case seen.PortsHidden:
		return []want{{w.hiding(p), verdict.Action, []string{policy.HiddenPorts, rule.Name}}}
	case verdict.Action != policy.Pass:
		return []want{{w.carries(p), verdict.Action, []string{rule.Name}}}
	case rule == nil || !rule.Limits():
		return []want{w.carries(p).passes()}
	}
	source, _ := p.from.Prefix(min(p.from.BitLen(), 64))
	switch key := fmt.Sprint(verdict.Rule.Name, source); r.spentOn[key] {
	case nil:
		r.spentOn[key], wants = w, slices.Repeat([]want{w.carries(p).passes()}, int(verdict.Rule.Rate.Count))
	case w:
	default:
		return nil // The fast path keeps a source's rate for each interface, and the fallback one for all.
	}
	if verdict.Rule.Mode == policy.Audit {
		return append(wants, w.carries(p).auditedBy(verdict.Rule.Name))
	}
	return append(wants, w.carries(p).droppedBy(verdict.Rule.Name))
}

// count adds every kind to the tally, so that one that is never met shows as zero.
func (r *referee) count(seen policy.Packet, verdict policy.Verdict) {
	var rule policy.Rule
	if verdict.Rule != nil {
		rule = *verdict.Rule
	}
	genuine := seen
	genuine.Forged = false
	for kind, met := range map[string]bool{
		"passed": verdict.Action == policy.Pass, "dropped": verdict.Action == policy.Drop, "audited": verdict.Action == policy.Audited,
		"forged": r.Judge(genuine).Action != verdict.Action, "essential": verdict.Essential != nil,
		"default": rule.Name == policy.DefaultRule, "blocked": rule.Name == policy.BlockedRule, "banned": rule.Name == policy.BannedRule,
		"banned member": seen.Banned && rule.Name != policy.BannedRule && verdict.Essential == nil,
		"in scope":      rule.Scoped(), "limited": rule.Limits() && verdict.Action == policy.Pass,
	} {
		if r.tally[kind] += 0; met {
			r.tally[kind]++
		}
	}
}

// Every layer gets the same policies and packets, so agreeing with the reference is agreeing with each other.
func TestLayersAgreeWithTheReference(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		// Some of the private sources have a route back by the public interface.
		eth1, wan0 := n.tap("eth1"), n.tap("wan0", "198.51.100.5/24", "2001:db8:5::5/64")
		n.must(n.Route("wan0", "", "10.128.0.0/10", "fd99::/24"), n.Address("eth0", spareAddresses...),
			n.Add(&netlink.Macvlan{LinkAttrs: above(eth1, "mv0"), Mode: netlink.MACVLAN_MODE_BRIDGE}, "192.168.7.5/24", "fd07::5/64"))
		wires := map[string]*wire{"eth0": eth0, "eth1": eth1, "tun0": n.tun("tun0"), "wan0": wan0, "mv0": eth1.toward("mv0")}
		names, snapshot, tally := slices.Sorted(maps.Keys(wires)), n.snapshot(), map[string]int{}
		type round struct {
			text  string
			bans  []policy.Ban
			wants []want
		}
		rounds := make([]round, effort(20, 4))
		for i := range rounds {
			d := &dice{Rand: rand.New(rand.NewPCG(*seed, uint64(i))), round: i, wholeHost: i%3 != 0, canReject: n.hasFallback()}
			if i%7 == 3 {
				d.largeFile = fmt.Sprint(i, ".txt")
				n.files[d.largeFile] = d.largeZone()
			}
			now := &rounds[i]
			now.text, now.bans = d.policy(), d.bans()
			r := &referee{n.compile(now.text), now.bans, map[string]*wire{}, tally}
			for range effort(100, 75) {
				p, name := d.packet(), pick(d, pick(d, names...), pick(d, names...), pick(d, names...), "wan0")
				seen := r.describe(snapshot, p, name)
				seen.PortsHidden = p.protocol.HasPorts() && d.IntN(15) == 0
				now.wants = append(now.wants, slices.DeleteFunc(r.judge(wires[name], p, seen), func(w want) bool {
					return w.action == policy.Audited && name == "mv0" // The fast path counts it on both devices.
				})...)
			}
			n.unguarded(now.wants...)
		}
		if n.t.Logf("verdicts: %v", tally); *seed == 1 && slices.Contains(slices.Collect(maps.Values(tally)), 0) {
			n.t.Fatal("the packets do not meet every kind of verdict")
		}
		for i, now := range rounds {
			n.apply(now.text)
			n.ban(now.bans...)
			if n.expect(now.wants...); n.t.Failed() {
				n.t.Fatalf("with -seed %d, under policy %d and the bans %v:\n%s", *seed, i, now.bans, now.text)
			}
		}
	}, everyLayer...)
}
