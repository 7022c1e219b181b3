package main

//go:generate go tool bpf2go -target bpfel -output-stem lookup -no-global-types lookup ../../bpf/lookup_bench.c -- -mcpu=v3 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/loader/fastpath"
)

// The lookups' works.
const (
	findMember   = "find a member"
	missOutsider = "miss an outsider"
)

// again marks a program's second run in a row. In the first, the other programs have pushed its tables out of the cache.
const again = "-again"

// lookups names the programs of bpf/lookup_bench.c, in the order in which they run.
var lookups = []row{
	{lookupProgNoLookup, "no lookup: the test runner"},
	{lookupProgInFastPath, "portguard"},
	{lookupProgInFastPath + again, "portguard, run again"},
	{lookupProgInTrie, "the kernel's LPM trie"},
	{lookupProgInTrie + again, "the trie, run again"},
}

// measureLookups runs the fast path's source lookup on the maps that the loader built.
func (b *bench) measureLookups(ctx context.Context) error {
	return b.eachZone(ctx, "lookup", b.families, b.sizesOr(zoneSizes...), func(z *zone) error {
		return b.withNode(func(n *node) error {
			if err := n.enforce(z.ruleset); err != nil {
				return err
			}
			maps, err := b.fastPathMaps(n)
			if err != nil {
				return err
			}
			programs, err := loadLookups(z, maps)
			if err != nil {
				return err
			}
			defer programs.Close()
			for range b.rounds {
				err = errors.Join(err, b.timeLookups(programs, z, findMember, z.someMembers), b.timeLookups(programs, z, missOutsider, z.outsiders))
			}
			return err
		})
	})
}

// fastPathMaps opens, for as long as the node lasts, every map that its program uses.
func (b *bench) fastPathMaps(n *node) (map[string]*ebpf.Map, error) {
	namespace, err := lab.Get(n.Namespace, host.CurrentNamespace)
	if err != nil {
		return nil, err
	}
	n.keep(namespace)
	program, err := fastpath.New(b.bpffs, namespace.ID()).Program()
	if err != nil {
		return nil, err
	}
	n.keep(program)
	info, err := program.Info()
	if err != nil {
		return nil, err
	}
	ids, _ := info.MapIDs()
	maps := map[string]*ebpf.Map{}
	for _, id := range ids {
		m, err := ebpf.NewMapFromID(id)
		if err != nil {
			return nil, err
		}
		n.keep(m)
		about, err := m.Info()
		if err != nil {
			return nil, err
		}
		maps[about.Name] = m
	}
	return maps, nil
}

func loadLookups(z *zone, built map[string]*ebpf.Map) (*ebpf.Collection, error) {
	spec, err := loadLookup()
	if err != nil {
		return nil, err
	}
	shared := map[string]*ebpf.Map{}
	for name, declared := range spec.Maps {
		// The kernel keeps only the start of a long name.
		if m := built[name[:min(len(name), unix.BPF_OBJ_NAME_LEN-1)]]; m != nil && name[0] != '.' {
			declared.MaxEntries, declared.Flags, shared[name] = m.MaxEntries(), m.Flags(), m
		}
	}
	settings, err := constantIn(built[".rodata"], lookupVarSettings)
	if err := errors.Join(err, spec.Variables[lookupVarSettings].Set(settings)); err != nil {
		return nil, err
	}
	spec.Maps[lookupMapTrie].KeySize = 4 + byFamily[uint32](z.family, 4, 16)
	if err := spec.Variables[lookupVarIpVersion].Set(byFamily[uint8](z.family, 4, 6)); err != nil {
		return nil, err
	}
	programs, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{MapReplacements: shared})
	if err != nil {
		return nil, err
	}
	for _, member := range z.members {
		key := append(binary.NativeEndian.AppendUint32(nil, uint32(z.prefixAt(member).Bits())), member.IP(z.family).AsSlice()...)
		if err := programs.Maps[lookupMapTrie].Put(key, uint32(1)); err != nil {
			programs.Close()
			return nil, err
		}
	}
	return programs, nil
}

// constantIn reads one of a loaded program's constants.
func constantIn(rodata *ebpf.Map, name string) ([]byte, error) {
	handle, err := rodata.Handle()
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	types, err := handle.Spec(nil)
	if err != nil {
		return nil, err
	}
	var section *btf.Datasec
	constants, err := rodata.LookupBytes(uint32(0))
	if err := errors.Join(err, types.TypeByName(".rodata", &section)); err != nil {
		return nil, err
	}
	for _, v := range section.Vars {
		if v.Type.TypeName() == name {
			return constants[v.Offset:][:v.Size], nil
		}
	}
	return nil, fmt.Errorf("the program has no constant %q", name)
}

func (b *bench) timeLookups(programs *ebpf.Collection, z *zone, work string, sources []addrset.Addr) error {
	const addressSize = 16
	pool := make([]byte, poolSize*addressSize)
	for i, source := range sources {
		copy(pool[i*addressSize:], source.IP(z.family).AsSlice())
	}
	if err := programs.Variables[lookupVarSources].Set(pool); err != nil {
		return err
	}
	counter := programs.Variables[lookupVarMembersFound]
	for _, lookup := range lookups {
		spent, err := cpuSpent(unix.CLOCK_THREAD_CPUTIME_ID, func() error {
			return runPool(programs.Programs[strings.TrimSuffix(lookup.name, again)], counter)
		})
		var found, want uint32
		if work != missOutsider && lookup.name != lookupProgNoLookup {
			want = poolSize
		}
		if err = errors.Join(err, counter.Get(&found)); err != nil {
			return err
		} else if found != want {
			return fmt.Errorf("%s found %d members, want %d", lookup.title, found, want)
		}
		b.figures.add(figure{lookup.name, work, z.shape}, float64(spent)/poolSize)
	}
	return nil
}

// runPool runs the program once for each source, and counts from zero again if a signal restarts the runs.
func runPool(program *ebpf.Program, counter *ebpf.Variable) error {
	err := counter.Set(uint32(0))
	_, failed := program.Run(&ebpf.RunOptions{Data: make([]byte, 64), Repeat: poolSize, Reset: func() { err = counter.Set(uint32(0)) }})
	return errors.Join(err, failed)
}
