package nft

import (
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/loader/nfnl"
	"portguard/internal/policy"
)

// The table knows a reply by its own record of the flows that this side opened from a guarded port to a
// non-member. Asking conntrack would switch it on for every packet of the host.
const (
	// These bound each set. The kernel sizes a hash table by the low 16 bits, so a set starts small.
	// Under `default` the record holds all that a busy node opens; outsiders can fill only the inbound sets.
	mostOwnFlows, mostInboundFlows = 1 << 21, 1 << 18
	// A datagram's flow, and a connection that is opening or over, last briefTimeout after the last packet out.
	briefTimeout = 2 * time.Minute
	// halfClosedTimeout is how long a peer may stay silent after this side's FIN.
	halfClosedTimeout = time.Hour
	// idleTimeout only clears away connections that ended with no FIN or RST.
	idleTimeout = 30 * 24 * time.Hour

	toOutsiderChain = "to_outsider"
)

// record is a kind of set of flows, of which there is one for each family.
type record struct {
	name     string
	hasPorts bool
	timeout  time.Duration
	size     int
}

var (
	connections = record{"connections", true, idleTimeout, mostOwnFlows}
	// closing is apart from connections, so that the last ACK does not make an entry last again.
	closing       = record{"closing", true, briefTimeout, mostOwnFlows}
	datagrams     = record{"datagrams", true, briefTimeout, mostOwnFlows}
	portlessFlows = record{"portless", false, briefTimeout, mostOwnFlows}

	// Without a handshake to tell by, the flows that outsiders open are recorded too, where those are let in.
	inboundDatagrams = record{"inbound_datagrams", true, briefTimeout, mostInboundFlows}
	inboundPortless  = record{"inbound_portless", false, briefTimeout, mostInboundFlows}

	// unrecorded holds each protocol of which a flow found its set full.
	unrecorded = dynamicSet("unrecorded", protocolKey, 256, time.Hour)
)

// recordOf returns where a protocol's own flows go.
func recordOf(protocol policy.Protocol) record {
	switch {
	case protocol == policy.UDP:
		return datagrams
	case protocol.HasPorts():
		return connections
	}
	return portlessFlows
}

func (l *layout) flows(r record, d direction, f family) keyedSet {
	key := tuple{d.peer(f), d.local(f), protocolField}
	if r.hasPorts {
		key = append(key, d.peerPortField(), d.localPortField())
	}
	return keyedSet{l.use(dynamicSet(r.name+f.suffix, key.keyType(), r.size, r.timeout)), key.load()}
}

// flooded holds the local ports whose inbound flows did not fit. Nothing that leaves them is recorded.
func (l *layout) flooded(inbound record, d direction) keyedSet {
	key := tuple{protocolField}
	if inbound.hasPorts {
		key = tuple{d.localPortField()}
	}
	return keyedSet{l.use(dynamicSet(inbound.name+"_flooded", key.keyType(), inbound.size, briefTimeout)), key.load()}
}

func (l *layout) noteUnrecorded() code {
	return keyedSet{l.use(unrecorded), tuple{protocolField}.load()}.update(0)
}

const (
	tcpFIN, tcpSYN, tcpRST, tcpPSH, tcpACK = 0x01, 0x02, 0x04, 0x08, 0x10

	sctpInit, sctpAbort, sctpShutdownAck, sctpShutdownComplete = 1, 6, 8, 14
	sctpChunkOffset                                            = 12
)

func transportByte(protocol policy.Protocol, offset uint32) code {
	return join(isProtocol(protocol), payload(expr.PayloadBaseTransportHeader, offset, 1))
}

func tcpFlags(mask byte) code { return join(transportByte(policy.TCP, 13), masked(mask)) }
func tcpHas(flags byte) code  { return join(tcpFlags(flags), compare(expr.CmpOpNeq, 0)) }
func sctpChunk(is byte) code  { return join(transportByte(policy.SCTP, sctpChunkOffset), equals(is)) }

// opening compares a packet with its protocol's first of a flow. Without a handshake, any packet is both first and later.
func opening(protocol policy.Protocol, op expr.CmpOp) code {
	switch protocol {
	case policy.TCP:
		return join(tcpFlags(tcpSYN|tcpACK), compare(op, tcpSYN))
	case policy.SCTP:
		return join(transportByte(protocol, sctpChunkOffset), compare(op, sctpInit))
	}
	return isProtocol(protocol)
}

func opensFlow(protocol policy.Protocol) code  { return opening(protocol, expr.CmpOpEq) }
func mayBeReply(protocol policy.Protocol) code { return opening(protocol, expr.CmpOpNeq) }

// acceptReplies adds to c the rules that accept what arrives for those ports in a recorded flow.
func (l *layout) acceptReplies(c *chain, ports policy.PortSet) {
	lookUp := func(own record) code {
		return jump(l.shared("replies_"+own.name, func(c *chain) {
			for _, f := range families {
				if own == connections {
					l.acceptSegments(c, f)
				} else {
					c.add("", f.matches(), l.flows(own, arriving, f).has(), accept())
				}
			}
		}))
	}
	for _, protocol := range withPorts(ports) {
		c.add("", mayBeReply(protocol), lookUp(recordOf(protocol)))
	}
	for _, f := range families {
		if ports.Contains(f.icmp, 0) {
			c.add("", f.icmpIs(f.echoReply), lookUp(portlessFlows))
		}
	}
	if others := withoutICMP(portless(ports)); len(others) > 0 {
		c.add("", l.isOneOf(others), lookUp(portlessFlows))
	}
}

func (l *layout) acceptSegments(c *chain, f family) {
	open, ending := l.flows(connections, arriving, f), l.flows(closing, arriving, f)
	onOpen, onEnding := l.chain("reply_open"+f.suffix), l.chain("reply_closing"+f.suffix)
	c.add("", f.matches(), open.has(), goTo(onOpen.name))
	c.add("", f.matches(), ending.has(), goTo(onEnding.name))

	// nft lists the protocol as part of the key, and so reads it back last.
	abort := join(payload(expr.PayloadBaseTransportHeader, sctpChunkOffset, 1), equals(sctpAbort), f.matches(), isProtocol(policy.SCTP))
	for _, reset := range []code{join(tcpHas(tcpRST), f.matches()), abort} {
		onOpen.add("if it is forged, the next packet out undoes this", reset, open.update(briefTimeout))
	}
	onOpen.add("the peer closes first", tcpHas(tcpFIN), f.matches(), ending.update(0))
	onOpen.add("", accept())

	onEnding.add("", tcpHas(tcpFIN|tcpRST), f.matches(), ending.update(0), accept())
	onEnding.add("the peer has more to say", tcpHas(tcpPSH), f.matches(), ending.update(halfClosedTimeout))
	onEnding.add("", accept())
}

// followConnections adds to c the rules that keep a recorded connection, until this side ends it.
func (l *layout) followConnections(c *chain) {
	for _, f := range families {
		open, ending := l.flows(connections, leaving, f), l.flows(closing, leaving, f)
		c.add("a peer's connection reuses the ports", tcpFlags(tcpSYN|tcpACK), equals(tcpSYN|tcpACK), f.matches(), open.delete(), ending.delete(), accept())
		c.add("", f.matches(), open.has(), goTo(l.shared("sent_open"+f.suffix, func(sent *chain) {
			ended := l.chain("sent_last" + f.suffix)
			for _, last := range []code{tcpHas(tcpFIN | tcpRST), sctpChunk(sctpAbort), sctpChunk(sctpShutdownAck), sctpChunk(sctpShutdownComplete)} {
				sent.add("", last, goTo(ended.name))
			}
			sent.add("", f.matches(), open.update(0))

			ended.add("brief, if the peer has closed too", tcpHas(tcpFIN), f.matches(), ending.add(halfClosedTimeout), open.delete(), accept())
			ended.add("", f.matches(), ending.update(0), open.delete(), accept())
			ended.add("", f.matches(), open.delete(), l.noteUnrecorded())
		})))
	}
}

// addRecording adds the chain that gets each packet that may open a flow to a non-member.
func (l *layout) addRecording(in inputs) {
	c, own := l.chain(toOutsiderChain), l.chain("record_flow")
	c.add("", meta(expr.MetaKeyOIF), equals(hostOrder(loopbackIndex)...), accept())
	l.acceptForwarded(c, leaving, in.forwarded)
	// What is routed on with no NAT is not answered to this node.
	for _, lookup := range []expr.Fib{{FlagSADDR: true}, {FlagSADDR: true, FlagOIF: true}} {
		c.add("from this node", routeType(lookup), equals(hostOrder(unix.RTN_LOCAL)...), goTo(own.name))
	}
	for _, listed := range l.inSet("vrf_addresses", in.inVRF, leaving.local) {
		c.add("from this node, in a VRF", listed, goTo(own.name))
	}
	for _, listed := range l.inSet("addresses", in.ruleset.Addresses, leaving.local) {
		c.add("listed as this node's", listed, goTo(own.name))
	}
	c.add("", accept())

	for _, protocol := range portProtocols {
		own.add("", isProtocol(protocol), goTo(l.recordFlow(recordOf(protocol))))
	}
	for _, f := range families {
		own.add("nothing answers it", f.icmpType(), compare(expr.CmpOpNeq, f.echoRequest), accept())
	}
	own.add("", goTo(l.recordFlow(portlessFlows)))
}

func (l *layout) recordFlow(own record) string {
	return l.shared("record_"+own.name, func(c *chain) {
		if inbound, is := map[record]record{datagrams: inboundDatagrams, portlessFlows: inboundPortless}[own]; is {
			for _, r := range []record{own, inbound} {
				for _, f := range families {
					known := l.flows(r, leaving, f)
					c.add("", f.matches(), known.has(), known.update(0), accept())
				}
			}
			c.add("it may answer an outsider", l.flooded(inbound, leaving).has(), accept())
		}
		for _, f := range families {
			c.add("", f.matches(), l.flows(own, leaving, f).update(briefTimeout), accept())
		}
		c.add("the set is full", l.noteUnrecorded())
		c.add("", accept())
	})
}

// markInbound adds to c the rules that note the flow of a packet that is let in for those ports,
// so that the answer is not taken for a flow of this side's.
func (l *layout) markInbound(c *chain, ports policy.PortSet) {
	mark := func(inbound record) code {
		return jump(l.shared("mark_"+inbound.name, func(c *chain) {
			for _, f := range families {
				c.add("", f.matches(), l.flows(inbound, arriving, f).update(0), goBack())
			}
			c.add("the set is full", l.flooded(inbound, arriving).update(0))
		}))
	}
	if slices.Contains(withPorts(ports), policy.UDP) {
		c.add("", isProtocol(policy.UDP), mark(inboundDatagrams))
	}
	if others := withoutICMP(portless(ports)); len(others) > 0 {
		c.add("", l.isOneOf(others), mark(inboundPortless))
	}
}

// seed adds flows to the record. Each transaction is small, so that a full set takes what it can.
func seed(c *conn, flows []host.Flow) error {
	keys := map[string][][]byte{}
	for _, flow := range flows {
		own := recordOf(flow.Protocol)
		name := own.name + familyOf(flow.Peer.Addr()).suffix
		key := slices.Concat(flow.Peer.Addr().AsSlice(), flow.Local.Addr().AsSlice(), word(byte(flow.Protocol)))
		if own.hasPorts {
			key = slices.Concat(key, word(portKey(flow.Peer.Port())...), word(portKey(flow.Local.Port())...))
		}
		keys[name] = append(keys[name], key)
	}
	for name, all := range keys {
		for some := range slices.Chunk(all, 2048) {
			var b nfnl.Batch
			fill(&b, name, eachKey(some))
			if err := c.Commit(&b); err != nil {
				return fmt.Errorf("nftables may drop replies in flows that this node already has open from guarded ports: %w", err)
			}
		}
	}
	return nil
}

// RecordFull reports whether, in the last hour, a flow of this side's did not fit in the record.
func (t *Table) RecordFull() (full bool, err error) {
	err = withConn(func(c *conn) error {
		protocols, err := c.elements(unrecorded.name)
		full = len(protocols) > 0
		return err
	})
	return full, err
}
