package fastpath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// settleTime lets a server answer the last datagrams that an old policy let in.
const settleTime = 10 * time.Millisecond

func hasConnections(protocol policy.Protocol) bool {
	return protocol == policy.TCP || protocol == policy.SCTP
}

// guardsDatagrams reports whether a rule in that mode guards a protocol in which an answer looks like a question.
func guardsDatagrams(rs *policy.Ruleset, mode policy.Mode) bool {
	return slices.ContainsFunc(rs.Rules, func(rule policy.Rule) bool {
		return rule.Guards() && rule.Mode == mode &&
			slices.ContainsFunc(rule.Ports, func(ports policy.PortRange) bool { return !hasConnections(ports.Protocol) })
	})
}

// Record adds flows to the record in bpf/flows.h, as if the egress program had seen them open.
func (tx *Transaction) Record(flows []host.Flow) error { return tx.path.record(flows) }

func (p *Path) record(flows []host.Flow) error {
	if len(flows) == 0 {
		return nil
	}
	record := map[string]*ebpf.Map{}
	for _, name := range []string{bpfMapOwnConnections, bpfMapOwnFlows, bpfMapOwnPorts} {
		m, err := p.requirePersistent(name)
		if err != nil {
			return err
		}
		defer m.Close()
		record[name] = m
	}
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Every kernel has this clock.
	timer := bpfFlowTimer{ExpiresNs: uint64(time.Duration(now.Nano()) + time.Duration(bpfConstantFLOW_SECONDS)*time.Second)}
	for _, flow := range flows {
		key, name, value := keyOf(flow), bpfMapOwnFlows, any(timer)
		if hasConnections(flow.Protocol) {
			name, value = bpfMapOwnConnections, true
		}
		if err := errors.Join(record[name].Put(key, value), record[bpfMapOwnPorts].Put(uint32(key.LocalPort), true)); err != nil {
			return fmt.Errorf("record the flow from %s to %s: %w", flow.Local, flow.Peer, err)
		}
	}
	return nil
}

func keyOf(flow host.Flow) *bpfFlow {
	key := &bpfFlow{PeerPort: networkOrder(flow.Peer.Port()), LocalPort: networkOrder(flow.Local.Port()), Protocol: uint16(flow.Protocol)}
	var version uint8
	key.Peer.Words, version = wordsOf(flow.Peer.Addr())
	key.Local.Words, _ = wordsOf(flow.Local.Addr())
	key.IpVersion = uint16(version)
	return key
}

// placeRecorders puts the egress program on every interface by which a flow may leave.
func (tx *Transaction) placeRecorders() error {
	for _, iface := range tx.plan.exits {
		if tx.plan.found.interfaces[iface.Index].ingressQdisc {
			continue
		}
		if _, err := tx.place(iface, egress); err != nil && !isGone(err) {
			return fmt.Errorf("put the egress program on %q: %w", iface.Name, err)
		}
	}
	return tx.tellFacts()
}

// unrecorded says where and why the egress program cannot see every packet.
func (pl *plan) unrecorded(g *generation) (reasons []string) {
	for _, iface := range pl.exits {
		var reason string
		switch found := pl.found.interfaces[iface.Index]; {
		case found.ingressQdisc:
			reason = "its `ingress` qdisc has no egress hook; use a `clsact` qdisc instead"
		case found.egressBehindFilter:
			reason = "another kind of tc filter holds egress priority 1"
		default:
			reason = g.refusal(egress, iface.Index)
		}
		if reason != "" {
			reasons = append(reasons, fmt.Sprintf("%q: %s", iface.Name, reason))
		}
	}
	return reasons
}
