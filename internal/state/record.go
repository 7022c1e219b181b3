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
)

// format is the version of the records that this program writes, and the newest that it reads.
const format = 1

// envelope is a record on disk. The sum covers Record exactly as it is spelled there.
type envelope struct {
	Format int             `json:"format"`
	SHA256 string          `json:"sha256"`
	Record json.RawMessage `json:"record"`
}

// record is a Saved or a Trial.
type record interface{ inputs() *Inputs }

func (in *Inputs) inputs() *Inputs { return in }

func (in *Inputs) blobs() []Blob {
	blobs := []Blob{in.Text}
	for _, blob := range in.Files {
		blobs = append(blobs, blob)
	}
	return blobs
}

func (s *Store) load(name string, into record) error {
	for {
		text, err := s.decode(name, into)
		if err != nil {
			return err
		}
		err = s.fill(into.inputs())
		// A writer sweeps away the files of the record that it has replaced.
		if now, _ := os.ReadFile(s.path(name)); err == nil || bytes.Equal(now, text) {
			return err
		}
		*into.inputs() = Inputs{}
	}
}

// decode reads a record without the contents of its blobs, and returns the file's text.
func (s *Store) decode(name string, into any) ([]byte, error) {
	path := s.path(name)
	text, err := os.ReadFile(path)
	if isAbsent(err) {
		return nil, ErrNotFound
	}
	if err != nil {
		return nil, fmt.Errorf("read the saved policy: %w", withAdvice(err))
	}
	var outer envelope
	err = json.Unmarshal(text, &outer)
	switch {
	case outer.Format > format:
		return nil, fmt.Errorf("%s has format %d, and this portguard reads only format %d; "+
			"use the newer portguard that wrote it, or replace it with `portguard apply`", path, outer.Format, format)
	case err != nil:
		return nil, corrupt(path, err)
	case outer.Format < 1 || NewBlob(outer.Record).sum != outer.SHA256:
		return nil, corrupt(path, errChecksum)
	}
	if err := json.Unmarshal(outer.Record, into); err != nil {
		return nil, corrupt(path, err)
	}
	return text, nil
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

var errChecksum = errors.New("its checksum does not match")

func corrupt(path string, cause error) error {
	return fmt.Errorf("the saved state in %s is corrupt (%w); `portguard apply` or the daemon saves a new copy", path, cause)
}

func (s *Store) fill(in *Inputs) (err error) {
	if in.Text, err = s.readBlob(in.Text.sum); err != nil {
		return err
	}
	for path, blob := range in.Files {
		if in.Files[path], err = s.readBlob(blob.sum); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) readBlob(sum string) (Blob, error) {
	path := s.path(blobsName, sum)
	data, err := os.ReadFile(path)
	blob := NewBlob(data)
	if err == nil && blob.sum != sum {
		err = errChecksum
	}
	if err != nil {
		return Blob{}, corrupt(path, err)
	}
	return blob, nil
}

// save makes the blobs durable before the record that names them, so a crash leaves the old record or the new.
func (s *Store) save(name string, r record) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.sweep()
	if err := os.MkdirAll(s.path(blobsName), 0o700); err != nil {
		return err
	}
	for _, blob := range r.inputs().blobs() {
		if err := s.writeBlob(blob); err != nil {
			return err
		}
	}
	inner, err := json.Marshal(r)
	if err != nil {
		return err
	}
	outer, err := json.Marshal(envelope{format, NewBlob(inner).sum, inner})
	if err != nil {
		return err
	}
	return s.replace(s.path(name), append(outer, '\n'))
}

func (s *Store) writeBlob(blob Blob) error {
	path := s.path(blobsName, blob.sum)
	if info, err := os.Stat(path); err == nil && s.sound[blob.sum] && info.Size() == int64(len(blob.data)) {
		return nil
	}
	err := s.replace(path, blob.data)
	if s.sound == nil {
		s.sound = map[string]bool{}
	}
	s.sound[blob.sum] = err == nil
	return err
}

// replace writes a file atomically, unless it already holds data.
func (s *Store) replace(path string, data []byte) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	// Among the blobs, a temporary file that a crash leaves behind is swept away.
	if err := renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(s.path(blobsName))); err != nil {
		return err
	}
	return syncFolder(filepath.Dir(path))
}

func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	defer folder.Close()
	return folder.Sync()
}

// sweep deletes the blobs that no record names. A record that cannot be read may name any.
func (s *Store) sweep() {
	named := map[string]bool{}
	for _, name := range []string{savedName, trialName} {
		var in struct {
			Inputs
			// This hides the facts, which are most of a record in a large cluster, from the decoder.
			Facts struct{} `json:"facts"`
		}
		if _, err := s.decode(name, &in); err != nil && !errors.Is(err, ErrNotFound) {
			return
		}
		for _, blob := range in.blobs() {
			named[blob.sum] = true
		}
	}
	entries, _ := os.ReadDir(s.path(blobsName))
	for _, entry := range entries {
		if !named[entry.Name()] && blobName.MatchString(entry.Name()) {
			_ = os.Remove(s.path(blobsName, entry.Name()))
			delete(s.sound, entry.Name())
		}
	}
	_ = os.Remove(s.path(blobsName))
}

// blobName matches only blobs and temporary files of ours, in case --state-dir names a folder that holds others.
var blobName = regexp.MustCompile(`^([0-9a-f]{64}|\.([0-9a-f]{64}|(policy|trial)\.json)[0-9]+)$`)

// withAdvice adds the way out to an error from the disk.
func withAdvice(err error) error {
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w; the disk is full: free some space, or choose another --state-dir", err)
	case errors.Is(err, syscall.EROFS), errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("%w; choose a writable folder with --state-dir", err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; run as root", err)
	}
	return err
}
