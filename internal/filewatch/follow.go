// Package filewatch reads a set of files again whenever they change, however they are replaced,
// and never while they are being written: the first half of a file can be valid, and mean something else.
package filewatch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"
)

const (
	// settleTime is how long files must have been left alone before they are read.
	settleTime = 200 * time.Millisecond
	// pollInterval catches what inotify does not report, such as a mount.
	pollInterval = 2 * time.Second
)

// ErrBeingWritten is the result while a writer has one of the files open.
var ErrBeingWritten = errors.New("a program still has it open for writing; it is read when that program closes it")

// ReadFunc reads one file.
type ReadFunc = func(path string) ([]byte, error)

// Result is what the files held at one moment.
type Result[T any] struct {
	Value T
	Err   error
	// Stamps covers every file that was asked for, found or not.
	Stamps Stamps
	// Requested is set if Reload asked for this result.
	Requested bool
}

// Follower delivers a Result at once, and another after each change.
type Follower[T any] struct {
	results  chan Result[T]
	requests chan struct{}
	notifier *notifier
	read     ReadFunc
	load     func(ReadFunc) (T, error)
}

// Follow calls load until ctx ends. The files that it follows are those that load last read through its argument.
func Follow[T any](ctx context.Context, log *slog.Logger, read ReadFunc, load func(ReadFunc) (T, error)) *Follower[T] {
	notifier, err := newNotifier()
	if err != nil {
		log.Warn("files are polled, not watched", "every", pollInterval, "error", err)
	}
	f := &Follower[T]{make(chan Result[T]), make(chan struct{}, 1), notifier, read, load}
	go f.run(ctx)
	return f
}

// Results returns the channel on which results arrive.
func (f *Follower[T]) Results() <-chan Result[T] { return f.results }

// Reload asks for a result now, whether or not anything has changed or settled.
func (f *Follower[T]) Reload() {
	select {
	case f.requests <- struct{}{}:
	default:
	}
}

func (f *Follower[T]) run(ctx context.Context) {
	defer f.notifier.close()
	for requested := false; ctx.Err() == nil; {
		result, busy := f.attempt()
		result.Requested = requested
		f.notifier.watch(result.Stamps)
		torn := result.Stamps.Stale() || !requested && result.Stamps.unsettled() > 0
		if !torn {
			select {
			case f.results <- result:
			case <-ctx.Done():
			}
			requested = f.awaitChange(ctx, result.Stamps, busy)
		}
		requested = requested || f.awaitQuiet(ctx, result.Stamps)
	}
}

// attempt loads once. busy is the file that a writer kept it from reading, if any.
func (f *Follower[T]) attempt() (result Result[T], busy string) {
	result.Stamps = Stamps{}
	result.Value, result.Err = f.load(func(path string) ([]byte, error) {
		if _, seen := result.Stamps[path]; !seen {
			result.Stamps[path] = stampOf(path)
		}
		if f.notifier.beingWritten(path) {
			busy = path
			return nil, ErrBeingWritten
		}
		return f.read(path)
	})
	if busy != "" {
		result = Result[T]{Err: fmt.Errorf("%s: %w", busy, ErrBeingWritten), Stamps: result.Stamps}
	}
	return result, busy
}

// awaitChange returns when there is a reason to read again, and reports whether that is a request.
func (f *Follower[T]) awaitChange(ctx context.Context, stamps Stamps, busy string) bool {
	interval := pollInterval
	if busy != "" {
		// The close event comes just before the kernel stops counting the writer.
		interval = settleTime
	}
	for {
		select {
		case <-ctx.Done():
			return false
		case <-f.requests:
			return true
		case <-f.notifier.wake:
			f.notifier.watch(stamps)
		case <-time.After(interval):
		}
		if stamps.Stale() || busy != "" && !f.notifier.beingWritten(busy) {
			return false
		}
	}
}

// awaitQuiet returns when the files have settled, and reports whether a request cut that short.
func (f *Follower[T]) awaitQuiet(ctx context.Context, stamps Stamps) bool {
	for wait := stamps.unsettled(); wait > 0; wait = stamps.unsettled() {
		select {
		case <-ctx.Done():
			return false
		case <-f.requests:
			return true
		case <-time.After(wait):
		}
	}
	return false
}
