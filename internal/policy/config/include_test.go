package config_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
)

// readTree reads the file main.yaml among the files, which alternate with their texts.
func readTree(t *testing.T, files ...string) (*config.Request, error) {
	dir := t.TempDir()
	for i := 0; i < len(files); i += 2 {
		path := filepath.Join(dir, files[i])
		labtest.Check(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(files[i+1]), 0o644))
	}
	defer os.RemoveAll(dir)
	return config.Source{Path: filepath.Join(dir, "main.yaml")}.Read()
}

const mainFile = "version: 1\ninclude: [conf.d/*.yaml, none/*.yaml]\nzones: {cluster: [10.0.0.0/16]}\nrules: [{name: main, ports: [1], allow: [office]}]\n"

func TestIncludedFilesFollowTheMainOneAndAreSavedWithIt(t *testing.T) {
	request, err := readTree(t, "main.yaml", mainFile,
		"conf.d/b.yaml", "rules: [{name: b, ports: [3], allow: [cluster]}]\nprofiles: [etcd]\nhealthChecks: [{name: h, url: \"http://localhost/\"}]",
		"conf.d/a.yaml", "rules: [{name: a, ports: [2], allow: []}]\nzones: {office: {files: [office.txt]}}",
		"conf.d/office.txt", "192.0.2.1", "conf.d/.hidden.yaml", "[", "conf.d/a.yaml.bak", "[")
	labtest.Check(t, err)
	saved, err := request.Reparse(config.Overrides{})
	labtest.Check(t, err)
	rs := policytest.MustCompile(t, saved.Policy, policy.Facts{})
	var names []string
	for _, rule := range rs.Rules {
		names = append(names, rule.Name)
	}
	if got := strings.Join(names, " "); got != "main a b etcd/members etcd/metrics" || len(saved.Policy.HealthChecks) != 1 {
		t.Errorf("got %s, %v", got, saved.Policy.HealthChecks)
	}
	policytest.WantVerdicts(t, rs, "pass 192.0.2.1 1", "drop 192.0.2.2 1", "drop 192.0.2.1 2", "pass 10.0.0.1 3")
}

func TestMistakesInIncludesNameBothPlaces(t *testing.T) {
	const check = "healthChecks: [{name: h, url: \"http://localhost/\"}]\n"
	many := []string{"main.yaml", mainFile}
	for i := range config.MaxIncludes + 1 {
		many = append(many, fmt.Sprintf("conf.d/%d.yaml", i), "rules: []")
	}
	for want, files := range map[string][]string{
		"a.yaml:1:9: the zone \"cluster\" is defined at |main.yaml:3":  {"main.yaml", mainFile, "conf.d/a.yaml", "zones: {cluster: []}"},
		"a.yaml:1:9: the name \"main\" is repeated|main.yaml:4":        {"main.yaml", mainFile, "conf.d/a.yaml", "rules: [{name: main, ports: [2], allow: []}]"},
		"a.yaml:1:16: the health check name \"h\" is repe|main.yaml:5": {"main.yaml", mainFile + check, "conf.d/a.yaml", check},
		"a.yaml:1:1: unknown key \"mode\"":                             {"main.yaml", mainFile, "conf.d/a.yaml", "mode: audit"},
		"cannot include the file|gone.yaml":                            {"main.yaml", "version: 1\ninclude: gone.yaml"},
		"bad pattern":                                                  {"main.yaml", "version: 1\ninclude: \"*/a.yaml\""},
		"limit of 256 files":                                           many,
	} {
		_, err := readTree(t, files...)
		for part := range strings.SplitSeq(want, "|") {
			if err == nil || !strings.Contains(err.Error(), part) {
				t.Errorf("want %q, got %v", part, err)
			}
		}
	}
}

func TestPortsHaveNames(t *testing.T) {
	rs := policytest.CompileKeys(t, "rules: [{name: r, ports: [SSH, dns/udp, https, nodeports], allow: []}]", policy.Facts{})
	if got := rs.Rules[0].Ports.String(); !strings.Contains(got, "22/tcp, 443/tcp, 30000-32767/tcp, 53/udp, 30000-32767/udp") {
		t.Errorf("got %s", got)
	}
	policytest.WantVerdicts(t, rs, "drop 192.0.2.1 32767/sctp", "pass 192.0.2.1 53")
	rs = policytest.CompileKeys(t, "kubernetes: {nodePorts: 20000-20009}\nrules: [{name: r, ports: [nodeports], allow: []}]", policy.Facts{})
	policytest.WantVerdicts(t, rs, "drop 192.0.2.1 20009/udp", "pass 192.0.2.1 30000")
	for _, name := range config.PortNames() {
		if ports, err := config.ParsePorts(name); err != nil || ports[0].First == 0 && name != "ping" {
			t.Errorf("%s: %v, %v", name, ports, err)
		}
	}
	for text, want := range map[string]string{"shh": `did you mean "ssh"`, "ssh/udp": "of that protocol"} {
		if _, err := config.ParsePorts(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", text, err)
		}
	}
}
