//go:build cluster

// Package cluster runs the image and the chart on a real kubelet, containerd and kube-proxy, in qemu guests.
// TestCluster has one guest, and a control plane outside it. TestKubeadm describes its own cluster.
//
//	outsider 203.0.113.9 ──┐
//	                       ├── control plane 10.0.0.6 ── guest 10.0.0.5 ── pods 10.244.0.0/24
//	joiner  198.51.100.7 ──┘
//
// Each has an IPv6 address too, but for the pods. Run them with `make test-cluster` and `make test-kubeadm`.
package cluster

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/test/apiserver/controlplane"
	"portguard/test/vm/machine"
)

var (
	built       = flag.String("built", "", "the folder with portguard.tar, workload.tar and metrics-server")
	helmProgram = flag.String("helm", "helm", "the Helm program")
)

// nodeConfig describes a node that works on however little of a core it gets. While it is busy, its clock counts
// instructions, and so falls behind ours. On our clock, the kubelet's periodic chores alone can take all that it has.
func nodeConfig(files string) machine.Config {
	return machine.Config{
		Kernel: machine.Linux612, CPUs: 1, MemoryMiB: 2048, Files: files, Args: []string{"-icount", "shift=0"},
		// These are slow to emulate: retpolines, a clock in a device, an interrupt for each of Go's short sleeps, and code at new addresses.
		CommandLine: "mitigations=off tsc=reliable highres=off norandmaps",
	}
}

type cluster struct {
	// api and joiner are TestCluster's alone.
	api  *controlplane.ControlPlane
	node *machine.Server
	// control routes for the others, and is where kubectl and Helm run.
	control, outsider, joiner *lab.Namespace
	// env gives kubectl and Helm an administrator's rights, and a home that is thrown away.
	env []string
}

func startCluster(t *testing.T) *cluster {
	labtest.NeedRoot(t)
	c := &cluster{control: newRouter(t)}
	c.outsider = c.attach(t, "outsider", "203.0.113.9", "2001:db8:bad::9")
	c.joiner = c.attach(t, "joiner", "198.51.100.7", "2001:db8:7::7")

	// The guest's files hold the control plane's certificates, so its address is needed before the guest's tap has it.
	labtest.Check(t, c.control.Address("lo", machine.Peer4.String()))
	var err error
	c.api, err = controlplane.Start(t.Context(), c.control, controlplane.Options{Dir: t.TempDir(), Advertise: machine.Peer4, Controllers: true})
	labtest.Check(t, err)
	t.Cleanup(c.api.Stop)
	c.administer(t, c.kubeconfig(t, "tester", "system:masters"))

	c.node = machine.BootServer(t, nodeConfig(c.nodeFiles(t)), c.control)
	labtest.Check(t, c.control.Route(machine.PeerLink, machine.Guest4.String(), controlplane.ServiceCIDR))
	c.node.Run(t, `systemctl start containerd
		for image in /opt/*.tar; do ctr -n k8s.io images import "$image"; done`)
	c.startKubelet(t)
	t.Cleanup(func() { c.showTrouble(t, c.node) })
	await(t, "the node is Ready", func() error {
		return contains(c.tryKubectl("get", "node", "node", "--no-headers"))(" Ready")
	})
	c.kubectl(t, "create", "--filename=testdata/workloads.yaml")
	c.kubectl(t, "wait", "--for=condition=Ready", "--timeout="+patience.String(), "pod/web", "pod/client")
	return c
}

// administer gives kubectl and Helm their rights, and says how to do the same by hand.
func (c *cluster) administer(t *testing.T, kubeconfig string) {
	c.env = []string{"KUBECONFIG=" + kubeconfig, "HOME=" + t.TempDir(), "PATH=" + *built}
	t.Logf("for kubectl, and ssh root@%s: KUBECONFIG=%s nsenter --net=%s", machine.Guest4, kubeconfig, c.control.Path())
}

// startKubelet also starts something on etcd's ports, since the real one runs outside the guest.
func (c *cluster) startKubelet(t *testing.T) {
	c.node.Run(t, `modprobe -a overlay br_netfilter
		sysctl -q net.ipv4.ip_forward=1
		mkdir -p /etc/kubernetes/manifests
		systemd-run --quiet systemd-socket-activate --listen=2379 --listen=2380 --accept true
		systemctl start containerd
		systemctl start kubelet kube-proxy@nftables`)
}

// importImage gives a node an image that it lacks.
func importImage(t *testing.T, node *machine.Server, path string) {
	archive := labtest.Keep(t, func() (*os.File, error) { return os.Open(path) })
	_, err := node.Try("ctr -n k8s.io images import -", archive)
	labtest.Check(t, err)
}

func newRouter(t *testing.T) *lab.Namespace {
	router := labtest.Namespace(t)
	labtest.Check(t, router.Sysctl("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"))
	return router
}

// attach makes a machine that the control plane routes for.
func (c *cluster) attach(t *testing.T, name string, v4, v6 string) *lab.Namespace {
	ns := labtest.Namespace(t)
	gateway4, gateway6 := netip.MustParseAddr(v4).Next().String(), netip.MustParseAddr(v6).Next().String()
	labtest.Check(t, lab.Veth(c.control, name, ns, "eth0"))
	labtest.Check(t, c.control.Address(name, gateway4+"/24", gateway6+"/64"), ns.Address("eth0", v4+"/24", v6+"/64"))
	labtest.Check(t, ns.Route("eth0", gateway4, "0.0.0.0/0"), ns.Route("eth0", gateway6, "::/0"))
	return ns
}

func (c *cluster) kubeconfig(t *testing.T, user string, groups ...string) string {
	path, err := c.api.Kubeconfig(user, groups...)
	labtest.Check(t, err)
	return path
}

// nodeFiles returns a folder with all that makes the guest a node.
func (c *cluster) nodeFiles(t *testing.T) string {
	dir := t.TempDir()
	labtest.Check(t, os.CopyFS(dir, os.DirFS("testdata/node")))
	copyFiles(t, dir, map[string]string{
		"usr/local/bin/kubelet":          kubeProgram("kubelet"),
		"usr/local/bin/kube-proxy":       kubeProgram("kube-proxy"),
		"opt/portguard.tar":              filepath.Join(*built, "portguard.tar"),
		"opt/workload.tar":               filepath.Join(*built, "workload.tar"),
		"etc/kubernetes/ca.crt":          c.api.CAFile,
		"etc/kubernetes/kubelet.conf":    c.kubeconfig(t, "system:node:node", "system:nodes"),
		"etc/kubernetes/kube-proxy.conf": c.kubeconfig(t, "system:kube-proxy"),
	})
	return dir
}

const containerdConfig = "testdata/node/etc/containerd/config.toml"

// copyFiles copies files into a tree. The keys are their paths there.
func copyFiles(t *testing.T, tree string, files map[string]string) {
	for to, from := range files {
		machine.Tool(t, "", "install", "-D", from, filepath.Join(tree, to))
	}
}

func kubeProgram(name string) string {
	return filepath.Join(os.Getenv(controlplane.BinVariable), name)
}

// try runs a program beside the control plane, and returns both of its outputs.
func (c *cluster) try(program string, args ...string) (string, error) {
	var out strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = c.env, &out, &out
	if err := c.control.Run(cmd); err != nil {
		return out.String(), fmt.Errorf("%s: %w\n%s", cmd, err, &out)
	}
	return out.String(), nil
}

func (c *cluster) tryKubectl(args ...string) (string, error) {
	return c.try(kubeProgram("kubectl"), args...)
}

func (c *cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	out, err := c.tryKubectl(args...)
	labtest.Check(t, err)
	return out
}

// showTrouble logs what there is to know about a test that has failed.
func (c *cluster) showTrouble(t *testing.T, nodes ...*machine.Server) {
	if !t.Failed() {
		return
	}
	objects, _ := c.tryKubectl("get", "nodes,pods,daemonsets,jobs,events", "--all-namespaces", "--output=wide", "--request-timeout=20s")
	t.Log(objects)
	for _, node := range nodes {
		t.Log(node.Try(`journalctl --no-pager -n 40 -u kubelet -u 'kube-proxy@*' -u containerd -u 'portguard*'
			tail -n 30 /var/log/pods/*portguard*/*/*.log || true`, nil))
	}
}
