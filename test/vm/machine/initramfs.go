package machine

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// initramfsPackages are the programs that tests find in a guest. With kmod the kernel
// loads modules on demand, as on a real node, so conntrack is absent until something uses it.
var initramfsPackages = []string{"busybox-static", "dash", "kmod", "iproute2", "nftables"}

// initScript hands over to the root disk if there is one, after copying Config.Files to it
// at the first boot. Otherwise it serves a shell on a virtio port.
const initScript = `#!/bin/busybox sh
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/busybox HOME=/root
/bin/busybox mkdir -p /busybox /dev /proc /sys /tmp /run /root /disk
/bin/busybox --install -s /busybox
mount -t devtmpfs dev /dev
modprobe -a virtio_pci virtio_console virtio_blk
if [ -b /dev/vda ]; then
	mount -t ext4 /dev/vda /disk
	[ -e /disk/.booted ] || for file in $(cat /files); do
		mkdir -p "/disk/${file%/*}" && cp -a "$file" "/disk/$file"
	done
	touch /disk/.booted
	exec switch_root /disk /sbin/init
fi
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t bpf bpf /sys/fs/bpf
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t tmpfs tmp /tmp
ln -s /proc/self/fd /dev/fd
ln -s /run /var/run
mkdir -p /dev/net /dev/pts
mount -t devpts pts /dev/pts
mknod /dev/net/tun c 10 200
/bin/ip link set lo up
echo '127.0.0.1 localhost' >/etc/hosts
until ls /dev/vport*p1 >/dev/null 2>&1; do sleep 0.1; done
/bin/sh <>"$(ls /dev/vport*p1)" >&0 2>&0
poweroff -f
`

// initramfs writes the archive that k boots from, with the tree under extra laid over it.
func initramfs(t testing.TB, k Kernel, extra string) string {
	t.Helper()
	programs := Programs(t, k.Arch, initramfsPackages...)
	scratch := t.TempDir()
	WriteFile(t, filepath.Join(scratch, "init"), initScript, 0o755)
	archive, err := os.Create(filepath.Join(scratch, "initramfs.cpio"))
	check(t, err)
	defer archive.Close()

	// The kernel unpacks archives that follow each other into one tree.
	add := func(dir string, files []string) {
		slices.Sort(files)
		cmd := exec.Command("cpio", "--create", "--format=newc", "--owner=0:0", "--quiet")
		cmd.Dir, cmd.Stdout, cmd.Stderr = dir, archive, os.Stderr
		cmd.Stdin = strings.NewReader(strings.Join(slices.Compact(files), "\n"))
		check(t, cmd.Run())
	}
	kernel := k.Fetch(t)
	add(programs, tree(t, programs))
	add(kernel, moduleFiles(t, kernel))
	var extraFiles []string
	if extra != "" {
		add(extra, tree(t, extra))
		extraFiles = strings.Fields(Tool(t, extra, "find", ".", "!", "-type", "d"))
	}
	WriteFile(t, filepath.Join(scratch, "files"), strings.Join(extraFiles, "\n"), 0o644)
	add(scratch, []string{"init", "files"})
	return archive.Name()
}

func tree(t testing.TB, dir string) []string {
	t.Helper()
	var files []string
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, _ fs.DirEntry, err error) error {
		if path != "." {
			files = append(files, path)
		}
		return err
	}))
	return files
}
