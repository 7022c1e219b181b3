package fastpath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
)

// The entries of a namespace's directory. Every version keeps the meaning of the first three.
const (
	linksDir      = "links"      // a pin for each attachment
	persistentDir = "lasting"    // counters, events, audited sources and the record of flows
	currentDir    = "current"    // the generation in use
	nextDir       = "next"       // a generation that is being put in
	dispatcherDir = "dispatcher" // what the XDP links hold
	// refusalNote says why the kernel refused the program, for `status` in another process.
	refusalNote = "refusal"
)

const dirMode = 0o700

func unavailable(format string, args ...any) error {
	return fmt.Errorf("the eBPF fast path is %w: %w", layer.ErrUnavailable, fmt.Errorf(format, args...))
}

// probe says why nothing could be loaded and pinned, or returns nil.
func (p *Path) probe() error {
	if err := probeSyscall(); err != nil {
		return err
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(p.bpffs, &stat); err != nil || uint32(stat.Type) != unix.BPF_FS_MAGIC {
		return unavailable("no bpffs is mounted on %q; run `mount -t bpf bpf %[1]s`, or name another with --bpffs", p.bpffs)
	}
	if stat.Flags&unix.ST_RDONLY != 0 {
		return unavailable("the bpffs on %q is read-only; mount it writable, or name another with --bpffs", p.bpffs)
	}
	if isContainerInit() {
		if mounts, err := os.ReadFile("/proc/self/mountinfo"); err == nil && isPrivateMount(string(mounts), p.bpffs) {
			return unavailable("the bpffs on %q is private to this container, so the guard would vanish with it; "+
				"mount the host's, with mountPropagation HostToContainer (Docker: rslave)", p.bpffs)
		}
	}
	return nil
}

func probeSyscall() error {
	// An LPM trie, because an unprivileged process may be allowed simpler maps.
	trie, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.LPMTrie, KeySize: 8, ValueSize: 1, MaxEntries: 1, Flags: unix.BPF_F_NO_PREALLOC})
	switch {
	case err == nil:
		return trie.Close()
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES):
		return unavailable("the kernel refuses the bpf system call; run as root or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN, " +
			"outside any seccomp or security policy that forbids it, or set fastPath to none")
	case errors.Is(err, unix.ENOSYS), errors.Is(err, ebpf.ErrNotSupported):
		return unavailable("this kernel has no eBPF, or a security module or seccomp refuses it; allow it, or set fastPath to none")
	}
	return fmt.Errorf("try the bpf system call: %w", err)
}

// isContainerInit reports whether this process's mount namespace ends when it does.
func isContainerInit() bool {
	const initialPIDNamespace = 0xEFFFFFFC
	var stat unix.Stat_t
	return os.Getpid() == 1 && unix.Stat("/proc/self/ns/pid", &stat) == nil && stat.Ino != initialPIDNamespace
}

// isPrivateMount reports whether the bpffs that holds path has no peer or master in another mount namespace.
func isPrivateMount(mountinfo, path string) bool {
	const mountPointField, firstOptionalField = 4, 6
	private := false
	for line := range strings.Lines(mountinfo) {
		mount, filesystem, _ := strings.Cut(line, " - ")
		fields := strings.Fields(mount)
		if len(fields) < firstOptionalField || !strings.HasPrefix(filesystem, "bpf ") ||
			!strings.HasPrefix(path+"/", fields[mountPointField]+"/") {
			continue
		}
		// A later mount covers an earlier one.
		private = !slices.ContainsFunc(fields[firstOptionalField:], func(field string) bool {
			return strings.HasPrefix(field, "master:") || strings.HasPrefix(field, "shared:")
		})
	}
	return private
}

// writeNote pins a text, since a bpffs holds no ordinary files.
func writeNote(path string, text []byte) error {
	note, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "portguard_note", Type: ebpf.Array, KeySize: 4, ValueSize: uint32(len(text)), MaxEntries: 1,
		Contents: []ebpf.MapKV{{Key: uint32(0), Value: text}},
	})
	if err != nil {
		return fmt.Errorf("make the note %s: %w", path, err)
	}
	defer note.Close()
	// Renaming leaves no moment without a note.
	aside := path + "-new"
	if err := errors.Join(os.RemoveAll(aside), note.Pin(aside)); err != nil {
		return err
	}
	return os.Rename(aside, path)
}

// readNote returns "" if there is none.
func readNote(path string) string {
	note, err := ebpf.LoadPinnedMap(path, nil)
	if err != nil {
		return ""
	}
	defer note.Close()
	text, _ := note.LookupBytes(uint32(0))
	return string(text)
}

// pinsIn lists a directory; one that is missing is empty.
func pinsIn(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
		return nil, fmt.Errorf("list the pins: %w", err)
	}
	paths := make([]string, len(entries))
	for i, entry := range entries {
		paths[i] = filepath.Join(dir, entry.Name())
	}
	return paths, nil
}

// removeAllBut unpins everything in dir that is not named.
func removeAllBut(dir string, keep ...string) error {
	paths, err := pinsIn(dir)
	for _, path := range paths {
		if !slices.Contains(keep, filepath.Base(path)) {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	return err
}
