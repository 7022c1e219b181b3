//go:build soak

// Package soak reloads and kills the real daemon under traffic, and looks for leaks of packets and of resources.
package soak

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

var (
	reloads = flag.Int("reloads", 1000, "how often to change the policy under one daemon")
	kills   = flag.Int("kills", 100, "how often to kill the daemon")
)

// shapes is the period with which policies repeat in their modes and their use of `via`.
const shapes = 12

const largeZone = "large.txt"

// policyText returns the nth policy. Each drops the outsider and admits the member on the ports
// that carry traffic. An odd one differs from the last in a few members;
// an even one also in its ports, its zones and its other rules.
func policyText(n int) []byte {
	few := fmt.Appendf(nil, "    - 33.0.%d.1\n    - 2001:db8:ffff:%x::/64\n  large: {files: [%s]}\n", n%256, n%256, largeZone)
	n /= 2
	via := []string{"", ", via: [eth0]", `, via: ["eth*"]`}[n%3]
	text := fmt.Appendf(nil, "version: 1\nzones:\n  members%d: {cidrs: [10.0.0.0/24, \"fd00::/64\"]%s}\n  churn:\n", n%2, via)
	for i := range 200 {
		text = fmt.Appendf(text, "    - 32.%d.%d.0/25\n    - 2001:db8:%x:%x::/64\n", n%256, i, n%256, 2*i)
	}
	return fmt.Appendf(append(text, few...), `rules:
  - {name: passing-%d, ports: [%d], allow: [churn], mode: %s}
  - {name: %s, ports: [%d/tcp, %d-%d/udp], allow: [members%d, churn, large]}
`, n, 20000+n%10000, []string{"enforce", "audit"}[n%2], guardedRule, guardedPort, guardedPort, replyPort+n%7, n%2)
}

// node is a namespace with a daemon, watched from outside it.
type node struct {
	*lab.Host
	t          *testing.T
	dir, bpffs string
	guard      *loader.Guard
	daemon     *lab.Process
	objects    objects

	edits int
	// digest is that of the policy in the file.
	digest string
}

func (n *node) config() string { return filepath.Join(n.dir, "config.yaml") }

// edit writes the next policy: by turns in place and by renaming.
func (n *node) edit() {
	n.edits++
	text := policyText(n.edits)
	parsed, err := config.Parse(n.config(), text, nil)
	labtest.Check(n.t, err)
	ruleset, err := policy.Compile(parsed, policy.Facts{})
	labtest.Check(n.t, err)
	n.digest = ruleset.Digest()
	if n.edits%2 == 0 {
		labtest.Check(n.t, os.WriteFile(n.config(), text, 0o600))
	} else {
		labtest.Check(n.t, os.WriteFile(n.config()+".new", text, 0o600), os.Rename(n.config()+".new", n.config()))
	}
}

func (n *node) command(name string) *exec.Cmd {
	cmd := exec.CommandContext(n.t.Context(), labtest.Binary(n.t), name,
		"--config", n.config(), "--state-dir", filepath.Join(n.dir, "state"), "--bpffs", n.bpffs)
	cmd.Env = []string{}
	return cmd
}

func (n *node) start() {
	log, err := os.Create(filepath.Join(n.dir, "log"))
	labtest.Check(n.t, err)
	defer log.Close()
	cmd := n.command("run")
	cmd.Stderr = log
	n.daemon = labtest.Start(n.t, n.Namespace, cmd)
}

// held returns the digest of the policy in the kernel, which is empty while the layers differ.
func (n *node) held() (string, error) {
	snapshot, err := lab.Get(n.Namespace, host.Read)
	if err != nil {
		return "", err
	}
	status, err := n.guard.Status(nil, snapshot)
	return status.Digest, err
}

// awaitPolicy waits until both layers hold the file's policy.
func (n *node) awaitPolicy() {
	labtest.Eventually(n.t, func() error {
		digest, err := n.held()
		if err == nil && digest != n.digest {
			log, _ := os.ReadFile(filepath.Join(n.dir, "log"))
			err = fmt.Errorf("policy %d is not in the kernel; the log ends:\n%s", n.edits, log[max(0, len(log)-2000):])
		}
		return err
	})
	n.objects.note(n.bpffs)
}

// awaitRest waits until the daemon says that it is in step, by when it has cleared up after itself.
func (n *node) awaitRest() {
	n.awaitPolicy()
	client := n.HTTPClient()
	labtest.Eventually(n.t, func() error {
		response, err := client.Get("http://127.0.0.1:9789/readyz")
		if err != nil {
			return err
		}
		if response.StatusCode != http.StatusOK {
			err = errors.New(response.Status)
		}
		return errors.Join(err, response.Body.Close())
	})
}

// reload makes the next edit and waits for it. Half the time a SIGHUP spares the wait for the file to settle.
func (n *node) reload() {
	if n.edit(); n.edits%8 < 4 {
		labtest.Check(n.t, n.daemon.Cmd.Process.Signal(syscall.SIGHUP))
	}
	n.awaitPolicy()
}

// beginChange edits the file, and returns when the daemon has begun to change the kernel.
func (n *node) beginChange() time.Time {
	pins := inodesIn(n.bpffs)
	n.edit()
	for deadline := time.Now().Add(lab.Patience); slices.Equal(pins, inodesIn(n.bpffs)) && time.Now().Before(deadline); {
		time.Sleep(200 * time.Microsecond)
	}
	return time.Now()
}

// changeTime measures how long the daemon takes from its first step until both layers have switched.
func (n *node) changeTime() time.Duration {
	const samples = 5
	var total time.Duration
	for range samples {
		time.Sleep(time.Second) // Clearing up after the last change must not be taken for the next one.
		began := n.beginChange()
		n.awaitPolicy()
		total += time.Since(began)
	}
	return total / samples
}

// killMidChange kills the daemon some time into a change, and returns what the kernel was left with.
func (n *node) killMidChange(after time.Duration) string {
	old := n.digest
	n.beginChange()
	time.Sleep(after)
	_ = n.daemon.Stop(syscall.SIGKILL)
	n.objects.note(n.bpffs)
	digest, err := n.held()
	labtest.Check(n.t, err)
	switch digest {
	case old:
		return "the old policy"
	case n.digest:
		return "the new policy"
	}
	return "the old or the new policy, with the change unfinished"
}

func TestSoak(t *testing.T) {
	net := labtest.Topology(t)
	n := &node{Host: net.Node, t: t, dir: t.TempDir(), bpffs: labtest.BPFFS(t), objects: objects{}}
	n.guard = labtest.Keep(t, func() (*loader.Guard, error) {
		return lab.Get(n.Namespace, func() (*loader.Guard, error) { return loader.New(n.bpffs) })
	})
	labtest.Check(t, os.WriteFile(filepath.Join(n.dir, largeZone), labtest.ZoneFile(10_000), 0o600))
	flows := newTraffic(t, net)
	flows.checkUnguarded()
	n.edit()
	n.start()
	n.awaitRest()
	stopTraffic := flows.start()
	began := time.Now()

	// The first tenth warms the daemon's heap.
	var warm usage
	for tenth := 1; tenth <= 10; tenth++ {
		for n.edits <= *reloads*tenth/10 {
			n.reload()
		}
		now := n.usage()
		t.Logf("after %4d reloads: %+v", n.edits-1, now)
		warm = cmp.Or(warm, now)
	}
	n.checkNoGrowth(warm)

	changeTime, left := n.changeTime(), map[string]int{}
	for i := range *kills {
		left[n.killMidChange(changeTime*time.Duration(i)/time.Duration(*kills))]++
		flows.awaitRound() // Traffic meets whatever was left, with no daemon.
		n.start()
		n.awaitRest()
	}
	t.Logf("after %4d kills:   %+v; spread over %s, they left %v", *kills, n.usage(), changeTime, left)
	n.checkNoGrowth(warm)

	sent := stopTraffic()
	counts, err := n.guard.Counts()
	labtest.Check(t, err)
	dropped := counts[policy.IDOf(guardedRule)].Dropped
	t.Logf("in %s: %+v, counted as dropped %d", time.Since(began).Round(time.Second), sent, dropped)
	if sent.Leaked > 0 || sent.Lost > 0 || dropped != sent.Forbidden {
		t.Error("packets were leaked, lost or miscounted")
	}

	_ = n.daemon.Stop(syscall.SIGTERM)
	labtest.Check(t, n.Run(n.command("remove")), n.guard.Close())
	labtest.Eventually(t, func() error {
		if alive := n.objects.alive(); alive > 0 {
			return fmt.Errorf("%d BPF objects outlive `portguard remove`", alive)
		}
		return nil
	})
	t.Logf("after remove: none is left of %d BPF objects", len(n.objects))
}
