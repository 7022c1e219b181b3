package machine

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// imagePackages serve both the systemd test and the Kubernetes node, so that one image is built.
const imagePackages = "systemd,systemd-sysv,udev,dbus,kmod,iproute2,nftables,openssh-server,procps,curl,bpftool," +
	"iptables,conntrack,ipset,containerd,runc,containernetworking-plugins"

// imageSetup runs in the new root. Root has no password: only the test's own namespace can reach the guest.
var imageSetup = fmt.Sprintf(`set -e
echo node >etc/hostname
echo '127.0.0.1 localhost node' >etc/hosts
: >etc/resolv.conf
cat >etc/systemd/network/eth0.network <<END
%sEND
sed -i 's/^root:[^:]*:/root::/' etc/shadow
printf 'PermitRootLogin yes\nPermitEmptyPasswords yes\nUsePAM no\nMaxSessions 100\n' >etc/ssh/sshd_config.d/test.conf
systemctl --root=. enable systemd-networkd.service
systemctl --root=. disable containerd.service
systemctl --root=. mask systemd-networkd-wait-online.service apt-daily.timer apt-daily-upgrade.timer \
	dpkg-db-backup.timer e2scrub_reap.service getty.target systemd-logind.service
`, networkFile(Guest4, Guest6))

func networkFile(v4, v6 netip.Addr) string {
	return fmt.Sprintf(`[Match]
Name=eth0
[Network]
Address=%s/24
Address=%s/64
Gateway=%s
Gateway=%s
IPv6AcceptRA=no
IPv6DuplicateAddressDetection=0
`, v4, v6, Peer4, Peer6)
}

// Extras is what a disk has beyond the usual.
type Extras struct {
	Packages []string
	// Setup is a script that runs in the new root's folder.
	Setup string
}

// RootImage returns the path of a Debian 12 disk for the amd64 kernels. Building it needs root.
func RootImage(t testing.TB) string {
	t.Helper()
	return Extras{}.Image(t)
}

// Image is RootImage with the extras.
func (e Extras) Image(t testing.TB) string {
	t.Helper()
	packages, setup := strings.Join(append([]string{imagePackages}, e.Packages...), ","), imageSetup+e.Setup
	var modules []string
	for _, k := range []Kernel{Linux61, Linux612} {
		dir := k.Fetch(t)
		modules = append(modules, filepath.Join(dir, "lib", "modules", kernelVersion(t, dir)))
	}
	dir := Cached(t, "root", []any{packages, setup, modules}, func(dir string) {
		root := filepath.Join(dir, "root")
		// With a mount namespace of its own, an interrupted build leaves nothing mounted.
		Tool(t, "", "unshare", "--mount", "mmdebstrap", "--mode=root", "--variant=apt", "--include="+packages,
			"--dpkgopt=force-unsafe-io", `--aptopt=Acquire::Retries "3"`, "bookworm", root, aptSources(t))
		Tool(t, root, "sh", "-c", setup)
		check(t, os.MkdirAll(filepath.Join(root, "usr/lib/modules"), 0o755))
		Tool(t, root, "cp", append([]string{"--archive", "--link", "--target-directory=usr/lib/modules"}, modules...)...)
		Tool(t, dir, "mke2fs", "-q", "-t", "ext4", "-d", root, "root.img", "4G")
		check(t, os.RemoveAll(root))
	})
	return filepath.Join(dir, "root.img")
}
