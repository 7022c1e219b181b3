package machine

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// The two ends of a guest's eth0, which lie in lab.Nodes4 and lab.Nodes6. The peer is the guest's router.
var (
	Guest4 = netip.MustParseAddr("10.0.0.5")
	Guest6 = netip.MustParseAddr("fd00::5")
	Peer4  = netip.MustParseAddr("10.0.0.6")
	Peer6  = netip.MustParseAddr("fd00::6")
)

// PeerLink is the tap device at the other end of a guest's eth0.
const PeerLink = "tap0"

// Plug gives the guest a virtio card whose cable ends in peer, at PeerLink with the peer's addresses.
// Options such as "ctrl_guest_offloads=off" go to qemu's device.
func (c *Config) Plug(t testing.TB, peer *lab.Namespace, options ...string) {
	t.Helper()
	tap := labtest.Keep(t, func() (*lab.Tap, error) {
		return peer.TapWithFlags(PeerLink, unix.IFF_TAP|unix.IFF_VNET_HDR, Peer4.String()+"/24", Peer6.String()+"/64")
	})
	c.addCard(tap, options...)
}

func (c *Config) addCard(tap *lab.Tap, options ...string) {
	device := append([]string{"virtio-net-pci,netdev=wire,romfile="}, options...)
	c.Args = append(c.Args, "-netdev", fmt.Sprintf("tap,id=wire,fd=%d", c.pass(tap.File)), "-device", strings.Join(device, ","))
}
