package nft

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

// bansFor makes bans that never end if the time is zero.
func bansFor(lasting time.Duration, networks ...string) (bans []policy.Ban) {
	for _, network := range policytest.Prefixes(networks...) {
		ban := policy.Ban{Prefix: network}
		if lasting != 0 {
			ban.Until = time.Now().Add(lasting)
		}
		bans = append(bans, ban)
	}
	return bans
}

func manyBans(count int) (bans []policy.Ban) {
	for i := range uint64(count) {
		bans = append(bans, policy.Ban{Prefix: netip.PrefixFrom(addrset.Addr{Lo: 128<<24 + 3*i}.IP(addrset.IPv4), 32), Until: time.Now().Add(time.Hour)})
	}
	return bans
}

// changeBans acts as another process does.
func (n *node) changeBans(change layer.BanChange) {
	n.t.Helper()
	labtest.Check(n.t, n.Do(func() error { return New().ChangeBans(change) }))
}

func (n *node) ban(bans ...policy.Ban) {
	n.t.Helper()
	n.changeBans(layer.BanChange{Set: bans})
}

func (n *node) expectBans(want ...policy.Ban) {
	n.t.Helper()
	if diff := cmp.Diff(want, inside(n, New().Bans), cmpopts.EquateComparable(netip.Prefix{}), cmpopts.EquateApproxTime(time.Minute)); diff != "" {
		n.t.Errorf("%.2000s", diff)
	}
}

func TestBansAreSetGivenNewEndsAndLifted(t *testing.T) {
	n := newNode(t)
	n.ban(bansFor(0, "203.0.113.9/32")...)
	if n.listTable().table != nil {
		t.Fatal("a ban made a table")
	}
	n.apply(sample())
	n.changeBans(layer.BanChange{Lift: policytest.Prefixes("192.0.2.0/24")})
	if n.inspect(n.table, sample()).HoldsBans {
		t.Error("lifting made a set of bans")
	}

	networks := []string{"203.0.113.0/25", "2001:db8:bad::/48"}
	addresses := []string{outsider4 + "/32", outsider6 + "/128"}
	for _, lasting := range []time.Duration{time.Hour, 0, 48 * time.Hour, 10 * time.Minute} {
		bans := bansFor(lasting, networks[0], addresses[0], networks[1], addresses[1])
		n.ban(bans...)
		n.expectBans(bans...)
	}
	for _, source := range []string{outsider4, outsider6, "203.0.113.127", "2001:db8:bad:ffff::1"} {
		n.expectUnder(policy.BannedRule, policy.Drop, udp(source, openPort))
	}
	n.expect(policy.Pass, udp("203.0.113.128", openPort))

	n.changeBans(layer.BanChange{Lift: policytest.Prefixes(append(networks, "203.0.113.128/25")...)})
	n.expectBans(bansFor(10*time.Minute, addresses...)...)
	n.expect(policy.Pass, udp("203.0.113.127", openPort))
	n.expectUnder(policy.BannedRule, policy.Drop, udp(outsider4, openPort))
}

func TestABanThatHasRunOutCanBeSetAndLifted(t *testing.T) {
	n := newNode(t)
	n.apply(sample())
	for range 2 {
		n.ban(bansFor(0, outsider4+"/32")...)
		n.expect(policy.Drop, udp(outsider4, openPort))
		n.ban(bansFor(100*time.Millisecond, outsider4+"/32")...)
		labtest.Eventually(t, func() error {
			if action, _ := n.verdict(udp(outsider4, openPort)); action != policy.Pass {
				return fmt.Errorf("still %s", action)
			}
			return nil
		})
		n.expectBans()
	}
	n.changeBans(layer.BanChange{Lift: policytest.Prefixes(outsider4 + "/32")})
}

func TestBansTakeSeveralTransactions(t *testing.T) {
	n, bans := newNode(t), manyBans(2000)
	n.apply(sample())
	n.ban(bans...)
	n.expectBans(bans...)
	n.expect(policy.Drop, udp(bans[len(bans)-1].Prefix.Addr().String(), openPort))
}

func TestABanIsNoDamageAndRebuildsNothing(t *testing.T) {
	n, want := newNode(t), sample()
	n.apply(want)
	before := n.listTable().handles
	n.ban(bansFor(0, outsider4+"/32", "2001:db8:bad::/48")...)
	if got := n.inspect(n.table, want); len(got.Drift) > 0 || !got.HoldsBans || n.apply(want) || n.listTable().handles != before {
		t.Errorf("after the first bans: %+v", got)
	}

	changes := inside(n, func() (<-chan struct{}, error) { return n.table.Watch(t.Context()) })
	n.changeBans(layer.BanChange{Lift: policytest.Prefixes("2001:db8:bad::/48"), Set: bansFor(time.Hour, "192.0.2.1/32")})
	select {
	case <-changes:
		t.Error("a change of bans woke the watch")
	case <-time.After(100 * time.Millisecond):
	}
}

func TestBansOutlastChangesAndRepairs(t *testing.T) {
	n := newNode(t)
	n.apply(sample())
	n.ban(bansFor(time.Hour, "203.0.113.0/24", member4+"/32")...)
	n.expectUnder(policy.BannedRule, policy.Drop, udp(member4, guardedPort))

	want := compiled(t, "mode: audit\nzones: {cluster: [10.0.0.0/24]}\nrules: [{name: a, ports: [1], allow: []}]")
	for _, damage := range []string{"", "flush table inet portguard", "flush chain inet portguard " + arriving.bansChain()} {
		n.nft("%s", damage)
		if n.table = New(); !n.apply(want) {
			t.Errorf("nothing changed after %q", damage)
		}
		n.expectUnder(policy.BannedRule, policy.Audited, udp(outsider4, openPort))
		n.expect(policy.Pass, udp(member4, openPort))
	}
}

func TestRepliesFromTheBannedPass(t *testing.T) {
	n := newRoutedNode(t)
	n.apply(sample())
	older := host.Flow{Protocol: policy.UDP, Local: netip.MustParseAddrPort(node4 + ":1"), Peer: netip.MustParseAddrPort(outsider4 + ":40000")}
	n.changeBans(layer.BanChange{Set: bansFor(0, outsider4+"/32"), Flows: []host.Flow{older}})
	n.expect(policy.Pass, udp(outsider4, 1))
	n.expect(policy.Drop, udp(outsider4, 2))
	n.emit(node4, outsider4, policy.UDP, reversed(transport(policy.UDP, 2)))
	n.expect(policy.Pass, udp(outsider4, 2))
}

// Give it a count, such as -benchtime 10x.
func BenchmarkBansAmongMany(b *testing.B) {
	n, want := newNode(b), sampleWith(scattered(500_000))
	n.apply(want)
	many := manyBans(100_000)
	n.ban(many...)
	// A transaction right after another waits until the kernel has cleared up.
	afterRest := func(b *testing.B, network string) {
		b.StopTimer()
		time.Sleep(200 * time.Millisecond)
		b.StartTimer()
		n.ban(bansFor(time.Hour, network)...)
	}
	b.Run("set one", func(b *testing.B) {
		for b.Loop() {
			afterRest(b, outsider4+"/32")
		}
	})
	b.Run("set the first of its size", func(b *testing.B) {
		for bits := 128; b.Loop(); bits-- {
			afterRest(b, fmt.Sprint("2001:db8::/", max(bits, 32)))
		}
	})
	b.Run("set all", func(b *testing.B) {
		for b.Loop() {
			n.ban(many...)
		}
	})
	b.Run("list", func(b *testing.B) {
		for b.Loop() {
			inside(n, n.table.Bans)
		}
	})
}
