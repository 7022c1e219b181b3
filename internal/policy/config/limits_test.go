package config_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

// numbered repeats a line, with each # replaced by the line's number.
func numbered(count int, line string) string {
	var text strings.Builder
	for i := 1; i <= count; i++ {
		text.WriteString(strings.ReplaceAll(line, "#", fmt.Sprint(i)) + "\n")
	}
	return text.String()
}

func TestZoneAndRuleLimits(t *testing.T) {
	policyOf := func(zones, rules int) string {
		return v1 + "zones:\n" + numbered(zones, "  z#: 10.0.0.#") + "rules:\n" +
			numbered(zones, "- {name: z#, ports: #/udp, allow: [z#, 10.2.0.#]}") +
			numbered(rules-zones, "- {name: r#, ports: #, allow: 10.1.0.#}")
	}
	rs := policytest.MustCompile(t, policytest.MustParse(t, policyOf(config.MaxZones, policy.MaxRules), nil), policy.Facts{})
	if len(rs.Rules) != policy.MaxRules || len(rs.IPSets) != config.MaxZones+policy.MaxRules {
		t.Errorf("got %d rules and %d IP sets", len(rs.Rules), len(rs.IPSets))
	}
	policytest.WantProblems(t, mistakesOf(t, policyOf(config.MaxZones+1, policy.MaxRules), nil), "67:3: ...limit of 64 zones")
	policytest.WantProblems(t, mistakesOf(t, policyOf(1, policy.MaxRules+1), nil), "limit of 255 rules")
	policytest.WantProblems(t, mistakesOf(t, policyOf(1, policy.MaxRules)+"profiles: flannel\nkubernetes: true", nil), "limit of 255 rules")
}

func TestIPSetsStayWithinTheLayersBound(t *testing.T) {
	p := policytest.MustParse(t, v1+"kubernetes: true\nzones:\n"+numbered(config.MaxZones, "  z#: {cidrs: 10.0.0.#, fromNodes: a=#}")+"rules:\n"+
		numbered(config.MaxZones, "- {name: z#, ports: #/udp, allow: [z#, cluster, 10.2.0.#]}")+
		numbered(policy.MaxRules-config.MaxZones, "- {name: r#, ports: #, allow: 10.1.0.#}"), nil)
	if _, err := policy.Compile(p, policy.Facts{}); err == nil || !strings.Contains(err.Error(), "limit of 384") {
		t.Errorf("got %v", err)
	}
}

const bigPolicy = v1 + "zones: {big: {files: big.txt}}\nrules: {name: a, ports: 1, allow: big}"

func TestPrefixLimit(t *testing.T) {
	full := manyAddresses(config.MaxPrefixes)
	var cache config.Cache
	p, err := cache.Parse("c.yaml", []byte(bigPolicy), policytest.Files{"big.txt": full}.Read)
	if err != nil || p.Zones["big"].Members.Len() != config.MaxPrefixes {
		t.Fatalf("a full zone was not read whole: %v", err)
	}
	_, err = cache.Parse("c.yaml", []byte(strings.Replace(bigPolicy, "allow: big", "allow: [big, '::1']", 1)), policytest.Files{"big.txt": full}.Read)
	if err == nil || !strings.Contains(err.Error(), "limit of 1,000,000 prefixes") {
		t.Errorf("one more inline address gave %v", err)
	}
	policytest.WantProblems(t, mistakesOf(t, bigPolicy, policytest.Files{"big.txt": full + "::1"}), "c.yaml:2:22: ...limit of 1,000,000 prefixes")
}

func TestBombsAreRefusedUnexpanded(t *testing.T) {
	for _, form := range []string{"[*a%d, *a%[1]d, *a%[1]d]", "{<<: [*a%d, *a%[1]d, *a%[1]d]}"} {
		text := v1 + "zones:\n  a0: &a0 {cidrs: 10.0.0.1}\n"
		for i := range 60 {
			text += fmt.Sprintf("  a%d: &a%[1]d ", i+1) + fmt.Sprintf(form, i) + "\n"
		}
		policytest.WantProblems(t, mistakesOf(t, text, nil), "aliases expand the file")
	}
	policytest.WantProblems(t, mistakesOf(t, v1+"rules: ["+strings.Repeat("1,", 2*config.MaxPrefixes), nil), "limit of 1,000,000 entries")
	policytest.WantProblems(t, mistakesOf(t, v1+"rules: "+strings.Repeat("[", 100_000), nil), "not valid YAML")
}

func TestFindingsAreBounded(t *testing.T) {
	mistakes := mistakesOf(t, bigPolicy, policytest.Files{"big.txt": strings.Repeat(strings.Repeat("x", 1000)+"\n", 5000)})
	warnings := policy.Problems(policytest.MustParse(t, bigPolicy, policytest.Files{"big.txt": strings.Repeat("10.0.0.1/8\n", 5000)}).Warnings)
	for _, problems := range []policy.Problems{mistakes, warnings} {
		if len(problems) != policy.MaxFindings+1 || len(problems.Error()) > 30_000 || !strings.Contains(problems[policy.MaxFindings].Message, "there are more") {
			t.Errorf("got %d problems in %d bytes", len(problems), len(problems.Error()))
		}
	}
}

func TestOnlyRegularFilesOfBoundedSizeAreRead(t *testing.T) {
	dir := t.TempDir()
	fifo, huge, file := filepath.Join(dir, "fifo"), filepath.Join(dir, "huge"), filepath.Join(dir, "c.yaml")
	for _, err := range []error{syscall.Mkfifo(fifo, 0o600), os.WriteFile(huge, nil, 0o600), os.Truncate(huge, config.MaxZoneFileBytes+1)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	for path, want := range map[string]string{dir: "is a directory", fifo: "is a pipe", "/dev/zero": "or device", huge: "larger than the limit"} {
		if err := os.WriteFile(file, []byte(strings.Replace(bigPolicy, "big.txt", path, 1)), 0o600); err != nil {
			t.Fatal(err)
		}
		for _, read := range []string{path, file} {
			if _, err := config.Read(read); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
				t.Errorf("reading %s for %s: got %v, want %q", read, path, err, want)
			}
		}
	}
	policytest.WantProblems(t, mistakesOf(t, v1+aRule+strings.Repeat("#", config.MaxPolicyBytes), nil), "limit of 8 MiB")
}

func firstRange(set addrset.Set) *addrset.Range { return &set.RangesOf(addrset.IPv4)[0] }

func TestCacheParsesOnlyChangedFiles(t *testing.T) {
	var cache config.Cache
	read := func(zone string) *policy.Policy {
		t.Helper()
		p, err := cache.Parse("c.yaml", []byte(bigPolicy), policytest.Files{"big.txt": zone}.Read)
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	first := read("10.0.0.1/8")
	if _, err := cache.Parse("c.yaml", []byte("{"), nil); err == nil {
		t.Fatal("a broken file was accepted")
	}
	again := read("10.0.0.1/8")
	if firstRange(first.Zones["big"].Members) != firstRange(again.Zones["big"].Members) {
		t.Error("an unchanged file was parsed again")
	}
	policytest.WantProblems(t, again.Warnings, "big.txt:1:1: ...host bits")
	if got := policytest.PrefixText(read("11.0.0.0/8").Zones["big"].Members); got != "11.0.0.0/8" {
		t.Errorf("a changed file gave %s", got)
	}
}

func TestNewFactsLeaveALargeZoneAlone(t *testing.T) {
	for name, zones := range map[string]string{
		"beside the cluster": "big: {files: big.txt, cidrs: 1.2.3.4, except: 10.0.0.0/8}",
		"with fromNodes":     "big: {files: big.txt, fromNodes: role=storage}",
	} {
		t.Run(name, func(t *testing.T) {
			p := policytest.MustParse(t, v1+"kubernetes: true\nprofiles: kubernetes\nrules: {name: a, ports: 1, allow: big}\nzones: {"+zones+"}",
				policytest.Files{"big.txt": manyAddresses(50_000)})
			facts := policytest.KnownCluster()
			before := policytest.MustCompile(t, p, facts)
			facts.Zones[policy.ZoneNodes] = policytest.Prefixes("10.0.0.77/32")
			var start, end runtime.MemStats
			runtime.ReadMemStats(&start)
			after := policytest.MustCompile(t, p, facts)
			runtime.ReadMemStats(&end)
			if allocated := end.TotalAlloc - start.TotalAlloc; allocated > 200_000 {
				t.Errorf("compiling allocated %d bytes; the zone holds 1,600,000", allocated)
			}
			for i, set := range after.IPSets {
				changed := set.Members.Digest() != before.IPSets[i].Members.Digest()
				if set.Name != before.IPSets[i].Name || changed != (set.Name == "nodes/kubernetes") {
					t.Errorf("the IP set %q was %q; changed: %t", set.Name, before.IPSets[i].Name, changed)
				}
			}
		})
	}
}

func BenchmarkReadZoneFile(b *testing.B) {
	for _, count := range []int{10_000, 100_000, config.MaxPrefixes} {
		text := []byte(manyAddresses(count))
		read := func(string) ([]byte, error) { return text, nil }
		for _, state := range []string{"new", "unchanged"} {
			b.Run(fmt.Sprintf("%d/%s", count, state), func(b *testing.B) {
				b.ReportAllocs()
				var cache config.Cache
				parse := func() {
					if _, err := cache.Parse("c.yaml", []byte(bigPolicy), read); err != nil {
						b.Fatal(err)
					}
				}
				parse()
				for b.Loop() {
					if state == "new" {
						cache = config.Cache{}
					}
					parse()
				}
			})
		}
	}
}

// manyAddresses returns a zone file of addresses that are out of order and never neighbours.
func manyAddresses(count int) string {
	var text []byte
	for i := range uint32(count) {
		n := i * 2654435762 // twice an odd number: distinct, even and scattered
		text = netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}), 32).AppendTo(text)
		text = append(text, '\n')
	}
	return string(text)
}
