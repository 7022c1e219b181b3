//go:build vm

package vm

import (
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/crypto/ssh"

	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

var vagrantCard = flag.String("vagrant-card", "", "on Vagrant's outsider, the network card that leads to the node")

// TestVagrant makes the checks of TestServer from Vagrant's outsider, against its node.
func TestVagrant(t *testing.T) {
	if *vagrantCard == "" {
		t.Skip("`make test-vagrant` runs this on the outsider")
	}
	pem, err := os.ReadFile(filepath.Join(*kit, "key"))
	labtest.Check(t, err)
	key, err := ssh.ParsePrivateKey(pem)
	labtest.Check(t, err)

	// The kernel hands the card back when the namespace ends.
	w := newWire(t)
	card, err := netlink.LinkByName(*vagrantCard)
	labtest.Check(t, err)
	labtest.Check(t, netlink.LinkSetNsFd(card, w.FD()), w.Up(*vagrantCard),
		w.Address(*vagrantCard, machine.Peer4.String()+"/24", machine.Peer6.String()+"/64"))
	server{machine.ReachServer(t, w.Namespace, key), w}.check(t)
}
