package lab

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// BPFFS is a BPF file system of its own, on a temporary directory.
type BPFFS struct {
	Path string
}

// MountBPFFS mounts an empty BPF file system.
func MountBPFFS() (*BPFFS, error) {
	path, err := os.MkdirTemp("", "portguard-bpffs-")
	if err != nil {
		return nil, err
	}
	if err := unix.Mount("bpf", path, "bpf", 0, "mode=0700"); err != nil {
		return nil, errors.Join(fmt.Errorf("mount a BPF file system on %s: %w", path, err), os.Remove(path))
	}
	return &BPFFS{Path: path}, nil
}

// Close unmounts the file system, which releases all that is pinned in it, and removes the directory.
func (b *BPFFS) Close() error {
	if err := unix.Unmount(b.Path, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", b.Path, err)
	}
	return os.Remove(b.Path)
}
