package state

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

func claim(t *testing.T, root, name string) string {
	t.Helper()
	store := storeOf(root, name)
	labtest.Check(t, store.Claim())
	return store.Dir
}

func TestNothingPassesBetweenTheHostAndAnotherNamespace(t *testing.T) {
	const other = "00.1.net-1"
	for _, names := range [][2]string{{other, hostName}, {hostName, other}} {
		root := t.TempDir()
		for range 2 {
			if claim(t, root, names[0]) != root || claim(t, root, names[1]) != filepath.Join(root, subdirectories, names[1]) {
				t.Errorf("%s would share the state of %s", names[1], names[0])
			}
		}
	}
	store, err := lab.Get(labtest.Namespace(t), func() (*Store, error) { return Open(DefaultRoot) })
	if err != nil || !strings.HasPrefix(store.Dir, DefaultRoot+"/"+subdirectories+"/") {
		t.Errorf("in the default directory a namespace got %+v, %v", store, err)
	}
}

func TestANamespaceKeepsItsDirectory(t *testing.T) {
	root := t.TempDir()
	claim(t, root, "00.1.net-1")
	if got := claim(t, root, "01.1.net-1"); got != root {
		t.Errorf("after a reboot the namespace got %s", got)
	}
	own := filepath.Join(root, subdirectories, "01.2.net-2")
	if labtest.Check(t, os.MkdirAll(own, 0o700)); claim(t, root, "01.2.net-2") != own {
		t.Error("a namespace lost the subdirectory that it had")
	}
}

func TestANetworkMountIsTooLateForBoot(t *testing.T) {
	mounts := []*mountinfo.Info{
		{Mountpoint: "/", FSType: "nfs"}, {Mountpoint: "/srv", FSType: "nfs4"},
		{Mountpoint: "/srv/disk", FSType: "ext4"}, {Mountpoint: "/mnt", FSType: "fuse.sshfs"},
	}
	for dir, want := range map[string]string{"/var/lib/p": "", "/srv/p": "/srv", "/srv": "/srv", "/srv2/p": "", "/srv/disk/p": "/srv", "/mnt/p": "/mnt", "/san/p": "/san"} {
		if got := lateMountAmong(mounts, "/dev/sdb /san xfs noatime,_netdev\n#/dev/sdc /var xfs _netdev\n", dir); got != want {
			t.Errorf("%s: want %q, got %q", dir, want, got)
		}
	}
}
