//go:build cluster

package cluster

import (
	"errors"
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
}

func TestKubeadm(t *testing.T) {
	k := startKubeadm(t)
	const interval = 100 * time.Millisecond
	inOrder(t, step{"first install", k.testFirstInstall})
	if t.Failed() {
		return
	}
	stopOnControl := k.keepOut(t, interval, overBoth(controlID, 10250, 10255, 2379, 2380)...)
	stopOnWorker := func() {}
	inOrder(t,
		step{"flannel", k.testFlannel},
		step{"join", func(join *testing.T) {
			k.testJoin(join)
			stopOnWorker = k.keepOut(t, interval, overBoth(workerID, 10250, 10255)...)
		}},
		step{"traffic", k.testTraffic},
		step{"metrics-server", k.testMetricsServer},
		step{"pods and etcd", k.testPodsAndEtcd},
		step{"recipe", k.testRecipe},
		step{"cold start", k.testColdStart},
	)
	stopOnControl()
	stopOnWorker()
	if !t.Failed() {
		t.Run("uninstall", k.testUninstall)
	}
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
	k.controlPlane = newHost(t, k.control, controlID, disk, files("init.yaml"))
	k.worker = newHost(t, k.control, workerID, disk, files("join.yaml"))
	machine.PowerOn(t, k.controlPlane, k.worker)
	k.node = k.controlPlane.Server
	t.Cleanup(func() { k.showTrouble(t, k.controlPlane.Server, k.worker.Server) })
	importImage(t, k.node, packImage(t, kubeProgram("etcd")))

	const kubeadmInit = "kubeadm init --config /etc/kubeadm/init.yaml --skip-phases preflight,wait-control-plane,"
	k.node.Run(t, "systemctl enable kubelet; "+kubeadmInit+"upload-config,upload-certs,mark-control-plane,bootstrap-token,kubelet-finalize,addon,show-join-command")
	k.servers = moveServers(t, k.node, k.control)
	k.env = []string{"KUBECONFIG=" + filepath.Join(k.servers.dir, "super-admin.conf"), "HOME=" + t.TempDir()}
	k.startAPI(t)
	k.node.Run(t, kubeadmInit+"certs,kubeconfig,etcd,control-plane,kubelet-start,kubelet-finalize,addon/coredns,show-join-command")
	importImage(t, k.node, filepath.Join(*built, "portguard.tar"))
	return k
}

func (k *kubeadmCluster) startAPI(t *testing.T) {
	await(t, "etcd listens", func() error { return connect(k.control, nodePort(2379), silence) })
	await(t, "the API server is ready", func() error {
		k.servers.keepRunning("kube-apiserver")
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
	private, vxlan := overBoth(controlID, 10250, 10255, 2379, 2380), nodePort(8472)
	labtest.Check(t,
		contains(k.tryKubectl("get", "node", "control", "--output=jsonpath={.spec.taints}"))(startUpTaint, "not-ready"),
		allOpen(k.outsider, private...))
	if !k.answersUDP(t, vxlan) {
		t.Fatal("the outsider cannot reach the overlay's port even with no guard")
	}
	k.install(t, "--set=policy.profiles={kubernetes,flannel},node.liftTaint="+startUpTaint)
	k.awaitGuarded(t, k.controlPlane)
	labtest.Check(t, allDropped(k.outsider, private...))
	if k.answersUDP(t, vxlan) {
		t.Error("the outsider reaches the overlay's port")
	}
}

// Flannel's own manifest is used, with our image, and with no probes to kill what is only slow.
func (k *kubeadmCluster) testFlannel(t *testing.T) {
	importImage(t, k.node, flannelImage(t))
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
func (k *kubeadmCluster) testJoin(t *testing.T) {
	reachesKubelet := func() error {
		_, err := k.worker.Try("curl -sS --connect-timeout 5 -o /dev/null http://"+kubelet4.String()+"/healthz -o /dev/null http://"+kubelet6.String()+"/healthz --fail-early", nil)
		return err
	}
	labtest.Check(t, contains(fmt.Sprint(reachesKubelet()), nil)("(28)"))
	for _, target := range overBoth(workerID, 10250, 10255) {
		if err := connect(k.outsider, target, patience); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("with no guard and no kubelet on %s, the outsider got %v", target, err)
		}
	}
	importImage(t, k.worker.Server, filepath.Join(*built, "portguard.tar"))
	importImage(t, k.worker.Server, flannelImage(t))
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
		await(t, "the guard's pod runs again", func() error {
			_, err := k.tryKubectl("exec", pod, inSystem, "--", "portguard", "status")
			return err
		})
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
