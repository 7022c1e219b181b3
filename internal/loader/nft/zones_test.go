package nft

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/loader/nfnl"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// scattered returns about that many ranges of each family, and the sample's members.
// The lower half are single addresses and the upper half prefixes, to get both kinds of set.
func scattered(size int) addrset.Set {
	random := rand.New(rand.NewPCG(1, 2))
	var b addrset.Builder
	for range size {
		place := random.Uint64N(64 << 24)
		hostBits := 3 * int(place/(32<<24))
		b.AddPrefix(netip.PrefixFrom(addrset.Addr{Lo: 32<<24 + place}.IP(addrset.IPv4), 32-hostBits))
		b.AddPrefix(netip.PrefixFrom(addrset.Addr{Hi: 0x2a00<<48 + place, Lo: random.Uint64()}.IP(addrset.IPv6), 128-hostBits))
	}
	return b.Set().Union(members("10.0.0.0/24", "fd00::/64"))
}

func TestLargeZoneLoadsCompletely(t *testing.T) {
	n, zone := newNode(t), scattered(largestShard+scaled(20_000))
	n.apply(sampleWith(zone))
	for first, last := range zone.Ranges() {
		n.send(udp(first.String(), guardedPort), udp(last.String(), guardedPort))
	}
	if got := n.count("private").Dropped; got != 0 {
		t.Errorf("%d members were dropped", got)
	}
	var outsiders uint64
	for first, last := range zone.Ranges() {
		n.send(udp(first.Prev().String(), guardedPort), udp(last.Next().String(), guardedPort))
		outsiders += 2
	}
	if got := n.count("private").Dropped; got != outsiders {
		t.Errorf("%d of %d neighbours were dropped", got, outsiders)
	}
	if got := n.inspect(New(), sampleWith(zone)); len(got.Drift) > 0 {
		t.Errorf("drift: %q", got.Drift)
	}
}

func TestTheDeepestSearchesFitInTheKernel(t *testing.T) {
	var zone addrset.Builder
	for i := range uint64(scaled(config.MaxPrefixes)) {
		zone.AddAddr(addrset.Addr{Lo: 32<<24 + 2*i}.IP(addrset.IPv4))
	}
	n, want := newNode(t), sampleWith(zone.Set().Union(members("172.16.0.0/24")))
	rs := want.Ruleset
	rs.IPSets = append(rs.IPSets, policy.IPSet{Name: "cluster", Members: members("10.0.0.0/24")}, rs.IPSets[0])
	rs.IPSets[2].Via = []string{"eth1"}
	rs.Cluster, rs.Block = []int{1}, &policy.Rule{Name: policy.BlockedRule, Mode: policy.Enforce, Ports: everyPort, IPSets: []int{2}}
	want.Host.BridgeNetfilter = true
	rule := &rs.Rules[0]
	rule.Rate, rule.Reject = policy.Rate{Count: 10, Per: time.Second}, true
	for i := range uint16(portFanOut*portFanOut*portFanOut + 1) {
		rule.Ports = append(rule.Ports, port(policy.UDP, 20000+2*i))
	}
	n.apply(want)
	last := rule.Ports[len(rule.Ports)-1].First
	n.expect(policy.Pass, udp("32.0.0.0", last))
	n.expect(policy.Drop, udp("32.0.0.1", last))
}

func TestStagingFitsTheSendBufferOfAUserNamespace(t *testing.T) {
	const defaultLimit = 2*212_992 - 1024 // twice net.core.wmem_max, less the kernel's share and the batch's marks
	var zone addrset.Builder
	for i := range uint64(largestShard) {
		zone.AddPrefix(netip.PrefixFrom(addrset.Addr{Lo: 32<<24 + i<<9}.IP(addrset.IPv4), 24))
		zone.AddPrefix(netip.PrefixFrom(addrset.Addr{Hi: 0x2a00<<48 + 2*i}.IP(addrset.IPv6), 64))
	}
	d, err := compareTables(newLayout(inputsOf(sampleWith(zone.Set())), nil), &listing{}, nil)
	total := 0
	for b := range d.stagingBatches {
		if total += b.Size(); b.Size() > defaultLimit {
			t.Errorf("a batch has %d bytes", b.Size())
		}
	}
	if err != nil || total <= defaultLimit {
		t.Errorf("%d bytes in all (%v), which one batch would hold", total, err)
	}
}

func TestOneMemberRewritesOneShard(t *testing.T) {
	n, zone := newNode(t), scattered(largestShard+scaled(20_000))
	n.apply(sampleWith(zone))
	before := n.listTable().sets
	n.expect(policy.Drop, udp("40.0.0.1", guardedPort))

	n.table = New()
	n.apply(sampleWith(zone.Union(members("40.0.0.1/32"))))
	n.expect(policy.Pass, udp("40.0.0.1", guardedPort))
	written := 0
	for name, set := range n.listTable().sets {
		if set.Number(setHandleAttr) != before[name].Number(setHandleAttr) {
			written++
		}
	}
	if written != 1 {
		t.Errorf("%d of %d sets were written", written, len(before))
	}
}

func TestThePodsAreCutFinerAndHeldOnce(t *testing.T) {
	n, pods := newNode(t), scattered(2000)
	zoneSets := func(want layer.Want) (count int) {
		n.apply(want)
		for name := range n.listTable().sets {
			if strings.HasPrefix(name, "from4_") {
				count++
			}
		}
		return count
	}
	whole, want := zoneSets(sampleWith(pods)), sampleWith(pods)
	want.Ruleset.IPSets[0].Name, want.Ruleset.IPSets[0].Zone = policy.ZonePods, policy.ZonePods
	cut := zoneSets(want)
	want.Ruleset.IPSets = append(want.Ruleset.IPSets, policy.IPSet{Name: "again", Zone: policy.ZonePods, Members: pods})
	want.Ruleset.Rules[0].IPSets = []int{len(want.Ruleset.IPSets) - 1, 0}
	if twice := zoneSets(want); cut <= whole || twice != cut {
		t.Errorf("a zone takes %d sets, the pods %d, and the pods under two names %d", whole, cut, twice)
	}
	for first, last := range pods.Ranges() {
		n.send(udp(first.String(), guardedPort), udp(last.Next().String(), guardedPort))
	}
	if got := n.count("private").Dropped; got != uint64(pods.Len()) {
		t.Errorf("%d were dropped, want the %d neighbours", got, pods.Len())
	}
}

func TestFailedWorkLeavesNoStagedSet(t *testing.T) {
	n, failure := newNode(t), fmt.Errorf("no luck: %w", unix.ENOENT)
	n.apply(sample())
	next, calls := sampleWith(members(outsider4+"/32")), 0
	_, err := lab.Get(n.Namespace, func() (Result, error) {
		return n.table.ApplyAfter(func() error { calls++; return failure }, next)
	})
	if !errors.Is(err, failure) || calls != 1 {
		t.Errorf("got %v after %d calls", err, calls)
	}
	n.expect(policy.Drop, udp(outsider4, guardedPort))
	if got := n.inspect(New(), sample()); len(got.Drift) > 0 {
		t.Errorf("drift: %q", got.Drift)
	}
}

func TestOtherTablesCauseNoReadingOfElements(t *testing.T) {
	n, want := newNode(t), sample()
	n.apply(want)
	n.inspect(n.table, want)
	for _, s := range n.table.wanted.sets {
		if s.elements != nil {
			s.elements = func(func([]byte, bool) bool) { t.Errorf("set %s was read or written", s.name) }
		}
	}
	n.nft("add table inet other; add chain inet other c; add rule inet other c ip saddr { 192.0.2.1, 192.0.2.7 } drop")
	if n.apply(want) {
		t.Error("another table's change caused a reload")
	}
}

// meanwhile calls step over and over until the returned function is called.
func meanwhile(t *testing.T, step func() error) (stop func()) {
	var done atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for !done.Load() {
			if err := step(); err != nil {
				t.Error(err)
				return
			}
		}
	})
	stop = func() {
		done.Store(true)
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestChangesSucceedBesideABusyTool(t *testing.T) {
	n, zone := newNode(t), scattered(scaled(10_000))
	meanwhile(t, func() error {
		time.Sleep(time.Millisecond)
		return n.Do(func() error {
			return withConn(func(c *conn) error {
				var b nfnl.Batch
				b.Add("add", unix.NFT_MSG_NEWTABLE, 0, attrs{}.Text(tableAttr, "busy"))
				return c.Commit(&b)
			})
		})
	})
	for i := range byte(5) {
		zone = zone.Union(addrset.Of(netip.PrefixFrom(netip.AddrFrom4([4]byte{40, i, 0, 0}), 24)))
		if !n.apply(sampleWith(zone)) || n.apply(sampleWith(zone)) {
			t.Error("one change did not take one Apply")
		}
	}
}

func TestReloadsNeitherLeakNorLose(t *testing.T) {
	n := newNode(t)
	n.apply(sample())
	var rounds uint64
	fromMember, fromOutsider := udp(member4, guardedPort), udp(outsider4, guardedPort)
	stop := meanwhile(t, func() error {
		rounds++
		// Twice as many, so that a leak and a loss cannot cancel out.
		for _, packet := range [][]byte{fromMember, fromMember, fromOutsider} {
			if _, err := n.tun.Write(packet); err != nil {
				return err
			}
		}
		return nil
	})
	for i := range scaled(30) {
		want := sampleWith(scattered(500 + i%2*largestShard + i))
		rule := &want.Ruleset.Rules[0]
		rule.Ports = append(rule.Ports, port(policy.UDP, uint16(20000+i)))
		n.apply(want)
	}
	stop()
	if got := n.count("private").Dropped; got != rounds || rounds == 0 {
		t.Errorf("%d drops for %d packets from the outsider", got, rounds)
	}
}

// manyVias returns 250 rules that each allow 57 of 64 zones, with that many `via` names in each zone.
func manyVias(names int) layer.Want {
	want, random := sample(), rand.New(rand.NewPCG(7, 8))
	rs := want.Ruleset
	rs.IPSets, rs.Rules = nil, nil
	for i := range 64 {
		s := policy.IPSet{Name: fmt.Sprint("zone", i), Members: members(fmt.Sprintf("10.%d.0.0/16", i), fmt.Sprintf("fd00:%d::/64", i))}
		for name := range names {
			s.Via = append(s.Via, fmt.Sprintf("eth%d.%d", i, name))
		}
		rs.IPSets = append(rs.IPSets, s)
	}
	for i := range uint16(250) {
		rs.Rules = append(rs.Rules, policy.Rule{
			Name: fmt.Sprint("rule", i), Mode: policy.Enforce, IPSets: random.Perm(64)[:57], Ports: []policy.PortRange{port(policy.TCP, 1000+i)},
		})
	}
	return want
}

func TestViaNamesAreWrittenOnceAndNotForEachRule(t *testing.T) {
	rules := func(names int) (total int) {
		for _, c := range newLayout(inputsOf(manyVias(names)), nil).chains {
			total += len(c.rules)
		}
		return total
	}
	if added, want := rules(16)-rules(1), 2*64*15; added != want {
		t.Errorf("15 more names in each zone add %d rules, want %d", added, want)
	}
}

func BenchmarkApplyManyVias(b *testing.B) {
	for b.Loop() {
		_, err := lab.Get(labtest.Namespace(b), func() (Result, error) { return New().Apply(manyVias(16)) })
		labtest.Check(b, err)
	}
}
