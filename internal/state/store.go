package state

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// The names in a namespace's directory.
const (
	goodName        = "policy.json"
	trialName       = "trial.json"
	unconfirmedName = "unconfirmed.json"
	filesName       = "files"
	lockName        = "lock"
	bansName        = "bans.log"
	dropsName       = "drops.json.gz"
	draftSuffix     = ".new"
)

// Store is the directory of one network namespace. Whoever saves holds its lock; another process can load at any moment.
type Store struct {
	// Dir need not exist.
	Dir   string
	owner string
	// known holds what each record was last read or written as, and sound the files that were checked then.
	known map[string]any
	sound map[string]os.FileInfo
}

func (s *Store) path(names ...string) string { return filepath.Join(s.Dir, filepath.Join(names...)) }

// Load returns all that can be read. The error is about the last good policy, if it exists and cannot be used.
func (s *Store) Load() (State, error) {
	var state State
	var good record
	found, damage := load(s, goodName, &good, func() (err error) {
		state.Good, err = s.revive(goodName, &good)
		return err
	})
	// A record with no ruleset is saved again, with one.
	if found && good.Ruleset != nil {
		s.known[goodName] = state.Good
	}
	// A trial that cannot be read is known only to its timer. The kernel's digest shows that something is missing.
	var trial trialRecord
	if found, _ := load(s, trialName, &trial, func() (err error) {
		if trial.Before != nil {
			trial.Previous, _ = s.revive(trialName, trial.Before)
		}
		trial.Revision, err = s.revive(trialName, &trial.record)
		return err
	}); found {
		state.Trial = &trial.Trial
		s.known[trialName] = state.Trial
	}
	var unconfirmed Unconfirmed
	if found, _ := load(s, unconfirmedName, &unconfirmed, func() error { return nil }); found {
		state.Unconfirmed = &unconfirmed
		s.known[unconfirmedName] = state.Unconfirmed
	}
	return state, damage
}

// Save makes the directory hold the state, each record whole or not at all. Only what differs, or has been damaged, is written.
// With no good policy, whatever is saved as one stays: only a policy that is disabled clears it.
func (s *Store) Save(state State) error {
	var good, trial, unconfirmed func(files) any
	if state.Good != nil && !state.Good.Disabled() {
		good = func(f files) any { return f.recordOf(state.Good) }
	}
	if state.Trial != nil {
		trial = func(f files) any {
			return trialRecord{record: *f.recordOf(state.Trial.Revision), Trial: *state.Trial, Before: f.recordOf(state.Trial.Previous)}
		}
	}
	if state.Unconfirmed != nil {
		unconfirmed = func(files) any { return state.Unconfirmed }
	}
	var err error
	if state.Good != nil {
		err = s.save(goodName, state.Good, good)
	}
	// The trial ends last, so that a crash leaves it to be ended again.
	if err = cmp.Or(err, s.save(unconfirmedName, state.Unconfirmed, unconfirmed), s.save(trialName, state.Trial, trial)); err != nil {
		return fmt.Errorf("save the state in %s: %w", s.Dir, withAdvice(err))
	}
	return nil
}

// Forget deletes what Save leaves alone: the bans, and the record of drops.
func (s *Store) Forget() (found bool, err error) {
	for _, name := range []string{bansName, dropsName} {
		found, err = found || exists(s.path(name)), cmp.Or(err, s.delete(name), s.delete(name+draftSuffix))
	}
	return found, err
}

// record is a Revision on disk.
type record struct {
	stored
	Ruleset *storedRuleset        `json:"ruleset,omitempty"`
	Feeds   map[string]storedFeed `json:"feeds,omitempty"`
}

type storedFeed struct {
	policy.FeedCopy
	Set storedSet `json:"set"`
}

type stored = Revision

type trialRecord struct {
	record
	Trial
	Before *record `json:"previous,omitempty"`
}

// files holds the contents that a record names, by their names. A large one is made only if it must be written.
type files map[string]func() []byte

func (f files) recordOf(revision *Revision) *record {
	if revision == nil {
		return nil
	}
	f[revision.Text.Sum()] = revision.Text.Bytes
	for _, blob := range revision.Files {
		f[blob.Sum()] = blob.Bytes
	}
	feeds := map[string]storedFeed{}
	for key, fetched := range revision.Facts.Feeds {
		feeds[key] = storedFeed{*fetched, f.storeSet(fetched.Members)}
	}
	return &record{*revision, f.store(revision.Ruleset), feeds}
}

// revive reads the files that a record names.
func (s *Store) revive(name string, r *record) (_ *Revision, err error) {
	revision := r.stored
	if revision.Text, err = s.readBlob(revision.Text.Sum()); err != nil {
		return nil, err
	}
	for path, blob := range revision.Files {
		if revision.Files[path], err = s.readBlob(blob.Sum()); err != nil {
			return nil, err
		}
	}
	if len(r.Feeds) > 0 {
		revision.Facts.Feeds = map[string]*policy.FeedCopy{}
	}
	// A copy that is damaged is fetched again.
	for key, feed := range r.Feeds {
		if feed.Members, err = s.loadSet(feed.Set); err == nil {
			revision.Facts.Feeds[key] = &feed.FeedCopy
		}
	}
	if r.Ruleset != nil {
		if revision.Ruleset, err = s.loadRuleset(r.Ruleset); err == nil {
			return &revision, nil
		}
		r.Ruleset = nil
	} else if info := s.sound[name]; info != nil {
		// Such a record does not say who wrote it or when.
		revision.Applied = info.ModTime()
	}
	request, err := revision.Reparse(config.Overrides{})
	if err != nil {
		return nil, err
	}
	compiled, err := Resolve(request, revision.Facts)
	if err != nil {
		return nil, err
	}
	compiled.Applied, compiled.savedDigest = revision.Applied, revision.Digest
	return compiled, nil
}

func (s *Store) readBlob(sum string) (config.Blob, error) {
	data, err := s.read(filepath.Join(filesName, sum))
	blob := config.NewBlob(data)
	if err == nil && blob.Sum() != sum {
		err = errChecksum
	}
	if err != nil {
		delete(s.sound, filepath.Join(filesName, sum))
		return config.Blob{}, corrupt(s.path(filesName, sum), err)
	}
	return blob, nil
}
