//go:build cluster

package cluster

import (
	"path/filepath"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

// firstRelease is the commit whose chart and binary must upgrade to these.
const firstRelease = "21a754d"

func (c *cluster) testUpgrade(t *testing.T) {
	old := machine.Cached(t, "release", firstRelease, func(dir string) {
		machine.Tool(t, machine.Repository(t), "sh", "-c", `git archive "$0" | tar -x -C "$1"`, firstRelease, dir)
		machine.Tool(t, dir, "make", "image", "VERSION="+firstRelease, "IMAGE=localhost/portguard:old", "IMAGE_ARCHES=amd64", "IMAGE_FILE=image.tar")
	})
	importImage(t, c.node, filepath.Join(old, "image.tar"))
	// With the first, the new chart gets the old one's defaults, and none for the values that it adds.
	for _, values := range []string{"--reuse-values", "--reset-values"} {
		_, err := c.tryHelm("install", "portguard", filepath.Join(old, "deploy/helm/portguard"), "--set=image.tag=old")
		labtest.Check(t, err)
		c.awaitRollout(t)
		labtest.Check(t, c.closed(), allOpen(c.outsider, etcdPorts...))
		before := c.status(t).rule(kubeletRule).Dropped

		stop := keepProbing(t, "letting a pod in", 5*silence, func() error { return c.podGets("http://" + kubelet4.String() + "/pods") })
		c.whileProbing(t, func() {
			defer stop()
			_, err = c.tryHelm("upgrade", "portguard", chart, values, oneController, "--set=image.tag=dev")
			labtest.Check(t, err)
			c.awaitRollout(t)
			c.awaitPublication(t, daemonSet)
			await(t, "etcd is closed too", func() error { return allDropped(c.outsider, etcdPorts...) })
		})
		awaitBootUnit(t, c.node)
		c.checkEnforcing(t)
		if after := c.status(t).rule(kubeletRule).Dropped; after <= before {
			t.Errorf("with %s, the count of drops went from %d to %d", values, before, after)
		}
		c.uninstall(t)
		t.Log("upgraded with", values)
	}
}
