package fastpath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// dispatcher is the program that every XDP link holds. It jumps to the program in its slot, so a
// change never reaches the driver: several restart their queues when a link is updated.
// It is the same in every version.
type dispatcher struct{ dir string }

func (d dispatcher) programPin() string { return filepath.Join(d.dir, "program") }

// The kernel empties the slot when it is no longer pinned.
func (d dispatcher) slotPin() string { return filepath.Join(d.dir, "slot") }

// read returns the dispatcher's ID and that of the program in its slot, or zeros if it is not whole.
func (d dispatcher) read() (self, target ebpf.ProgramID) {
	program, err := ebpf.LoadPinnedProgram(d.programPin(), nil)
	if err != nil {
		return 0, 0
	}
	defer program.Close()
	slot, err := ebpf.LoadPinnedMap(d.slotPin(), nil)
	if err != nil {
		return 0, 0
	}
	defer slot.Close()
	if slot.Lookup(uint32(0), &target) != nil {
		return 0, 0
	}
	self, _ = programID(program)
	return self, target
}

// pointAt switches every link that holds the dispatcher, and returns it for those that do not yet.
func (d dispatcher) pointAt(target *ebpf.Program) (*ebpf.Program, error) {
	slot, err := ebpf.LoadPinnedMap(d.slotPin(), nil)
	if errors.Is(err, fs.ErrNotExist) {
		slot, err = d.newSlot()
	}
	if err != nil {
		return nil, fmt.Errorf("open the XDP dispatcher's slot: %w", err)
	}
	defer slot.Close()
	program, err := ebpf.LoadPinnedProgram(d.programPin(), nil)
	if errors.Is(err, fs.ErrNotExist) {
		program, err = d.newProgram(slot)
	}
	if err == nil {
		err = slot.Put(uint32(0), target)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("switch the XDP dispatcher: %w", err), program.Close())
	}
	return program, nil
}

func (d dispatcher) newSlot() (*ebpf.Map, error) {
	// A program that is left would jump through the slot that was lost.
	if err := errors.Join(os.RemoveAll(d.dir), os.MkdirAll(d.dir, dirMode)); err != nil {
		return nil, err
	}
	slot, err := ebpf.NewMap(&ebpf.MapSpec{Name: "portguard_slot", Type: ebpf.ProgramArray, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	if err != nil {
		return nil, err
	}
	if err := slot.Pin(d.slotPin()); err != nil {
		return nil, errors.Join(err, slot.Close())
	}
	return slot, nil
}

func (d dispatcher) newProgram(slot *ebpf.Map) (*ebpf.Program, error) {
	const xdpPass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: programPrefix + "_jump", Type: ebpf.XDP, AttachType: ebpf.AttachXDP, Flags: unix.BPF_F_XDP_HAS_FRAGS, License: "Dual MIT/GPL",
		Instructions: asm.Instructions{
			asm.LoadMapPtr(asm.R2, slot.FD()), asm.Mov.Imm(asm.R3, 0), asm.FnTailCall.Call(),
			asm.Mov.Imm(asm.R0, xdpPass), asm.Return(),
		},
	})
	if err != nil {
		return nil, err
	}
	return program, program.Pin(d.programPin())
}

// xdpLink is a pinned link whose program is switched behind the dispatcher.
type xdpLink struct {
	pinnedLink
	dispatcher dispatcher
	// held is the program that the link itself holds.
	held ebpf.ProgramID
}

// Update touches the link only if it holds another program than the dispatcher, as under pin layout 1.
func (l *xdpLink) Update(target *ebpf.Program) error {
	program, err := l.dispatcher.pointAt(target)
	if err != nil {
		return err
	}
	defer program.Close()
	id, err := programID(program)
	if err != nil || id == l.held {
		return err
	}
	if err = l.Link.Update(program); err == nil {
		l.held = id
	}
	return err
}

// seeThrough makes each XDP attachment stand for the program that judges its packets.
func (d dispatcher) seeThrough(attachments []*attachment) {
	var self, target ebpf.ProgramID
	for _, a := range attachments {
		if a.hook != policy.XDP || a.stray {
			continue
		}
		if self == 0 {
			self, target = d.read()
		}
		a.anchor = &xdpLink{a.anchor.(pinnedLink), d, a.program}
		if a.dispatched = a.program == self; a.dispatched {
			a.program = target
		}
	}
}
