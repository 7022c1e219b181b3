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
	// mostFlows bounds each set. The kernel sizes a hash table by the low 16 bits, so a set starts small.
	mostFlows = 1 << 18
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
}

var (
	connections = record{"connections", true, idleTimeout}
	// closing is apart from connections, so that the last ACK does not make an entry last again.
	closing = record{"closing", true, briefTimeout}

	datagrams, inboundDatagrams = record{"datagrams", true, briefTimeout}, record{"inbound_datagrams", true, briefTimeout}
	portless, inboundPortless   = record{"portless", false, briefTimeout}, record{"inbound_portless", false, briefTimeout}

	// unrecorded holds each protocol of which a flow found its set full.
	unrecorded = dynamicSet("unrecorded", protocolKey, 256, time.Hour)
)

// recordsOf returns where a protocol's own flows go and, if it has no handshake to tell by, those of audited outsiders.
func recordsOf(protocol policy.Protocol) (own record, inbound *record) {
	switch {
	case protocol == policy.UDP:
		return datagrams, &inboundDatagrams
	case protocol.HasPorts():
		return connections, nil
	case protocol == unix.IPPROTO_ICMP:
		return portless, nil
	}
	return portless, &inboundPortless
}

func (l *layout) flows(r record, d direction, f family) keyedSet {
	key := tuple{d.peer(f), d.local(f), protocolField}
	if r.hasPorts {
		key = append(key, d.peerPortField(), d.localPortField())
	}
	return keyedSet{l.use(dynamicSet(r.name+f.suffix, key.keyType(), mostFlows, r.timeout)), key.load()}
}

// flooded holds the local ports whose inbound flows did not fit. Nothing that leaves them is recorded.
func (l *layout) flooded(inbound record, d direction) keyedSet {
	key := tuple{protocolField}
	if inbound.hasPorts {
		key = tuple{d.localPortField()}
	}
	return keyedSet{l.use(dynamicSet(inbound.name+"_flooded", key.keyType(), mostFlows, briefTimeout)), key.load()}
}

func (l *layout) noteUnrecorded() code {
	return keyedSet{l.use(unrecorded), tuple{protocolField}.load()}.update(0)
}

const (
	tcpFIN, tcpSYN, tcpRST, tcpPSH, tcpACK = 0x01, 0x02, 0x04, 0x08, 0x10

	sctpInit, sctpAbort, sctpShutdownAck, sctpShutdownComplete = 1, 6, 8, 14

	icmpUnreachable, icmpEchoRequest, icmpTimeExceeded, icmpParameterProblem = 3, 8, 11, 12
)

func transportByte(protocol policy.Protocol, offset uint32) code {
	return join(isProtocol(protocol), payload(expr.PayloadBaseTransportHeader, offset, 1))
}

func tcpFlags(mask byte) code { return join(transportByte(policy.TCP, 13), masked(mask)) }
func tcpHas(flags byte) code  { return join(tcpFlags(flags), compare(expr.CmpOpNeq, 0)) }
func icmpType() code          { return join(ipv4.matches(), transportByte(unix.IPPROTO_ICMP, 0)) }
func sctpChunk(is byte) code  { return join(transportByte(policy.SCTP, 12), equals(is)) }

// opening compares a packet with its protocol's first of a flow. Without a handshake, any packet is both first and later.
func opening(protocol policy.Protocol, op expr.CmpOp) code {
	switch protocol {
	case policy.TCP:
		return join(tcpFlags(tcpSYN|tcpACK), compare(op, tcpSYN))
	case policy.SCTP:
		return join(transportByte(protocol, 12), compare(op, sctpInit))
	case unix.IPPROTO_ICMP:
		return join(icmpType(), compare(op, icmpEchoRequest))
	}
	return isProtocol(protocol)
}

func opensFlow(protocol policy.Protocol) code  { return opening(protocol, expr.CmpOpEq) }
func mayBeReply(protocol policy.Protocol) code { return opening(protocol, expr.CmpOpNeq) }

// acceptReplies adds to c the rules that accept what arrives in a recorded flow.
func (l *layout) acceptReplies(c *chain) {
	for _, protocol := range l.guarded.protocols() {
		own, _ := recordsOf(protocol)
		c.add("", mayBeReply(protocol), jump(l.shared("replies_"+own.name, func(c *chain) {
			for _, f := range families {
				if own == connections {
					l.acceptSegments(c, f)
				} else {
					c.add("", f.matches(), l.flows(own, arriving, f).has(), accept())
				}
			}
		})))
	}
	if l.guarded.has(unix.IPPROTO_ICMP) {
		for _, kind := range []byte{icmpUnreachable, icmpTimeExceeded, icmpParameterProblem} {
			c.add("an error, as for the path's MTU", icmpType(), equals(kind), accept())
		}
	}
}

func (l *layout) acceptSegments(c *chain, f family) {
	open, ending := l.flows(connections, arriving, f), l.flows(closing, arriving, f)
	onOpen, onReset, onEnding := l.chain("reply_open"+f.suffix), l.chain("reply_reset"+f.suffix), l.chain("reply_closing"+f.suffix)
	c.add("", f.matches(), open.has(), goTo(onOpen.name))
	c.add("", f.matches(), ending.has(), goTo(onEnding.name))

	onOpen.add("", tcpHas(tcpRST), jump(onReset.name))
	onOpen.add("", sctpChunk(sctpAbort), jump(onReset.name))
	onReset.add("if it is forged, the next packet out undoes this", f.matches(), open.update(briefTimeout))
	onOpen.add("the peer closes first", tcpHas(tcpFIN), f.matches(), ending.update(0))
	onOpen.add("", accept())

	onEnding.add("", tcpHas(tcpFIN|tcpRST), f.matches(), ending.update(0), accept())
	onEnding.add("the peer has more to say", tcpHas(tcpPSH), f.matches(), ending.update(halfClosedTimeout))
	onEnding.add("", accept())
}

// followConnections adds to c the rules that keep a recorded connection, until this side ends it.
func (l *layout) followConnections(c *chain) {
	if !l.guarded.has(policy.TCP) && !l.guarded.has(policy.SCTP) {
		return
	}
	for _, f := range families {
		open, ending := l.flows(connections, leaving, f), l.flows(closing, leaving, f)
		sent, ended := l.chain("sent_open"+f.suffix), l.chain("sent_last"+f.suffix)
		c.add("a peer's connection reuses the ports", tcpFlags(tcpSYN|tcpACK), equals(tcpSYN|tcpACK), f.matches(), open.delete(), ending.delete(), accept())
		c.add("", f.matches(), open.has(), goTo(sent.name))
		for _, last := range []code{tcpHas(tcpFIN | tcpRST), sctpChunk(sctpAbort), sctpChunk(sctpShutdownAck), sctpChunk(sctpShutdownComplete)} {
			sent.add("", last, goTo(ended.name))
		}
		sent.add("", f.matches(), open.update(0))

		ended.add("brief, if the peer has closed too", tcpHas(tcpFIN), f.matches(), ending.add(halfClosedTimeout), open.delete(), accept())
		ended.add("", f.matches(), ending.update(0), open.delete(), accept())
		ended.add("", f.matches(), open.delete(), l.noteUnrecorded())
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
	for _, inVRF := range l.inSet("vrf_addresses", in.inVRF, leaving.local) {
		c.add("from this node, in a VRF", inVRF, goTo(own.name))
	}

	for _, protocol := range l.guarded.protocols() {
		own.add("", isProtocol(protocol), goTo(l.recordFlow(protocol)))
	}
}

func (l *layout) recordFlow(protocol policy.Protocol) string {
	own, inbound := recordsOf(protocol)
	return l.shared("record_"+protocol.String(), func(c *chain) {
		if inbound != nil {
			for _, r := range []record{own, *inbound} {
				for _, f := range families {
					known := l.flows(r, leaving, f)
					c.add("", f.matches(), known.has(), known.update(0), accept())
				}
			}
			c.add("it may answer an audited outsider", l.flooded(*inbound, leaving).has(), accept())
		}
		for _, f := range families {
			c.add("", f.matches(), l.flows(own, leaving, f).update(briefTimeout), accept())
		}
		c.add("the set is full", l.noteUnrecorded())
	})
}

// markInbound adds to c the rules that note an audited packet's flow, so that the answer is not taken for a flow of this side's.
func (l *layout) markInbound(c *chain) {
	for _, protocol := range l.guarded.protocols() {
		if _, inbound := recordsOf(protocol); inbound != nil {
			c.add("", isProtocol(protocol), jump(l.shared("mark_"+inbound.name, func(c *chain) {
				for _, f := range families {
					c.add("", f.matches(), l.flows(*inbound, arriving, f).update(0), goBack())
				}
				c.add("the set is full", l.flooded(*inbound, arriving).update(0))
			})))
		}
	}
}

// seed adds flows to the sets that the layout has. Each transaction is small, so that a full set takes what it can.
func (l *layout) seed(c *conn, flows []host.Flow) error {
	keys := map[string][][]byte{}
	for _, flow := range flows {
		own, _ := recordsOf(flow.Protocol)
		name := own.name + ipv6.suffix
		if flow.Peer.Addr().Is4() {
			name = own.name + ipv4.suffix
		}
		key := slices.Concat(flow.Peer.Addr().AsSlice(), flow.Local.Addr().AsSlice(), word(byte(flow.Protocol)))
		if own.hasPorts {
			key = slices.Concat(key, word(portKey(flow.Peer.Port())...), word(portKey(flow.Local.Port())...))
		}
		if l.named[name] {
			keys[name] = append(keys[name], key)
		}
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
