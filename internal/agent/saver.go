package agent

import (
	"context"
	"time"

	"portguard/internal/state"
)

const resaveInterval = time.Minute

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

// run tries again soon after a failure, and once more when ctx ends. It also puts back what someone has deleted.
func (s *saver) run(ctx context.Context) {
	var latest *Loaded
	var again <-chan time.Time
	var retry backoff
	for ctx.Err() == nil || len(s.pending) > 0 {
		select {
		case latest = <-s.pending:
		case <-again:
		case <-ctx.Done():
			if retry.delay == 0 {
				continue
			}
		}
		err := latest.keepIn(s.store)
		replaceIn(s.results, saveResult{latest, err})
		if err == nil {
			retry, again = backoff{}, time.After(resaveInterval)
		} else {
			retry.fail()
			again = time.After(min(retry.delay, checkInterval))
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
