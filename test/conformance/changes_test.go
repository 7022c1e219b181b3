package conformance

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// underTraffic sends the probes without end while it makes each change, and wants the same verdicts throughout.
func (n *node) underTraffic(wants []want, changes ...func()) {
	n.t.Helper()
	n.expect(wants...)
	var rounds, step atomic.Int64
	var stop atomic.Bool
	done := make(chan struct{})
	go func() {
		defer close(done)
		for !stop.Load() {
			for _, w := range wants {
				if arrived := w.arrives(); arrived != (w.action != policy.Drop) {
					n.t.Errorf("%s: arrived = %t during change %d", w.name, arrived, step.Load())
					stop.Store(true)
				}
			}
			rounds.Add(1)
			time.Sleep(time.Duration(effort(0, 5)) * time.Millisecond) // A slow machine needs its cores for the change.
		}
	}()
	defer func() { stop.Store(true); <-done }()
	for i, change := range changes {
		step.Store(int64(i))
		change()
		whole := rounds.Load() + 2
		labtest.Eventually(n.t, func() error {
			if rounds.Load() < whole && !stop.Load() {
				return errors.New("the traffic has stalled")
			}
			return nil
		})
	}
}

// applying returns a change for each policy.
func (n *node) applying(texts ...string) (changes []func()) {
	for _, text := range texts {
		changes = append(changes, func() { n.apply(text) })
	}
	return changes
}

func TestPolicyChangesLeakAndLoseNothing(t *testing.T) {
	// Each drops the outsider and admits the member, by way of other rules, zones and interface names.
	variants := []string{
		oneRule("10250-10260", "nodes"),
		`zones: {a: [192.0.2.0/24], b: {cidrs: [10.0.0.6, "fd00::6"], via: [eth0]}}
rules: [{name: first, ports: [1, 10254], allow: [a, 203.0.113.9]}, {name: second, ports: [10255], allow: [b]}]`,
		`interfaces: [eth0]
zones: {a: {cidrs: [10.0.0.0/8, "fd00::/8"], via: ["eth*"]}, b: {cidrs: [0.0.0.0/0, "::/0"], via: [eth1]}}
rules: [{name: second, ports: [10255], allow: [a, b]}, {name: first, ports: [10000-11000], allow: [any]}]`,
		`interfaces: ["eth*"]
zones: {b: {cidrs: [0.0.0.0/0, "::/0"], except: [203.0.113.0/24, "2001:db8::/32"]}}
rules: [{name: first, ports: [10255, 8080/udp], allow: [b]}]`,
		standard,
	}
	withFrames(t, func(n *node, eth0 *wire) {
		n.tap("eth1")
		wants := eth0.steady()
		n.check(standard, wants...)
		n.underTraffic(wants, slices.Repeat(n.applying(variants...), effort(2, 1))...)
	})
}

func TestMemberChangesBesideALargeZone(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.files["large.txt"] = labtest.ZoneFile(10_000)
		text := func(small, except string) string {
			return fmt.Sprintf(`zones: {large: {files: [large.txt], except: [%s]}, small: {cidrs: [%s], via: [eth0]}}
rules: [{name: kubelet, ports: [10255], allow: [large, small]}]`, except, small)
		}
		first := text(`10.0.0.6, "fd00::6", 10.0.1.6`, "100.64.0.2")
		last := text(`10.0.0.0/24, "fd00::/64", 10.0.1.7, "fd01::7"`, "100.64.0.4")
		leaving, joining := ips("10.0.1.6", "100.64.0.4"), ips("10.0.1.7", "fd01::7", "100.64.0.2")
		atFirst, atLast := eth0.sources(10255, "kubelet", leaving, joining), eth0.sources(10255, "kubelet", joining, leaving)
		n.check(first, slices.Concat(eth0.steady(), atFirst)...)

		n.underTraffic(eth0.steady(), slices.Repeat(n.applying(text(`10.0.0.0/8, "fd00::/8"`, "100.64.0.0/29"), first, last), effort(2, 1))...)
		n.expect(atLast...)
		n.inStep()
	}, bothLayers, tcAlone, nftablesAlone, xdpAndBackup)
}

// steady is the traffic of a change: to 10255 from both sides, and to a port that stays open.
func (w *wire) steady() []want {
	w.n.t.Helper()
	return append(w.sources(10255, "kubelet", ips("10.0.0.6", "fd00::6"), ips("203.0.113.9", "2001:db8:bad::9")),
		w.carries(tcp(v4.outsider, v4.node, openPort)).passes())
}

func TestLayerChangesLeakAndLoseNothing(t *testing.T) {
	all := []layers{bothLayers, tcAlone, xdpAlone, nftablesAlone, xdpAndBackup}
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.steady()...)
		home := n.layers
		var changes []func()
		// There and back from each start makes every ordered pair.
		for _, away := range all[slices.Index(all, home)+1:] {
			for _, next := range []layers{away, home} {
				changes = append(changes, func() {
					n.layers = next
					n.apply(standard)
					if got := n.fastPathOn("eth0").FastPath; got != next.fastPath || n.status().Fallback != next.fallback {
						n.t.Errorf("wanted %s, and status shows %+v", next.name, n.status())
					}
				})
			}
		}
		n.underTraffic(eth0.steady(), changes...)
		n.expect(eth0.steady()...)
		n.inStep()
	})
}

func TestHostChangesLeakAndLoseNothing(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		n.check(standard, eth0.steady()...)
		var eth1 *wire
		n.underTraffic(eth0.steady(),
			func() { eth1 = n.tap("eth1", spareAddresses...); n.reapply() },
			func() { n.must(eth1.Close()); n.reapply() },
			func() {
				link, err := n.Link("eth0")
				n.must(err)
				// Before Linux 6.2 a link that is up cannot be renamed.
				if err := n.Netlink.LinkSetName(link, "wan0"); !errors.Is(err, unix.EBUSY) {
					n.must(err)
				}
				n.reapply()
			},
			func() { n.restart(); n.inStep() },
		)
	})
}

// The answer to its last datagram must not pass for a flow that this side opened.
func TestAPeerThatNeverPausesIsCutWithItsPermission(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		server := labtest.Keep(n.t, func() (*net.UDPConn, error) { return n.ListenUDP(8472) })
		p := udp(v4.member, v4.node, 8472)
		p.sourcePort = 5000
		question := eth0.carries(p)
		n.check(oneRule("8472/udp", "nodes"), question.passes())

		// A question that gets in before one step of the change is answered before the next.
		pending := false
		n.guard.BeforeStep = func(string) (err error) {
			if pending {
				_, err = server.WriteToUDPAddrPort([]byte("answer"), at(p.from, p.sourcePort))
			}
			pending = question.arrives()
			return err
		}
		n.apply(oneRule("8472/udp", "pods"))
		n.expect(question.droppedBy("rule"))
	}, bothLayers, tcAlone, xdpAlone)
}

func TestAChangeTakesEffect(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		from, to := ips("10.0.1.6", "fd01::6"), ips("10.0.1.7", "fd01::7")
		moved := eth0.sources(10250, "rule", to, from)
		n.unguarded(moved...)
		n.check(oneRule("10255", `10.0.1.6, "fd01::6"`), eth0.sources(10255, "rule", from, to)...)

		if result := n.apply(oneRule("10250", `10.0.1.7, "fd01::7"`)); !result.Reloaded || len(result.Repairs) > 0 {
			n.t.Errorf("another policy gave %+v", result)
		}
		n.expect(append(moved, eth0.sources(10255, "", append(from, to...), nil)...)...)
		n.inStep()
	})
}

func TestAChangeThatFailsLeavesTheOldPolicyWhole(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		eth1 := n.tap("eth1")
		wants := slices.Concat(eth0.steady(), eth1.steady())
		n.check(standard, wants...)
		opposite := n.compile(oneRule(fmt.Sprint(openPort, ", 10255"), "pods"))
		broken := errors.New("broken on purpose")
		for failAt := 0; ; failAt++ {
			steps := 0
			n.guard.BeforeStep = func(string) error {
				if steps++; steps == failAt+1 {
					return broken
				}
				return nil
			}
			_, err := n.guard.Apply(opposite, n.snapshot())
			if err == nil && failAt > 0 {
				return
			}
			if !errors.Is(err, broken) {
				n.t.Fatalf("failing step %d gave %v", failAt, err)
			}
			n.expect(wants...)
			if status := n.status(); !status.Enforcing {
				n.t.Fatalf("after step %d failed, status shows %+v", failAt, status)
			}
		}
	})
}
