package main

import (
	"context"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"portguard/internal/lab"
)

// The programs here do the least that a guard could, and so bound what any can reach.

const xdpDrop, tcDrop = 1, 2

// dropEverything attaches a program that reads nothing.
func dropEverything(kind ebpf.ProgramType) installer {
	return func(_ context.Context, n *node, _ *zone) error {
		verdict := map[ebpf.ProgramType]int32{ebpf.XDP: xdpDrop, ebpf.SchedCLS: tcDrop}[kind]
		return n.attach(kind, asm.Instructions{asm.Mov.Imm(asm.R0, verdict), asm.Return()})
	}
}

// dropAfterOneRead does less than an exact lookup must: its table has just the room for the
// list's addresses, and the verdict waits for one word of it, picked by the source.
func dropAfterOneRead(_ context.Context, n *node, z *zone) error {
	const word = 8
	words := max(z.size*byFamily(z.family, 4, 16)/word, 1)
	table, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: word, MaxEntries: uint32(words)})
	if err != nil {
		return err
	}
	n.keep(table)
	endOfSource := byFamily[int32](z.family, 14+12, 14+20)
	return n.attach(ebpf.SchedCLS, asm.Instructions{
		asm.Mov.Reg(asm.R6, asm.R1),
		asm.LoadAbs(endOfSource, asm.Word),
		asm.RSh.Imm32(asm.R0, 1), // Members are even.
		asm.Mod.Imm32(asm.R0, int32(words)),
		asm.StoreMem(asm.RFP, -4, asm.R0, asm.Word),
		asm.LoadMapPtr(asm.R1, table.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP),
		asm.Add.Imm(asm.R2, -4),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "done"),
		asm.LoadMem(asm.R0, asm.R0, 0, asm.Word),
		asm.Add.Imm(asm.R0, tcDrop),
		asm.Return().WithSymbol("done"),
	})
}

func (n *node) attach(kind ebpf.ProgramType, code asm.Instructions) error {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: kind, Instructions: code})
	if err != nil {
		return err
	}
	n.keep(program)
	attached, err := lab.Get(n.Namespace, func() (link.Link, error) {
		if kind == ebpf.XDP {
			return link.AttachXDP(link.XDPOptions{Program: program, Interface: n.tap.Index, Flags: link.XDPDriverMode})
		}
		return link.AttachTCX(link.TCXOptions{Program: program, Interface: n.tap.Index, Attach: ebpf.AttachTCXIngress})
	})
	if err == nil {
		n.keep(attached)
	}
	return err
}
