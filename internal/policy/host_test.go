package policy_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

const (
	sshRule      = "{name: ssh, ports: ssh, allow: any}"
	clusterRules = "{name: entry, ports: [ssh, 6443, 10256, nodeports], allow: any}"
)

var outsider4, outsider6 = netip.MustParseAddr("203.0.113.9"), netip.MustParseAddr("2001:db8::9")

func wantRule(t *testing.T, rs *policy.Ruleset, p policy.Packet, want string) {
	t.Helper()
	verdict := rs.Judge(p)
	got := string(verdict.Action)
	if verdict.Rule != nil {
		got += " " + verdict.Rule.Name
	}
	if got != want {
		t.Errorf("got %q, want %q for %+v", got, want, p)
	}
}

func TestDefaultDecidesTheRest(t *testing.T) {
	const rest = "\nzones: {cluster: [10.0.0.0/24]}\nprofiles: [etcd]\nrules: [" + sshRule + "]"
	for setting, want := range map[string][]string{
		"allow":                           {"pass 203.0.113.9 8080"},
		"{allow: [any]}":                  {"pass 203.0.113.9 8080"},
		"audit":                           {"audit 203.0.113.9 8080", "audit 10.0.0.1 ip-proto-112", "drop 203.0.113.9 2379"},
		"drop":                            {"drop 10.0.0.1 8080", "drop 2001:db8::9 9/sctp", "drop 10.0.0.1 ip-proto-47", "pass 10.0.0.1 2379", "pass 203.0.113.9 22", "pass 203.0.113.9 ping", "pass 127.0.0.1 8080 lo"},
		"drop\nmode: audit":               {"audit 203.0.113.9 8080"},
		"{allow: [cluster]}":              {"drop 203.0.113.9 53/udp", "pass 10.0.0.1 53/udp"},
		"{allow: [cluster], mode: audit}": {"audit 203.0.113.9 53/udp", "pass 10.0.0.1 53/udp"},
	} {
		t.Run(setting, func(t *testing.T) {
			policytest.WantVerdicts(t, policytest.CompileKeys(t, "default: "+setting+rest, policy.Facts{}), want...)
		})
	}
}

func TestDefaultLocksNobodyOutByOmission(t *testing.T) {
	for keys, want := range map[string][]string{
		"default: drop":  {"c.yaml:2:10: ...22/tcp...- {name: ssh, ports: [ssh], allow: [any]}"},
		"default: audit": nil,
		"default: drop\nrules: [{name: ssh, ports: 22, allow: []}]":                                                                                       nil,
		"default: drop\nzones: {cluster: 10.0.0.0/8}\nprofiles: k3s\nrules: [" + sshRule + "]":                                                            {"ports: [6443]", "ports: [10256]", "ports: [nodeports]"},
		"default: drop\nkubernetes: true\nrules: [" + clusterRules + "]":                                                                                  nil,
		"default: drop\nkubernetes: {enabled: true, nodePorts: 2000-2009}\nrules: [" + strings.Replace(clusterRules, "nodeports", "30000-32767", 1) + "]": {"2000-2009/tcp"},
	} {
		_, err := config.Parse("c.yaml", []byte("version: 1\n"+keys), nil)
		problems, _ := err.(policy.Problems) //nolint:errorlint // Parse promises the type.
		policytest.WantProblems(t, problems, want...)
	}
	audited := *policytest.MustParse(t, "version: 1\nmode: audit\ndefault: drop", nil)
	audited.Mode = policy.Enforce
	if _, err := policy.Compile(&audited, policy.Facts{}); err == nil {
		t.Error("an override enforces a default that closes SSH")
	}
}

func TestEssentialsYieldOnlyToARuleThatNamesThemAlone(t *testing.T) {
	dhcp := policy.Packet{Source: outsider4, Protocol: policy.UDP, SourcePort: 67, Port: 68, Interface: "eth0"}
	dhcp6 := policy.Packet{Source: outsider6, Protocol: policy.UDP, SourcePort: 547, Port: 546, Interface: "eth0"}
	const wide = "{name: wide, ports: 1-65535/udp, allow: []}"
	rs := policytest.CompileKeys(t, "default: drop\nblock: [203.0.113.0/24]\nrules: ["+sshRule+","+wide+"]", policy.Facts{})
	for _, p := range []policy.Packet{
		dhcp, dhcp6, {Source: outsider4, Protocol: policy.IGMP}, {Source: outsider4, Protocol: policy.ICMP, Port: 3},
		{Source: outsider6, Protocol: policy.ICMPv6, Port: 2}, {Source: outsider6, Protocol: policy.ICMPv6, Port: 135}, {Source: outsider6, Protocol: policy.ICMPv6, Port: 130},
	} {
		if verdict := rs.Judge(p); verdict.Action != policy.Pass || verdict.Essential == nil {
			t.Errorf("%+v: %+v", p, verdict)
		}
	}
	wantRule(t, rs, policy.Packet{Source: outsider6, Protocol: policy.ICMPv6, Port: 139}, "drop (default)")
	wantRule(t, rs, policy.Packet{Source: outsider6, Protocol: policy.UDP, SourcePort: 67, Port: 68}, "drop wide")
	wantRule(t, rs, policy.Packet{Source: outsider4, Protocol: policy.UDP, SourcePort: 5000, Port: 68}, "drop (blocked)")

	rs = policytest.CompileKeys(t, "rules: ["+wide+", {name: client, ports: [67/udp, 68/udp], allow: [10.0.0.1], via: eth0}]", policy.Facts{})
	wantRule(t, rs, dhcp, "drop client")
	wantRule(t, rs, dhcp6, "pass")
	dhcp.Interface = "eth1"
	wantRule(t, rs, dhcp, "pass")
	if got := len(rs.Essentials()); got != len((&policy.Ruleset{}).Essentials())-1 || len(rs.Warnings) != 1 {
		t.Errorf("%d essentials; warnings: %v", got, rs.Warnings)
	}
}

func TestPing(t *testing.T) {
	ping4, ping6 := policy.Packet{Source: outsider4, Protocol: policy.Ping4}, policy.Packet{Source: outsider6, Protocol: policy.Ping6}
	for ports, want := range map[string][2]string{"ping": {"drop r", "drop r"}, "ip-proto-1": {"drop r", "pass"}, "80": {"pass", "pass"}} {
		rs := policytest.CompileKeys(t, "default: drop\nrules: [{name: r, ports: "+ports+", allow: []}, "+sshRule+"]", policy.Facts{})
		wantRule(t, rs, ping4, want[0])
		wantRule(t, rs, ping6, want[1])
		if got := rs.Rules[0].Ports.String(); !strings.HasPrefix(got, ports) || strings.Contains(got, " ") {
			t.Errorf("%s is spelt %s", ports, got)
		}
	}
}

func TestBlockAndBansSpareTheCluster(t *testing.T) {
	const keys = "zones: {cluster: [10.0.0.0/24], bogons: [10.0.0.0/8]}\nblock: [bogons, 203.0.113.9]\nrules: [" + sshRule + "]"
	rs := policytest.CompileKeys(t, keys, policy.Facts{})
	policytest.WantVerdicts(t, rs, "drop 203.0.113.9 22", "drop 203.0.113.9 ping", "drop 10.1.0.1 53/udp", "pass 10.0.0.1 22", "pass 203.0.113.8 22")
	member := policy.Packet{Source: netip.MustParseAddr("10.0.0.1"), Protocol: policy.TCP, Port: 80, Banned: true}
	wantRule(t, rs, member, "pass")
	member.Banned, member.Forged = false, true
	wantRule(t, rs, member, "drop (blocked)")
	wantRule(t, rs, policy.Packet{Source: outsider6, PortsHidden: true, Banned: true}, "drop (banned)")
	policytest.WantVerdicts(t, policytest.CompileKeys(t, keys+"\nmode: audit", policy.Facts{}), "audit 203.0.113.9 22")
}

func TestBlockWaitsForTheCluster(t *testing.T) {
	const keys = "kubernetes: true\nblock: [10.0.0.0/8]\nrules: [{name: db, ports: 5432, allow: []}]"
	waiting, known := policytest.CompileKeys(t, keys, policy.Facts{}), policytest.CompileKeys(t, keys, policytest.KnownCluster())
	policytest.WantVerdicts(t, waiting, "pass 10.0.0.6 80", "drop 10.0.0.6 5432")
	policytest.WantVerdicts(t, known, "pass 10.0.0.6 80", "pass 10.244.0.9 80", "drop 10.0.0.7 80")
	opened := policy.Opened(known, waiting)
	if !waiting.WantsMembers() || len(waiting.Waiting) == 0 || len(opened) == 0 || opened[0].After.AuditReason == "" {
		t.Errorf("nothing would hold the change: %+v", opened)
	}
}

func TestAPacketOutsideAScopeGoesOn(t *testing.T) {
	rs := policytest.CompileKeys(t, `default: audit
rules:
  - {name: vpn, ports: [80, 81], allow: any, via: 'wg*'}
  - {name: floating, ports: [80], allow: [], to: 192.0.2.80, via: eth0}
  - {name: web, ports: [80], allow: 203.0.113.9}`, policy.Facts{})
	for _, c := range [][4]string{
		{"80", "192.0.2.80", "wg0", "pass vpn"}, {"80", "192.0.2.80", "eth0", "drop floating"}, {"80", "192.0.2.80", "eth1", "pass web"},
		{"80", "10.0.0.5", "eth0", "pass web"}, {"81", "10.0.0.5", "eth0", "audit (default)"},
	} {
		ports, _ := config.ParsePorts(c[0])
		wantRule(t, rs, policy.Packet{Source: outsider4, Protocol: policy.TCP, Port: ports[0].First, Destination: netip.MustParseAddr(c[1]), Interface: c[2]}, c[3])
	}
	policytest.WantProblems(t, rs.Warnings)
}

func TestUnknownLabelsWidenNoScopedRule(t *testing.T) {
	for _, rules := range []string{
		"{name: a, ports: 22, allow: any, onNodes: role=bastion, via: eth0}, {name: b, ports: 22, allow: 10.0.0.1}",
		"{name: a, ports: 22, allow: any, onNodes: role=bastion}, {name: b, ports: 22, allow: 10.0.0.1, via: eth0}",
		"{name: a, ports: 22, allow: 203.0.113.0/24, onNodes: role=bastion}, {name: b, ports: 22, allow: [], via: eth1}, {name: c, ports: 22, allow: 10.0.0.1}",
	} {
		policytest.WantVerdicts(t, policytest.CompileKeys(t, "kubernetes: true\nrules: ["+rules+"]", policy.Facts{}), "drop 203.0.113.9 22", "pass 10.0.0.1 22")
	}
}

func TestAPodDoesNotPassForItsNodeUnderDefault(t *testing.T) {
	flow := policy.PodFlow{Source: netip.MustParseAddr("10.244.0.9"), Destination: netip.MustParseAddr("10.0.0.6"), Protocol: policy.TCP}
	for allow, want := range map[string]policy.Action{"nodes": policy.Drop, "cluster": policy.Pass} {
		guard := policytest.CompileKeys(t, "kubernetes: true\ndefault: {allow: "+allow+"}\nrules: ["+clusterRules+"]", policytest.KnownCluster()).PodGuard
		for port, want := range map[uint16]policy.Action{8080: want, 22: policy.Pass} {
			if flow.Port = port; guard.Judge(flow).Action != want {
				t.Errorf("under %s, port %d: want %s", allow, port, want)
			}
		}
	}
}

func TestCompareKnowsTheWholeHost(t *testing.T) {
	const old = "rules: [{name: ssh, ports: 22, allow: 10.0.0.1}]"
	with := func(key string) string { return strings.Replace(old, "}", ", "+key+"}", 1) }
	for after, want := range map[string]string{
		old + "\ndefault: drop":        "[1-21/tcp 23-65535/tcp 1-65535/udp 1-65535/sctp other protocols] open>enforce (default) +[] -[]",
		old + "\nblock: 192.0.2.0/24":  "[everything] open>enforce (blocked) +[] -[{[] [192.0.2.0/24]}]",
		old + "\naddresses: 192.0.2.1": "[everything] open>enforce (addresses) +[] -[]",
		with("rate: 1/hour"):           "[22/tcp] enforce>enforce ssh +[] -[]",
		with("action: reject"):         "[22/tcp] enforce>enforce ssh +[] -[]",
		with("to: 10.0.0.5"):           "[22/tcp] enforce>open  +[] -[]",
	} {
		var got []string
		for _, c := range policy.Compare(policytest.CompileKeys(t, old, policy.Facts{}), policytest.CompileKeys(t, after, policy.Facts{})) {
			got = append(got, fmt.Sprintf("%s %s>%s %s +%v -%v", c.Ports, c.Before.State, c.After.State, c.After.Rule, c.Gained, c.Lost))
		}
		if diff := cmp.Diff([]string{want}, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", after, diff)
		}
	}
}

func TestOpenedKnowsBlockAndAddresses(t *testing.T) {
	const strict = "zones: {cluster: [10.0.0.0/24]}\nblock: [10.0.0.0/8]\naddresses: [192.0.2.0/31]\nrules: [" + sshRule + "]"
	before := policytest.CompileKeys(t, strict, policy.Facts{})
	for _, edit := range [][2]string{{"0/8", "0/9"}, {"0/24", "0/23"}, {"0/31", "0/32"}, {"rules", "mode: audit\nrules"}} {
		wider := policytest.CompileKeys(t, strings.Replace(strict, edit[0], edit[1], 1), policy.Facts{})
		if len(policy.Opened(before, wider)) == 0 || len(policy.Opened(wider, before)) > 0 || before.Digest() == wider.Digest() {
			t.Errorf("%s to %s: opens %+v, and back %+v", edit[0], edit[1], policy.Opened(before, wider), policy.Opened(wider, before))
		}
	}
}

func TestOnlyAListThatAdmitsNobodyMayBeWide(t *testing.T) {
	const keys = "version: 1\nzones: {bad: {urls: 'https://lists.example/a'}, outer: {zones: bad}}\nblock: outer\n"
	blocks := policytest.MustParse(t, keys, nil).Feeds()[0]
	admits := policytest.MustParse(t, keys+"rules: [{name: a, ports: 1, allow: outer}]", nil).Feeds()[0]
	if !blocks.OnlyBlocks || admits.OnlyBlocks || blocks.Key() == admits.Key() {
		t.Fatalf("blocks %+v, admits %+v", blocks, admits)
	}
	list := []byte("0.0.0.0/0\n128.0.0.0/1\n224.0.0.0/3\n6.0.0.0/7\n2000::/3\n2a00::/12\n")
	if got := policytest.PrefixText(config.ParseFetched("l", list, blocks).Members); got != "6.0.0.0/7 224.0.0.0/3 2a00::/12" {
		t.Errorf("blocks %s", got)
	}
}
