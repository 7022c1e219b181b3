//go:build apiserver

package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"portguard/internal/fleet"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

const (
	system = "kube-system"
	// Only nodes may reach flannel's 8472/udp, and only one of them 5432.
	policy = `version: 1
profiles: [kubernetes, flannel]
rules:
  - {name: db, ports: [5432], allow: [10.0.0.5]}
  - {name: metrics, ports: [9100], allow: [10.0.0.6], mode: audit}
`
)

func TestThePlugin(t *testing.T) {
	c := newCluster(t)
	topology := startRealNodes(t, c)
	t.Run("status and scan", c.testStatusAndScan)
	t.Run("drops and suggest", func(t *testing.T) { c.testSources(t, topology) })
	t.Run("explain", c.testExplain)
	t.Run("events", func(t *testing.T) { c.testEvents(t, topology) })
	t.Run("nodes that give no answer", c.testSilence)
	t.Run("concurrency", c.testConcurrency)
	t.Run("namespaces and rights", c.testRights)
}

// startRealNodes gives alpha a daemon and a pod, and beta a policy with no daemon.
func startRealNodes(t *testing.T, c *cluster) *lab.Topology {
	topology := labtest.Topology(t)
	labtest.Check(t, lab.Veth(topology.Node.Namespace, "eth1", c.control, "node"))
	labtest.Check(t, topology.Node.Address("eth1", "192.0.2.2/24"), c.control.Address("node", "192.0.2.254/24"))
	labtest.Echo(t, topology.Node.Namespace, "tcp", 10255, 5432, 9100)
	labtest.Echo(t, topology.Member.Namespace, "tcp", 10255, 6379)
	labtest.Check(t, topology.Outsider.Reach("tcp", netip.AddrPortFrom(topology.Node.V4, 10255), lab.Patience))

	c.addNode(t, "alpha", "real", topology.Node.V4, "10.244.1.0/24")
	c.addNode(t, "beta", "real", topology.Member.V4, "10.244.2.0/24")
	c.addPod(t, "default", "scraper", "alpha", nil, object{"phase": "Running", "podIP": topology.Pod.V4, "podIPs": []object{{"ip": topology.Pod.V4}}})
	alpha := newMachine(t, topology.Node, "alpha", policy+"kubernetes: {enabled: true}\n", c.admin)
	beta := newMachine(t, topology.Member, "beta", policy+"zones: {cluster: [10.244.0.0/16], nodes: [10.0.0.0/24]}\n", "")
	labtest.Start(t, alpha.Namespace, alpha.command("run"))
	labtest.Check(t, beta.Run(beta.command("apply")))
	c.addGuard(t, system, "alpha", alpha.exec)
	c.addGuard(t, system, "beta", beta.exec)
	labtest.Eventually(t, func() error { return alpha.Run(alpha.command("status")) })
	return topology
}

func (c *cluster) testStatusAndScan(t *testing.T) {
	c.expect(t, "status", 0, `^2 nodes: 2 guarded\.`, `^no-daemon +beta `)
	c.expect(t, "scan", 1, `^Open to anyone: 2 private ports, on 2 nodes`, `^6379/tcp +redis .*EXPOSED: anyone +beta$`,
		`^9100/tcp .*metrics +EXPOSED: anyone \(the rule only audits\) +alpha$`, `^10255/tcp .*kubernetes/kubelet +cluster +alpha, beta$`)
	c.expect(t, "scan beta -o yaml", 1, `exposure: exposed`, `!alpha`)
	c.expect(t, "scan alfa", 2, `unknown Node "alfa": did you mean "alpha"`)
	c.expect(t, "scan -l kind=none", 2, `no Node matches`)
	c.expect(t, "scan --context other", 2, `context "other" does not exist`)
}

func knock(from *lab.Host, to *lab.Host, port uint16) {
	_ = from.Reach("tcp", netip.AddrPortFrom(to.V4, port), 100*time.Millisecond)
}

func (c *cluster) testSources(t *testing.T, topology *lab.Topology) {
	rows := []string{
		`^kubernetes/kubelet +dropped +203\.0\.113\.9 +10255/tcp .* alpha$`,
		`^db +dropped +10\.0\.0\.6 +node/beta +5432/tcp `,
		`^metrics +audited +10\.244\.1\.7 +pod/default/scraper +9100/tcp `,
	}
	labtest.Eventually(t, func() error {
		knock(topology.Outsider, topology.Node, 10255)
		knock(topology.Member, topology.Node, 5432)
		knock(topology.Pod, topology.Node, 9100)
		_, err := c.try("drops alpha", 0, rows...)
		return err
	})
	c.expect(t, "drops --rule db --since 1d", 0, rows[1], `!kubelet`)
	c.expect(t, "drops --rule metric", 2, `did you mean "metrics"`)
	c.expect(t, "suggest", 1, `- name: db\n +allow:\n +- 10\.0\.0\.5\n +- 10\.0\.0\.6  # node/beta$`, `- 10\.244\.1\.7  # pod/default/scraper; .*fromPods`)
	c.expect(t, "report", 1, `(?s)2 guarded.*EXPOSED.*node/beta.*allow:`)
	if _, err := c.try("report -o html", 1, `^<!doctype html>`, `pod/default/scraper`); err != nil {
		t.Error(err)
	}
}

func (c *cluster) testExplain(t *testing.T) {
	c.expect(t, "explain --from 203.0.113.9 --port 10255", 1, `^drop: 203\.0\.113\.9 to alpha, beta\n  rule "kubernetes/kubelet"`)
	c.expect(t, "explain --from node/beta --port 5432", 1, `^drop: 10\.0\.0\.6 to alpha$`, `^pass: 10\.0\.0\.6 to beta\n.*loopback`)
	c.expect(t, "explain --from pod/scraper --port 10255", 0, `^pass: 10\.244\.1\.7 to alpha`, `!masqueraded`, `!--to`, `!last saved`)
	// beta would take the pod for its node, so alpha has to stop it.
	c.expect(t, "explain --from pod/default/scraper --port 8472/udp beta", 1, `^drop: 10\.244\.1\.7, as it leaves its node, to beta$`, `!^pass`)
	c.addNode(t, "picky", "scripted", netip.Addr{})
	c.addGuard(t, system, "picky", func(call call) int {
		if slices.Contains(call.command, "--from=10.244.1.7") {
			return says(`{"verdict": "pass", "reason": "pods may"}`, "", 0)(call)
		}
		return says(`{"verdict": "drop", "reason": "nodes may not"}`, "", 1)(call)
	})
	c.expect(t, "explain --from pod/scraper --port 22 picky", 1, `^drop: 10\.0\.0\.5, if masqueraded, to picky$`, `^pass: 10\.244\.1\.7 to picky$`)
	c.expect(t, "explain --from pod/default/nobody --port 22", 2, `"nobody" not found`)
	c.expect(t, "explain --from alpha --port 99999", 2, `--port`, `!no answer`)
}

func (c *cluster) testEvents(t *testing.T, topology *lab.Topology) {
	c.expect(t, "events -l kind=real --parallel 1", 2, `that is 2 nodes`)
	path := filepath.Join(t.TempDir(), "events")
	output := labtest.Keep(t, func() (*os.File, error) { return os.Create(path) })
	cmd := c.command("events", "-l", "kind=real", "--timeout=2m")
	cmd.Stdout, cmd.Stderr = output, output
	follower := labtest.Start(t, c.control, cmd)
	labtest.Eventually(t, func() error {
		knock(topology.Member, topology.Node, 5432)
		text, err := os.ReadFile(path)
		for _, want := range []string{"on 2 nodes", " alpha drop  tcp 10.0.0.6:", ` (node/beta) > 10.0.0.5:5432 on eth0 rule "db"`} {
			if !strings.Contains(string(text), want) {
				return fmt.Errorf("want %q in:\n%s", want, text)
			}
		}
		return err
	})
	// Even a plugin that is killed leaves nothing running in the pods.
	_ = follower.Stop(syscall.SIGKILL)
	labtest.Eventually(t, func() error {
		if c.kubelet.running.Load() > 0 {
			return errors.New("a command is still running")
		}
		return nil
	})
}

func soundSnapshot(node string) string {
	text, _ := json.Marshal(fleet.Snapshot{
		Kind: fleet.Kind, Version: fleet.Version, Node: node, Ports: []fleet.Port{},
		Status: &fleet.Status{Present: true, Ready: true, InSync: true, Mode: "enforce"},
	})
	return string(text)
}

func (c *cluster) testSilence(t *testing.T) {
	for name, run := range map[string]container{
		"old":      says("", `portguard: unknown command "snapshot" for "portguard"`, 2),
		"failing":  says("", "portguard: no \x1b[2Jprivilege", 2),
		"cut":      says(soundSnapshot("cut")[:60], "", 0),
		"mute":     says("", "", 0),
		"flooding": says(strings.Repeat(" ", fleet.MaxSize+1), "", 0),
		"posing":   says(soundSnapshot("bare"), "", 0),
	} {
		c.addNode(t, name, "odd", netip.Addr{})
		c.addGuard(t, system, name, run)
	}
	c.addNode(t, "bare", "odd", netip.Addr{})
	c.addNode(t, "crashing", "odd", netip.Addr{})
	c.addPod(t, system, "crashing", "crashing", guardLabels, inState(object{"waiting": object{"reason": "CrashLoopBackOff"}}))
	rows := []string{
		`^no answer +old +its portguard is older`, `^no answer +failing +no \\x1b\[2Jprivilege`, `!\x1b`, `^no answer +cut .*cut short`, `^no answer +mute .*empty`,
		`^no answer +flooding .*limit of 16 MiB`, `^no answer +crashing .*CrashLoopBackOff`, `^no pod +bare `, `nothing is known of 7 nodes`,
	}
	c.expect(t, "status -l kind=odd", 2, append(rows, `^guarded +posing`)...)
	c.expect(t, "scan -l kind=odd", 2, append(rows, `as far as could be read`)...)
	c.expect(t, "explain --from 10.0.0.1 --port 22 bare posing", 2, `^no pod +bare`, `^no answer +posing .*no verdict`)
	c.expect(t, "events bare old", 2, `bare is not followed: no pod`, `old is not followed: .*older`, `!Following`)

	c.addNode(t, "hanging", "slow", netip.Addr{})
	c.addGuard(t, system, "hanging", hangs)
	c.expect(t, "status hanging --timeout 300ms", 2, `^no answer +hanging +no answer within 300ms`)
	c.expect(t, "events hanging --timeout 300ms", 2, `hanging is not followed: no answer within 300ms`)

	// One node at a time, so alpha has answered by the time that the other is asked.
	var output strings.Builder
	cmd, asked := c.command("status", "alpha", "stuck", "--parallel=1", "--timeout=2m"), make(chan struct{})
	c.addNode(t, "stuck", "slow", netip.Addr{})
	c.addGuard(t, system, "stuck", func(call call) int {
		close(asked)
		return hangs(call)
	})
	cmd.Stdout = &output
	plugin := labtest.Start(t, c.control, cmd)
	select {
	case <-asked:
	case <-plugin.Done():
	}
	if err := plugin.Stop(syscall.SIGINT); cmd.ProcessState.ExitCode() != 2 || !strings.Contains(output.String(), "1 with no answer, 1 guarded") {
		t.Errorf("after an interrupt: %v\n%s", err, &output)
	}
}

func (c *cluster) testConcurrency(t *testing.T) {
	const nodes, parallel = 12, 3
	var mu sync.Mutex
	var busy, most int
	full := make(chan struct{})
	release := sync.OnceFunc(func() { time.AfterFunc(100*time.Millisecond, func() { close(full) }) })
	count := func(change int) {
		mu.Lock()
		defer mu.Unlock()
		busy += change
		if most = max(most, busy); busy == parallel {
			release()
		}
	}
	for i := range nodes {
		name := fmt.Sprint("worker-", i+1)
		c.addNode(t, name, "crowd", netip.Addr{})
		c.addGuard(t, system, name, func(call call) int {
			count(1)
			select {
			case <-full:
			case <-call.left:
			}
			count(-1)
			return says(soundSnapshot(name), "", 0)(call)
		})
	}
	c.expect(t, fmt.Sprint("status -l kind=crowd --parallel ", parallel), 0, `^guarded +all 12$`)
	if count(0); most != parallel {
		t.Errorf("%d nodes were asked at once, want %d", most, parallel)
	}
}

func (c *cluster) testRights(t *testing.T) {
	// A tenant's pod does not speak for a node, whatever its labels.
	c.addNode(t, "shared", "tenant", netip.Addr{})
	c.addGuard(t, "default", "shared", says(soundSnapshot("shared"), "", 0))
	c.expect(t, "status shared", 2, `^no pod +shared`)
	c.expect(t, "status shared -n default", 0, `^guarded +shared`)
	c.expect(t, "status -n kube-public", 2, `no pod in kube-public .*try -n default or -n kube-system`)

	grant := func(kind, scope, name string, rule object) {
		rule["apiGroups"] = []string{""}
		metadata := object{"name": name}
		c.create(t, "/apis/rbac.authorization.k8s.io/v1/"+scope+strings.ToLower(kind)+"s", object{"metadata": metadata, "rules": []object{rule}})
		c.create(t, "/apis/rbac.authorization.k8s.io/v1/"+scope+strings.ToLower(kind)+"bindings", object{
			"metadata": metadata, "roleRef": object{"kind": kind, "name": name}, "subjects": []object{{"kind": "User", "name": "viewer"}},
		})
	}
	becomes := func(status int, patterns ...string) {
		t.Helper()
		labtest.Eventually(t, func() error {
			_, err := c.try("drops alpha --as viewer", status, patterns...)
			return err
		})
	}
	becomes(2, `list the Nodes: .*forbidden`)
	grant("ClusterRole", "", "see-nodes", object{"resources": []string{"nodes"}, "verbs": []string{"list"}})
	grant("Role", "namespaces/kube-system/", "see-pods", object{"resources": []string{"pods"}, "verbs": []string{"list"}})
	becomes(2, `^no answer +alpha .*cannot create resource "pods/exec"`)
	// Without the verb get, this takes the way by SPDY.
	grant("Role", "namespaces/kube-system/", "exec", object{"resources": []string{"pods/exec"}, "verbs": []string{"create"}})
	becomes(0, `sources are not named as pods`, `node/beta`, `in the pod range of node/alpha`)
}
