package conformance

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

const mixedModes = zones + `
rules:
  - {name: "kubelet \"read-only\"", ports: [10255], allow: [nodes]}
  - {name: trial, ports: [8472/udp], allow: [nodes], mode: audit}
`

const quotedName = `kubelet "read-only"`

func (w *wire) dropsAndAudits() []want {
	w.n.t.Helper()
	return dualStack(func(f family) []want {
		return []want{
			w.carries(tcp(f.outsider, f.node, 10255)).droppedBy(quotedName),
			w.carries(udp(f.outsider, f.node, 8472)).auditedBy("trial"),
			w.carries(udp(f.member, f.node, 8472)).passes(),
		}
	})
}

func TestCountsLast(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(mixedModes, eth0.dropsAndAudits()...)

		// The rules change places, ports and company, and keep their names.
		n.apply(zones + `
rules:
  - {name: new, ports: [1], allow: []}
  - {name: trial, ports: [8472-8473/udp], allow: [nodes, pods], mode: audit}
  - {name: "kubelet \"read-only\"", ports: [10250, 10255], allow: [nodes]}
`)
		n.expect(eth0.dropsAndAudits()...)
		n.restart()
		n.inStep()
		n.expect(eth0.dropsAndAudits()...)

		if diff := cmp.Diff([]loader.RuleStatus{
			{Name: "new", Mode: policy.Enforce},
			{Name: "trial", Mode: policy.Audit, Count: layer.Count{Audited: 6}},
			{Name: quotedName, Mode: policy.Enforce, Count: layer.Count{Dropped: 6}},
		}, n.status().Rules); diff != "" {
			n.t.Errorf("status (-want +got):\n%s", diff)
		}
	})
}

func TestAnAuditIsCountedOnceWithOrWithoutTheFastPath(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check("interfaces: [eth0]"+mixedModes, append(eth0.dropsAndAudits(), n.tap("wan0").dropsAndAudits()...)...)
	}, bothLayers, xdpAndBackup)
}

func TestAuditModeDropsNothing(t *testing.T) {
	withSockets(t, func(n *node, net *lab.Topology) {
		n.echo(net.Node, 10255, 8472)
		n.check("mode: audit"+standard, dualStack(func(f family) []want {
			return []want{
				dials(net.Outsider, "tcp", at(f.node, 10255)).auditedBy("kubelet"),
				dials(net.Outsider, "udp", at(f.node, 8472)).auditedBy("overlay"),
			}
		})...)
		for rule, count := range n.countsSince(nil) {
			if count.Dropped > 0 {
				n.t.Errorf("%s: %+v", rule, count)
			}
		}
	})
}

// follow returns the events that a new reader gets, until the test ends.
func (n *node) follow() <-chan layer.Event {
	n.t.Helper()
	ctx, cancel := context.WithCancel(n.t.Context())
	events, err := n.newGuard().Events(ctx)
	n.t.Cleanup(func() {
		cancel()
		for events != nil {
			if _, open := <-events; !open {
				return
			}
		}
	})
	n.must(err)
	return events
}

// reports sends a packet until each reader has had the event. Events are a sample, so one may be left out.
func (w *wire) reports(p packet, rule string, action policy.Action, readers ...<-chan layer.Event) {
	n := w.n
	n.t.Helper()
	p.sourcePort = uint16(20000 + serial.Add(1)%10000)
	wanted := layer.Event{
		Time: time.Now(), Layer: string(n.fastPath), Rule: policy.IDOf(rule), Action: action, InterfaceIndex: w.Index,
		Protocol: p.protocol, Source: at(p.from, p.sourcePort), Destination: at(p.to, p.port),
	}
	if !n.hasFastPath() {
		wanted.Layer = string(n.fallback)
	}
	labtest.Eventually(n.t, func() error {
		w.carries(p).arrives()
		readers = slices.DeleteFunc(readers, func(events <-chan layer.Event) bool {
			got, found := eventFrom(events, wanted.Source)
			if action == policy.Audited && got.Layer == string(n.fallback) {
				wanted.Layer = got.Layer // The packet passes both layers, and either may report it.
			}
			if diff := cmp.Diff(wanted, got, comparingReports...); found && diff != "" {
				n.t.Errorf("%s (-want +got):\n%s", p, diff)
			}
			return found
		})
		if len(readers) > 0 {
			return errors.New("no event for " + p.String())
		}
		return nil
	})
}

var comparingReports = []cmp.Option{cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{}), cmpopts.EquateApproxTime(2 * lab.Patience)}

func eventFrom(events <-chan layer.Event, source netip.AddrPort) (layer.Event, bool) {
	for {
		select {
		case event, open := <-events:
			if !open || event.Source == source {
				return event, open
			}
		case <-time.After(50 * time.Millisecond):
			return layer.Event{}, false
		}
	}
}

func TestTwoReadersFollowEvents(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.apply(mixedModes)
		first, second := n.follow(), n.follow()
		eth0.reports(tcp(v4.outsider, v4.node, 10255), quotedName, policy.Drop, first, second)
		eth0.reports(udp(v6.outsider, v6.node, 8472), "trial", policy.Audited, first, second)

		n.apply(standard)
		eth0.reports(sctp(v6.outsider, v6.node, 9899), "overlay", policy.Drop, first, second)
	})
}

func TestAFloodIsCountedWholeAndReportedInPart(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.apply(standard)
		events := n.follow()
		reported := make(chan int, 1)
		const flood, lastPort = 3000, 2380
		go func() {
			count := 0
			for event := range events {
				if event.Destination.Port() == lastPort {
					break
				}
				count++
			}
			reported <- count
		}()
		frames, _ := eth0.encode(tcp(v4.outsider, v4.node, 10255))
		for range flood {
			eth0.inject(frames[0])
		}
		labtest.Eventually(n.t, func() error {
			if eth0.carries(tcp(v4.outsider, v4.node, lastPort)).arrives(); len(reported) == 0 {
				return errors.New("no event after the flood")
			}
			return nil
		})
		if got, dropped := <-reported, n.countsSince(nil)["kubelet"].Dropped; got == 0 || got >= flood || dropped != flood {
			n.t.Errorf("of %d packets, %d were counted and %d reported", flood, dropped, got)
		}
	})
}

func TestAuditedSourcesAreSummedUp(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(mixedModes, eth0.dropsAndAudits()...)
		n.apply(mixedModes + "  - {name: new, ports: [1], allow: []}")
		n.expect(eth0.dropsAndAudits()...)
		n.expect(eth0.carries(udp(v4.outsider, v4.node, 8472)).auditedBy("trial"))

		got, err := n.newGuard().AuditedSources()
		n.must(err)
		slices.SortFunc(got, func(a, b layer.AuditedSource) int { return a.Source.Compare(b.Source) })
		now := time.Now()
		if diff := cmp.Diff([]layer.AuditedSource{
			{Rule: policy.IDOf("trial"), Source: v4.outsider, Packets: 3, First: now, Last: now},
			{Rule: policy.IDOf("trial"), Source: v6.outsider, Packets: 2, First: now, Last: now},
		}, got, comparingReports...); diff != "" {
			n.t.Errorf("audited sources (-want +got):\n%s", diff)
		}
	})
}
