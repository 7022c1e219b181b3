//go:build soak

package soak

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/pin"
	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"portguard/internal/lab/labtest"
)

// object names a BPF object. The kernel does not reuse an ID until it runs out of them.
type object struct {
	kind string
	id   uint32
}

// objects holds each BPF object that was ever seen to be the guard's, and whether it may still exist.
// Other programs use the kernel too, so a count of all its objects would say nothing.
type objects map[object]bool

func filesIn(bpffs string) (paths []string) {
	// The daemon may be changing the directory, so whatever vanishes meanwhile is passed over.
	_ = filepath.WalkDir(bpffs, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}

// inodesIn also tells a pin from the one that it has replaced.
func inodesIn(bpffs string) (inodes []uint64) {
	for _, path := range filesIn(bpffs) {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat) // One that has vanished is a change too.
		inodes = append(inodes, stat.Ino)
	}
	return inodes
}

// note records what is pinned, and the programs and maps to which that leads.
func (o objects) note(bpffs string) {
	for _, path := range filesIn(bpffs) {
		pinned, err := pin.Load(path, nil)
		if err != nil {
			continue
		}
		switch pinned := pinned.(type) {
		case *ebpf.Map:
			if info, err := pinned.Info(); err == nil {
				id, _ := info.ID()
				o[object{"map", uint32(id)}] = true
			}
		case *ebpf.Program:
			o.noteProgram(pinned)
		case link.Link:
			if info, err := pinned.Info(); err == nil {
				o[object{"link", uint32(info.ID)}] = true
				if program, err := ebpf.NewProgramFromID(info.Program); err == nil {
					o.noteProgram(program)
					_ = program.Close()
				}
			}
		}
		_ = pinned.Close()
	}
}

func (o objects) noteProgram(program *ebpf.Program) {
	info, err := program.Info()
	if err != nil {
		return
	}
	id, _ := info.ID()
	o[object{"program", uint32(id)}] = true
	maps, _ := info.MapIDs()
	for _, id := range maps {
		o[object{"map", uint32(id)}] = true
	}
}

// alive asks the kernel how many of the objects still exist.
func (o objects) alive() (count int) {
	for item, mayExist := range o {
		if !mayExist {
			continue
		}
		var handle io.Closer
		var err error
		switch item.kind {
		case "map":
			handle, err = ebpf.NewMapFromID(ebpf.MapID(item.id))
		case "program":
			handle, err = ebpf.NewProgramFromID(ebpf.ProgramID(item.id))
		default:
			handle, err = link.NewFromID(link.ID(item.id))
		}
		if err == nil {
			_ = handle.Close()
		}
		if o[item] = !errors.Is(err, fs.ErrNotExist); o[item] {
			count++
		}
	}
	return count
}

// usage is what the daemon and its guard hold.
type usage struct{ Descriptors, Pins, BPFObjects, NftablesObjects, StateFiles, ResidentKiB int }

// usage returns the least of several readings, since the kernel and the daemon free things a little late.
func (n *node) usage() usage {
	for n.edits%shapes != 0 { // Only policies of one shape can be compared.
		n.reload()
	}
	least := n.readUsage()
	for range 10 {
		time.Sleep(100 * time.Millisecond)
		now := n.readUsage()
		least = usage{
			min(least.Descriptors, now.Descriptors), min(least.Pins, now.Pins), min(least.BPFObjects, now.BPFObjects),
			min(least.NftablesObjects, now.NftablesObjects), min(least.StateFiles, now.StateFiles), min(least.ResidentKiB, now.ResidentKiB),
		}
	}
	return least
}

func (n *node) readUsage() usage {
	n.objects.note(n.bpffs) // An earlier look may have met a change half-way.
	process := fmt.Sprint("/proc/", n.daemon.Cmd.Process.Pid)
	descriptors, err1 := os.ReadDir(process + "/fd")
	status, err2 := os.ReadFile(process + "/status")
	// Anonymous memory is what could leak. The rest is the binary, which the kernel pages in and out.
	_, resident, _ := strings.Cut(string(status), "RssAnon:")
	u := usage{
		Descriptors: len(descriptors), Pins: len(filesIn(n.bpffs)), BPFObjects: n.objects.alive(),
		NftablesObjects: n.nftablesObjects(), StateFiles: len(filesIn(filepath.Join(n.dir, "state"))),
	}
	_, err3 := fmt.Sscan(resident, &u.ResidentKiB)
	labtest.Check(n.t, err1, err2, err3)
	return u
}

// nftablesObjects counts the table's chains, sets and counters.
func (n *node) nftablesObjects() int {
	conn, err := nftables.New(nftables.WithNetNSFd(n.FD()))
	labtest.Check(n.t, err)
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "portguard"}
	chains, err1 := conn.ListChains()
	sets, err2 := conn.GetSets(table)
	counters, err3 := conn.GetObjects(table)
	labtest.Check(n.t, err1, err2, err3)
	return len(chains) + len(sets) + len(counters)
}

// checkNoGrowth compares what is held now with what was held when the daemon was warm.
func (n *node) checkNoGrowth(warm usage) {
	now := n.usage()
	// The collector lets the heap swing, and it is what unmaps an old program's constants, so a few of
	// those maps can linger. A leak would leave one for every reload.
	const lingering = 4
	if now.Descriptors > warm.Descriptors || now.Pins > warm.Pins || now.BPFObjects > warm.BPFObjects+lingering ||
		now.NftablesObjects > warm.NftablesObjects || now.StateFiles > warm.StateFiles || now.ResidentKiB > warm.ResidentKiB*3/2 {
		n.t.Errorf("the guard grew from %+v to %+v", warm, now)
	}
}
