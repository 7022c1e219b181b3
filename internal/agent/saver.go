package agent

import (
	"context"
	"time"

	"portguard/internal/state"
)

// saver writes the last good policy beside the loop, so that a slow disk delays no change and no repair.
type saver struct {
	store *state.Store
	// pending and results each hold only the newest value.
	pending chan *Loaded
	results chan saveResult
}

type saveResult struct {
	loaded *Loaded
	err    error
}

func newSaver(store *state.Store) *saver {
	return &saver{store, make(chan *Loaded, 1), make(chan saveResult, 1)}
}

func (s *saver) save(loaded *Loaded) { replaceIn(s.pending, loaded) }

// replaceIn sends without blocking on a channel that holds one value and has one sender.
func replaceIn[T any](channel chan T, value T) {
	select {
	case <-channel:
	default:
	}
	channel <- value
}

// run tries again after a failure, and once more when ctx ends.
func (s *saver) run(ctx context.Context) {
	var unsaved *Loaded
	var retry backoff
	for last := false; !last; {
		var again <-chan time.Time
		if unsaved != nil {
			again = time.After(min(retry.delay, checkInterval))
		}
		select {
		case unsaved = <-s.pending:
		case <-again:
		case <-ctx.Done():
			last = true
			if len(s.pending) > 0 {
				unsaved = <-s.pending
			}
		}
		if unsaved == nil {
			continue
		}
		err := unsaved.keepIn(s.store)
		replaceIn(s.results, saveResult{unsaved, err})
		if retry.fail(); err == nil {
			unsaved, retry = nil, backoff{}
		}
	}
}

func (d *daemon) saveFinished(result saveResult) {
	d.unsaved = d.unsaved && result.loaded.Policy != d.good.latest.Policy
	if result.err == nil && d.saveErr != nil {
		d.Logger.Info("the policy is saved again")
	}
	// The text names a temporary file, which differs each time.
	if result.err != nil && d.saveErr == nil {
		d.Logger.Error("the policy is enforced, but a reboot will not bring it back", "error", result.err)
	}
	d.saveErr = result.err
}
