package fastpath

import (
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// programPrefix starts the name of every program and tc filter of ours, in every version.
const programPrefix = "portguard"

var embeddedSpec = sync.OnceValues(loadBpf)

// objectDigest tells this binary's program from that of another version.
var objectDigest = sync.OnceValue(func() string { return fmt.Sprintf("%x", sha256.Sum256(_BpfBytes)) })

func newSpec() (*ebpf.CollectionSpec, error) {
	spec, err := embeddedSpec()
	if err != nil {
		return nil, err
	}
	return spec.Copy(), nil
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
	collection, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{MapReplacements: t.maps})
	if err != nil {
		return nil, err
	}
	defer collection.Close()
	return collection.DetachProgram(name), nil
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
