package conformance

import (
	"errors"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

// standIn is an eBPF program that plays a CNI's, and counts the packets that it sees.
type standIn struct {
	*ebpf.Program
	n    *node
	seen *ebpf.Map
}

// What a stand-in does with every packet. Returning TC_ACT_OK skips the programs behind it.
var (
	acceptAll = asm.Instructions{asm.Mov.Imm(asm.R0, int32(netlink.TC_ACT_OK))}
	xdpPass   = asm.Instructions{asm.Mov.Imm(asm.R0, 2)}
)

func redirectTo(w *wire) asm.Instructions {
	return asm.Instructions{asm.Mov.Imm(asm.R1, int32(w.Index)), asm.Mov.Imm(asm.R2, 0), asm.FnRedirect.Call()}
}

func (n *node) standIn(kind ebpf.ProgramType, verdict asm.Instructions) *standIn {
	n.t.Helper()
	seen := labtest.Keep(n.t, func() (*ebpf.Map, error) {
		return ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	})
	code := asm.Instructions{asm.LoadMapValue(asm.R1, seen.FD(), 0), asm.Mov.Imm(asm.R2, 1), asm.StoreXAdd(asm.R1, asm.R2, asm.DWord)}
	code = append(append(code, verdict...), asm.Return())
	program := labtest.Keep(n.t, func() (*ebpf.Program, error) {
		return ebpf.NewProgram(&ebpf.ProgramSpec{Name: "stand_in", Type: kind, Instructions: code, License: "MIT"})
	})
	return &standIn{Program: program, n: n, seen: seen}
}

func (s *standIn) count() (packets int) {
	s.n.t.Helper()
	var value uint64
	s.n.must(s.seen.Lookup(uint32(0), &value))
	return int(value)
}

// sees checks the verdicts, and that the stand-in sees each packet that passes.
func (s *standIn) sees(wants ...want) {
	s.n.t.Helper()
	for _, w := range wants {
		before := s.count()
		s.n.expect(w)
		// The fallback drops a packet only after tc has seen it.
		if got, shown := s.count() > before, w.action != policy.Drop || !s.n.hasFastPath(); got != shown {
			s.n.t.Errorf("%s: the other program saw it: %t", w.name, got)
		}
	}
}

func clsact(w *wire) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: w.Index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0),
	}}
}

// attachFilter attaches in the way of kernels before 6.6. Cilium takes priority 1; 0 lets the kernel pick the front.
func (s *standIn) attachFilter(w *wire, priority uint16) {
	s.n.t.Helper()
	if err := s.n.Netlink.QdiscAdd(clsact(w)); !errors.Is(err, unix.EEXIST) {
		s.n.must(err)
	}
	s.n.must(s.n.Netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: w.Index, Parent: netlink.HANDLE_MIN_INGRESS, Handle: 1, Priority: priority, Protocol: unix.ETH_P_ALL,
		},
		Fd: s.FD(), Name: "stand-in", DirectAction: true,
	}))
}

// attach uses TCX at the anchor, or else the filter that Cilium would.
func (s *standIn) attach(w *wire, anchor link.Anchor) {
	s.n.t.Helper()
	if !s.n.hasTCX() {
		s.attachFilter(w, 1)
		return
	}
	labtest.Keep(s.n.t, func() (link.Link, error) {
		return lab.Get(s.n.Namespace, func() (link.Link, error) {
			return link.AttachTCX(link.TCXOptions{Interface: w.Index, Program: s.Program, Attach: ebpf.AttachTCXIngress, Anchor: anchor})
		})
	})
}

func (n *node) queryTCX(index int) (*link.QueryResult, error) {
	return lab.Get(n.Namespace, func() (*link.QueryResult, error) {
		return link.QueryPrograms(link.QueryOptions{Target: index, Attach: ebpf.AttachTCXIngress})
	})
}

func (n *node) hasTCX() bool {
	const loopback = 1
	_, err := n.queryTCX(loopback)
	return err == nil
}

// programs returns the IDs of the programs on a wire's XDP and tc ingress hooks.
func (w *wire) programs() (ids []ebpf.ProgramID) {
	w.n.t.Helper()
	device, err := w.n.Netlink.LinkByIndex(w.Index)
	w.n.must(err)
	if xdp := device.Attrs().Xdp; xdp != nil && xdp.Attached {
		ids = append(ids, ebpf.ProgramID(xdp.ProgId))
	}
	if attached, err := w.n.queryTCX(w.Index); err == nil {
		for _, program := range attached.Programs {
			ids = append(ids, program.ID)
		}
	}
	filters, err := w.n.Netlink.FilterList(device, netlink.HANDLE_MIN_INGRESS)
	w.n.must(err)
	for _, filter := range filters {
		if bpf, ok := filter.(*netlink.BpfFilter); ok {
			ids = append(ids, ebpf.ProgramID(bpf.Id))
		}
	}
	return ids
}

func (s *standIn) id() ebpf.ProgramID {
	s.n.t.Helper()
	info, err := s.Info()
	s.n.must(err)
	id, _ := info.ID()
	return id
}
