package members

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"portguard/internal/policy/config"

	"github.com/fsnotify/fsnotify"
)

// watcher wakes its owner when a path may lead to something new.
type watcher struct {
	events   *fsnotify.Watcher
	wake     Signal
	patience time.Duration
	// written holds when each path was last written to in place.
	written sync.Map
}

func newWatcher(ctx context.Context, log *slog.Logger, patience time.Duration) *watcher {
	events, err := fsnotify.NewWatcher()
	w := &watcher{events: events, wake: NewSignal(), patience: patience}
	if err != nil {
		log.Warn("files are polled, not watched; see the sysctl fs.inotify.max_user_instances", "every", pollInterval, "error", err)
		return w
	}
	go func() {
		defer events.Close()
		for ctx.Err() == nil {
			select {
			case <-ctx.Done():
			case err := <-events.Errors:
				log.Warn("a change to a file may be noticed late", "error", err)
			case event := <-events.Events:
				if event.Has(fsnotify.Write) {
					w.written.Store(event.Name, time.Now())
				} else if !event.Has(fsnotify.Chmod) {
					w.written.Delete(event.Name)
				}
			}
			w.wake.Raise()
		}
	}()
	return w
}

// watch replaces what is watched. A watch that cannot be had is left to the owner's timer.
func (w *watcher) watch(files stamps) {
	if w.events == nil {
		return
	}
	var wanted []string
	for file := range files {
		if dir, isPattern := config.PatternDir(file); isPattern {
			file = dir
		}
		// A file that is mounted on its own tells its directory nothing, and one that is missing has to be awaited further up.
		for _, path := range []string{file, filepath.Dir(file), filepath.Dir(Resolved(file))} {
			for w.events.Add(path) != nil && path != filepath.Dir(path) {
				path = filepath.Dir(path)
			}
			wanted = append(wanted, path)
		}
	}
	for _, path := range w.events.WatchList() {
		if !slices.Contains(wanted, path) {
			_ = w.events.Remove(path)
		}
	}
}

// beingWritten reports whether a writer may still have the file open.
func (w *watcher) beingWritten(path string) bool {
	if open, known := openForWriting(path); known {
		return open
	}
	return w.writtenLately(path)
}

func (w *watcher) writtenLately(path string) bool {
	return slices.ContainsFunc([]string{path, Resolved(path)}, func(name string) bool {
		at, written := w.written.Load(name)
		return written && time.Since(at.(time.Time)) < w.patience
	})
}

// Resolved follows symbolic links, as far as there is a file behind them.
func Resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}
