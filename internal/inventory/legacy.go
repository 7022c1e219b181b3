package inventory

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// legacyFamily is iptables-legacy for one IP version.
type legacyFamily struct {
	program, tablesFile string
	domain, level       int
	// offsetsAt is where an ipt_entry or ip6t_entry holds the offsets of its target and of the next entry.
	offsetsAt int
}

var legacyFamilies = []legacyFamily{
	{"iptables-legacy", "ip_tables_names", unix.AF_INET, unix.SOL_IP, 88},
	{"ip6tables-legacy", "ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6, 140},
}

// has asks /proc, since asking for a table would make the kernel create it.
func (f legacyFamily) has(table string) bool {
	names, _ := os.ReadFile("/proc/thread-self/net/" + f.tablesFile)
	return slices.Contains(strings.Fields(string(names)), table)
}

// readFilter returns INPUT and the user's chains of the filter table. The layouts are those of linux/netfilter_ipv4/ip_tables.h.
func (f legacyFamily) readFilter() (map[string]filterChain, error) {
	const (
		getInfo, getEntries       = 64, 65
		infoSize, entriesHeadSize = 84, 40
		inputAt, inputPolicyAt    = 40, 60
		sizeInInfo, sizeInEntries = 80, 32
	)
	socket, err := unix.Socket(f.domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(socket) }()
	get := func(option uintptr, buffer []byte) error {
		copy(buffer, "filter")
		size := uint32(len(buffer))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), uintptr(f.level), option,
			uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 {
			return fmt.Errorf("read the filter table of %s: %w", f.program, errno)
		}
		return nil
	}
	info := make([]byte, infoSize)
	if err := get(getInfo, info); err != nil {
		return nil, err
	}
	number := func(at int) int { return int(binary.NativeEndian.Uint32(info[at:])) }
	entries := make([]byte, entriesHeadSize+number(sizeInInfo))
	copy(entries[sizeInEntries:], info[sizeInInfo:])
	if err := get(getEntries, entries); err != nil {
		return nil, err
	}
	return f.parseChains(entries[entriesHeadSize:], number(inputAt), number(inputPolicyAt))
}

// parseChains takes the offsets of INPUT's first entry and of its last, which is its policy.
func (f legacyFamily) parseChains(entries []byte, input, inputPolicy int) (map[string]filterChain, error) {
	const nameAt, dataAt, verdictDrop = 2, 32, -1
	chains, starts, jumps := map[string]filterChain{}, map[int]string{input: "INPUT"}, map[string][]int{}
	name := ""
	for at := 0; at+f.offsetsAt+4 <= len(entries); {
		target, next := at+int(binary.NativeEndian.Uint16(entries[at+f.offsetsAt:])), at+int(binary.NativeEndian.Uint16(entries[at+f.offsetsAt+2:]))
		if next > len(entries) || next < target+dataAt {
			return nil, errors.New("the filter table of " + f.program + " has an unknown layout")
		}
		if starts[at] != "" {
			name = starts[at]
		}
		kind, data := unix.ByteSliceToString(entries[target+nameAt:target+dataAt]), entries[target+dataAt:next]
		switch verdict := int32(binary.NativeEndian.Uint32(padded(data, 4))); {
		case kind == "ERROR": // It heads a user's chain.
			starts[next] = unix.ByteSliceToString(data)
		case kind == "REJECT" || kind == "" && verdict == verdictDrop:
			chains[name] = filterChain{drops: true}
		case kind == "" && verdict >= 0:
			jumps[name] = append(jumps[name], int(verdict))
		}
		if at == inputPolicy {
			name = ""
		}
		at = next
	}
	for name, targets := range jumps {
		chain := chains[name]
		for _, target := range targets {
			if starts[target] != "" { // A rule with no target jumps to the next one.
				chain.jumps = append(chain.jumps, starts[target])
			}
		}
		chains[name] = chain
	}
	return chains, nil
}
