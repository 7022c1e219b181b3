//go:build cluster

package cluster

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"portguard/internal/lab/labtest"
	"portguard/test/apiserver/controlplane"
	"portguard/test/vm/machine"
)

var defaultDeny = flag.Bool("default-deny", false, "run TestKubeadm under the manual's default-deny policy")

// unnamedPort is one that no rule names, and on which nothing listens.
const unnamedPort = 4000

// startUpTaint is on each node from the moment that it registers.
const startUpTaint = "example.com/unguarded"

// kubeadmCluster is two guests on which kubeadm has run. etcd, kube-proxy and Flannel run there as pods.
//
//	outsider 203.0.113.9 ── router 10.0.0.6 ──┬── control 10.0.0.5 ── pods 10.244.0.0/24
//	                        API server        └── worker  10.0.0.7 ── pods 10.244.1.0/24
type kubeadmCluster struct {
	cluster
	controlPlane, worker *machine.Host
	servers              *servers
	// rules are those of the manual's recipes that are in force.
	rules []any
}

func TestKubeadm(t *testing.T) {
	k := startKubeadm(t)
	const interval = 500 * time.Millisecond
	if !inOrder(t, step{"first install", k.testFirstInstall}) {
		return
	}
	stopOnControl := k.keepOut(t, interval, private(controlID, 2379, 2380)...)
	stopOnWorker := func() {}
	finished := inOrder(t,
		step{"flannel", k.testFlannel},
		step{"join", func(join *testing.T) {
			k.testJoin(join)
			stopOnWorker = k.keepOut(t, interval, private(workerID)...)
		}},
		step{"traffic", k.testTraffic},
		step{"metrics-server", k.testMetricsServer},
		step{"pods and etcd", k.testPodsAndEtcd},
		step{"recipe", k.testRecipe},
		step{"cold start", k.testColdStart},
		step{"move to a NodeGuardPolicy", k.testMoveToPolicyObject},
		step{"a good change", k.testGoodChange},
		step{"a bad change", k.testBadChange},
		step{"kubectl portguard", k.testPlugin},
	)
	stopOnControl()
	stopOnWorker()
	if finished {
		inOrder(t, step{"uninstall", k.testUninstall})
	}
}

// private returns the ports of a node that the outsider must never reach.
func private(id machine.Identity, ports ...uint16) []netip.AddrPort {
	if *defaultDeny {
		ports = append(ports, unnamedPort)
	}
	return overBoth(id, append(ports, 10250, 10255)...)
}

// startKubeadm returns a cluster of one node that has no CNI yet, and a worker that has not joined.
func startKubeadm(t *testing.T) *kubeadmCluster {
	labtest.NeedRoot(t)
	disk := nodeDisk(t)
	k := &kubeadmCluster{cluster: cluster{control: newSwitch(t)}}
	k.outsider = k.attach(t, "outsider", "203.0.113.9", "2001:db8:bad::9")
	labtest.Check(t, k.control.Route(machine.SwitchLink, controlID.V4.String(), controlplane.ServiceCIDR))
	files := func(config string) string {
		tree := t.TempDir()
		copyFiles(t, tree, map[string]string{"etc/kubeadm/" + config: "testdata/kubeadm/" + config})
		// On an emulated machine, probes would kill what is only slow.
		machine.WriteFile(t, filepath.Join(tree, "etc/kubeadm/patches/etcd.yaml"),
			"spec: {containers: [{name: etcd, startupProbe: null, livenessProbe: null, readinessProbe: null}]}", 0o644)
		return tree
	}
	k.controlPlane = machine.NewHost(t, nodeConfig(files("init.yaml")), k.control, controlID, disk)
	k.worker = machine.NewHost(t, nodeConfig(files("join.yaml")), k.control, workerID, disk)
	machine.PowerOn(t, k.controlPlane, k.worker)
	k.node = k.controlPlane.Server
	t.Cleanup(func() { k.showTrouble(t, k.controlPlane.Server, k.worker.Server) })

	const kubeadmInit = "kubeadm init --config /etc/kubeadm/init.yaml --skip-phases preflight,wait-control-plane,"
	k.node.Run(t, "systemctl enable kubelet; "+kubeadmInit+"upload-config,upload-certs,mark-control-plane,bootstrap-token,kubelet-finalize,addon,show-join-command")
	k.node.Run(t, "systemctl enable --now api-server.socket")
	k.servers = moveServers(t, k.node, k.control)
	k.administer(t, filepath.Join(k.servers.dir, "super-admin.conf"))
	k.startAPI(t)
	k.node.Run(t, kubeadmInit+"certs,kubeconfig,etcd,control-plane,kubelet-start,kubelet-finalize,addon/coredns,show-join-command")
	importImage(t, k.node, filepath.Join(*built, "portguard.tar"))
	return k
}

func (k *kubeadmCluster) startAPI(t *testing.T) {
	await(t, "etcd listens", func() error { return connect(k.control, nodePort(2379), silence) })
	await(t, "the API server is ready", func() error {
		k.servers.keepRunning("etcd", "kube-apiserver")
		return contains(k.tryKubectl("get", "--raw=/readyz"))("ok")
	})
	k.servers.keepRunning(serverNames...)
}

func (k *kubeadmCluster) guardOn(t *testing.T, node string) string {
	return strings.TrimSpace(k.kubectl(t, "get", "pods", inSystem, guardPods, "--field-selector=spec.nodeName="+node, "--output=name"))
}

// awaitGuarded waits until a node's pod has lifted its taint, and has left no gap at boot.
func (k *kubeadmCluster) awaitGuarded(t *testing.T, host *machine.Host) {
	await(t, "the taint is lifted", func() error {
		taints, err := k.tryKubectl("get", "node", host.Name, "--output=jsonpath={.spec.taints}")
		if strings.Contains(taints, startUpTaint) {
			return errors.New(taints)
		}
		return err
	})
	k.awaitRollout(t)
	awaitBootUnit(t, host.Server)
	k.awaitPublication(t, k.guardOn(t, host.Name))
}

// answersUDP reports whether the outsider is told that nothing listens on a port, which shows that its datagram arrived.
func (k *kubeadmCluster) answersUDP(t *testing.T, to netip.AddrPort) bool {
	conn, err := k.outsider.DialContext(t.Context(), "udp", to.String())
	labtest.Check(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte("probe"))
	labtest.Check(t, err, conn.SetDeadline(time.Now().Add(5*silence)))
	_, err = conn.Read(make([]byte, 1))
	return errors.Is(err, syscall.ECONNREFUSED)
}

// The only node has no CNI, and carries the taint that only a guarded node loses.
func (k *kubeadmCluster) testFirstInstall(t *testing.T) {
	listening, vxlan := overBoth(controlID, 10250, 10255, 2379, 2380), nodePort(8472)
	labtest.Check(t,
		contains(k.tryKubectl("get", "node", "control", "--output=jsonpath={.spec.taints}"))(startUpTaint, "not-ready"),
		allOpen(k.outsider, listening...),
		allRefused(k.outsider, overBoth(controlID, unnamedPort)...))
	if !k.answersUDP(t, vxlan) {
		t.Fatal("the outsider cannot reach the overlay's port even with no guard")
	}
	values := []string{withCheck, "--set=policy.profiles={kubernetes,flannel},node.liftTaint=" + startUpTaint}
	if *defaultDeny {
		values = append(values, k.addRecipe(t, "Deny by default"))
	}
	k.install(t, values...)
	k.awaitGuarded(t, k.controlPlane)
	labtest.Check(t, allDropped(k.outsider, private(controlID, 2379, 2380)...))
	if k.answersUDP(t, vxlan) {
		t.Error("the outsider reaches the overlay's port")
	}
}

// Flannel's own manifest is used, with our image, and with no probes to kill what is only slow.
func (k *kubeadmCluster) testFlannel(t *testing.T) {
	manifest := read(t, filepath.Join(*flannel, "Documentation/kube-flannel.yml"))
	manifest = regexp.MustCompile(`image: .*`).ReplaceAllString(manifest, "image: localhost/flanneld:"+imageTag)
	manifest = regexp.MustCompile(`(?m)^ {8}livenessProbe:\n( {10}.*\n)+`).ReplaceAllString(manifest, "")
	path := filepath.Join(t.TempDir(), "flannel.yaml")
	labtest.Check(t, os.WriteFile(path, []byte(manifest), 0o600))
	k.kubectl(t, "apply", "--validate=false", "--filename="+path)
	k.awaitOverlay(t, k.controlPlane)
}

func (k *kubeadmCluster) awaitOverlay(t *testing.T, host *machine.Host) {
	await(t, "Flannel runs on "+host.Name, func() error {
		return contains(host.Try("cat /run/flannel/subnet.env; ip -details link show flannel.1", nil))("vxlan", "dstport 8472")
	})
	k.kubectl(t, "wait", "--for=condition=Ready", "--timeout="+patience.String(), "node/"+host.Name)
}

// Until it has joined, the worker is as much a stranger to the control plane as the outsider is.
// It finds the cluster through that node's port 6443.
func (k *kubeadmCluster) testJoin(t *testing.T) {
	reachesKubelet := func() error {
		_, err := k.worker.Try("curl -sS --connect-timeout 5 -o /dev/null http://"+kubelet4.String()+"/healthz -o /dev/null http://"+kubelet6.String()+"/healthz --fail-early", nil)
		return err
	}
	labtest.Check(t, contains(fmt.Sprint(reachesKubelet()), nil)("(28)"))
	labtest.Check(t, allRefused(k.outsider, private(workerID)...))
	importImage(t, k.worker.Server, filepath.Join(*built, "portguard.tar"))
	k.worker.Run(t, "systemctl enable kubelet; kubeadm join --config /etc/kubeadm/join.yaml --skip-phases preflight")
	await(t, "the worker is let in", reachesKubelet)
	k.awaitGuarded(t, k.worker)
	k.awaitOverlay(t, k.worker)
}

// Everything loses power. The API server can come back only if the restored guard lets it reach etcd.
func (k *kubeadmCluster) testColdStart(t *testing.T) {
	k.servers.stop()
	k.worker.PowerOff(t)
	k.controlPlane.PowerOff(t)
	machine.PowerOn(t, k.worker, k.controlPlane)
	k.startAPI(t)
	for _, host := range []*machine.Host{k.controlPlane, k.worker} {
		host.Run(t, "systemctl is-active portguard-boot")
		k.awaitOverlay(t, host)
		pod := k.guardOn(t, host.Name)
		k.awaitPublication(t, pod)
		if gap := k.statusOf(t, pod).gap("boot-unit"); gap != "" {
			t.Error(gap)
		}
	}
	await(t, "all traffic flows again", k.checkTraffic)
	k.awaitMetrics(t)
}

func (k *kubeadmCluster) testUninstall(t *testing.T) {
	_, err := k.tryHelm("uninstall", "portguard")
	labtest.Check(t, err)
	k.awaitNoObjects(t)
	for _, host := range []*machine.Host{k.controlPlane, k.worker} {
		if left := host.Run(t, traces); left != "" {
			t.Errorf("%s holds:\n%s", host.Name, left)
		}
		labtest.Check(t, allOpen(k.outsider, overBoth(host.Identity, 10255)...))
	}
}
