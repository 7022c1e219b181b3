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

// figures holds measurements in which less is better.
type figures map[figure]float64

// keepBest keeps the least value, since noise only ever adds.
func (f figures) keepBest(name figure, value float64) {
	if best, ok := f[name]; !ok || value < best {
		f[name] = value
	}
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
