package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"github.com/google/renameio/v2"

	"portguard/internal/policy/config"
)

// format is the version of the records that this program writes, and the newest that it reads.
const format = 1

// envelope is a record on disk. The sum covers Record exactly as it is spelled there.
type envelope struct {
	Format int             `json:"format"`
	SHA256 string          `json:"sha256"`
	Record json.RawMessage `json:"record"`
}

var errChecksum = errors.New("its checksum does not match")

func corrupt(path string, cause error) error {
	return fmt.Errorf("the saved state in %s is corrupt (%w); `portguard apply` or the daemon saves a new copy", path, cause)
}

// load decodes a record, and then calls complete to read the files that it names.
func load[T any](s *Store, name string, into *T, complete func() error) (found bool, err error) {
	for {
		text, err := s.read(name)
		if isAbsent(err) {
			return false, nil
		}
		if err != nil {
			return false, fmt.Errorf("read the saved policy: %w", withAdvice(err))
		}
		if err = decode(s.path(name), text, into); err == nil {
			err = complete()
		}
		// A writer sweeps away the files of the record that it has replaced.
		if now, _ := os.ReadFile(s.path(name)); err == nil || bytes.Equal(now, text) {
			return err == nil, err
		}
		*into = *new(T)
	}
}

func decode(path string, text []byte, into any) error {
	var outer envelope
	err := json.Unmarshal(text, &outer)
	switch {
	case outer.Format > format:
		return fmt.Errorf("%s has format %d, and this portguard reads only format %d; "+
			"use the newer portguard that wrote it, or replace it with `portguard apply`", path, outer.Format, format)
	case err != nil:
	case outer.Format < 1 || config.NewBlob(outer.Record).Sum() != outer.SHA256:
		err = errChecksum
	default:
		err = json.Unmarshal(outer.Record, into)
	}
	if err != nil {
		return corrupt(path, err)
	}
	return nil
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func (s *Store) read(name string) ([]byte, error) {
	s.markSound(name)
	return os.ReadFile(s.path(name))
}

func (s *Store) markSound(name string) {
	if s.sound == nil {
		s.sound, s.known = map[string]os.FileInfo{}, map[string]any{}
	}
	if info, err := os.Stat(s.path(name)); err == nil {
		s.sound[name] = info
	}
}

// intact reports whether a file is as it was when it was last read or written.
func (s *Store) intact(name string) bool {
	now, err := os.Stat(s.path(name))
	then := s.sound[name]
	return err == nil && then != nil && os.SameFile(now, then) && now.Size() == then.Size() && now.ModTime().Equal(then.ModTime())
}

func (s *Store) allIntact() bool {
	for name := range s.sound {
		if !s.intact(name) {
			delete(s.sound, name)
			clear(s.known)
		}
	}
	return len(s.known) > 0
}

// save writes a record that stands for value, or with no encoder deletes it. Files are made durable
// before the record that names them, so a crash leaves the old record or the new.
func (s *Store) save(name string, value any, encode func(files) any) error {
	if encode == nil {
		return s.delete(name)
	}
	if s.allIntact() && s.known[name] == value {
		return nil
	}
	delete(s.known, name)
	defer s.sweep()
	named := files{}
	inner, err := json.Marshal(encode(named))
	if err != nil {
		return err
	}
	outer, err := json.Marshal(envelope{format, config.NewBlob(inner).Sum(), inner})
	if err != nil {
		return err
	}
	for sum, contents := range named {
		if file := filepath.Join(filesName, sum); !s.intact(file) {
			if err := s.replace(file, contents()); err != nil {
				return err
			}
		}
	}
	if err = s.replace(name, append(outer, '\n')); err == nil {
		s.known[name] = value
	}
	return err
}

// replace writes a file atomically, unless it already holds data.
func (s *Store) replace(name string, data []byte) error {
	path := s.path(name)
	if old, err := os.ReadFile(path); err != nil || !bytes.Equal(old, data) {
		if err := errors.Join(s.Claim(), os.MkdirAll(s.path(filesName), 0o700)); err != nil {
			return err
		}
		// Among the files, a temporary one that a crash leaves behind is swept away.
		if err := renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(s.path(filesName))); err != nil {
			return err
		}
		if err := syncDirectory(filepath.Dir(path)); err != nil {
			return err
		}
	}
	s.markSound(name)
	return nil
}

func (s *Store) delete(name string) error {
	delete(s.known, name)
	delete(s.sound, name)
	// On a read-only disk, deleting fails even when there is nothing to delete.
	if _, err := os.Lstat(s.path(name)); isAbsent(err) {
		return nil
	}
	if err := os.Remove(s.path(name)); err != nil {
		return err
	}
	s.sweep()
	return syncDirectory(s.Dir)
}

func syncDirectory(path string) error {
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	defer directory.Close()
	return directory.Sync()
}

// ourFile matches only files of ours, temporary ones too, in case --state-dir names a directory that holds others.
var ourFile = regexp.MustCompile(`^([0-9a-f]{64}|\.([0-9a-f]{64}|(policy|trial|unconfirmed)\.json)[0-9]+)$`)

// sweep deletes the files that no record mentions.
func (s *Store) sweep() {
	var records []byte
	for _, name := range []string{goodName, trialName} {
		text, err := os.ReadFile(s.path(name))
		if err != nil && !isAbsent(err) {
			return
		}
		records = append(records, text...)
	}
	entries, _ := os.ReadDir(s.path(filesName))
	for _, entry := range entries {
		if name := entry.Name(); ourFile.MatchString(name) && !bytes.Contains(records, []byte(name)) {
			_ = os.Remove(s.path(filesName, name))
			delete(s.sound, filepath.Join(filesName, name))
		}
	}
	_ = os.Remove(s.path(filesName))
}

// withAdvice adds the way out to an error from the disk.
func withAdvice(err error) error {
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w; the disk is full: free some space, or choose another --state-dir", err)
	case errors.Is(err, syscall.EROFS), errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("%w; choose a writable directory with --state-dir", err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; run as root", err)
	}
	return err
}
