package main

import (
	"cmp"
	"maps"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// figure names one measurement: of what, doing what, with which zone.
type figure struct {
	subject, work string
	shape
}

// figures holds what each round measured.
type figures map[figure][]float64

func (f figures) add(name figure, value float64) { f[name] = append(f[name], value) }

// median repeats to within a few per cent on a busy machine, where the best round does not.
func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// shapes returns, in order, the zones with which some work was measured.
func (f figures) shapes(work string) []shape {
	seen := map[shape]bool{}
	for name := range f {
		if name.work == work {
			seen[name.shape] = true
		}
	}
	return slices.SortedFunc(maps.Keys(seen), func(a, b shape) int {
		return cmp.Or(cmp.Compare(a.family, b.family), cmp.Compare(a.size, b.size))
	})
}

// cpuSpent returns by how much a CPU clock advances during work, which stays on one thread.
func cpuSpent(clock int32, work func() error) (time.Duration, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.Timespec
	if err := unix.ClockGettime(clock, &before); err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	err := unix.ClockGettime(clock, &after)
	return time.Duration(after.Nano() - before.Nano()), err
}
