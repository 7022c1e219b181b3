package state

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
)

// The names in a namespace's folder.
const (
	savedName = "policy.json"
	trialName = "trial.json"
	blobsName = "files"
	lockName  = "lock"
)

// ErrNotFound means that there is no such record.
var ErrNotFound = errors.New("nothing is saved")

// Saved is the last good policy.
type Saved struct {
	Inputs
	// Digest is that of the Ruleset that the inputs gave when they were saved.
	Digest string `json:"digest"`
}

// Store is the folder of one network namespace. Whoever changes it holds the guard's lock.
// It is safe for concurrent use, and another process can read it at any moment.
type Store struct {
	// Dir need not exist.
	Dir string

	mu sync.Mutex
	// sound holds the sums of the blobs that this process has written or checked.
	sound map[string]bool
}

// LockPath names the file for the guard's flock.
func (s *Store) LockPath() string { return s.path(lockName) }

func (s *Store) path(names ...string) string { return filepath.Join(s.Dir, filepath.Join(names...)) }

// Load returns the last good policy, or ErrNotFound.
func (s *Store) Load() (*Saved, error) {
	var saved Saved
	if err := s.load(savedName, &saved); err != nil {
		return nil, err
	}
	return &saved, nil
}

// Save replaces the last good policy, whole or not at all. Saving the same again writes nothing.
func (s *Store) Save(saved *Saved) error {
	if err := s.save(savedName, saved); err != nil {
		return fmt.Errorf("save the policy in %s: %w", s.Dir, withAdvice(err))
	}
	return nil
}

// Clear forgets the last good policy, so that nothing is enforced at boot.
func (s *Store) Clear() error { return s.delete(savedName) }

// Abandon forgets everything and gives up the folder. It is the last thing done under the lock.
func (s *Store) Abandon() error {
	if err := errors.Join(s.Clear(), s.EndTrial()); err != nil {
		return err
	}
	_ = os.Remove(s.LockPath())
	_ = os.Remove(s.path(SocketName))
	disown(s.Dir)
	return nil
}

func (s *Store) delete(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	// On a read-only disk, deleting fails even when there is nothing to delete.
	_, err := os.Lstat(s.path(name))
	if err == nil {
		if err = os.Remove(s.path(name)); err == nil {
			err = syncFolder(s.Dir)
		}
	}
	if err != nil && !isAbsent(err) {
		return fmt.Errorf("clear what was saved: %w", withAdvice(err))
	}
	s.sweep()
	return nil
}
