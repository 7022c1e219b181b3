// Package upgrade_test holds this tree to what the first release stored: its policies, its state directory and its pins.
package upgrade_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/agent/agenttest"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// firstRelease wrote all that is in testdata under its name. Each NAME.json is what its `check` made of NAME.yaml.
const firstRelease = "21a754d"

func TestItsPoliciesMeanTheSame(t *testing.T) {
	type meaning struct {
		Mode, FastPath, Fallback string
		Rules                    []struct {
			Name, Mode   string
			Ports, Allow []string
		}
		Zones []struct {
			Name    string
			Members []string
		}
	}
	policies, _ := filepath.Glob(filepath.Join("testdata", firstRelease, "policies", "*.yaml"))
	if len(policies) == 0 {
		t.Fatal("the fixtures are missing")
	}
	for _, path := range policies {
		then, readErr := os.ReadFile(strings.TrimSuffix(path, ".yaml") + ".json")
		now, err := exec.Command(labtest.Binary(t), "check", "--config", path, "--state-dir", t.TempDir(), "-o", "json").Output()
		var want, got meaning
		labtest.Check(t, readErr, err, json.Unmarshal(then, &want), json.Unmarshal(now, &got))
		if diff := cmp.Diff(want, got); diff != "" || len(want.Rules) == 0 {
			t.Errorf("%s:\n%s", path, diff)
		}
	}
}

// The directory holds a policy with a zone file and `--mode enforce`, and a trial that is long over.
func TestItsStateDirectoryIsRestored(t *testing.T) {
	n := agenttest.NewParallel(t)
	labtest.Check(t, os.CopyFS(n.StateDir, os.DirFS(filepath.Join("testdata", firstRelease, "state"))))
	for range 2 {
		n.Expect(0, "Restored 1 rule from /srv/portguard/config.yaml", "restore")
		n.Guards(agenttest.PortA)
		if status := n.Status(); !status.Ready || status.Trial != nil || n.HasGap("not-saved") {
			t.Errorf("got %+v", status)
		}
		n.Reboot()
	}
}

func buildFirstRelease(t *testing.T) string {
	labtest.NeedRoot(t)
	labtest.NeedProgram(t, "git")
	if exec.Command("git", "-c", "safe.directory=*", "cat-file", "-e", firstRelease).Run() != nil {
		labtest.Missing(t, "a clone with the commit "+firstRelease)
	}
	dir := t.TempDir()
	build := exec.Command("sh", "-ec", `git -c 'safe.directory=*' -C ../.. archive "$0" | tar -x -C "$1"
		CGO_ENABLED=0 go build -C "$1" -trimpath -buildvcs=false -ldflags=-s -o portguard ./cmd/portguard`, firstRelease, dir)
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", firstRelease, err, output)
	}
	return filepath.Join(dir, "portguard")
}

const (
	datagramPort, ownPort = 8472, 22623

	moreRules = "  - {name: datagrams, ports: [8472/udp], allow: [nodes]}\n  - {name: own, ports: [22623], allow: []}\n" +
		"  - {name: watched, ports: [10250], allow: [nodes], mode: audit}\n"
)

func TestUpgradingUnderTrafficLeaksAndLosesNothing(t *testing.T) {
	old := buildFirstRelease(t)
	for name, layers := range map[string]string{"default": "", "xdp": "fastPath: xdp", "tc alone": "fallback: none", "nftables alone": "fastPath: none"} {
		t.Run(name, func(t *testing.T) {
			n := agenttest.NewParallel(t)
			labtest.Echo(t, n.Node.Namespace, "udp", datagramPort)
			labtest.Echo(t, n.Outsider.Namespace, "tcp", 443)
			member, outsider := dialDatagrams(t, n, n.Member), dialDatagrams(t, n, n.Outsider)

			n.Binary = old
			text := agenttest.Policy(agenttest.PortA) + moreRules + layers
			daemon := n.Daemon(text)
			n.Guards(agenttest.PortA)
			own := labtest.Keep(t, func() (net.Conn, error) {
				return n.Node.DialFrom(t.Context(), "tcp", netip.AddrPortFrom(n.Node.V4, ownPort), netip.AddrPortFrom(n.Outsider.V4, 443))
			})
			n.Besiege(agenttest.PortA)
			stop := stream(member, outsider, own)
			before := n.AwaitStatus(true, true, "")

			labtest.Check(t, daemon.Stop(syscall.SIGTERM))
			n.Binary = ""
			daemon = n.Start("run")
			daemon.AwaitLog("msg=ready")
			n.AwaitStatus(true, true, "")
			if n.Metric("portguard_repairs_total") != 0 || strings.Contains(daemon.Log(), "repaired") {
				t.Error("the upgrade counts as a repair")
			}
			sent, err := stop()
			labtest.Check(t, err)

			after := n.Status()
			for i, rule := range after.Rules {
				was := before.Rules[i]
				if rule.Dropped < was.Dropped || rule.Audited < was.Audited || rule.Name == "datagrams" && rule.Dropped != sent {
					t.Errorf("%+v was %+v, and %d datagrams were sent", rule, was, sent)
				}
			}
			if before.Rules[0].Dropped == 0 || before.Rules[3].Audited == 0 {
				t.Errorf("there were no counts to keep: %+v", before.Rules)
			}
			n.Expect(1, n.Outsider.V4.String(), "suggest", "--config=")
			n.Guards(agenttest.PortA)
		})
	}
}

// dialDatagrams shows that the node answers while it is unguarded.
func dialDatagrams(t *testing.T, n *agenttest.Node, from *lab.Host) net.Conn {
	conn := labtest.Keep(t, func() (net.Conn, error) {
		return from.DialContext(t.Context(), "udp", netip.AddrPortFrom(n.Node.V4, datagramPort).String())
	})
	labtest.Check(t, lab.Exchange(conn, lab.Patience))
	return conn
}

// stream sends until it is stopped. Datagrams are never sent again, so a single loss or leak shows.
func stream(member, outsider, own net.Conn) (stop func() (sent uint64, err error)) {
	var sender sync.WaitGroup
	var sent uint64
	var err error
	done := make(chan struct{})
	sender.Go(func() {
		for ticks := time.Tick(time.Millisecond); err == nil; sent++ {
			select {
			case <-done:
				return
			case <-ticks:
			}
			_, err = outsider.Write([]byte("knock"))
			err = errors.Join(err, lab.Exchange(member, lab.Patience), lab.Exchange(own, lab.Patience))
		}
	})
	return func() (uint64, error) {
		close(done)
		sender.Wait()
		_ = outsider.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
		if _, silence := outsider.Read(make([]byte, 16)); !errors.Is(silence, os.ErrDeadlineExceeded) {
			err = errors.Join(err, fmt.Errorf("the outsider was answered (%w)", silence))
		}
		return sent, err
	}
}
