//go:build cluster

package cluster

import (
	"strings"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/uninstall"
)

const manifests = "../../deploy/kubernetes/"

func (c *cluster) testManifest(t *testing.T) {
	manifest := "--filename=" + manifests + "portguard.yaml"
	c.kubectl(t, "apply", manifest)
	c.awaitRollout(t)
	c.checkEnforcing(t)
	c.kubectl(t, "patch", daemonSet, inSystem, "--patch="+uninstall.Patch)
	c.awaitRollout(t)
	c.kubectl(t, "delete", manifest)
	c.awaitGone(t)
}

// This stops the API server, so it comes last.
func (c *cluster) testStaticPod(t *testing.T) {
	const podFile = "/etc/kubernetes/manifests/portguard.yaml"
	c.api.StopAPIServer()
	write := func(path, text string) {
		_, err := c.node.Try("mkdir -p /etc/portguard; cat >/etc/new; mv /etc/new "+path, strings.NewReader(text))
		labtest.Check(t, err)
	}
	pod := read(t, manifests+"static-pod/portguard.yaml")
	write("/etc/portguard/config.yaml", strings.Replace(read(t, manifests+"static-pod/config.yaml"), "192.0.2.0/24", lab.Nodes4, 1))
	write(podFile, pod)
	await(t, "the static pod guards the node", c.closed)

	write(podFile, strings.Replace(pod, "args: [run]", "args: [uninstall, node]", 1))
	c.awaitClean(t)
}
