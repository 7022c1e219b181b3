package fastpath

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// egress is the hook of the program that records this side's flows. It is tc's other direction.
const egress policy.FastPath = "egress"

var tcxTypes = map[policy.FastPath]ebpf.AttachType{policy.TC: ebpf.AttachTCXIngress, egress: ebpf.AttachTCXEgress}

// attachment is a program of ours on one hook of one interface.
type attachment struct {
	anchor
	hook    policy.FastPath
	ifindex int
	program ebpf.ProgramID
	// overtaken is set if another program has been placed ahead, and attaching afresh would repair that.
	overtaken bool
	// stray is set for a link that is pinned somewhere else, such as another bpffs.
	stray bool
	// dispatched is set if the program runs behind the dispatcher.
	dispatched bool
}

// anchor is what holds a program on a hook: a pinned link, or a clsact filter.
type anchor interface {
	// Update switches to another program between two packets.
	Update(*ebpf.Program) error
	detach() error
	Close() error
}

// pinnedLink is a TCX or XDP link.
type pinnedLink struct {
	link.Link
	path string // empty for a stray
}

func (l pinnedLink) detach() error {
	// Unpinning alone would leave the program running for as long as a reader has the link open.
	err := l.Detach()
	if l.path == "" {
		return err
	}
	return os.RemoveAll(l.path)
}

// attachmentOf describes a link, which may be one whose interface is gone.
func attachmentOf(l link.Link, path string) (*attachment, error) {
	info, err := l.Info()
	if err != nil {
		return nil, fmt.Errorf("identify a link: %w", err)
	}
	a := &attachment{anchor: pinnedLink{l, path}, program: info.Program, stray: path == ""}
	if tcx := info.TCX(); tcx != nil {
		a.hook, a.ifindex = policy.TC, int(tcx.Ifindex)
		if ebpf.AttachType(tcx.AttachType) == ebpf.AttachTCXEgress {
			a.hook = egress
		}
	} else if xdp := info.XDP(); xdp != nil {
		a.hook, a.ifindex = policy.XDP, int(xdp.Ifindex)
	}
	return a, nil
}

// attach puts a program first on a hook.
func (p *Path) attach(hook policy.FastPath, ifindex int, program *ebpf.Program) (anchor, error) {
	var l link.Link
	var err error
	switch {
	case hook == policy.XDP:
		if program, err = p.dispatcher().pointAt(program); err != nil {
			return nil, err
		}
		defer program.Close()
		l, err = link.AttachXDP(link.XDPOptions{Program: program, Interface: ifindex, Flags: link.XDPDriverMode})
	case p.hasTCX():
		l, err = link.AttachTCX(link.TCXOptions{Program: program, Interface: ifindex, Attach: tcxTypes[hook], Anchor: link.Head()})
	default:
		return attachFilter(hook, ifindex, program)
	}
	if err != nil {
		return nil, err
	}
	pinned := pinnedLink{Link: l}
	info, err := l.Info()
	if err == nil {
		// Interface names may hold dots, which a bpffs refuses.
		pinned.path = filepath.Join(p.pin(linksDir), fmt.Sprintf("%s-%d-%d", hook, ifindex, info.ID))
		err = errors.Join(os.MkdirAll(p.pin(linksDir), dirMode), l.Pin(pinned.path))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("pin the link: %w", err), l.Close())
	}
	return pinned, nil
}

func (p *Path) hasTCX() bool { return !p.avoidTCX && kernelHasTCX() }

func kernelHasTCX() bool {
	const loopbackIndex = 1
	_, err := queryTCX(policy.TC, loopbackIndex)
	return err == nil
}

// queryTCX lists an interface's TCX programs in the order in which they run.
func queryTCX(hook policy.FastPath, ifindex int) ([]link.AttachedProgram, error) {
	for {
		result, err := link.QueryPrograms(link.QueryOptions{Target: ifindex, Attach: tcxTypes[hook]})
		if err == nil {
			return result.Programs, nil
		}
		// ENOSPC means that a program was added between counting and listing them.
		if !errors.Is(err, unix.ENOSPC) {
			return nil, err
		}
	}
}

// isGone reports whether an interface was deleted after it was listed.
func isGone(err error) bool { return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOLINK) }
