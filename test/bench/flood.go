package main

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// flood is outsiders' traffic that arrives at a fixed rate, whatever the node makes of it.
type flood struct {
	of        workload
	perSecond int
}

var (
	lightSYNs, heavySYNs = flood{outsidersSYNs, 100_000}, flood{outsidersSYNs, 200_000}
	lightUDP, heavyUDP   = flood{outsidersUDP, 100_000}, flood{outsidersUDP, 200_000}

	floods = []flood{{outsidersSYNs, 0}, lightSYNs, heavySYNs, lightUDP, heavyUDP}
)

func (f flood) String() string {
	if f.perSecond == 0 {
		return "with no flood"
	}
	return fmt.Sprintf("under %s %s a second", withCommas(f.perSecond), map[string]string{synFlood: "SYNs", udpFlood: "datagrams"}[f.of.name])
}

func (f flood) requests() string { return "A member's requests a second, " + f.String() }

func (f flood) latency() string { return "Their 99th-percentile latency in µs, " + f.String() }

// during floods the node while work runs. The flood takes the core first, as a NIC's interrupts do.
func (f flood) during(n *node, frames [][]byte, work func() error) error {
	if f.perSecond == 0 {
		return work()
	}
	const (
		highestPriority = -20
		pause           = 200 * time.Microsecond
		// ring is the most packets that wait. Like a NIC, the flood loses the rest.
		ring = 1024
	)
	var over atomic.Bool
	begun, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		ended <- onNodesCore(func() error {
			err := unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), highestPriority)
			close(begun)
			for start, arrived := time.Now(), 0; err == nil && !over.Load(); {
				due := int(time.Since(start).Seconds() * float64(f.perSecond))
				err, arrived = n.inject(frames, arrived, min(due-arrived, ring)), due
				_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(pause))), nil)
			}
			return err
		})
	}()
	select {
	case <-begun:
	case err := <-ended:
		return err
	}
	err := work()
	over.Store(true)
	return errors.Join(err, <-ended)
}

// onNodesCore runs work on the last core that this process may use. It must be the
// last thing that its goroutine does: the thread stays locked, and so ends with it.
func onNodesCore(work func() error) error {
	runtime.LockOSThread()
	var all, last unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil {
		return err
	}
	for cpu := 0; all.Count() > 0; cpu++ {
		last = all
		all.Clear(cpu)
	}
	if err := unix.SchedSetaffinity(0, &last); err != nil {
		return err
	}
	return work()
}
