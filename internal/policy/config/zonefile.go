package config

import (
	"crypto/sha256"
	"io/fs"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

// Cache lets a daemon read a policy again without parsing the zone files that have not changed.
// The zero value is ready. It is not safe for concurrent use.
type Cache struct{ lists map[listKey]*List }

// listKey is all that a List depends on.
type listKey struct {
	path, query string
	sum         [sha256.Size]byte
}

// Parse is like the function Parse. It keeps the zone files that this text names, and forgets others.
func (c *Cache) Parse(path string, text []byte, readFile ReadFunc) (*policy.Policy, error) {
	return c.parse(path, "", text, readFile)
}

func (c *Cache) parse(path, relativeTo string, text []byte, readFile ReadFunc) (*policy.Policy, error) {
	r := newReader(path, readFile)
	if r.files.earlier = c.lists; relativeTo != "" {
		r.directories = map[string]string{path: relativeTo}
	}
	p, err := r.read(text)
	// A text that was too broken to name its files will most likely name the same ones once repaired.
	if err == nil || len(r.files.lists) > 0 {
		c.lists = r.files.lists
	}
	return p, err
}

func newReader(path string, read ReadFunc) *reader {
	if read == nil {
		read = ReadFile
	}
	return &reader{path: path, files: namedFiles{readFile: read, texts: map[string][]byte{}, lists: map[listKey]*List{}}}
}

// namedFiles is what one reading of a policy knows of the files that it names.
type namedFiles struct {
	readFile       ReadFunc
	paths          []string
	texts          map[string][]byte
	earlier, lists map[listKey]*List
}

// read reads each file once, so that all zones see the same version of it.
func (f *namedFiles) read(path string) ([]byte, error) {
	if raw, done := f.texts[path]; done {
		return raw, nil
	}
	raw, err := f.readFile(path)
	if err == nil && len(raw) > MaxZoneFileBytes {
		err = &fs.PathError{Op: "read", Path: path, Err: tooLarge(MaxZoneFileBytes)}
	}
	if err != nil {
		return nil, err
	}
	f.texts[path], f.paths = raw, append(f.paths, path)
	return raw, nil
}

// zoneFile returns the members in the file that w names.
func (r *reader) zoneFile(w word, query string) addrset.Set {
	if r.Exhausted() || r.prefixes > MaxPrefixes {
		return addrset.Set{}
	}
	path := r.resolvePath(w.text)
	raw, err := r.files.read(path)
	if err != nil {
		r.Failf(w.at, "cannot use the zone file: %v", err)
		return addrset.Set{}
	}
	key := listKey{path, query, sha256.Sum256(raw)}
	if r.files.lists[key] == nil {
		r.files.lists[key] = r.files.earlier[key]
	}
	list := r.files.lists[key]
	if list == nil {
		list = &List{path: path}
		list.parse(raw, query)
		r.files.lists[key] = list
	}
	r.Adopt(&list.Findings)
	if list.Entries == 0 && list.Failures == 0 {
		r.Warnf(w.at, "the zone file %s lists no address, so it admits nobody", wording.Quote(w.text))
	}
	r.countPrefixes(list.Entries, w.at)
	return list.Members
}
