package fleet

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// TestServersWithNoDaemon gathers snapshots as a loop over ssh would, and acts on the report's advice.
func TestServersWithNoDaemon(t *testing.T) {
	topology, dir, snapshots := labtest.Topology(t), t.TempDir(), t.TempDir()
	path, bpffs := filepath.Join(dir, "config.yaml"), labtest.BPFFS(t)
	portguard := func(host *lab.Host, args ...string) []byte {
		t.Helper()
		var stdout, stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), labtest.Binary(t), args...)
		cmd.Env = []string{"PORTGUARD_CONFIG=" + path, "PORTGUARD_BPFFS=" + bpffs, "PORTGUARD_STATE_DIR=" + filepath.Join(dir, host.V4.String())}
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		if err := host.Run(cmd); err != nil {
			t.Fatalf("%s: %v\n%s", args, err, &stderr)
		}
		return []byte(stdout.String())
	}
	write := func(path string, text []byte) { labtest.Check(t, os.WriteFile(path, text, 0o600)) }
	gather := func(host *lab.Host, name string) {
		write(filepath.Join(snapshots, name+".json"), portguard(host, "snapshot", "--node-name", name))
	}
	expect := func(status int, pattern string) string {
		t.Helper()
		output := report(t, status, snapshots)
		if !regexp.MustCompile("(?s)" + pattern).MatchString(output) {
			t.Fatalf("want %q in:\n%s", pattern, output)
		}
		return output
	}
	labtest.Echo(t, topology.Node.Namespace, "tcp", 5432)
	labtest.Echo(t, topology.Member.Namespace, "tcp", 6379)
	database := netip.AddrPortFrom(topology.Node.V4, 5432)

	write(path, []byte("{version: 1, mode: audit, rules: [{name: db, ports: [5432], allow: [10.0.0.99]}]}"))
	portguard(topology.Node, "apply")
	labtest.Check(t, topology.Member.Reach("tcp", database, lab.Patience), topology.Outsider.Reach("tcp", database, lab.Patience))
	gather(topology.Node, "db-1")
	gather(topology.Member, "cache-1")
	output := expect(1, `^2 nodes: 1 not guarded, 1 auditing.*5432/tcp[^\n]*EXPOSED[^\n]*db-1\n6379/tcp[^\n]*EXPOSED[^\n]*cache-1\n.*db +audited +10\.0\.0\.6 .*203\.0\.113\.9  # public`)

	// The operator pastes the advice without the stranger, and gives the rule its ports.
	_, advice, _ := strings.Cut(output, "into the policy:\n")
	advice = regexp.MustCompile(`(?m)^.*# public.*\n`).ReplaceAllString(advice, "")
	write(path, []byte("version: 1\n"+advice+"    ports: [5432]\n"))
	labtest.Check(t, os.Remove(filepath.Join(snapshots, "cache-1.json")))
	gather(topology.Node, "db-1")
	expect(1, `1 not in sync.*EXPOSED`) // It judges the kernel, and not the file that the variable names.

	portguard(topology.Node, "apply")
	portguard(topology.Node, "ban", "198.51.100.7", "--reason", "guessing \x1b[2J")
	labtest.Check(t, topology.Member.Reach("tcp", database, lab.Patience))
	if err := topology.Outsider.Reach("tcp", database, 200*time.Millisecond); !os.IsTimeout(err) {
		t.Fatal(errors.Join(errors.New("the outsider is not dropped"), err))
	}
	gather(topology.Node, "db-1")
	expect(0, `^1 node: 1 guarded.*No well-known private port is open to anyone\..*198\.51\.100\.7 +for ever +db-1 +guessing \\x1b\[2J`)

	write(filepath.Join(snapshots, "down-1.json"), nil)
	expect(2, `1 guarded.*down-1\.json +it is empty.*incomplete: skipped \S*down-1\.json`)
}
