package config_test

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

const (
	v1    = "version: 1\n"
	aRule = "rules: [{name: a, ports: 1, allow: []}]\n"
)

func TestAllMistakesComeAtOnceInOrder(t *testing.T) {
	policytest.WantProblems(t, mistakesOf(t, `version: 1
mdoe: audit
zones:
  office: [10.0.0.0/33, 010.0.0.1]
  lab: {files: [lab.txt, gone.txt]}
rules:
  - name: a
    ports: "22, 70000"
    allow: [ofice]
  - name: a
    ports: [23]
profiles: [kuberntes]
`, policytest.Files{"lab.txt": "10.0.0.1\n\n  10.0.0.256 # typo\n"}),
		`c.yaml:2:1: unknown key "mdoe": did you mean "mode"?`,
		`c.yaml:4:12: bad address "10.0.0.0/33": the prefix length is a decimal number from 0 to 32`,
		`c.yaml:4:25: bad address "010.0.0.1": ...octal: did you mean 10.0.0.1?`,
		`c.yaml:5:26: cannot use the zone file: read gone.txt`,
		`c.yaml:8:17: bad port "70000": a port is a decimal number from 1 to 65535`,
		`c.yaml:9:13: unknown zone "ofice": did you mean "office"?`,
		"c.yaml:10:5: the rule has no `allow`",
		`c.yaml:10:5: the name "a" is repeated: the rule on line 7`,
		`c.yaml:12:12: unknown profile "kuberntes": did you mean "kubernetes"?`,
		`lab.txt:3:3: bad address "10.0.0.256"`)
}

// eachIsOneMistake puts each key in place of the @ in template.
func eachIsOneMistake(t *testing.T, template string, cases map[string]string) {
	t.Helper()
	for text, want := range cases {
		t.Run(text, func(t *testing.T) {
			policytest.WantProblems(t, mistakesOf(t, strings.Replace(template, "@", text, 1), nil), want)
		})
	}
}

func TestMistakesInTheDocument(t *testing.T) {
	eachIsOneMistake(t, "@", map[string]string{
		"":                              "c.yaml:1:1: the file is empty",
		"# nothing\n---\n":              "c.yaml:1:1: the file is empty",
		"```yaml\n" + v1:                "remove the ``` lines",
		"// note\n{\n\"version\": 1}":   "a comment starts with #",
		"[1]":                           "1:1: a policy must be a mapping",
		aRule:                           "1:1: the policy has no version: add `version: 1`",
		"version: 2\nnewKey: 1":         "1:10: version 2 is newer...upgrade",
		"version: v1\n" + aRule:         `1:10: unknown version "v1"...1`,
		v1:                              "1:1: the policy has no rule or profile",
		v1 + "rules: []\nprofiles:":     "1:1: the policy has no rule or profile",
		v1 + aRule + "---\n" + v1:       "4:1: a second YAML document",
		v1 + aRule + aRule:              `3:1: the key "rules" is repeated...line 2`,
		v1 + "zones:\n\ta: []":          "3:1: not valid YAML...spaces, not tabs",
		v1 + "zones: {a: [1\nrules: []": "not valid YAML...line 2",
		v1 + "zones:\n  a: fd00::":      "3:...quote an address",
		v1 + "interfaces: [*]":          "2:...quote a value that starts with *",
		v1 + "rules: &r [*r]":           "2:12: the alias *r is inside its own anchor",
		v1 + "zones: &z {<<: *z}":       "the alias *z is inside its own anchor",
		"v\x00e\x00r\x00":               "UTF-16 without a byte order mark: save it as UTF-8",
		"\x00v\x00e\x00r":               "UTF-16 without a byte order mark: save it as UTF-8",
		v1 + aRule + "\x00\x00":         "NUL bytes",
		`{"version": 1, "version": 1, "mode": "disabled"}`: `1:16: the key "version" is repeated`,
	})
}

func TestMistakesInSettings(t *testing.T) {
	eachIsOneMistake(t, v1+aRule+"@", map[string]string{
		"mode: enforcing":                `3:7: unknown mode "enforcing": did you mean "enforce"?`,
		"mode:":                          "mode has no value",
		"mode: [audit]":                  "3:7: mode must be a single value",
		"fastpath: tc":                   `did you mean "fastPath"?`,
		"fastPath: ebpf":                 "use tc, xdp or none",
		"fallback: nft":                  `did you mean "nftables"?`,
		"fastPath: none\nfallback: none": "4:11: the fast path and the fallback are both none",
		"interfaces: ['eth[']":           "malformed",
		"interfaces: eth0 eth1":          "no space",
		"labels: {a b: c}":               "not a Kubernetes label",
		"labels: a=b,a=c":                `the label "a" is repeated`,
		"kubernetes: {enable: true}":     `did you mean "enabled"?`,
		"kubernetes: {enabled: maybe}":   "use true or false",
		"profiles: firewall":             "use calico, cilium,",
	})
}

func TestMistakesAboutTheWholeHost(t *testing.T) {
	eachIsOneMistake(t, v1+aRule+"@", map[string]string{
		"default: deny":                             `unknown default "deny": use allow, audit or drop`,
		"default:":                                  "default has no value",
		"default: {mode: audit}":                    "`default` has no `allow`",
		"default: {allow: ofice, mode: audit}":      `unknown zone "ofice"`,
		"block: any":                                "would close the host",
		"block: abusers":                            `unknown zone "abusers"`,
		"zones: {cluster: 10.0.0.0/8}\nblock: pods": "never applies to a member",
		"addresses: eth0":                           `bad address "eth0"`,
		"kubernetes: {loadBalancers: true}":         "needs the Kubernetes API",
	})
	eachIsOneMistake(t, v1+"rules: [{name: a, ports: 1, allow: [], @}]", map[string]string{
		"rate: 10":       "write N/second, N/minute or N/hour",
		"rate: 10/day":   "write N/second",
		"rate: 0/minute": "from 1 to 1000000",
		"action: deny":   "use drop or reject",
		"to: []":         "`to` names no address",
		"via: []":        "`via` names no interface",
		"via: 'e*'}, {name: b, ports: 1, allow: any, via: eth0": "can never match",
	})
	var scoped, scattered []string
	for i := range policy.MaxToRanges + 1 {
		scoped, scattered = append(scoped, fmt.Sprintf("{name: r%d, ports: 1, allow: [], via: e%[1]d}", i)), append(scattered, fmt.Sprint("10.0.0.", 2*i))
	}
	eachIsOneMistake(t, v1+"@", map[string]string{
		"fallback: none\nrules: [{name: a, ports: 1, allow: [], action: reject}]":             "only the fallback can send",
		"rules: [{name: (default), ports: 1, allow: []}]":                                     "reserved",
		"rules: [" + strings.Join(scoped, ",") + "]":                                          "limit of 32 rules",
		"rules: [{name: a, ports: 1, allow: [], to: [" + strings.Join(scattered, ",") + "]}]": "limit of 64",
	})
}

func TestMistakesInZones(t *testing.T) {
	eachIsOneMistake(t, v1+aRule+"zones: {@}", map[string]string{
		"any: []":                               "built in",
		"10.0.0.0/8: []":                        "looks like an address",
		"'a,b': []":                             "cannot name a zone",
		"a: ":                                   "has no value: list its members, or write []",
		"a: [], a: []":                          "is repeated",
		"a: {except: 10.0.0.1}":                 "has no members",
		"a: {cidr: 10.0.0.1}":                   `did you mean "cidrs"?`,
		"a: {fromPods: {pods: a=b}}":            "`fromPods` needs the Kubernetes API",
		"a: {fromNodes: a=b}":                   "needs the Kubernetes API",
		"a: {cidrs: [], via: []}":               "names no interface",
		"a: {cidrs: [], via: 'e*0'}":            "one trailing *",
		"a: {cidrs: [], via: 'eth?'}":           "one trailing *",
		"a: {cidrs: [], via: 'eth0:1'}":         "no space, slash or colon",
		"a: {cidrs: [], via: sixteen-bytes-16}": "at most 15 bytes",
		"a: ['']":                               "has no value",
		"a: ','":                                "only commas",
		"a: 10.0.0.01":                          "did you mean 10.0.0.1?",
		"a: '::ffff:10.0.0.01'":                 "leading zeros",
		"a: 10.0.0.0/08":                        "did you mean 8?",
		"a: 10.0.0.0/":                          "from 0 to 32",
		"a: 10.0.0.0/255.0.0.0":                 "from 0 to 32",
		"a: 10.1":                               "write an address, a CIDR or a range",
		"a: 0x0a000001":                         "write an address",
		"a: node-1.example":                     "write an address",
		"a: 10.0.0.9-10.0.0.1":                  "did you mean 10.0.0.1-10.0.0.9?",
		"a: '10.0.0.1-fd00::1'":                 "cannot mix",
		"a: 'fe80::1%eth0'":                     "write fe80::1, and use `via`",
		"a: '::ffff:10.0.0.0/24'":               "write it as IPv4",
	})
}

func TestMistakesInPorts(t *testing.T) {
	eachIsOneMistake(t, v1+"rules: [{name: a, allow: [], ports: [@]}]", map[string]string{
		"":             "can never match",
		"010":          "2:38: ...did you mean 10?",
		"0x10":         "decimal number",
		"0o10":         "decimal number",
		"1e3":          "decimal number",
		"1_000":        "decimal number",
		"80.0":         "decimal number",
		"+80":          "decimal number",
		"-80":          "decimal number",
		"0":            "from 1 to 65535",
		"65536":        "from 1 to 65535",
		"1-2-3":        "decimal number",
		"80 443":       "decimal number",
		"90-80":        "did you mean 80-90?",
		"80/tpc":       `unknown protocol "tpc"`,
		"udb/53":       `did you mean "udp"?`,
		"80/":          "use tcp, udp or sctp",
		"gopher":       "write a number or a range",
		"ESP":          "did you mean ip-proto-50?",
		"ip-proto-6":   "write 1-65535/tcp",
		"ip-proto-17":  "write 1-65535/udp",
		"ip-proto-132": "write 1-65535/sctp",
		"ip-proto-58":  "ICMPv6",
		"ip-proto-0":   "extension header",
		"ip-proto-43":  "extension header",
		"ip-proto-44":  "extension header",
		"ip-proto-60":  "extension header",
		"ip-proto-256": "from 0 to 255",
		"{port: 80}":   "must be a single value",
	})
}

func TestMistakesInRules(t *testing.T) {
	eachIsOneMistake(t, v1+"rules: [{ports: 1, @}]", map[string]string{
		"allow: []":                                        "has no `name`",
		"name: a":                                          "has no `allow`",
		"name: a, allow: ":                                 "has no `allow`",
		"name: a, alow: []":                                `did you mean "allow"?`,
		"name: a, allow: ANY":                              `did you mean "any"?`,
		"name: a, allow: 10.0.0.300":                       "bad address",
		"name: a, allow: [], mode: disabled":               "use enforce or audit",
		"name: '', allow: []":                              "has no value",
		`name: "a\nb", allow: []`:                          "control character",
		`name: "a\u202eb", allow: []`:                      "control character",
		"name: caf\xe9, allow: []":                         "not valid UTF-8",
		"name: " + policy.HiddenPorts + ", allow: []":      "reserved",
		"name: " + strings.Repeat("é", 32) + ", allow: []": "longer than 63 bytes",
	})
	eachIsOneMistake(t, v1+"rules:\n- name: a\n  ports: 1\n  allow: []\n  onNodes: @", map[string]string{
		"":        "needs a label selector",
		"a in b":  "bad label selector",
		"!spot":   "quote a value that starts with !",
		"a=b,a=c": "no node can match",
		"a,!a":    "no node can match",
		"a>3,a<4": "no node can match",
	})
	eachIsOneMistake(t, v1+"zones: {cluster: []}\nrules:\n- {name: a, ports: 1-5, allow: [], onNodes: x=y}\n- {name: b, ports: 6-9, allow: any}\n@", map[string]string{
		"- {name: c, ports: 7, allow: []}":                        `6:3: the rule "c" can never match..."b"`,
		"- {name: c, ports: 2-8, allow: [], onNodes: 'z, x = y'}": `can never match..."a" and "b"`,
		"- 22": "a rule must be a mapping",
		"- {name: etcd/members, ports: 10, allow: []}\nprofiles: etcd": "6:3: ...belongs to a rule of the profile etcd",
	})
}

func TestZonesAreNeverGuessed(t *testing.T) {
	eachIsOneMistake(t, v1+"@", map[string]string{
		"profiles: kubernetes\nzones: {nodes: 10.0.0.1}":   `2:11: this profile needs the zone "cluster"...zones.pods`,
		"profiles: flannel\nzones: {pods: 10.0.0.1}":       "zones.nodes",
		"profiles: kubernetes":                             "zones.cluster...kubernetes: {enabled: true}",
		"rules: {name: a, ports: 1, allow: pods}":          `2:35: the rule "a" needs the zone "pods"`,
		"rules: {name: a, ports: 1, allow: control-plane}": "who the nodes are",
	})
	eachIsOneMistake(t, v1+"rules: {name: a, ports: 1, allow: storage}\n@", map[string]string{
		"zones: {storage: {fromNodes: role=storage}}": "`fromNodes` needs the Kubernetes API",
	})
}

func TestMistakesInHealthChecks(t *testing.T) {
	eachIsOneMistake(t, v1+aRule+"healthChecks: [{@}]", map[string]string{
		"name: a":                                                              "needs a name and a url",
		"name: a/b, url: 'http://localhost'":                                   "cannot name a health check",
		"name: a, url: '127.0.0.1:80'":                                         "bad url",
		"name: a, url: 'file:///x'":                                            "bad url",
		"name: a, url: 'http://localhost:0'":                                   "bad port",
		"name: a, url: 'http://etcd.example'":                                  "not local",
		"name: a, url: 'http://169.254.1.1'":                                   "not local",
		"name: a, url: 'http://0.0.0.0'":                                       "not local",
		"name: a, url: 'http://u:p@localhost'":                                 "password",
		"name: a, url: 'https://localhost', key: k":                            "both `cert` and `key`",
		"name: a, url: 'http://localhost', ca: c":                              "do nothing over http",
		"name: a, url: 'http://localhost'}, {name: a, url: 'http://localhost'": "is repeated",
	})
}

func TestAMissingZoneFileIsNotAMissingPolicy(t *testing.T) {
	if _, err := config.Read(t.TempDir() + "/none.yaml"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing policy gave %v", err)
	}
	if err := mistakesOf(t, v1+aRule+"zones: {a: {files: none.txt}}", nil); errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v would be taken for a missing policy", err)
	}
}

func mistakesOf(t *testing.T, text string, directory policytest.Files) policy.Problems {
	t.Helper()
	p, err := config.Parse("c.yaml", []byte(text), directory.Read)
	problems, ok := errors.AsType[policy.Problems](err)
	if !ok || p != nil {
		t.Fatalf("got %v, %v; want mistakes", p, err)
	}
	return problems
}

func TestMistakesInFromPods(t *testing.T) {
	for fromPods, want := range map[string]string{
		"app=prometheus":          "`fromPods` needs label selectors, such as {namespaces:",
		"{}":                      "`fromPods` needs label selectors",
		"":                        "`fromPods` needs label selectors",
		"{namespace: a}":          `unknown key "namespace": did you mean "namespaces"?`,
		"{namespaces: , pods: a}": "namespaces",
		"{namespaces: ''}":        "namespaces",
		"{pods: 'a b'}":           "`kubectl get pods -l`",
		"{namespaces: 'a=b,a=c'}": "which no namespace can match",
	} {
		_, err := config.Parse("c.yaml", []byte(v1+"kubernetes: true\nprofiles: etcd\nzones: {a: {fromPods: "+fromPods+"}}"), nil)
		problems, _ := errors.AsType[policy.Problems](err)
		policytest.WantProblems(t, problems, want)
	}
}
