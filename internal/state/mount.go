package state

import (
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// networkFilesystems holds the types that systemd mounts after the network.
var networkFilesystems = strings.Fields("afs ceph cifs davfs gfs gfs2 glusterfs lustre ncp ncpfs nfs nfs4 ocfs2 orangefs pvfs2 smb3 smbfs sshfs")

// LateMount names a mount above a directory that needs the network, and so comes after the boot unit. It is empty if there is none.
func LateMount(dir string) string {
	mounts, _ := mountinfo.GetMounts(nil)
	fstab, _ := os.ReadFile("/etc/fstab")
	return lateMountAmong(mounts, string(fstab), dir)
}

func lateMountAmong(mounts []*mountinfo.Info, fstab, dir string) string {
	var late []string
	for _, mount := range mounts {
		if slices.Contains(networkFilesystems, strings.TrimPrefix(mount.FSType, "fuse.")) {
			late = append(late, mount.Mountpoint)
		}
	}
	// The kernel does not show this option, which marks a disk such as an iSCSI one.
	for line := range strings.Lines(fstab) {
		if fields := strings.Fields(line); len(fields) > 3 && fields[0][0] != '#' && slices.Contains(strings.Split(fields[3], ","), "_netdev") {
			late = append(late, fields[1])
		}
	}
	// The root matches no directory here: the initramfs has mounted it, whatever it is.
	if i := slices.IndexFunc(late, func(mountpoint string) bool { return strings.HasPrefix(dir+"/", mountpoint+"/") }); i >= 0 {
		return late[i]
	}
	return ""
}
