package fastpath

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// largeZone has enough single addresses for a sieve, buckets and amendments in both families.
func largeZone() addrset.Set {
	rng := rand.New(rand.NewPCG(5, 5))
	return scatter(rng, "64.0.0.0/4", sievedSpans, 0).Union(scatter(rng, "2000::/12", sievedSpans, 0))
}

// amendable is a fast path with a fallback and a large policy, whose second source is allowed nowhere.
type amendable struct {
	*fixture
	t   *testing.T
	rs  *policy.Ruleset
	run func(policy.FastPath, []byte) (bool, error)
}

func newAmendable(t *testing.T) *amendable {
	a := &amendable{fixture: newFixture(t, labtest.Namespace(t)), t: t, rs: guarding(policy.XDP, addrset.Set{})}
	a.hasFallback = true
	_, _ = a.ns.Netlink.ConntrackTableList(1, unix.AF_INET) // Without the module, UDP would be left to the fallback.
	a.rs.IPSets, a.rs.Rules[0].IPSets = sourcesOf([]addrset.Set{largeZone(), {}, {}}), []int{0, 2}
	a.run = a.judge(t, a.rs)
	return a
}

func (a *amendable) with(source int, members addrset.Set) *policy.Ruleset {
	changed := *a.rs
	changed.IPSets = slices.Clone(a.rs.IPSets)
	changed.IPSets[source].Members = members
	return &changed
}

func (a *amendable) begin(rs *policy.Ruleset) *Change {
	a.t.Helper()
	change, err := lab.Get(a.ns, func() (*Change, error) { return a.Switch(layer.Want{Ruleset: rs, Host: wideHost}, true, noStep) })
	labtest.Check(a.t, err)
	return change
}

// expect wants the programs that were loaded first to admit whom any of the Rulesets admits, around each range.
func (a *amendable) expect(around addrset.Set, rulesets ...*policy.Ruleset) {
	a.t.Helper()
	for _, ip := range edgesOf(around, around.Len()) {
		want := !slices.ContainsFunc(rulesets, func(rs *policy.Ruleset) bool {
			return rs.Judge(policy.Packet{Source: ip, Protocol: policy.UDP, Port: guardedPort}).Action != policy.Drop
		})
		for hook := range programNames {
			if got, err := a.run(hook, udpFrame(ip, 0)); err != nil || got != want {
				a.t.Fatalf("%s: %v dropped = %v (%v), want %v", hook, ip, got, err, want)
			}
		}
	}
}

func TestAmendmentsAgreeWithTheReference(t *testing.T) {
	a, rng := newAmendable(t), rand.New(rand.NewPCG(6, 6))
	spans := a.rs.IPSets[0].Members.Spans
	// Changes crowd around two members of the large zone, so that their prefixes nest and overlap.
	var crowded []string
	for _, family := range addrset.Families {
		member := spans(family)[100].First.IP(family)
		crowded = append(crowded, netip.PrefixFrom(member, member.BitLen()-6).Masked().String())
	}
	var earlier []addrset.Set
	for step := range max(effort(60), 10) {
		source, block := rng.IntN(len(a.rs.IPSets)), scatter(rng, crowded[step%2], 1+rng.IntN(2), 5)
		if step == 8 || step == 9 {
			source, block = 2, setOf([]string{"10.0.0.0/8", "fd00::/64"}[step%2])
		}
		members := a.rs.IPSets[source].Members
		if outside := block.Without(members); outside.IsEmpty() || rng.IntN(3) == 0 && !outside.Equal(block) {
			members = members.Without(block)
		} else {
			members = members.Union(block)
		}
		if step%7 == 6 {
			// A new process goes on from the amendments of the last.
			a.Path = New(a.bpffs, "test")
			labtest.Check(t, a.ns.Do(a.begin(a.rs).Commit))
		}

		next := a.with(source, members)
		change := a.begin(next)
		a.expect(block, a.rs, next)
		if step%5 == 4 {
			labtest.Check(t, a.ns.Do(change.Undo))
		} else {
			labtest.Check(t, a.ns.Do(change.Commit))
			a.rs = next
		}
		earlier = append(earlier, block)
		for _, around := range earlier[max(len(earlier)-12, 0):] {
			a.expect(around, a.rs)
		}
		if r := a.read(t, a.rs); len(r.Drift) > 0 || r.Unfinished {
			t.Fatalf("step %d: read back %+v", step, r)
		}
	}
}

// The fallback may hold either policy by then, and has to stay the one that decides.
func TestRecoveryAdmitsBothPoliciesUntilItCommits(t *testing.T) {
	a, newcomer := newAmendable(t), setOf("10.0.0.7/32")
	next := a.with(2, newcomer)
	a.begin(next).close()

	recovery := a.begin(a.rs)
	a.run = a.runnerOf(t, recovery.target)
	a.expect(newcomer, a.rs, next)
	labtest.Check(t, a.ns.Do(recovery.Commit))
	a.expect(newcomer, a.rs)
}

func TestWhatCannotBeAmendedIsBuiltAgain(t *testing.T) {
	a, rng := newAmendable(t), rand.New(rand.NewPCG(7, 7))
	grown := func(by int) *policy.Ruleset {
		return a.with(2, a.rs.IPSets[2].Members.Union(scatter(rng, "10.0.0.0/8", by, 0)))
	}
	for _, step := range []struct {
		name   string
		next   func() *policy.Ruleset
		builds bool
	}{
		{"many members", func() *policy.Ruleset { return grown(maxAmendments - 10) }, false},
		{"too many in all", func() *policy.Ruleset { return grown(20) }, true},
		{"a few after that", func() *policy.Ruleset { return grown(20) }, false},
		{"another rule as well", func() *policy.Ruleset {
			next := grown(1)
			next.Rules = guarding(policy.XDP, addrset.Set{}).Rules
			return next
		}, true},
		{"the old policy, after a change that was cut off", func() *policy.Ruleset {
			a.begin(grown(1)).close()
			if r := a.read(t, a.rs); len(r.Drift) == 0 || !r.Unfinished {
				t.Errorf("the unfinished change does not show: %+v", r)
			}
			return a.rs
		}, true},
	} {
		before := readGeneration(a.pin(currentDir)).Programs[policy.TC]
		a.rs = step.next()
		labtest.Check(t, a.ns.Do(a.begin(a.rs).Commit))
		if built := readGeneration(a.pin(currentDir)).Programs[policy.TC] != before; built != step.builds {
			t.Errorf("%s: built again = %v", step.name, built)
		}
		if r := a.read(t, a.rs); len(r.Drift) > 0 {
			t.Errorf("%s: read back %+v", step.name, r)
		}
	}
}
