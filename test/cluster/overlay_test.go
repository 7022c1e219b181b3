//go:build cluster

package cluster

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

func (k *kubeadmCluster) testTraffic(t *testing.T) {
	k.kubectl(t, "apply", "--validate=false", "--filename=testdata/kubeadm/workloads.yaml")
	k.kubectl(t, "wait", "--for=condition=Ready", "--timeout="+patience.String(), "pod/web", "pod/client")
	await(t, "all traffic flows", k.checkTraffic)

	listener := labtest.Keep(t, func() (net.Listener, error) { return k.outsider.Listen(":80") })
	go func() { _ = http.Serve(listener, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})) }()
	labtest.Check(t, k.podGets("http://203.0.113.9/"), allOpen(k.outsider, nodePort(6443)))
	for _, id := range []machine.Identity{controlID, workerID} {
		labtest.Check(t,
			contains(get(k.outsider, netip.AddrPortFrom(id.V4, 10256), "/healthz"))("lastUpdated"),
			allOpen(k.outsider, overBoth(id, 22)...),
			allRefused(k.control, netip.AddrPortFrom(id.V4, unnamedPort)))
		if !*defaultDeny {
			labtest.Check(t, allRefused(k.outsider, overBoth(id, unnamedPort)...))
		}
	}
}

// checkTraffic tries what crosses the overlay. The pod web is on the control plane's node, and client on the worker.
func (k *kubeadmCluster) checkTraffic() error {
	out, err := k.tryKubectl("get", "pod/web", "pod/client", "--output=jsonpath={.items[*].status.podIP}")
	web, client, both := strings.Cut(out, " ")
	if err != nil || !both {
		return errors.Join(err, errors.New("a pod has no address"))
	}
	return errors.Join(
		k.podGets("http://"+web+":8080/", "http://10.96.0.80/"),
		contains(k.tryKubectl("exec", "web", "--", "workload", "get", "http://"+client+":8080/"))("200 OK"),
		contains(get(k.outsider, netip.AddrPortFrom(controlID.V4, 30080), "/"))("hello from a pod"),
		contains(get(k.outsider, netip.AddrPortFrom(workerID.V4, 30080), "/"))("hello from a pod"),
		contains(k.tryKubectl("logs", "web"))("serving"),
		contains(k.tryKubectl("logs", "client"))("serving"))
}

func (k *kubeadmCluster) testMetricsServer(t *testing.T) {
	k.kubectl(t, "apply", "--validate=false", "--filename=testdata/kubeadm/metrics-server.yaml")
	k.awaitMetrics(t)
}

// awaitMetrics waits until metrics-server has scraped both kubelets anew.
func (k *kubeadmCluster) awaitMetrics(t *testing.T) {
	for _, host := range []*machine.Host{k.controlPlane, k.worker} {
		since := host.Run(t, "date --utc +%FT%TZ")
		await(t, "metrics-server has scraped "+host.Name, func() error {
			scraped, err := k.tryKubectl("get", "nodes.metrics.k8s.io", host.Name, "--output=jsonpath={.timestamp}")
			if err == nil && scraped < since {
				return fmt.Errorf("the last scrape was at %s", scraped)
			}
			return err
		})
	}
	labtest.Check(t, contains(k.tryKubectl("top", "nodes"))("control", "worker", "Mi"))
}

// podFinds returns nil if, from a pod, each target is "open", or each is "silent".
func (k *kubeadmCluster) podFinds(pod, want string, targets ...netip.AddrPort) error {
	return each(targets, func(to netip.AddrPort) error {
		return contains(k.tryKubectl("exec", pod, "--", "workload", "dial", to.String()))(to.String() + " " + want)
	})
}

// changePolicy changes some values, and waits for their effect.
func (k *kubeadmCluster) changePolicy(t *testing.T, values string, effect func() error) {
	t.Helper()
	k.install(t, values)
	// Any change to a pod has the kubelet update its volumes, which otherwise takes a minute.
	k.kubectl(t, "annotate", "pods", inSystem, "--selector=app.kubernetes.io/name=portguard", "--overwrite", "touched="+time.Now().String())
	await(t, values+" takes effect", effect)
}

func (k *kubeadmCluster) testPodsAndEtcd(t *testing.T) {
	etcd := []netip.AddrPort{nodePort(2379), nodePort(2380)}
	labtest.Check(t, k.podFinds("client", "silent", etcd...), k.podFinds("web", "silent", etcd...))
	// The hole that this closes: the worker's pod is masqueraded, and arrives as the worker.
	k.changePolicy(t, "--set=policy.kubernetes.guardPods=false", func() error { return k.podFinds("client", "open", etcd...) })
	k.changePolicy(t, "--set=policy.kubernetes.guardPods=true", func() error { return k.podFinds("client", "silent", etcd...) })
}

// addRecipe returns Helm's option for the values that follow a heading in the manual.
// Helm replaces a list whole, so they hold the rules of the earlier recipes too. Our Prometheus is in the namespace default.
func (k *kubeadmCluster) addRecipe(t *testing.T, heading string) string {
	_, section, _ := strings.Cut(read(t, "../../docs/kubernetes.md"), "# "+heading+"\n")
	_, text, found := strings.Cut(section, "```yaml\n")
	if !found {
		t.Fatalf("the manual has no values under %q", heading)
	}
	text, _, _ = strings.Cut(text, "```")
	var values map[string]map[string]any
	labtest.Check(t, yaml.Unmarshal([]byte(strings.ReplaceAll(text, "name=monitoring", "name=default")), &values))
	k.rules = append(k.rules, values["policy"]["rules"].([]any)...)
	values["policy"]["rules"] = k.rules
	return "--values=" + yamlFile(t, values)
}

func yamlFile(t *testing.T, value any) string {
	text, err := yaml.Marshal(value)
	path := filepath.Join(t.TempDir(), "file.yaml")
	labtest.Check(t, err, os.WriteFile(path, text, 0o600))
	return path
}

func (k *kubeadmCluster) testRecipe(t *testing.T) {
	kubelets := []netip.AddrPort{kubelet4, netip.AddrPortFrom(workerID.V4, 10255)}
	workerFinds := func(want string) error {
		// curl's status is 28 if nothing answers, and 52 or 56 if etcd hangs up on plain HTTP.
		return each(etcdPorts, func(to netip.AddrPort) error {
			return contains(k.worker.Try("curl -s --connect-timeout 10 -o /dev/null http://"+to.String()+" || [ $? != 28 ] && echo open || echo silent", nil))(want)
		})
	}
	labtest.Check(t, workerFinds("open"), k.podFinds("client", "open", kubelets...), k.podFinds("web", "open", kubelets...))

	k.changePolicy(t, k.addRecipe(t, "Keep workers from etcd"), func() error { return workerFinds("silent") })
	k.changePolicy(t, k.addRecipe(t, "Keep pods from the kubelet"), func() error {
		return errors.Join(k.podFinds("client", "silent", kubelets...), k.podFinds("web", "silent", kubelets...))
	})
	k.awaitMetrics(t)

	// A picked pod passes on its own node and, masqueraded, on the other. Its neighbour does not.
	k.kubectl(t, "label", "pod", "client", "app.kubernetes.io/name=prometheus")
	await(t, "the picked pod is let in", func() error { return k.podFinds("client", "open", kubelets...) })
	labtest.Check(t, k.podFinds("web", "silent", kubelets...))
	k.kubectl(t, "label", "pod", "client", "app.kubernetes.io/name-")
	await(t, "the pod is shut out again", func() error { return k.podFinds("client", "silent", kubelets...) })
}
