package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Process is a process that holds a socket.
type Process struct {
	PID int `json:"pid"`
	// Name is whatever the process chose to call itself: quote it.
	Name string `json:"name"`
}

// Arguments returns the process's command line, or nothing if it has ended.
func (p Process) Arguments() []string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.PID))
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == 0 })
}

// Owners finds, by inode, a process that holds each socket: the one with the lowest ID, but init
// only as a last resort, since it also holds the sockets that it hands to services.
// denied is set if some processes could not be looked into.
func Owners(sockets []Socket) (owners map[uint32]Process, denied bool) {
	wanted := map[string]uint32{}
	for _, socket := range sockets {
		if socket.Inode != 0 {
			wanted[fmt.Sprintf("socket:[%d]", socket.Inode)] = socket.Inode
		}
	}
	owners = map[uint32]Process{}
	for _, pid := range processIDs() {
		if len(wanted) == 0 {
			return owners, false
		}
		dir := fmt.Sprintf("/proc/%d/", pid)
		files, err := os.ReadDir(dir + "fd")
		denied = denied || errors.Is(err, fs.ErrPermission)
		for _, file := range files {
			target, err := os.Readlink(dir + "fd/" + file.Name())
			denied = denied || errors.Is(err, fs.ErrPermission)
			if inode, ok := wanted[target]; ok {
				name, _ := os.ReadFile(dir + "comm")
				owners[inode] = Process{PID: pid, Name: strings.TrimSuffix(string(name), "\n")}
				delete(wanted, target)
			}
		}
	}
	return owners, denied && len(wanted) > 0
}

// processIDs lists the processes in ascending order, with init last.
func processIDs() []int {
	entries, _ := os.ReadDir("/proc")
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != 1 {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	return append(pids, 1)
}
