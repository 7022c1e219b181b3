//go:build cluster

package cluster

import (
	"flag"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

var flannel = flag.String("flannel", "", "a copy of Flannel's module, with flanneld and install-conf built in it")

// The machines of the kubeadm cluster. The files in testdata/kubeadm repeat their addresses.
var (
	controlID = machine.Identity{Name: "control", V4: machine.Guest4, V6: machine.Guest6}
	workerID  = machine.Identity{Name: "worker", V4: netip.MustParseAddr("10.0.0.7"), V6: netip.MustParseAddr("fd00::7")}
)

// imageTag is the tag of every image that is built here: the version of Kubernetes in init.yaml.
const imageTag = "v1.34.3"

func newSwitch(t *testing.T) *lab.Namespace {
	router := newRouter(t)
	machine.Switch(t, router)
	return router
}

// checksum stands for some files in a cache's recipe.
func checksum(t *testing.T, paths ...string) string {
	return machine.Tool(t, "", "sh", append([]string{"-c", `find "$@" -type f | sort | xargs cat | cksum`, "-"}, paths...)...)
}

// nodeDisk returns the disk of a machine that has kubeadm, a kubelet and every image but portguard's, and has joined no cluster.
func nodeDisk(t *testing.T) string {
	const files = "testdata/kubeadm/node"
	root := machine.RootImage(t)
	recipe := []string{filepath.Base(filepath.Dir(root)), imageTag, filepath.Base(*flannel),
		checksum(t, files, containerdConfig, flannelCNI, "workload", "../../tools/etcd", "../../tools/metrics-server")}
	return filepath.Join(machine.Cached(t, "kubeadm-node", recipe, func(dir string) {
		tree := t.TempDir()
		labtest.Check(t, os.CopyFS(tree, os.DirFS(files)))
		copyFiles(t, tree, map[string]string{
			"usr/local/bin/kubelet":      kubeProgram("kubelet"),
			"usr/local/bin/kubeadm":      kubeProgram("kubeadm"),
			"etc/containerd/config.toml": containerdConfig,
		})
		host := machine.NewHost(t, nodeConfig(tree), newSwitch(t), workerID, root)
		machine.PowerOn(t, host)
		host.Run(t, `mkdir -p /opt/cni /etc/kubernetes/manifests; ln -s /usr/lib/cni /opt/cni/bin
			systemctl enable --now containerd`)
		for _, image := range []string{
			filepath.Join(*built, "workload.tar"),
			packImage(t, kubeProgram("etcd")),
			packImage(t, kubeProgram("kube-proxy"), iptablesLayer(t, nil)...),
			packImage(t, filepath.Join(*built, "metrics-server")),
			flannelImage(t),
		} {
			importImage(t, host.Server, image)
		}
		host.SaveDisk(t, filepath.Join(dir, "disk"))
	}), "disk")
}

// packImage makes the image localhost/PROGRAM, and returns its file.
func packImage(t *testing.T, program string, options ...string) string {
	name := filepath.Base(program)
	file := filepath.Join(t.TempDir(), name+".tar")
	args := []string{"run", "-C", "../../tools/image", ".", "-name", "localhost/" + name + ":" + imageTag, "-out", file}
	machine.Tool(t, "", "go", slices.Concat(args, options, []string{program})...)
	return file
}

// iptablesLayer returns the options that add iptables, its libraries and some files to an image,
// with the folders in which kube-proxy's and Flannel's manifests look for programs.
func iptablesLayer(t *testing.T, files map[string]string) []string {
	tree, layer := t.TempDir(), filepath.Join(t.TempDir(), "layer.tar")
	machine.Tool(t, "", "cp", "--archive", machine.Programs(t, "amd64", "iptables", "busybox-static")+"/.", tree)
	copyFiles(t, tree, files)
	machine.Tool(t, tree, "sh", "-ec", `mkdir -p opt usr/local usr/bin; ln -s /usr/bin opt/bin; ln -s /usr/bin usr/local/bin
		ln -s /bin/busybox usr/bin/cp
		for name in iptables ip6tables; do
			for suffix in '' -save -restore; do ln -s /usr/sbin/xtables-nft-multi usr/bin/$name$suffix; done
		done
		tar --create --sort=name --mtime=@0 --file "$0" *`, layer)
	return []string{"-layer", layer}
}

const flannelCNI = "testdata/kubeadm/flannel-cni.sh"

func flannelImage(t *testing.T) string {
	return packImage(t, filepath.Join(*flannel, "flanneld"), iptablesLayer(t, map[string]string{
		"flannel":              flannelCNI,
		"usr/bin/install-conf": filepath.Join(*flannel, "install-conf"),
	})...)
}
