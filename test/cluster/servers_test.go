//go:build cluster

package cluster

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

var serverNames = []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"}

// servers runs those three beside the guests, with the certificates and flags that kubeadm gave them.
// Emulated on a busy host, the API server misses its own start-up deadlines, and exits.
// An emulated etcd falls behind, so it holds only the Nodes and ConfigMaps. One more, here, holds the rest.
type servers struct {
	// owner is the test that they last for.
	owner   *testing.T
	router  *lab.Namespace
	dir     string
	running map[string]*lab.Process
}

// moveServers takes the static pods that `kubeadm init` has written off a node.
func moveServers(t *testing.T, node *machine.Server, router *lab.Namespace) *servers {
	s := &servers{owner: t, router: router, dir: t.TempDir(), running: map[string]*lab.Process{}}
	untar := exec.Command("tar", "--extract", "--directory", s.dir)
	untar.Stdin = strings.NewReader(node.Run(t, `cd /etc/kubernetes
		sed -i s/10.0.0.5:6443/10.0.0.6:6443/ *.conf
		tar --create .
		rm manifests/kube-*.yaml
		systemctl restart kubelet`))
	labtest.Check(t, untar.Run())
	t.Cleanup(func() {
		if log, err := os.ReadFile(filepath.Join(s.dir, "log")); err == nil && t.Failed() {
			t.Logf("the end of the servers' log:\n%s", log[max(0, len(log)-6000):])
		}
	})
	return s
}

// keepRunning starts those that do not run.
func (s *servers) keepRunning(names ...string) {
	t := s.owner
	for _, name := range names {
		if process := s.running[name]; process != nil {
			select {
			case <-process.Done():
			default:
				continue
			}
		}
		cmd := exec.Command(kubeProgram(name), s.flags(name)...)
		log := labtest.Keep(t, func() (*os.File, error) {
			return os.OpenFile(filepath.Join(s.dir, "log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
		})
		cmd.Stdout, cmd.Stderr = log, log
		s.running[name] = labtest.Start(t, s.router, cmd)
	}
}

func (s *servers) flags(name string) []string {
	if name == "etcd" {
		return []string{"--data-dir=" + filepath.Join(s.dir, "etcd"), "--unsafe-no-fsync", "--log-level=error"}
	}
	var pod corev1.Pod
	manifest := strings.ReplaceAll(read(s.owner, filepath.Join(s.dir, "manifests", name+".yaml")), "/etc/kubernetes", s.dir)
	labtest.Check(s.owner, yaml.Unmarshal([]byte(manifest), &pod))
	return pod.Spec.Containers[0].Command[1:]
}

func (s *servers) stop() {
	for _, process := range s.running {
		_ = process.Stop(syscall.SIGKILL)
	}
}
