package nft

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

func TestApplyInspectRemove(t *testing.T) {
	n, want := newNode(t), sample()
	if got := n.inspect(n.table, want); got.Present || len(got.Drift) != 1 {
		t.Fatalf("before: %+v", got)
	}
	if !n.apply(want) {
		t.Error("the first Apply changed nothing")
	}
	n.expectSample()

	loaded := n.listTable().generation
	n.table = New()
	if n.apply(sample()) || n.listTable().generation != loaded {
		t.Error("another process wrote the same policy again")
	}
	for _, against := range []layer.Want{want, {}} {
		if got := n.inspect(New(), against); !got.Present || got.Digest != want.Ruleset.Digest() || len(got.Drift) > 0 {
			t.Errorf("after: %+v", got)
		}
	}

	n.nft("add table inet other")
	labtest.Check(t, n.Do(n.table.Remove), n.Do(n.table.Remove))
	if got := n.nft("list tables"); got != "table inet other\n" {
		t.Errorf("left after Remove: %q", got)
	}
	if got := inside(n, n.table.Counts); len(got) > 0 {
		t.Errorf("counts after Remove: %v", got)
	}
}

func TestDisabledPolicyRemoves(t *testing.T) {
	n, disabled := newNode(t), sample()
	disabled.Ruleset.Mode = policy.Disabled
	n.apply(sample())
	if len(n.inspect(n.table, disabled).Drift) == 0 || !n.apply(disabled) || n.apply(disabled) || n.listTable().table != nil {
		t.Error("the table was not found and removed once")
	}
}

func (n *node) setNamed(prefix string) string {
	names := slices.Sorted(maps.Keys(n.listTable().sets))
	return names[slices.IndexFunc(names, func(name string) bool { return strings.HasPrefix(name, prefix) })]
}

func TestEveryEditIsFoundAndRepaired(t *testing.T) {
	n, want := newNode(t), sample()
	n.apply(want)
	pristine := n.nft("list table inet portguard")
	reloaded := func(old, edited string) string {
		if !strings.Contains(pristine, old) {
			t.Fatalf("no %q in:\n%s", old, pristine)
		}
		return "flush ruleset\n" + strings.Replace(pristine, old, edited, 1)
	}
	spell := strings.NewReplacer("TABLE", "inet portguard", "MAIN", arrivalChain, "RULE", arriving.ruleChain("private"))
	for name, edit := range map[string]string{
		"flushed ruleset": "flush ruleset",
		"flushed table":   "flush table TABLE",
		"flushed chain":   "flush chain TABLE RULE",
		"inserted rule":   "insert rule TABLE RULE ip saddr { 203.0.113.9, 192.0.2.1 } accept",
		"inline chain":    "insert rule TABLE MAIN jump { accept; }",
		"dormant":         "add table TABLE { flags dormant; }",
		"drop policy":     "add chain TABLE MAIN { policy drop; }",
		"foreign items": "add chain TABLE x { type filter hook input priority 0; policy drop; }; add quota TABLE q 1 bytes;" +
			"add map TABLE m { type inet_service : verdict; elements = { 1 : goto RULE } }",
		"added element":   reloaded("10.0.0.0/24", "10.0.0.0/24, 203.0.113.9"),
		"deleted element": reloaded("elements = { fd00::/64 }", ""),
		"editable set":    reloaded("flags constant,interval", "flags interval"),
		"inverted lookup": reloaded("ip saddr @", "ip saddr != @"),
		"other priority":  reloaded("priority -450", "priority 0"),
		"deleted rule":    reloaded(`iif "lo" accept`, ""),
	} {
		t.Log(name)
		n.nft("%s", spell.Replace(edit))
		for _, table := range []*Table{n.table, New()} {
			if len(n.inspect(table, want).Drift) == 0 {
				t.Errorf("%s: not found", name)
			}
		}
		if !n.apply(want) || len(n.inspect(New(), want).Drift) > 0 {
			t.Errorf("%s: not repaired", name)
		}
		n.expectSample()
	}
}

func TestOnlyDamageIsARepair(t *testing.T) {
	n := newNode(t)
	repairs := func(want layer.Want) []string {
		return inside(n, func() (Result, error) { return n.table.Apply(want) }).Repairs
	}
	if got := slices.Concat(repairs(sampleWith(members("192.0.2.0/24"))), repairs(sample())); len(got) > 0 {
		t.Errorf("a load and a change: %q", got)
	}
	n.nft("flush ruleset")
	if got := repairs(sample()); len(got) != 1 {
		t.Errorf("after a flush: %q", got)
	}
}

// Inspect relies on this to skip the elements.
func TestKernelRefusesToEditASetInUse(t *testing.T) {
	n := newNode(t)
	n.apply(sample())
	for _, edit := range []string{"add element %s { 203.0.113.9 }", "delete element %s { 10.0.0.0/24 }", "flush set %s"} {
		if out, err := n.tryNft(fmt.Sprintf(edit, "inet portguard "+n.setNamed("from4"))); err == nil || !strings.Contains(out, "busy") {
			t.Errorf("%s: %v: %s", edit, err, out)
		}
	}
	n.expectSample()
}

func TestListingLoadsBack(t *testing.T) {
	n, want := newRoutedNode(t), sample()
	hostile := "a\"; flush ruleset; #\n\\$x é" + strings.Repeat("é", 200)
	rs := want.Ruleset
	rs.IPSets = append(rs.IPSets,
		policy.IPSet{Name: hostile, Members: members("0.0.0.0/0", "::/0"), Via: []string{"tun*", "eth1"}},
		policy.IPSet{Name: "large", Members: scattered(2 * largestShard)})
	rs.Rules = append(rs.Rules, policy.Rule{Name: hostile, Mode: policy.Enforce, IPSets: []int{1, 2}, Ports: []policy.PortRange{
		{Protocol: policy.SCTP, First: 60000, Last: 65535},
	}})
	rs.Rules[0].Ports = append(rs.Rules[0].Ports, port(unix.IPPROTO_ICMP, 0))
	want.FastPathAudits = []int{77}
	want.Host.Interfaces = []host.Interface{
		{Index: 77, Name: "absent0", Up: true, Addresses: []netip.Prefix{netip.MustParsePrefix("198.51.100.5/24"), netip.MustParsePrefix("2001:db8::5/64")}},
		{Index: 78, Name: "blue", Kind: "vrf", Addresses: []netip.Prefix{netip.MustParsePrefix("192.0.2.5/24"), netip.MustParsePrefix("10.7.0.5/24")}},
	}
	for _, addr := range []string{"10.96.0.1", "fd00:96::1"} {
		want.Host.Forwarded = append(want.Host.Forwarded, host.Service{Addr: netip.MustParseAddr(addr), Protocol: policy.TCP, Port: 10250})
	}
	n.apply(want)
	n.expectSample()

	n.emit(node4, outsider4, policy.TCP, reversed(transport(policy.TCP, 10250)))
	listing := n.nft("list ruleset")
	for _, readable := range []string{
		"ip saddr @from4_nodes_", "th dport 10248-10255 goto rule_private_", `comment "private"`, `iifname "tun*"`,
		"{ 10.96.0.1 . ", "{ fd00:96::1 . ", " . 10250 }", "broadcast", "update @datagrams4 ",
	} {
		if !strings.Contains(listing, readable) {
			t.Errorf("the listing lacks %q", readable)
		}
	}
	n.nft("flush ruleset\n%s", listing)
	n.table = New()
	n.expectSample()
	if got := n.count("private").Dropped; got != 4 {
		t.Errorf("%d drops, want 4", got)
	}
	if got := n.inspect(n.table, want); len(got.Drift) > 0 {
		t.Errorf("drift after loading the listing: %q", got.Drift)
	}
}

func TestCountersLastAsLongAsTheRulesName(t *testing.T) {
	n := newNode(t)
	expect := func(when string, want layer.Count) {
		t.Helper()
		if got := n.count("private"); got != want {
			t.Errorf("%s: %+v, want %+v", when, got, want)
		}
	}
	n.apply(sample())
	n.send(udp(outsider4, guardedPort))

	auditing := sampleWith(members("10.1.0.0/16"))
	auditing.Ruleset.Rules[0].Mode = policy.Audit
	n.table = New()
	n.apply(auditing)
	n.send(udp(outsider4, guardedPort))
	expect("after a reload", layer.Count{Dropped: 1, Audited: 1})

	n.nft("flush ruleset")
	expect("after a flush", layer.Count{Dropped: 1, Audited: 1})
	n.apply(sample())
	n.send(udp(outsider4, guardedPort))
	n.table = New()
	expect("after the repair", layer.Count{Dropped: 2, Audited: 1})

	renamed := sample()
	renamed.Ruleset.Rules[0].Name = "renamed"
	n.apply(renamed)
	n.apply(sample())
	expect("after the name came back", layer.Count{})
}

func TestFailedChangeLeavesTheTableAsItWas(t *testing.T) {
	n := newNode(t)
	failing := func() {
		want := sampleWith(members("192.0.2.0/24"))
		in := inputsOf(want)
		n.table.wanted, n.table.identity, n.table.compared = newLayout(in, nil), in.identity(), nil
		n.table.wanted.chain("broken").add("", expression("absent", nil))
		err := n.Do(func() error {
			_, err := n.table.Apply(want)
			return err
		})
		if !errors.Is(err, layer.ErrUnavailable) || !strings.Contains(err.Error(), "rule 1 of chain broken") || !strings.Contains(err.Error(), "modprobe") {
			t.Errorf("with an expression that the kernel lacks: %v", err)
		}
	}
	failing()
	if n.listTable().table != nil {
		t.Error("a failed first load left a table")
	}
	n.apply(sample())
	failing()
	if got := n.inspect(New(), sample()); len(got.Drift) > 0 {
		t.Errorf("drift: %q", got.Drift)
	}
	n.expectSample()
}

func TestTroubleAfterTheCommitIsOnlyAWarning(t *testing.T) {
	n, want := newNode(t), sample()
	in := inputsOf(want)
	n.table.wanted, n.table.identity = newLayout(in, nil), in.identity()
	// The kernel takes an attribute that it does not know, and never lists it.
	n.table.wanted.chain("odd").add("", expression("counter", attrs{}.Uint32(99, 1)))
	result := inside(n, func() (Result, error) { return n.table.Apply(want) })
	if !result.Changed || len(result.Warnings) != 1 || !strings.Contains(result.Warnings[0], "chain odd") {
		t.Errorf("%+v", result)
	}
	n.expectSample()
}

// A packet may be between the two hooks when the rules change, as it is when an older table is taken over.
func TestABaseChainOutlastsTheSwitchThatReplacesIt(t *testing.T) {
	n := newNode(t)
	n.nft("table inet portguard { chain older { type filter hook prerouting priority -190; udp dport 8472 drop; }; }")
	labtest.Check(t, n.Do(func() error {
		return withConn(func(c *conn) error {
			d, err := n.table.compare(c, sample())
			return errors.Join(err, d.stage(c), c.Commit(d.switchOver(nil)))
		})
	}))
	if found := n.listTable(); len(found.rules["older"]) != 1 || len(found.rules[arrivalChain]) == 0 {
		t.Error("the two chains were never there together")
	}
	if n.apply(sample()); n.listTable().chains["older"] != nil {
		t.Error("the older chain stayed")
	}
}

func TestChangeCutOffAfterStagingIsCleanedUp(t *testing.T) {
	n := newNode(t)
	n.apply(sample())
	labtest.Check(t, n.Do(func() error {
		return withConn(func(c *conn) error {
			d, err := New().compare(c, sampleWith(members("203.0.113.0/24")))
			return errors.Join(err, d.stage(c))
		})
	}))
	n.expectSample()
	n.table = New()
	if !n.apply(sample()) || strings.Contains(n.nft("list ruleset"), "203.0.113.0/24") {
		t.Error("the staged set stayed")
	}
}

func TestWithoutPrivilegeTheLayerIsUnavailable(t *testing.T) {
	n := newNode(t)
	var errs [7]error
	labtest.Check(t, n.Do(func() error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var held [2]unix.CapUserData
		if err := unix.Capget(&header, &held[0]); err != nil {
			return err
		}
		lowered := held
		lowered[0].Effective &^= 1 << unix.CAP_NET_ADMIN
		if err := unix.Capset(&header, &lowered[0]); err != nil {
			return err
		}
		_, errs[0] = n.table.Apply(sample())
		_, errs[1] = n.table.Inspect(sample())
		_, errs[2] = n.table.Counts()
		_, errs[3] = n.table.AuditedSources()
		_, errs[4] = n.table.Events(t.Context())
		_, errs[5] = n.table.Watch(t.Context())
		errs[6] = n.table.Remove()
		return unix.Capset(&header, &held[0])
	}))
	for i, err := range errs {
		if !errors.Is(err, layer.ErrUnavailable) || !strings.Contains(err.Error(), "CAP_NET_ADMIN") {
			t.Errorf("call %d: %v", i, err)
		}
	}
}
