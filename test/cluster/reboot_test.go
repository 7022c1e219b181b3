//go:build cluster

package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"portguard/internal/bootunit"
	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

func (c *cluster) testReboot(t *testing.T) {
	inOrder(t,
		step{"defaults", c.testRebootWithDefaults},
		step{"no pod for a week", c.testAbandonedNode},
		step{"switched off", c.testBootUnitOff},
		step{"a read-only host", c.testReadOnlyHost},
		step{"beside the package", c.testRebootBesideThePackage},
	)
}

// rebootUnderProbes leaves the kubelet stopped, so that no pod can have closed the ports.
func (c *cluster) rebootUnderProbes(t *testing.T) {
	defer c.keepOut(t, 20*time.Millisecond, append(overBoth(controlID, 10255), etcdPorts...)...)()
	c.node.Reboot(t)
	c.node.Run(t, "systemctl is-active portguard-boot; systemctl is-active portguard-boot-count.timer; ! journalctl --boot | grep 'ordering cycle'")
}

// resume starts the kubelet after a reboot, and waits until the guard's pod runs.
func (c *cluster) resume(t *testing.T) {
	c.startKubelet(t)
	c.checkEnforcing(t)
}

func (c *cluster) testRebootWithDefaults(t *testing.T) {
	c.install(t, oneController)
	awaitBootUnit(t, c.node)
	defer c.keepOut(t, 20*time.Millisecond, kubelet4, kubelet6)()
	c.rebootUnderProbes(t)
	c.resume(t)
}

func (c *cluster) testAbandonedNode(t *testing.T) {
	// All but a second of the week has gone by, and the timer's unit adds the rest.
	c.node.Run(t, fmt.Sprintf(`systemctl stop kubelet; pkill -x portguard; sleep 2
		sed -i 's/"length":[0-9]*/"length":%d/' /var/lib/portguard/boot/absence.json
		systemctl start portguard-boot-count.service`, bootunit.MaxAbsence-time.Second))
	c.node.Reboot(t)
	labtest.Check(t, contains(c.node.Try("journalctl --boot --unit portguard-boot", nil))("nothing is restored", "7 days"))
	if err := connect(c.outsider, kubelet4, patience); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("on a node with no guard and no kubelet, the outsider got %v", err)
	}
	c.resume(t)
	await(t, "the pod has reset the count", func() error {
		_, err := c.node.Try(`grep -E '"length":[0-9]{1,12},' /var/lib/portguard/boot/absence.json`, nil)
		return err
	})
}

func (c *cluster) testBootUnitOff(t *testing.T) {
	c.install(t, "--set=host.bootUnit=false")
	labtest.Check(t, contains(c.node.Try("systemctl restart portguard-boot; systemctl show portguard-boot", nil))("ConditionResult=no"))
	c.install(t, "--set=host.bootUnit=true")
	awaitBootUnit(t, c.node)
	c.uninstall(t)
}

func (c *cluster) testReadOnlyHost(t *testing.T) {
	c.node.Run(t, "mount --bind --read-only /etc/systemd /etc/systemd")
	defer c.node.Run(t, "umount /etc/systemd")
	c.install(t, oneController)
	await(t, "there is a gap", func() error { return contains(c.status(t).gap("boot-unit"), nil)("read-only") })
	labtest.Check(t, c.closed())
	c.uninstall(t)
}

// The pod is not privileged here, to spare another reboot.
func (c *cluster) testRebootBesideThePackage(t *testing.T) {
	dist := t.TempDir()
	machine.Tool(t, machine.Repository(t), "make", "packages", "ARCHES=amd64", "FORMATS=deb", "VERSION=1.0.0", "DIST="+dist)
	deb := labtest.Keep(t, func() (*os.File, error) { return os.Open(filepath.Join(dist, "portguard_1.0.0_amd64.deb")) })
	_, err := c.node.Try("cat >/tmp/portguard.deb; dpkg --install /tmp/portguard.deb", deb)
	labtest.Check(t, err)
	const packaged = "cksum /usr/bin/portguard; systemctl cat portguard portguard-restore; systemctl is-enabled portguard portguard-restore"
	before := c.node.Run(t, packaged)

	c.install(t, oneController, "--set=privileged=false")
	awaitBootUnit(t, c.node)
	c.rebootUnderProbes(t)
	c.node.Run(t, "systemctl is-active portguard-restore")
	c.resume(t)
	c.uninstall(t)
	if after := c.node.Run(t, packaged); after != before {
		t.Errorf("the package was:\n%s\nand is:\n%s", before, after)
	}
	c.node.Run(t, "dpkg --purge portguard")
}
