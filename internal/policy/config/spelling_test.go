package config_test

import (
	"slices"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"

	"github.com/google/go-cmp/cmp"
	utf "golang.org/x/text/encoding/unicode"
)

const plainPolicy = `version: 1
zones:
  office: [10.0.0.0/24, "fd00::/64"]
rules:
  - name: a
    ports: [2379-2381/tcp, 10255/tcp]
    allow: [office]
  - name: b
    ports: [53/udp]
    allow: [office]
`

// savedAs returns text as various editors save it.
func savedAs(t *testing.T, text string) map[string]string {
	t.Helper()
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	utf16 := func(order utf.Endianness) string {
		encoded, err := utf.UTF16(order, utf.UseBOM).NewEncoder().String(crlf)
		if err != nil {
			t.Fatal(err)
		}
		return encoded
	}
	return map[string]string{
		"CRLF":              crlf,
		"CR":                strings.ReplaceAll(text, "\n", "\r"),
		"BOM":               "\ufeff" + text,
		"UTF-16LE":          utf16(utf.LittleEndian),
		"UTF-16BE":          utf16(utf.BigEndian),
		"no final newline":  strings.TrimSpace(text),
		"comments":          "# top\n\n" + strings.ReplaceAll(text, "\n", "  # note, with a comma\n"),
		"a Latin-1 comment": "# caf\xe9\n" + text,
		"trailing blanks":   strings.ReplaceAll(text, "\n", " \t\n"),
	}
}

func TestSpellingsOfAPolicyMeanTheSame(t *testing.T) {
	spellings := savedAs(t, plainPolicy)
	for name, edit := range map[string][]string{
		"upper case":       {"tcp", "TCP", "udp", "Udp", "zones:", "mode: Enforce\nfastPath: TC\nzones:"},
		"protocol first":   {"10255/tcp", "tcp/10255", "2379-2381/tcp", "TCP/2379:2381"},
		"colon range":      {"2379-2381/tcp", "2379:2381"},
		"en dash":          {"2379-2381", "2379\u20132381"},
		"no-break spaces":  {": ", ":\u00a0", "  ", "\u00a0 ", "- ", "-\u00a0"},
		"bare number":      {"10255/tcp", "10255"},
		"quoted numbers":   {"10255/tcp", `"10255"`, "version: 1", `version: "1"`},
		"stray spaces":     {"2379-2381/tcp", `" 2379 - 2381 / tcp "`, "10.0.0.0/24", "\"\u00a010.0.0.0 / 24\u200b\""},
		"one value":        {"[office]", "office", "[53/udp]", "53/udp"},
		"comma list":       {`[10.0.0.0/24, "fd00::/64"]`, "10.0.0.0/24,fd00::/64,", "[2379-2381/tcp, 10255/tcp]", `"2379-2381, 10255"`},
		"block text":       {`[10.0.0.0/24, "fd00::/64"]`, "|\n    10.0.0.0/24\n    fd00::/64"},
		"overlaps":         {"10.0.0.0/24", "10.0.0.0/25, 10.0.0.0/24, 10.0.0.0/24, 10.0.0.7", "10255/tcp", "10255, 2380, 10255"},
		"address range":    {"10.0.0.0/24", "10.0.0.0 - 10.0.0.255"},
		"mapped CIDR":      {"10.0.0.0/24", "::ffff:10.0.0.0/120"},
		"mapped range":     {"10.0.0.0/24", "::ffff:10.0.0.0-::ffff:a00:fe, ::ffff:10.0.0.255"},
		"unquoted IPv6":    {`"fd00::/64"`, "FD00:0000::/64, fd00::, fd00::1"},
		"IPv6 in a block":  {`[10.0.0.0/24, "fd00::/64"]`, "\n    - 10.0.0.0/24\n    - fd00::\n    - fd00::/64"},
		"long zone":        {`[10.0.0.0/24, "fd00::/64"]`, `{cidrs: [10.0.0.0/23, fd00::/64], except: 10.0.1.0/24, via: "*"}`},
		"anchor":           {"  office: [10.0.0.0/24,", "  four: &four [10.0.0.0/24]\n  office: [*four,"},
		"merge key":        {"- name: a", "- &a\n    name: a", "[53/udp]\n    allow: [office]", "[53/udp]\n    <<: *a"},
		"merged list":      {"[53/udp]\n    allow: [office]", "[53/udp]\n    <<: [{allow: office}, {allow: any}]"},
		"document markers": {"version: 1", "---\nversion: 1", "[53/udp]\n    allow: [office]", "[53/udp]\n    allow: [office]\n---\n# end"},
		"empty sections":   {"zones:", "labels:\nprofiles: []\nkubernetes:\nhealthChecks:\ninterfaces: []\nzones:"},
	} {
		spellings[name] = strings.NewReplacer(edit...).Replace(plainPolicy)
	}
	spellings["JSON with tabs"] = "\t{\n\t\"version\":\t1,\n\t\"zones\":{\"office\":[\"10.0.0.0\\/24\",\"fd00::/64\"]},\n\t\"rules\": [\n" +
		"\t\t{\"name\":\"a\",\"ports\":[\"2379-2381\",10255],\"allow\":[\"office\"]},\n" +
		"\t\t{\"name\":\"\\u0062\",\"ports\":[\"53/udp\"],\"allow\":[\"office\"]}\n\t]\n}\n"
	want := policytest.MustCompile(t, policytest.MustParse(t, plainPolicy, nil), policy.Facts{}).Digest()
	for name, text := range spellings {
		t.Run(name, func(t *testing.T) {
			if text == plainPolicy {
				t.Fatal("the edit changed nothing")
			}
			rs := policytest.MustCompile(t, policytest.MustParse(t, text, nil), policy.Facts{})
			if rs.Digest() != want || len(rs.Warnings) > 0 {
				t.Errorf("reads differently: %+v", rs)
			}
		})
	}
}

func TestSpellingsOfAZoneFileMeanTheSame(t *testing.T) {
	const plain = "10.0.0.0/24\n192.0.2.7\nfd00::/64\n"
	spellings := savedAs(t, plain)
	spellings["commas and quotes"] = `"10.0.0.0/24", 192.0.2.7,` + "\n\tfd00::/64"
	spellings["joined files"] = "\ufeff10.0.0.0/24\n\ufeff::ffff:192.0.2.7\nfd00::/64\n10.0.0.1-10.0.0.9"
	for name, text := range spellings {
		t.Run(name, func(t *testing.T) {
			p := policytest.MustParse(t, v1+"zones: {cluster: {files: z.txt}}\nprofiles: etcd", policytest.Files{"z.txt": text})
			if got := policytest.PrefixText(p.Zones[policy.ZoneCluster].Members); got != "10.0.0.0/24 192.0.2.7/32 fd00::/64" {
				t.Errorf("got %s", got)
			}
		})
	}
}

func TestEveryKeyIsRead(t *testing.T) {
	p, err := config.Parse("/etc/pg/c.yaml", []byte(v1+`
mode: audit
fastPath: xdp
fallback: none
interfaces: ["eth*", bond0]
labels: {tier: control-plane, rack: 010}
zones:
  a: {files: [a.txt, /srv/b.txt], fromNodes: role=storage}
  b: {files: ./a.txt, fromNodes: {role: storage}}
  c: {fromNodes: ["role in (a, b)", "!spot"]}
profiles: [Kubernetes]
kubernetes: {enabled: true}
healthChecks:
  - {name: api, url: "https://127.0.0.1:6443/readyz", ca: ca.crt, cert: ../c.crt, key: /k.key}
`), policytest.Files{"/etc/pg/a.txt": "10.0.0.1", "/srv/b.txt": "10.0.0.2"}.Read)
	if err != nil {
		t.Fatal(err)
	}
	got := []any{p.Mode, p.FastPath, p.Fallback, p.Interfaces, p.Labels, p.Kubernetes, p.Files, p.NodeSelectors(), p.HealthChecks}
	want := []any{
		policy.Audit, policy.XDP, policy.NoFallback, []string{"bond0", "eth*"}, map[string]string{"tier": "control-plane", "rack": "010"}, true,
		[]string{"/etc/pg/a.txt", "/srv/b.txt"}, []string{"role in (a, b),!spot", "role=storage"},
		[]policy.HealthCheck{{Name: "api", URL: "https://127.0.0.1:6443/readyz", CA: "/etc/pg/ca.crt", Cert: "/etc/c.crt", Key: "/k.key"}},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestYAMLNeverReinterpretsAValue(t *testing.T) {
	rs := policytest.CompileKeys(t, "zones: {no: [1:2:3:4:5:6:7:8]}\nrules:\n- name: 1e3\n  ports: 1:30\n  allow: no", policy.Facts{})
	if rule := rs.Rules[0]; rule.Name != "1e3" || !slices.Equal(rule.Ports, []policy.PortRange{{Protocol: policy.TCP, First: 1, Last: 30}}) {
		t.Errorf("got %+v", rule)
	}
	policytest.WantVerdicts(t, rs, "pass 1:2:3:4:5:6:7:8 30", "drop ::2 30", "pass ::2 90")
}

func TestRuleNamesAreFreeText(t *testing.T) {
	const name = `büro "a": \ {x} 🔒`
	for _, text := range []string{
		v1 + "rules: [{name: '" + name + "', ports: 1, allow: []}]",
		`{"version": 1, "rules": [{"name": "b\u00fcro \"a\": \\ {x} \ud83d\udd12", "ports": 1, "allow": []}]}`,
	} {
		if got := policytest.MustParse(t, text, nil).Rules[0].Name; got != name {
			t.Errorf("got %q", got)
		}
	}
}

func TestClusterTextIsTheSmallestPolicy(t *testing.T) {
	text, err := config.ClusterText([]string{"10.0.0.0/16, fd00::", " fd01::/64"})
	if err != nil {
		t.Fatal(err)
	}
	rs := policytest.MustCompile(t, policytest.MustParse(t, string(text), nil), policy.Facts{})
	policytest.WantVerdicts(t, rs, "pass 10.0.9.9 10255", "pass fd01::9 2379", "pass fd00:: 2380", "drop 203.0.113.9 10255", "drop 203.0.113.9 2379")
	policytest.WantProblems(t, rs.Warnings)
	for _, bad := range [][]string{nil, {" , "}, {"10.0.0.0/16]\nmode: disabled"}} {
		if text, err := config.ClusterText(bad); err == nil {
			t.Errorf("%q gave %s", bad, text)
		}
	}
}

func TestParseAddresses(t *testing.T) {
	if set, err := config.ParseAddresses("::1, 10.0.0.0-10.0.0.3"); err != nil || policytest.PrefixText(set) != "10.0.0.0/30 ::1/128" {
		t.Errorf("got %s, %v", policytest.PrefixText(set), err)
	}
	for _, bad := range []string{"", "10.0.0.1, office"} {
		if _, err := config.ParseAddresses(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestHealthChecksNeedNothingElse(t *testing.T) {
	const check = "healthChecks: {name: etcd, url: 'http://[::1]:2381/health'}\n"
	for _, text := range []string{v1 + check, v1 + check + "zones: {cluster: {files: unreadable.txt}}\nprofiles: etcd"} {
		checks, err := config.ParseHealthChecks("c.yaml", []byte(text), nil)
		if want := []policy.HealthCheck{{Name: "etcd", URL: "http://[::1]:2381/health"}}; err != nil || !slices.Equal(checks, want) {
			t.Errorf("got %v, %v", checks, err)
		}
	}
	for _, bad := range []string{"", check, v1 + "healthCheck: []"} {
		if _, err := config.ParseHealthChecks("c.yaml", []byte(bad), nil); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}
