package host

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"strings"
	"unsafe"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// helperTable is the only table in which iptables allows its CT target.
const helperTable = "raw"

// usesConntrackHelpers is false for what cannot be read, since that must not stop the guard.
func usesConntrackHelpers() bool {
	if _, err := os.Stat("/proc/sys/net/netfilter/nf_conntrack_count"); err != nil { // The module is not loaded.
		return false
	}
	automatic, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_helper") // Linux 6.0 removed it.
	return string(automatic) == "1\n" || hasHelperObject() || hasHelperTarget() ||
		hasLegacyHelperTarget(unix.AF_INET, unix.SOL_IP, "ip_tables_names") ||
		hasLegacyHelperTarget(unix.AF_INET6, unix.SOL_IPV6, "ip6_tables_names")
}

// hasHelperObject looks for a `ct helper` object of nftables that a rule or a map refers to.
func hasHelperObject() bool {
	const helperType = 3 // NFT_OBJECT_CT_HELPER
	return anyInNftables(unix.NFT_MSG_GETOBJ, nl.NewRtAttr(unix.NFTA_OBJ_TYPE, nl.BEUint32Attr(helperType)), func(object attributes) bool {
		return object.number(unix.NFTA_OBJ_USE) != 0
	})
}

// hasHelperTarget looks for `-j CT --helper` as iptables-nft writes it.
func hasHelperTarget() bool {
	return anyInNftables(unix.NFT_MSG_GETRULE, nl.NewRtAttr(unix.NFTA_RULE_TABLE, nl.ZeroTerminated(helperTable)), func(rule attributes) bool {
		return slices.ContainsFunc(rule.nested(unix.NFTA_RULE_EXPRESSIONS), func(element netlink.Attribute) bool {
			expression := parseAttributes(element.Data)
			if expression.text(unix.NFTA_EXPR_NAME) != "target" {
				return false
			}
			target := expression.nested(unix.NFTA_EXPR_DATA)
			return target.text(unix.NFTA_TARGET_NAME) == "CT" && namesHelper(target.value(unix.NFTA_TARGET_INFO))
		})
	})
}

func anyInNftables(command int, filter *nl.RtAttr, matches func(attributes) bool) (found bool) {
	_, _ = RetryDump(func() (struct{}, error) {
		request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|command, unix.NLM_F_DUMP)
		request.Data = []nl.NetlinkRequestData{&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC, Version: nl.NFNETLINK_V0}, filter}
		return struct{}{}, request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
			found = found || matches(parseAttributes(message[nl.SizeofNfgenmsg:]))
			return true
		})
	})
	return found
}

// namesHelper reads an xt_ct_target_info.
func namesHelper(info []byte) bool {
	const helperOffset = 12
	return len(info) > helperOffset && info[helperOffset] != 0
}

// hasLegacyHelperTarget looks for `-j CT --helper` as iptables-legacy writes it.
func hasLegacyHelperTarget(family, level int, namesFile string) bool {
	// Asking for a table that is not there would make it.
	names, _ := os.ReadFile("/proc/thread-self/net/" + namesFile)
	if !slices.Contains(strings.Fields(string(names)), helperTable) {
		return false
	}
	// An xt_entry_target holds a name of 29 bytes, a revision, and then the target's own data.
	name := append([]byte("CT"), make([]byte, 27)...)
	return slices.ContainsFunc(bytes.Split(legacyRules(family, level), name)[1:], func(rest []byte) bool {
		return len(rest) > 0 && namesHelper(rest[1:])
	})
}

// legacyRules returns the entries of helperTable, or nil.
func legacyRules(family, level int) []byte {
	// From linux/netfilter_ipv4/ip_tables.h. IPv6 has the same.
	const (
		getInfo, infoSize       = 64, 84
		getEntries, entriesSize = 65, 40
		nameSize                = 32
	)
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer func() { _ = unix.Close(fd) }()
	get := func(option uintptr, buffer []byte) bool {
		copy(buffer, helperTable)
		size := uint32(len(buffer))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), option,
			uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
		return errno == 0
	}
	info := make([]byte, infoSize)
	if !get(getInfo, info) {
		return nil
	}
	size := info[infoSize-4:]
	entries := make([]byte, entriesSize+binary.NativeEndian.Uint32(size))
	if copy(entries[nameSize:], size); !get(getEntries, entries) {
		return nil
	}
	return entries[entriesSize:]
}
