package fastpath

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const (
	fin, syn, rst, ack      = 0x01, 0x02, 0x04, 0x10
	icmp                    = policy.ICMP
	echo6                   = 128
	echoReply, echo, tooBig = 0, 8, 3
)

var (
	local = netip.MustParseAddrPort("10.0.0.5:10255")
	peer  = netip.MustParseAddrPort("203.0.113.9:443")
)

// conversation runs frames through the egress and the ingress program.
type conversation struct {
	*fixture
	t     *testing.T
	rules *policy.Ruleset
	run   func(policy.FastPath, []byte) (bool, error)
}

func newConversation(t *testing.T, mode policy.Mode) *conversation {
	c := &conversation{fixture: newFixture(t, labtest.Namespace(t)), t: t}
	c.setMode(mode)
	return c
}

func (c *conversation) setMode(mode policy.Mode) {
	rs := guarding(policy.TC, setOf("10.0.0.0/24"))
	rs.Rules[0].Mode, rs.Rules[0].Ports = mode, append(rs.Rules[0].Ports, policy.PortRange{Protocol: icmp}, policy.PortRange{Protocol: policy.Ping4})
	c.load(rs)
}

func conversationUnder(t *testing.T, text string, hasFallback bool) *conversation {
	c := &conversation{fixture: newFixture(t, labtest.Namespace(t)), t: t}
	c.hasFallback = hasFallback
	c.load(compile(t, text))
	return c
}

func (c *conversation) load(rs *policy.Ruleset) { c.rules, c.run = rs, c.judge(c.t, rs) }

func (c *conversation) send(protocol policy.Protocol, to netip.AddrPort, details ...byte) {
	c.t.Helper()
	for _, detail := range details {
		_, err := c.run(egress, frameOf(protocol, local, to, detail))
		labtest.Check(c.t, err)
	}
}

func (c *conversation) expect(passes bool, protocol policy.Protocol, detail byte, what string) {
	c.t.Helper()
	if dropped, err := c.run(policy.TC, frameOf(protocol, peer, local, detail)); err != nil || dropped == passes {
		c.t.Errorf("%s: dropped = %v (%v)", what, dropped, err)
	}
}

func (c *conversation) open(name string) *ebpf.Map {
	return labtest.Keep(c.t, func() (*ebpf.Map, error) { return c.persistentMap(name) })
}

// wait makes every timer run out.
func (c *conversation) wait() {
	c.t.Helper()
	for _, name := range []string{bpfMapOwnFlows, bpfMapPeerFlows} {
		m := c.open(name)
		timers, err := entriesOf[bpfFlow, bpfFlowTimer](m)
		for flow, timer := range timers {
			timer.ExpiresNs = 1
			labtest.Check(c.t, m.Put(flow, timer))
		}
		labtest.Check(c.t, err)
	}
}

func (c *conversation) recorded() int {
	c.t.Helper()
	timed, err := entriesOf[bpfFlow, bpfFlowTimer](c.open(bpfMapOwnFlows))
	established, otherErr := entriesOf[bpfFlow, bool](c.open(bpfMapOwnConnections))
	labtest.Check(c.t, err, otherErr)
	return len(timed) + len(established)
}

func stranger(i uint32) netip.Addr {
	return netip.AddrFrom4([4]byte(be.AppendUint32(nil, 0xc6120000+i)))
}

// flood runs more flows than the map holds through a program.
func (c *conversation) flood(name string, hook policy.FastPath, frame func(netip.AddrPort) []byte) {
	c.t.Helper()
	labtest.Check(c.t, c.ns.Do(func() error {
		program, err := ebpf.LoadPinnedProgram(c.pin(currentDir)+"/"+programNames[hook], nil)
		if err != nil {
			return err
		}
		defer program.Close()
		for i, count := uint32(0), c.open(name).MaxEntries()*2; i < count && err == nil; i++ {
			_, err = program.Run(&ebpf.RunOptions{Data: frame(netip.AddrPortFrom(stranger(i), 53))})
		}
		return err
	}))
}

func TestAConnectionIsRecordedFromItsSYNToItsEnd(t *testing.T) {
	c := newConversation(t, policy.Enforce)
	c.send(policy.TCP, peer, syn|ack, ack)
	c.expect(false, policy.TCP, ack, "on an accepted connection")

	c.send(policy.TCP, peer, syn)
	c.expect(true, policy.TCP, syn|ack, "the answer to a SYN")
	c.expect(false, policy.TCP, syn, "a bare SYN")
	c.wait()
	c.expect(false, policy.TCP, syn|ack, "a late answer")

	c.send(policy.TCP, peer, syn, ack)
	c.wait()
	c.expect(true, policy.TCP, ack, "after a long silence")
	c.expect(true, policy.TCP, rst, "a reset")
	c.send(policy.TCP, peer, ack)
	c.wait()
	c.expect(true, policy.TCP, ack, "after a reset that this side ignored")

	c.send(policy.TCP, peer, fin|ack, ack)
	c.expect(true, policy.TCP, ack, "half closed")
	c.wait()
	c.expect(false, policy.TCP, ack, "long after the end")

	c.send(policy.TCP, peer, syn, ack)
	c.expect(true, policy.TCP, rst, "a reset")
	c.wait()
	c.expect(false, policy.TCP, ack, "long after a reset")

	c.send(policy.TCP, peer, syn, ack, fin|ack, syn|ack)
	c.expect(false, policy.TCP, ack, "accepted on the ports of one that has ended")
}

func TestOnlyThisSideKeepsADatagramFlowOpen(t *testing.T) {
	c := newConversation(t, policy.Enforce)
	c.expect(false, policy.UDP, 0, "unasked")
	c.send(policy.UDP, peer, 0)
	c.expect(true, policy.UDP, 0, "an answer")
	c.wait()
	c.expect(false, policy.UDP, 0, "a late answer")

	c.send(icmp, peer, tooBig, echoReply)
	c.expect(false, icmp, echoReply, "after an error and an answer")
	c.expect(true, icmp, tooBig, "an error")
	c.send(icmp, peer, echo)
	c.expect(true, icmp, echoReply, "the answer to a ping")
	c.expect(false, icmp, echo, "the peer's own ping")
}

func TestAnsweringAnAuditedPeerOpensNothing(t *testing.T) {
	c := newConversation(t, policy.Audit)
	for range 2 {
		c.expect(true, policy.UDP, 0, "audited")
		c.send(policy.UDP, peer, 0)
	}
	c.setMode(policy.Enforce)
	c.send(policy.UDP, peer, 0)
	c.expect(false, policy.UDP, 0, "enforced")

	c.wait()
	c.send(policy.UDP, peer, 0)
	c.expect(true, policy.UDP, 0, "the answer to a later question")
}

func TestAnsweringAPeerThatHasLostPermissionOpensNothing(t *testing.T) {
	skipUnderEmulation(t)
	const allowed = "rules: [{name: peers, ports: [10255/udp], allow: [203.0.113.9]}]"
	for how, revoke := range map[string]func(*conversation){
		"by a rule":  func(c *conversation) { c.load(compile(t, "rules: [{name: peers, ports: [10255/udp], allow: []}]")) },
		"by default": func(c *conversation) { c.load(compile(t, defaultDrop)) },
		"by block":   func(c *conversation) { c.load(compile(t, allowed+"\nblock: [203.0.113.9]")) },
		"by a ban":   func(c *conversation) { c.ban("203.0.113.9/32", time.Time{}) },
	} {
		for _, asked := range []bool{false, true} {
			c := conversationUnder(t, allowed, true)
			if asked {
				c.send(policy.UDP, peer, 0)
			}
			c.expect(true, policy.UDP, 0, "allowed")
			revoke(c)
			c.send(policy.UDP, peer, 0)
			c.expect(asked, policy.UDP, 0, fmt.Sprintf("refused %s, this side asked first = %v", how, asked))
		}
	}
}

func TestARefusedDatagramDoesNotKeepThisSideFromAsking(t *testing.T) {
	skipUnderEmulation(t)
	c := conversationUnder(t, defaultDrop, false)
	c.expect(false, policy.UDP, 0, "unasked")
	c.send(policy.UDP, peer, 0)
	c.expect(true, policy.UDP, 0, "an answer")
}

const defaultDrop = "default: drop\nrules: [{name: ssh, ports: [22], allow: [any]}]"

func TestUnderDefaultWhatIsForgottenIsLeftToTheFallback(t *testing.T) {
	for _, hasFallback := range []bool{false, true} {
		c := conversationUnder(t, defaultDrop, hasFallback)
		c.expect(false, policy.TCP, ack, "to a port that never dialled")
		c.send(policy.TCP, peer, syn, ack)
		c.expect(false, policy.UDP, 0, "unasked")
		c.send(policy.UDP, peer, 0)
		c.expect(true, policy.TCP, ack, "a reply")
		c.expect(true, policy.UDP, 0, "an answer")

		labtest.Check(t,
			c.open(bpfMapOwnConnections).Delete(keyOf(host.Flow{Protocol: policy.TCP, Local: local, Peer: peer})),
			c.open(bpfMapOwnFlows).Delete(keyOf(host.Flow{Protocol: policy.UDP, Local: local, Peer: peer})))
		c.expect(hasFallback, policy.TCP, ack, "a forgotten connection")
		c.expect(hasFallback, policy.UDP, 0, "a forgotten question")
		c.expect(false, policy.TCP, syn, "a bare SYN")

		c.load(compile(t, "default: drop\nrules: [{name: named, ports: [22, 10255, 10255/udp], allow: []}]"))
		for _, follows := range []bool{false, true} {
			c.asInterface(t, c.rules, hostWith("eth0"), func(entry *bpfInterface) { entry.FallbackFollows = follows })
			c.expect(hasFallback && follows, policy.UDP, 0, fmt.Sprint("to a named port, the fallback follows = ", follows))
		}
	}
}

func TestOnlyGuardedFlowsToOutsidersAreRecorded(t *testing.T) {
	c := newConversation(t, policy.Enforce)
	for what, ends := range map[string][2]string{
		"to a member":           {local.String(), "10.0.0.6:443"},
		"from an open port":     {"10.0.0.5:8080", peer.String()},
		"forwarded with no NAT": {"192.0.2.7:10255", peer.String()},
	} {
		for _, protocol := range []policy.Protocol{policy.TCP, policy.UDP} {
			_, err := c.run(egress, frameOf(protocol, netip.MustParseAddrPort(ends[0]), netip.MustParseAddrPort(ends[1]), syn))
			if err != nil || c.recorded() > 0 {
				t.Fatalf("%s was recorded (%v)", what, err)
			}
		}
	}
	if c.send(policy.TCP, peer, syn, ack); c.recorded() != 1 {
		t.Errorf("a connection has %d entries", c.recorded())
	}
}

func TestFloodsCrowdOutNoConnectionAndNoRegularSource(t *testing.T) {
	skipUnderEmulation(t)
	c := newConversation(t, policy.Audit)
	c.send(policy.TCP, peer, syn, ack)
	c.flood(bpfMapOwnFlows, egress, func(to netip.AddrPort) []byte { return frameOf(policy.TCP, local, to, syn) })
	c.send(policy.UDP, peer, 0)
	const regularPackets = 20
	// The entry that stands in for loopback, on which a test run arrives.
	interfaces := labtest.Keep(t, func() (*ebpf.Map, error) { return readGeneration(c.pin(currentDir)).openMap(bpfMapInterfaces) })
	labtest.Check(t, interfaces.Put(uint32(0), bpfInterface{Audits: true}))
	for range regularPackets {
		c.expect(true, policy.TCP, syn, "audited")
	}
	c.flood(bpfMapPeerFlows, policy.TC, func(from netip.AddrPort) []byte { return frameOf(policy.UDP, from, local, 0) })

	sources, err := c.AuditedSources()
	labtest.Check(t, err)
	packets := map[netip.Addr]uint64{}
	for _, source := range sources {
		packets[source.Source] += source.Packets
	}
	if packets[peer.Addr()] != regularPackets || len(packets) < 1000 {
		t.Errorf("the regular source has %d packets, among %d sources", packets[peer.Addr()], len(packets))
	}
	c.setMode(policy.Enforce)
	c.expect(true, policy.TCP, ack, "an idle connection")
	c.expect(true, policy.UDP, 0, "an answer")
}

func TestWithNoRoomForAnEgressFilterRepliesAreLeftToTheFallback(t *testing.T) {
	n, rs := newGuardedNode(t), guarding(policy.TC, setOf(lab.Nodes4))
	n.avoidTCX = true
	eth0, err := n.ns.Link("eth0")
	labtest.Check(t, err, n.ns.Netlink.QdiscAdd(&netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: eth0.Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_INGRESS,
	}}))
	n.apply(t, rs)
	n.expectGuarded(t)
	filters, err := n.ns.Netlink.FilterList(eth0, netlink.HANDLE_MIN_INGRESS)
	if r := n.read(t, rs); err != nil || len(filters) != 1 || len(r.Unrecorded) != 1 || len(r.Drift) > 0 || r.MissedFlows {
		t.Errorf("%d filters (%v); read back %+v", len(filters), err, r)
	}

	n.hasFallback = true
	n.apply(t, rs)
	labtest.Check(t, n.net.Outsider.Reach("udp", n.port(), lab.Patience)) // The fallback is only pretended.
}
