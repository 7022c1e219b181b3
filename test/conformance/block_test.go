package conformance

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const outsiders = `203.0.113.9, "2001:db8:bad::9"`

func forEver(prefixes ...string) (bans []policy.Ban) {
	for _, text := range prefixes {
		bans = append(bans, policy.Ban{Prefix: netip.MustParsePrefix(text)})
	}
	return bans
}

// barring is a way to drop sources on every port, under a policy that is enforced already.
type barring struct {
	rule string
	bar  func(n *node, text string, prefixes ...string)
}

// blockedOrBanned runs a test for `block` and for bans, which must behave alike.
func blockedOrBanned(t *testing.T, test func(*testing.T, barring)) {
	t.Helper()
	t.Parallel()
	t.Run("block", func(t *testing.T) {
		test(t, barring{policy.BlockedRule, func(n *node, text string, prefixes ...string) {
			n.apply(text + `block: ["` + strings.Join(prefixes, `", "`) + `"]`)
		}})
	})
	t.Run("ban", func(t *testing.T) {
		test(t, barring{policy.BannedRule, func(n *node, _ string, prefixes ...string) { n.ban(forEver(prefixes...)...) }})
	})
}

// anything returns packets of every kind, to public, guarded and unnamed ports.
func anything(from netip.Addr) []packet {
	to := familyOf(from).node
	return append(unnamed(from), tcp(from, to, 80), tcp(from, to, 22), echoRequest(from, to))
}

func TestABarredSourceIsDroppedOnEveryPortUnlessItIsAMember(t *testing.T) {
	blockedOrBanned(t, func(t *testing.T, b barring) {
		withFrames(t, func(n *node, eth0 *wire) {
			var wants []want
			for _, from := range ips("203.0.113.9", "2001:db8:bad::9", "10.9.9.9", "fd09::9") {
				wants = append(wants, eth0.each(anything(from), policy.Drop, b.rule)...)
			}
			for _, from := range ips("10.0.0.6", "fd00::6") {
				wants = append(wants, eth0.each(anything(from), policy.Pass, "")...)
			}
			wants = append(wants, eth0.sources(80, b.rule, ips("203.0.113.10", "2001:db8:bad::a", "10.244.1.7", "fd00:244::7"), nil)...)
			n.unguarded(wants...)
			for _, mode := range []string{"enforce", "audit"} {
				text := "mode: " + mode + byDefault("allow")
				n.apply(text)
				b.bar(n, text, "203.0.113.9/32", "2001:db8:bad::9/128", "10.0.0.0/8", "fd00::/8", "10.0.0.6/32")
				n.expect(wants...)
				n.inStep()
				for i := range wants {
					if wants[i].action == policy.Drop {
						wants[i].action = policy.Audited
					}
				}
			}
		}, everyLayer...)
	})
}

func TestBarringCutsASourceAndSparesTheNodesOwnFlows(t *testing.T) {
	blockedOrBanned(t, func(t *testing.T, b barring) {
		withSockets(t, func(n *node, net *lab.Topology) {
			n.echo(net.Outsider, 443)
			n.echo(net.Pod, 80)
			n.apply(standard)
			own, accepted := n.olderFlows(net, openPort)
			b.bar(n, standard, "203.0.113.0/24", "2001:db8:bad::/64")
			n.expect(own...)
			n.countedNothingSince(nil)
			n.expect(ownFlows(net)...)
			n.expect(dials(net.Outsider, "tcp", at(v4.pod, 80)).passes(), dials(net.Outsider, "tcp", at(v6.pod, 80)).passes())
			n.cuts(b.rule, accepted)
			n.tracksNothing()
		})
	})
}

func TestBansOutlastReloadsAndRestartsUntilTheyAreLifted(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		lifted, kept := ips("203.0.113.9", "2001:db8:bad::9"), ips("198.51.100.255", "2001:db8:1::ffff")
		banned := eth0.sources(openPort, policy.BannedRule, nil, slices.Concat(lifted, kept))
		n.unguarded(banned...)
		n.apply(standard)
		n.ban(forEver("203.0.113.9/32", "2001:db8:bad::9/128", "198.51.100.0/24", "2001:db8:1::/64")...)
		n.underTraffic(banned, append(n.applying(byDefault("{allow: [any]}"), oneRule("1", "")), func() { n.restart(); n.inStep() })...)
		n.ban(forEver("198.51.100.0/24", "2001:db8:1::/64")...)
		n.expect(eth0.sources(openPort, policy.BannedRule, lifted, kept)...)
	})
}

func TestTheKernelEndsABanByItself(t *testing.T) {
	withFrames(t, func(n *node, eth0 *wire) {
		ending := eth0.sources(openPort, policy.BannedRule, nil, ips("203.0.113.9", "2001:db8:bad::9", "192.0.2.1", "2001:db8:2::1"))
		// The second is an address whose own ban ends, in a network whose ban does not.
		lasting := eth0.sources(openPort, policy.BannedRule, nil, ips("198.51.100.1", "198.51.100.2"))
		n.unguarded(slices.Concat(ending, lasting)...)
		n.apply(standard)
		banUntil := func(end time.Time) {
			bans := forEver("203.0.113.9/32", "2001:db8:bad::9/128", "192.0.2.0/24", "2001:db8:2::/48", "198.51.100.2/32")
			for i := range bans {
				bans[i].Until = end
			}
			n.ban(append(bans, forEver("198.51.100.0/24")...)...)
		}
		banUntil(time.Now().Add(time.Hour))
		n.expect(slices.Concat(ending, lasting)...)

		end := time.Now().Add(2 * time.Second)
		banUntil(end)
		n.must(n.guard.Close())
		for _, w := range ending {
			if labtest.Eventually(n.t, w.err); time.Until(end) > time.Second {
				n.t.Errorf("%s: arrived long before the end of its ban", w.name)
			}
		}
		n.guard = n.newGuard()
		n.expect(lasting...)
	}, everyLayer...)
}
