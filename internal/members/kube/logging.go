package kube

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
)

const (
	// notePause follows each logging of notes, so that a connection that comes and goes makes no flood.
	notePause = 30 * time.Second
	// quietPeriod is how long a message from client-go is not repeated.
	quietPeriod = 5 * time.Minute
)

// logNotes logs the notes that have appeared or gone since it last looked.
func (c *Cluster) logNotes(ctx context.Context) {
	var logged []Note
	for c.noted.Wait(ctx) {
		notes := c.Notes()
		for _, note := range notes {
			if !slices.Contains(logged, note) {
				c.options.Logger.Warn(note.Detail, "gap", note.Name)
			}
		}
		for i, note := range logged {
			named := func(n Note) bool { return n.Name == note.Name }
			if slices.IndexFunc(logged, named) == i && !slices.ContainsFunc(notes, named) {
				c.options.Logger.Info("resolved", "gap", note.Name)
			}
		}
		if !slices.Equal(logged, notes) {
			logged = notes
			sleep(ctx, notePause)
		}
	}
}

var routeGlobalKlog sync.Once // klog's logger cannot be changed safely once it is in use

// RouteKlog sends what client-go logs to logger.
func RouteKlog(ctx context.Context, logger *slog.Logger) context.Context {
	logger = slog.New(newQuietHandler(logger.Handler()))
	routeGlobalKlog.Do(func() { klog.SetSlogLogger(logger) })
	return klog.NewContext(ctx, logr.FromSlogHandler(logger.Handler()))
}

// quietHandler passes each message once in a quietPeriod, whatever its attributes. Debug messages all pass.
type quietHandler struct {
	slog.Handler
	mu   *sync.Mutex
	said map[string]time.Time
}

func newQuietHandler(next slog.Handler) slog.Handler {
	return quietHandler{next, new(sync.Mutex), map[string]time.Time{}}
}

func (h quietHandler) Handle(ctx context.Context, record slog.Record) error {
	if record.Level >= slog.LevelInfo && h.isRepeat(record) {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

func (h quietHandler) isRepeat(record slog.Record) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.said, func(_ string, at time.Time) bool { return record.Time.Sub(at) >= quietPeriod })
	_, repeat := h.said[record.Message]
	if !repeat {
		h.said[record.Message] = record.Time
	}
	return repeat
}

func (h quietHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return quietHandler{h.Handler.WithAttrs(attrs), h.mu, h.said}
}

func (h quietHandler) WithGroup(name string) slog.Handler {
	return quietHandler{h.Handler.WithGroup(name), h.mu, h.said}
}
