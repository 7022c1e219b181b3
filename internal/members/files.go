package members

import (
	"context"
	"log/slog"
	"time"

	"portguard/internal/policy/config"
)

// File is one reading of the policy file and its zone files.
type File struct {
	// Request is nil if there is an error.
	Request *config.Request
	Err     error
	// Written is when the policy file itself was last written. Touched also counts a rename or a chmod.
	Written, Touched time.Time
	// Renewed is set once that file has been written, or a reload was asked for, since following began.
	Renewed bool
	// Reloads counts the reloads that this reading answers.
	Reloads int
}

// Files supplies the policy file and the members in its zone files.
type Files struct {
	*Follower[*config.Request]
	path    string
	reading *Reading[*config.Request]
	file    *File
	first   *stamp
}

// FollowFiles follows a source, whose path is absolute, until ctx ends.
func FollowFiles(ctx context.Context, source config.Source, wake Signal, log *slog.Logger) *Files {
	var cache config.Cache
	return &Files{path: source.Path, Follower: Follow(ctx, wake, log, time.Minute, func(read config.ReadFunc) (*config.Request, error) {
		return source.ReadWith(&cache, read)
	})}
}

// Supply implements Supplier. A reading whose files have changed since is withheld: another is on its way.
func (f *Files) Supply(_ context.Context, in *Inputs) {
	reading := f.Latest()
	if reading == nil {
		return
	}
	if reading != f.reading {
		now := reading.stamps[f.path]
		if f.first == nil {
			f.first = &now
		}
		f.reading, f.file = reading, &File{
			Request: reading.Value, Err: reading.Err, Written: now.written(), Touched: time.Unix(now.changed.Unix()), Reloads: reading.Reloads,
			Renewed: reading.Reloads > 0 || now.inode != f.first.inode || now.modified != f.first.modified,
		}
	}
	if f.file.Request != nil {
		in.Policies = append(in.Policies, f.file.Request.Policy)
	}
	if !reading.Stale() {
		in.File = f.file
	}
}
