package main

import (
	"bytes"
	"io"
	"log/slog"
	"sync/atomic"
	"time"
)

const (
	logBacklog = 1024
	// logDrainTime is how long an exit waits for the log's reader.
	logDrainTime = time.Second
)

// logger returns the log of a command that keeps running, and a function that writes out what is left of it.
// A reader that stalls costs lines, and never holds up enforcement.
func (a *app) logger() (log *slog.Logger, drain func()) {
	queue := &logQueue{lines: make(chan []byte, logBacklog)}
	drained := make(chan struct{})
	go queue.copyTo(a.stderr.Out, drained)
	log = slog.New(slog.NewTextHandler(queue, nil))
	return log, func() {
		timeout := time.After(logDrainTime)
		select {
		case queue.lines <- nil:
			select {
			case <-drained:
			case <-timeout:
			}
		case <-timeout:
		}
	}
}

type logQueue struct {
	lines chan []byte
	lost  atomic.Uint64
}

func (q *logQueue) Write(line []byte) (int, error) {
	select {
	case q.lines <- bytes.Clone(line):
	default:
		q.lost.Add(1)
	}
	return len(line), nil
}

// copyTo ends at a nil line.
func (q *logQueue) copyTo(out io.Writer, drained chan<- struct{}) {
	defer close(drained)
	for line := <-q.lines; line != nil; line = <-q.lines {
		_, _ = out.Write(line)
		if len(q.lines) > 0 {
			continue
		}
		if lost := q.lost.Swap(0); lost > 0 {
			slog.New(slog.NewTextHandler(out, nil)).Warn("the log was not read in time", "linesLost", lost)
		}
	}
}
