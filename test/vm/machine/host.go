package machine

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// SwitchLink is the bridge that joins several guests to each other and to the peer.
const SwitchLink = "switch"

// Switch makes SwitchLink in peer, with the peer's addresses.
func Switch(t testing.TB, peer *lab.Namespace) {
	t.Helper()
	check(t, peer.Bridge(SwitchLink))
	check(t, peer.Address(SwitchLink, Peer4.String()+"/24", Peer6.String()+"/64"))
}

// Identity tells one guest on a switch from the others.
type Identity struct {
	Name   string
	V4, V6 netip.Addr
}

// Host is a Server on a switch. It has a disk of its own, and so can be switched off and on.
type Host struct {
	*Server
	Identity
	// Disk is the file that holds its disk until the test ends.
	Disk string

	// owner is the test that it lasts for, whichever subtest switches it on.
	owner  testing.TB
	config Config
}

// NewHost makes a guest on peer's Switch from a copy of a disk, such as RootImage. It is switched off.
// c.Files must name a folder, which gains the guest's identity.
func NewHost(t testing.TB, c Config, peer *lab.Namespace, id Identity, disk string) *Host {
	t.Helper()
	h := &Host{Server: &Server{peer: peer, address: id.V4}, Identity: id, Disk: filepath.Join(t.TempDir(), "disk"), owner: t}
	Tool(t, "", "cp", "--sparse=always", "--reflink=auto", disk, h.Disk)
	for path, text := range id.files() {
		WriteFile(t, filepath.Join(c.Files, path), text, 0o644)
	}
	tap := labtest.Keep(t, func() (*lab.Tap, error) { return peer.TapWithFlags(id.Name, unix.IFF_TAP|unix.IFF_VNET_HDR) })
	check(t, peer.Enslave(SwitchLink, id.Name))
	c.addCard(tap, fmt.Sprintf("mac=52:54:00:00:00:%02x", id.V4.As4()[3]))
	c.Args = append(c.Args, "-drive", "if=virtio,format=raw,cache=unsafe,file="+h.Disk)
	h.config = c
	return h
}

func (id Identity) files() map[string]string {
	return map[string]string{
		"etc/hostname":                     id.Name + "\n",
		"etc/hosts":                        "127.0.0.1 localhost " + id.Name + "\n",
		"etc/systemd/network/eth0.network": networkFile(id.V4, id.V6),
	}
}

// PowerOn starts the guests together, and returns when systemd has started them all up.
func PowerOn(t testing.TB, hosts ...*Host) {
	t.Helper()
	for _, h := range hosts {
		h.process = start(h.owner, h.config)
	}
	for _, h := range hosts {
		h.awaitBoot(t, "")
		client := h.client
		h.owner.Cleanup(func() { client.Close() })
	}
}

// PowerOff stops the guest at once: no unit is stopped in good order, but the disk is left whole.
func (h *Host) PowerOff(t testing.TB) {
	t.Helper()
	h.Run(t, "systemd-run --quiet --on-active=100ms --timer-property=AccuracySec=1ms systemctl poweroff --force")
	h.client.Close()
	select {
	case <-h.exited:
	case <-time.After(patience):
		t.Fatal("the guest did not stop")
	}
}

// SaveDisk switches the guest off, and copies its disk for NewHost.
func (h *Host) SaveDisk(t testing.TB, path string) {
	t.Helper()
	// The next guest then takes its own Config.Files, and makes its own machine ID.
	h.Run(t, "rm /.booted; : >/etc/machine-id")
	h.PowerOff(t)
	Tool(t, "", "cp", "--sparse=always", "--reflink=auto", h.Disk, path)
}
