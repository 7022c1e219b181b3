package fastpath

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// hooks is what is attached to one interface.
type hooks struct {
	// ours guard the interface, and recorders are on its way out.
	ours, recorders []*attachment
	// sharedTC is set if something else also runs on tc ingress.
	sharedTC bool
	// foreignXDP is the ID of somebody else's XDP program, or zero.
	foreignXDP ebpf.ProgramID
	// behindFilter is set if a tc filter runs before ours and cannot be overtaken.
	behindFilter, egressBehindFilter bool
	// ingressQdisc is set if there can be no egress program, for want of TCX and of room for clsact.
	ingressQdisc bool
}

// on returns our best attachment to a hook, or nil.
func (h hooks) on(hook policy.FastPath) *attachment {
	for _, a := range slices.Concat(h.ours, h.recorders) {
		if a.hook == hook && !a.stray {
			return a
		}
	}
	return nil
}

// attached is what the interfaces themselves report. A pin proves nothing: its interface may have
// been deleted, or moved to another namespace.
type attached struct {
	interfaces map[int]hooks
	// all holds every attachment of ours, also those that guard nothing any more.
	all []*attachment
}

func (s *attached) close() {
	for _, a := range s.all {
		a.Close()
	}
}

func (s *attached) anyAttached() bool {
	for _, h := range s.interfaces {
		if len(h.ours)+len(h.recorders) > 0 {
			return true
		}
	}
	return false
}

// readAttached looks at the interfaces that have a pin, and at those that `look` picks.
func (p *Path) readAttached(look func(*host.Interface) bool) (_ *attached, err error) {
	s := &attached{interfaces: map[int]hooks{}}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	paths, err := pinsIn(p.pin(linksDir))
	if err != nil {
		return nil, err
	}
	for _, path := range paths {
		l, err := link.LoadPinnedLink(path, nil)
		if err == nil {
			err = s.addLink(l, path)
		}
		// A writer may have unpinned it since.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("open %s: %w", path, err)
		}
	}
	pinned := map[int]bool{}
	for _, a := range s.all {
		pinned[a.ifindex] = true
	}
	// The caller's snapshot may be older than the last change to a hook.
	interfaces, err := host.ReadInterfaces()
	if err != nil {
		return nil, fmt.Errorf("list the interfaces: %w", err)
	}
	var ingressQdiscs map[int]bool
	if !p.hasTCX() {
		if ingressQdiscs, err = withIngressQdisc(); err != nil {
			return nil, err
		}
	}
	for i := range interfaces {
		if iface := &interfaces[i]; pinned[iface.Index] || !iface.Loopback && look(iface) {
			if s.interfaces[iface.Index], err = p.hooksOf(s, iface, ingressQdiscs[iface.Index]); err != nil {
				return nil, fmt.Errorf("see what is attached to %q: %w", iface.Name, err)
			}
		}
	}
	p.dispatcher().seeThrough(s.all)
	return s, nil
}

func (s *attached) addLink(l link.Link, path string) error {
	a, err := attachmentOf(l, path)
	if err != nil {
		return errors.Join(err, l.Close())
	}
	s.all = append(s.all, a)
	return nil
}

func (p *Path) hooksOf(s *attached, iface *host.Interface, ingressQdisc bool) (hooks, error) {
	h := hooks{ingressQdisc: ingressQdisc, foreignXDP: ebpf.ProgramID(cmp.Or(iface.XDP.Driver, iface.XDP.Generic, iface.XDP.Offload))}
	if h.foreignXDP != 0 {
		if a := p.linkFor(s, policy.XDP, iface.Index, h.foreignXDP); a != nil {
			h.ours, h.foreignXDP = append(h.ours, a), 0
		}
	}
	in, err := p.chainOn(s, policy.TC, iface.Index)
	h.ours, h.sharedTC, h.behindFilter = append(h.ours, in.ours...), in.shared, in.firstTaken && len(in.ours) > 0
	if err != nil || ingressQdisc {
		return h, err
	}
	out, err := p.chainOn(s, egress, iface.Index)
	h.recorders, h.egressBehindFilter = out.ours, out.firstTaken
	return h, err
}

// chain is what runs in one direction of tc.
type chain struct {
	ours   []*attachment
	shared bool
	// firstTaken is set if there is no TCX, and a filter of another kind holds priority 1.
	firstTaken bool
}

func (p *Path) chainOn(s *attached, hook policy.FastPath, ifindex int) (c chain, err error) {
	programs, err := queryTCX(hook, ifindex)
	if err != nil && !isGone(err) && kernelHasTCX() {
		return c, fmt.Errorf("list the TCX programs: %w", err)
	}
	for _, program := range programs {
		if a := p.linkFor(s, hook, ifindex, program.ID); a != nil {
			a.overtaken = c.shared
			c.ours = append(c.ours, a)
		} else {
			c.shared = true
		}
	}

	filters, err := listFilters(hook, ifindex)
	if err != nil && !isGone(err) {
		return c, fmt.Errorf("list the tc filters: %w", err)
	}
	ours := filterAttachments(hook, filters)
	c.ours, s.all = append(c.ours, ours...), append(s.all, ours...)
	c.shared = c.shared || len(filters) > len(ours)
	c.firstTaken = bestPriority(filters) > 1 && !p.hasTCX()
	return c, nil
}

// linkFor returns our link behind a program that an interface reports, or nil if it is somebody else's.
func (p *Path) linkFor(s *attached, hook policy.FastPath, ifindex int, program ebpf.ProgramID) *attachment {
	matches := func(a *attachment) bool { return a.hook == hook && a.ifindex == ifindex && a.program == program }
	if i := slices.IndexFunc(s.all, matches); i >= 0 {
		return s.all[i]
	}
	if !p.isOurProgram(program) {
		return nil
	}
	// It was pinned in a bpffs that this process does not see. Left alone, it would go on
	// enforcing an old policy.
	var links link.Iterator
	defer links.Close()
	for links.Next() {
		if a, err := attachmentOf(links.Link, ""); err == nil && matches(a) {
			links.Take()
			s.all = append(s.all, a)
			return a
		}
	}
	return nil
}

// isOurProgram goes by the program's name, which only CAP_SYS_ADMIN may ask for.
func (p *Path) isOurProgram(id ebpf.ProgramID) bool {
	const remembered = 1024
	if ours, known := p.knownPrograms[id]; known {
		return ours
	}
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return false
	}
	defer program.Close()
	info, err := program.Info()
	if err != nil {
		return false
	}
	ours := strings.HasPrefix(info.Name, programPrefix)
	if len(p.knownPrograms) >= remembered {
		clear(p.knownPrograms)
	}
	p.knownPrograms[id] = ours
	return ours
}
