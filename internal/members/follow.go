package members

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"portguard/internal/policy/config"
)

const (
	// settleTime is how long files must have been left alone before they are read.
	settleTime = 200 * time.Millisecond
	// pollInterval catches what inotify does not report, such as a mount.
	pollInterval = 2 * time.Second
)

// ErrBeingWritten is the result while a writer has one of the files open.
var ErrBeingWritten = errors.New("a program still has it open for writing; it is read when that program closes it")

// Reading is what a set of files held at one moment.
type Reading[T any] struct {
	Value T
	Err   error
	// Reloads counts the calls of Reload that came before it.
	Reloads int
	// stamps covers every file that was asked for, found or not.
	stamps stamps
}

// Stale reports whether a file has changed since it was read.
func (r *Reading[T]) Stale() bool { return r.stamps.stale() }

// Follower reads a set of files again whenever they change, however they are replaced, and never
// while they are being written: the first half of a file can be valid, and mean something else.
type Follower[T any] struct {
	latest  atomic.Pointer[Reading[T]]
	reloads atomic.Int64
	reload  Signal
	watcher *watcher
	load    func(config.ReadFunc) (T, error)
}

// Follow calls load until ctx ends, and raises wake after each reading.
// The files that it follows are those that load last read through its argument.
// Where the kernel cannot say whether a file is still open, one that was written in place must rest for patience.
func Follow[T any](ctx context.Context, wake Signal, log *slog.Logger, patience time.Duration, load func(config.ReadFunc) (T, error)) *Follower[T] {
	f := &Follower[T]{reload: NewSignal(), watcher: newWatcher(ctx, log, patience), load: load}
	go f.run(ctx, wake)
	return f
}

// Latest returns the newest reading, or nil before the first.
func (f *Follower[T]) Latest() *Reading[T] { return f.latest.Load() }

// Reload asks for a reading now, whether or not anything has changed or settled.
// It returns the value of Reloads in the reading that will answer it.
func (f *Follower[T]) Reload() int {
	defer f.reload.Raise()
	return int(f.reloads.Add(1))
}

func (f *Follower[T]) run(ctx context.Context, wake Signal) {
	for answered := 0; ctx.Err() == nil; {
		asked := int(f.reloads.Load())
		reading, busy := f.read(asked > answered)
		reading.Reloads = asked
		f.watcher.watch(reading.stamps)
		if torn := reading.Stale() || asked == answered && reading.stamps.unsettled() > 0; !torn {
			f.latest.Store(reading)
			wake.Raise()
			answered = asked
			f.awaitChange(ctx, reading.stamps, busy, answered)
		}
		for f.undisturbed(ctx, answered) && reading.stamps.unsettled() > 0 {
			f.sleep(ctx, reading.stamps.unsettled(), nil)
		}
	}
}

// read loads once. busy is the file that a writer kept it from reading, if any.
func (f *Follower[T]) read(asked bool) (reading *Reading[T], busy string) {
	reading = &Reading[T]{stamps: stamps{}}
	if asked {
		f.watcher.written.Clear()
	}
	reading.Value, reading.Err = f.load(func(path string) ([]byte, error) {
		if _, seen := reading.stamps[path]; !seen {
			reading.stamps[path] = stampOf(path)
		}
		if f.watcher.beingWritten(path) {
			busy = path
			return nil, ErrBeingWritten
		}
		return config.ReadFile(path)
	})
	if busy != "" {
		reading = &Reading[T]{Err: fmt.Errorf("%s: %w", busy, ErrBeingWritten), stamps: reading.stamps}
	}
	return reading, busy
}

func (f *Follower[T]) awaitChange(ctx context.Context, read stamps, busy string, answered int) {
	interval := pollInterval
	if busy != "" {
		interval = settleTime // Nothing announces that a writer has closed a file.
	}
	for f.undisturbed(ctx, answered) && !read.stale() && (busy == "" || f.watcher.beingWritten(busy)) {
		f.sleep(ctx, interval, f.watcher.wake)
		f.watcher.watch(read)
	}
}

func (f *Follower[T]) undisturbed(ctx context.Context, answered int) bool {
	return ctx.Err() == nil && int(f.reloads.Load()) == answered
}

func (f *Follower[T]) sleep(ctx context.Context, d time.Duration, wake Signal) {
	select {
	case <-ctx.Done():
	case <-f.reload:
	case <-wake:
	case <-time.After(d):
	}
}
