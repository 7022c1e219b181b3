// Package probe checks a guard from outside, with ordinary TCP connections that carry no data.
package probe

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
)

// State is what came of trying a port.
type State string

// The states.
const (
	Open State = "open"
	// Refused means that a reset came back: the packet was not dropped, but nothing listens.
	Refused State = "refused"
	// Filtered means silence, as from portguard, or a rejection by a host that otherwise answers.
	Filtered State = "filtered"
	// Unreachable means that the attempt says nothing about the port.
	Unreachable State = "unreachable"
)

// Result is one port of one target.
type Result struct {
	Port  uint16 `json:"port"`
	Rule  string `json:"rule"`
	Want  Want   `json:"want"`
	State State  `json:"state"`
	OK    bool   `json:"ok"`

	err error
}

// Report is one target's results, in the order of the checks.
type Report struct {
	Target
	Ports []Result `json:"ports"`
	// Answered is set if some port was open or refused. A host that is down looks wholly filtered.
	Answered bool `json:"answered"`
	// Error says why some port is Unreachable.
	Error string `json:"error"`
}

// Prober holds how to probe.
type Prober struct {
	Dial        func(ctx context.Context, network, address string) (net.Conn, error)
	Timeout     time.Duration
	Concurrency int
	// Progress, if set, is called after each attempt, by one goroutine at a time.
	Progress func(done, total int)
}

// Run tries every check on every target, once. It fails only if ctx ends.
func (p Prober) Run(ctx context.Context, targets []Target, checks []Check) ([]Report, error) {
	var group errgroup.Group
	group.SetLimit(p.Concurrency)
	var progress sync.Mutex
	done := 0
	reports := make([]Report, len(targets))
	for t, target := range targets {
		reports[t] = Report{Target: target, Ports: make([]Result, len(checks))}
		for c := 0; c < len(checks) && ctx.Err() == nil; c++ {
			group.Go(func() error {
				reports[t].Ports[c] = p.try(ctx, target.Address, checks[c])
				progress.Lock()
				defer progress.Unlock()
				if done++; p.Progress != nil {
					p.Progress(done, len(targets)*len(checks))
				}
				return nil
			})
		}
	}
	if err := errors.Join(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	for i := range reports {
		reports[i].judge()
	}
	return reports, nil
}

func (p Prober) try(ctx context.Context, addr netip.Addr, check Check) Result {
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	result := Result{Port: check.Port, Rule: check.Rule, Want: check.Want}
	conn, err := p.Dial(ctx, "tcp", netip.AddrPortFrom(addr, check.Port).String())
	netErr, isNetErr := errors.AsType[net.Error](err)
	switch {
	case err == nil:
		_ = conn.Close()
		result.State = Open
	case errors.Is(err, syscall.ECONNRESET): // accepted, and hung up on at once
		result.State = Open
	case errors.Is(err, syscall.ECONNREFUSED):
		result.State = Refused
	case isNetErr && netErr.Timeout():
		result.State = Filtered
	default:
		result.State, result.err = Unreachable, err
	}
	return result
}

func (r *Report) judge() {
	r.Answered = slices.ContainsFunc(r.Ports, func(p Result) bool { return p.State == Open || p.State == Refused })
	for i := range r.Ports {
		p := &r.Ports[i]
		// A firewall that rejects with "administratively prohibited" gives these errors too.
		if r.Answered && (errors.Is(p.err, syscall.EHOSTUNREACH) || errors.Is(p.err, syscall.EACCES)) {
			p.State = Filtered
		}
		if p.State == Unreachable {
			r.Error = p.err.Error()
		}
		p.OK = p.State == Refused || p.State == Open && p.Want == WantAllowed || p.State == Filtered && p.Want == WantClosed
	}
}
