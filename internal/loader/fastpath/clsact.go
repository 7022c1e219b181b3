package fastpath

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/host"
	"portguard/internal/policy"
)

const (
	// firstHandle stays clear of handle 1, which Cilium replaces whoever owns it.
	firstHandle = 0x7067
	// qdiscOwnerName is our filter's name where we also made the qdisc, and so must remove it.
	qdiscOwnerName = programPrefix + "+qdisc"
)

var filterParents = map[policy.FastPath]uint32{policy.TC: netlink.HANDLE_MIN_INGRESS, egress: netlink.HANDLE_MIN_EGRESS}

// clsactFilter holds the program on kernels without TCX.
type clsactFilter struct{ netlink.BpfFilter }

func (f *clsactFilter) Close() error { return nil }

func (f *clsactFilter) Update(program *ebpf.Program) error {
	f.Fd = program.FD()
	return netlink.FilterReplace(&f.BpfFilter)
}

func (f *clsactFilter) detach() error {
	f.Fd = -1
	if err := netlink.FilterDel(&f.BpfFilter); err != nil && !isGone(err) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete the tc filter: %w", err)
	}
	if f.Name != qdiscOwnerName {
		return nil
	}
	for hook := range filterParents {
		if others, err := listFilters(hook, f.LinkIndex); err != nil || len(others) > 0 {
			return err
		}
	}
	if err := netlink.QdiscDel(clsactQdisc(f.LinkIndex)); err != nil && !isGone(err) {
		return fmt.Errorf("delete the clsact qdisc: %w", err)
	}
	return nil
}

func clsactQdisc(ifindex int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: ifindex, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

// listFilters gives them in the order in which they run.
func listFilters(hook policy.FastPath, ifindex int) ([]netlink.Filter, error) {
	return host.RetryDump(func() ([]netlink.Filter, error) {
		return netlink.FilterList(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: ifindex}}, filterParents[hook])
	})
}

// withIngressQdisc returns the interfaces on which the older `ingress` qdisc has the place of clsact.
// It takes a filter for egress without complaint, and runs it on ingress.
func withIngressQdisc() (map[int]bool, error) {
	qdiscs, err := host.RetryDump(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("list the qdiscs: %w", err)
	}
	found := map[int]bool{}
	for _, qdisc := range qdiscs {
		if qdisc.Type() == "ingress" {
			found[qdisc.Attrs().LinkIndex] = true
		}
	}
	return found, nil
}

func ownFilter(filter netlink.Filter) (*netlink.BpfFilter, bool) {
	bpf, ok := filter.(*netlink.BpfFilter)
	return bpf, ok && strings.HasPrefix(bpf.Name, programPrefix)
}

// bestPriority is the first that a filter of our kind can have. Within one priority, the newest runs first.
func bestPriority(filters []netlink.Filter) uint16 {
	best := uint16(1)
	for _, filter := range filters {
		if attrs := filter.Attrs(); attrs.Priority == best && (filter.Type() != "bpf" || attrs.Protocol != unix.ETH_P_ALL) {
			best++
		}
	}
	return best
}

// filterAttachments picks ours out of the filters on a hook.
func filterAttachments(hook policy.FastPath, filters []netlink.Filter) (ours []*attachment) {
	best := bestPriority(filters)
	front := slices.IndexFunc(filters, func(f netlink.Filter) bool { return f.Attrs().Priority == best })
	for i, filter := range filters {
		if bpf, own := ownFilter(filter); own {
			ours = append(ours, &attachment{
				anchor: &clsactFilter{*bpf}, hook: hook, ifindex: bpf.LinkIndex,
				program: ebpf.ProgramID(bpf.Id), overtaken: i != front,
			})
		}
	}
	return ours
}

func attachFilter(hook policy.FastPath, ifindex int, program *ebpf.Program) (anchor, error) {
	filter := &clsactFilter{netlink.BpfFilter{Fd: program.FD(), Name: qdiscOwnerName, DirectAction: true}}
	if err := netlink.QdiscAdd(clsactQdisc(ifindex)); errors.Is(err, unix.EEXIST) {
		filter.Name = programPrefix
	} else if err != nil {
		return nil, fmt.Errorf("add a clsact qdisc: %w", err)
	}
	filters := map[policy.FastPath][]netlink.Filter{}
	for direction := range filterParents {
		var err error
		if filters[direction], err = listFilters(direction, ifindex); err != nil {
			return nil, fmt.Errorf("list the tc filters: %w", err)
		}
	}
	others := filters[hook]
	filter.FilterAttrs = netlink.FilterAttrs{
		LinkIndex: ifindex, Parent: filterParents[hook], Protocol: unix.ETH_P_ALL,
		Priority: bestPriority(others), Handle: firstHandle,
	}
	for slices.ContainsFunc(others, func(f netlink.Filter) bool { return f.Attrs().Handle == filter.Handle }) {
		filter.Handle++
	}
	for _, other := range slices.Concat(filters[policy.TC], filters[egress]) {
		if bpf, own := ownFilter(other); own && bpf.Name == qdiscOwnerName {
			filter.Name = qdiscOwnerName
		}
	}
	if err := netlink.FilterAdd(&filter.BpfFilter); err != nil {
		return nil, errors.Join(fmt.Errorf("add a tc filter: %w", err), filter.detach())
	}
	return filter, nil
}
