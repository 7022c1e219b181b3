package fastpath

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// programPrefix starts the name of every program and tc filter of ours, in every version.
const programPrefix = "portguard"

var (
	embeddedSpec = sync.OnceValues(loadBpf)
	kernelTypes  = btf.NewCache()
)

// objectDigest tells this binary's program from that of another version.
var objectDigest = sync.OnceValue(func() string { return fmt.Sprintf("%x", sha256.Sum256(_BpfBytes)) })

func newSpec() (*ebpf.CollectionSpec, error) {
	spec, err := embeddedSpec()
	if err != nil {
		return nil, err
	}
	return spec.Copy(), nil
}

func usesVia(rs *policy.Ruleset) bool {
	return slices.ContainsFunc(rs.IPSets, func(s policy.IPSet) bool { return len(s.Via) > 0 })
}

// jiffiesPerSecond is the kernel's HZ, which is also the resolution of its coarse clocks.
func jiffiesPerSecond() uint32 {
	var tick unix.Timespec
	_ = unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &tick) // Every kernel with eBPF has this clock.
	return uint32(time.Second / max(time.Duration(tick.Nano()), time.Millisecond))
}

// loadProgram loads one entry point on top of maps that exist.
func loadProgram(t *tables, name string, settings bpfSettings) (*ebpf.Program, error) {
	spec := t.spec.Copy()
	if err := spec.Variables[bpfVarSettings].Set(settings); err != nil {
		return nil, err
	}
	program := spec.Programs[name]
	spec.Programs = map[string]*ebpf.ProgramSpec{name: program}
	if !settings.HasConntrack {
		// The calls are dead code now, but the library would still look for them in the kernel.
		for i, ins := range program.Instructions {
			if ins.IsKfuncCall() {
				program.Instructions[i] = asm.Mov.Imm(asm.R0, 0).WithSource(ins.Source())
			}
		}
	}
	collection, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{MapReplacements: t.maps, Cache: kernelTypes})
	if err != nil {
		return nil, err
	}
	defer collection.Close()
	return collection.DetachProgram(name), nil
}

// findConntrack says why the program cannot ask conntrack, or returns nil if it can.
func findConntrack() error {
	// Linux 6.0 added this kfunc. Before it, the lookup does not always give a flow's direction.
	const marker, module = "bpf_ct_insert_entry", "nf_conntrack"
	kernel, err := kernelTypes.Kernel()
	if err != nil {
		return fmt.Errorf("the kernel has no BTF: %w", err)
	}
	var function *btf.Func
	if kernel.TypeByName(marker, &function) == nil {
		return nil
	}
	if _, err := os.Stat("/sys/kernel/btf/" + module); err != nil {
		return errors.New("the module " + module + " is not loaded, or offers eBPF no lookup")
	}
	if spec, err := kernelTypes.Module(module); err != nil || spec.TypeByName(marker, &function) != nil {
		return errors.New("this kernel's conntrack offers eBPF no lookup (Linux 6.0 does)")
	}
	var handles btf.HandleIterator
	handles.Next()
	defer handles.Handle.Close()
	if handles.Err() != nil {
		return errors.New("finding conntrack's lookup in its module needs CAP_SYS_ADMIN")
	}
	return nil
}

// programID asks the kernel for a program's ID.
func programID(program *ebpf.Program) (ebpf.ProgramID, error) {
	info, err := program.Info()
	if err != nil {
		return 0, fmt.Errorf("identify a program: %w", err)
	}
	id, _ := info.ID()
	return id, nil
}
