//go:build cluster

package cluster

import (
	"errors"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
)

// Each way to install starts from a clean node and leaves one, so RUN= can pick it alone.
func TestCluster(t *testing.T) {
	c := startCluster(t)
	await(t, "the outsider gets in", func() error { return errors.Join(readsPodsOverBoth(c.outsider), allOpen(c.outsider, etcdPorts...)) })
	inOrder(t,
		step{"helm", c.testHelm},
		step{"changes", c.testChanges},
		step{"metrics-server", c.testMetricsServer},
		step{"least-privilege", c.testLeastPrivilege},
		step{"upgrade", c.testUpgrade},
		step{"reboot", c.testReboot},
		step{"manifest", c.testManifest},
		step{"static-pod", c.testStaticPod},
	)
}

// CI runs this part, so whatever must answer in it is asked until it does.
func (c *cluster) testHelm(t *testing.T) {
	inOrder(t,
		step{"audit", c.testAudit},
		step{"a broken policy", c.testBrokenPolicy},
		step{"enforce", c.testEnforce},
		step{"nothing breaks", c.testNothingBreaks},
		step{"uninstall", c.uninstall},
	)
}

func (c *cluster) testChanges(t *testing.T) {
	c.install(t, oneController)
	inOrder(t,
		step{"new rules", c.testNewRules},
		step{"rollout", c.testRollout},
		step{"ipvs", c.testIPVS},
		step{"a node joins", c.testJoin},
		step{"uninstall", c.testUninstallWithANodeDown},
	)
}

func (c *cluster) testAudit(t *testing.T) {
	c.install(t, oneController, "--set=policy.mode=audit")
	await(t, "the outsider still gets in", func() error { return readsPodsOverBoth(c.outsider) })
	if rule := c.status(t).rule(kubeletRule); rule.Audited == 0 || rule.Dropped != 0 {
		t.Errorf("the rule is %+v", rule)
	}
}

func (c *cluster) testBrokenPolicy(t *testing.T) {
	out, err := c.tryHelm("upgrade", "--reuse-values", "portguard", chart, withCheck,
		`--set-json=policy.rules=[{"name": "web", "ports": [8080], "allow": ["ndoes"]}]`)
	if err == nil {
		t.Fatal("the upgrade succeeded")
	}
	labtest.Check(t, contains(out, nil)("config.yaml:", "unknown zone", "ndoes"))
	if policy := c.kubectl(t, "get", "configmap/portguard", inSystem, "--output=yaml"); strings.Contains(policy, "ndoes") {
		t.Errorf("the nodes were given:\n%s", policy)
	}
}

// withNoRestart changes values of the release, and waits for their effect in the same container.
func (c *cluster) withNoRestart(t *testing.T, values string, effect func() error) {
	t.Helper()
	before := c.container(t)
	c.install(t, values)
	await(t, "the ConfigMap takes effect", func() error {
		// Any change to a pod has the kubelet update its volumes, which otherwise takes a minute.
		c.kubectl(t, "annotate", "pods", inSystem, guardPods, "--overwrite", "touched="+time.Now().String())
		return effect()
	})
	if c.container(t) != before {
		t.Error("the guard was restarted")
	}
}

func (c *cluster) testEnforce(t *testing.T) {
	c.withNoRestart(t, "--set=policy.mode=enforce,checkPolicy=true", c.closed)
	c.checkEnforcing(t)
	// The values are now the defaults.
	labtest.Check(t, allDropped(c.outsider, overBoth(controlID, 10250, 2379, 2380)...))
	await(t, "a member reaches etcd", func() error { return allOpen(c.control, nodePort(2379), nodePort(2380)) })
	awaitBootUnit(t, c.node)
	c.awaitPublication(t, daemonSet)
}

// podGets fails unless a pod gets a 200 from each URL.
func (c *cluster) podGets(urls ...string) error {
	out, err := c.tryKubectl(append([]string{"exec", "client", "--", "workload", "get"}, urls...)...)
	return contains(out, err)(strings.Repeat("200 OK\n", len(urls)))
}

func (c *cluster) testNothingBreaks(t *testing.T) {
	listener, err := c.outsider.Listen(":80")
	labtest.Check(t, err)
	defer listener.Close()
	go func() { _ = http.Serve(listener, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})) }()

	for what, check := range map[string]func() error{
		"localhost reads /pods":   func() error { return contains(c.node.Try("curl -sS http://127.0.0.1:10255/pods", nil))("PodList") },
		"a pod reads /pods":       func() error { return c.podGets("http://" + kubelet4.String() + "/pods") },
		"a pod connects out":      func() error { return c.podGets("http://203.0.113.9/") },
		"kubectl logs works":      func() error { return contains(c.tryKubectl("logs", "web"))("serving") },
		"a NodePort is public":    func() error { return contains(get(c.outsider, nodePort(30080), "/"))("hello from a pod") },
		"kube-proxy's check, too": func() error { return contains(get(c.outsider, nodePort(10256), "/healthz"))("lastUpdated") },
	} {
		await(t, what, check)
	}
}

// metrics-server starts only now, so whatever it reports has come through the guard.
func (c *cluster) testMetricsServer(t *testing.T) {
	c.install(t, oneController)
	labtest.Check(t, c.closed())
	defer c.uninstall(t)
	kubeconfig, dir := c.kubeconfig(t, "metrics-server", "system:masters"), t.TempDir()
	log, err := os.Create(filepath.Join(dir, "log"))
	labtest.Check(t, err)
	defer log.Close()
	cmd := exec.Command(filepath.Join(*built, "metrics-server"), "--cert-dir="+dir, "--bind-address=127.0.0.1", "--secure-port=4443",
		"--kubeconfig="+kubeconfig, "--authentication-kubeconfig="+kubeconfig, "--authorization-kubeconfig="+kubeconfig,
		"--kubelet-insecure-tls", "--kubelet-preferred-address-types=InternalIP", "--metric-resolution=10s", "--kubelet-request-timeout=8s")
	cmd.Stdout, cmd.Stderr = log, log
	labtest.Start(t, c.control, cmd)
	c.kubectl(t, "create", "--filename=testdata/metrics-api.yaml")
	defer c.kubectl(t, "delete", "--filename=testdata/metrics-api.yaml")
	await(t, "kubectl top works", func() error {
		if err := contains(c.tryKubectl("top", "node", "node", "--no-headers"))("Mi"); err != nil {
			return errors.Join(err, errors.New(read(t, log.Name())))
		}
		return nil
	})
}

func (c *cluster) testNewRules(t *testing.T) {
	private := nodePort(30081)
	labtest.Check(t, contains(get(c.outsider, private, "/"))("hello"))
	c.withNoRestart(t, "--values=testdata/rules.yaml", func() error { return dropped(c.outsider, private) })
	labtest.Check(t,
		contains(get(c.control, private, "/"))("hello"),
		contains(get(c.joiner, private, "/"))("hello"), // from the zone file
		contains(get(c.outsider, nodePort(30080), "/"))("hello"))
}

// The second pod has fewer privileges than the first, and the third finds a broken policy.
func (c *cluster) testRollout(t *testing.T) {
	before := c.status(t).rule(kubeletRule).Dropped
	c.whileProbing(t, func() {
		for _, values := range [][]string{{"--set=privileged=false"}, {"--set=privileged=true", "--set=policyText=version: [1"}} {
			old := c.container(t)
			c.install(t, values...)
			if c.container(t) == old {
				t.Errorf("%s replaced no pod", values)
			}
		}
	})
	if s := c.status(t); !s.Ready || s.InSync || s.rule(kubeletRule).Dropped <= before {
		t.Errorf("with a broken policy, and %d drops before, the status is %+v", before, s)
	}
	c.withNoRestart(t, "--set=policyText=", func() error {
		if !c.status(t).InSync {
			return errors.New("the mended policy is not in sync")
		}
		return nil
	})
}

func (c *cluster) testIPVS(t *testing.T) {
	c.node.Run(t, `systemctl stop kube-proxy@nftables
		nft delete table ip kube-proxy
		modprobe -a ip_vs ip_vs_rr dummy
		systemctl start kube-proxy@ipvs`)
	service := netip.MustParseAddr("10.96.0.79")
	await(t, "the Service's address is the node's own", func() error {
		return contains(c.node.Try("ip -brief address show kube-ipvs0", nil))(service.String())
	})
	await(t, "a pod reaches the Service", func() error { return c.podGets("http://10.96.0.79:2379/") })
	before := c.status(t).rule(kubeletRule).Dropped
	labtest.Check(t,
		contains(get(c.outsider, netip.AddrPortFrom(service, 2379), "/"))("hello"),
		dropped(c.outsider, netip.AddrPortFrom(service, 10255)),
		dropped(c.outsider, nodePort(2379)),
		dropped(c.outsider, nodePort(30081)),
		contains(get(c.outsider, nodePort(30080), "/"))("hello"))
	if c.status(t).rule(kubeletRule).Dropped == before {
		t.Error("it was not the guard that closed 10255 on the Service's address")
	}
}

func (c *cluster) testJoin(t *testing.T) {
	labtest.Check(t, dropped(c.joiner, kubelet4), dropped(c.joiner, kubelet6))
	c.kubectl(t, "create", "--filename=testdata/second-node.yaml")
	await(t, "the new Node is let in", func() error { return readsPodsOverBoth(c.joiner) })
}

func (c *cluster) testUninstallWithANodeDown(t *testing.T) {
	await(t, "Kubernetes knows that the node is down", func() error {
		return contains(c.tryKubectl("get", "node", "second-node", "--output=jsonpath={.spec.taints}"))("unreachable")
	})
	_, err := c.tryHelm("upgrade", "--reuse-values", "portguard", chart, "--set=uninstall.timeout=15s")
	labtest.Check(t, err)
	out, err := c.tryHelm("uninstall", "portguard")
	t.Log(out)
	if err == nil {
		t.Fatal("the uninstall succeeded")
	}
	labtest.Check(t, contains(out, nil)("second-node: ", "unreachable", "kubectl delete node", "--no-hooks"))
	c.awaitClean(t)

	c.kubectl(t, "delete", "node", "second-node")
	// Kubernetes would take a minute to collect it.
	c.kubectl(t, "delete", "pods", inSystem, guardPods, "--field-selector=spec.nodeName=second-node", "--force")
	c.awaitRollout(t)
	c.uninstall(t)
}

func (c *cluster) uninstall(t *testing.T) {
	t.Helper()
	_, err := c.tryHelm("uninstall", "portguard")
	labtest.Check(t, err, allOpen(c.outsider, kubelet4))
	c.awaitGone(t)
}

func (c *cluster) testLeastPrivilege(t *testing.T) {
	const taint = "example.com/unguarded"
	c.kubectl(t, "taint", "node", "node", taint+":NoSchedule")
	c.install(t, "--set=privileged=false,node.condition=true,node.events=true,node.liftTaint="+taint)
	c.checkEnforcing(t)
	// NET_ADMIN, PERFMON and BPF.
	labtest.Check(t, contains(c.node.Try("cat /proc/$(pgrep --exact --oldest --uid root portguard)/status", nil))("CapEff:\t000000c000001000", "Seccomp:\t2"))

	const marks = `--output=jsonpath=taints={.spec.taints} condition={.status.conditions[?(@.type=="PortguardReady")].status};`
	await(t, "the Node is marked as guarded", func() error {
		return errors.Join(
			contains(c.tryKubectl("get", "node", "node", marks))("taints= condition=True;"),
			contains(c.tryKubectl("get", "events", "--field-selector=involvedObject.kind=Node"))("PortguardReady"))
	})
	c.uninstall(t)
	labtest.Check(t, contains(c.tryKubectl("get", "node", "node", marks))("condition=;"))
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	labtest.Check(t, err)
	return string(text)
}
