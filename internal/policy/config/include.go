package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v4"

	"portguard/internal/wording"
)

// MaxIncludes bounds the files that a policy includes. Together with it they may hold MaxPolicyBytes.
const MaxIncludes = 256

// A pattern with a slash after it is read like a file that lists its matches, so that it is saved and followed like one.
const listingMark = "/"

// PatternDir returns the directory on which a path's contents depend, if that path stands for a pattern's matches.
func PatternDir(path string) (dir string, ok bool) {
	pattern, ok := strings.CutSuffix(path, listingMark)
	return filepath.Dir(pattern), ok
}

// listMatches passes over hidden files, as a shell does: editors and ConfigMaps leave them about.
func listMatches(path string) ([]byte, error) {
	dir, pattern := filepath.Split(strings.TrimSuffix(path, listingMark))
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var listing []byte
	for _, entry := range entries {
		if matches, _ := filepath.Match(pattern, entry.Name()); matches && (entry.Name()[0] != '.' || pattern[0] == '.') {
			listing = append(append(listing, entry.Name()...), '/')
		}
	}
	return listing, nil
}

// part is one file of a policy.
type part struct {
	path   string
	fields map[string]*yaml.Node
}

// each calls read for a key in every file, so that places and relative paths are those of that file.
func (r *reader) each(parts []part, key string, read func(*yaml.Node)) {
	defer func(path string) { r.path = path }(r.path)
	for _, p := range parts {
		r.path = p.path
		read(p.fields[key])
	}
}

// withIncludes returns the main file, and then those that it includes.
func (r *reader) withIncludes(main map[string]*yaml.Node, size int) []part {
	parts, seen := []part{{r.path, main}}, map[string]bool{r.path: true}
	for _, item := range items(main["include"]) {
		w, ok := r.text(item, "an entry of include")
		if !ok {
			continue
		}
		for _, path := range r.matches(w) {
			if seen[path] {
				continue
			}
			if seen[path] = true; len(seen) > MaxIncludes+1 {
				r.Failf(w.at, "the policy includes more than the limit of %d files: merge some", MaxIncludes)
				return parts
			}
			text, err := r.files.read(path)
			if size += len(text); size > MaxPolicyBytes {
				r.Failf(w.at, "with %s, %v", wording.Quote(path), tooLarge(MaxPolicyBytes))
				return parts
			}
			if err != nil {
				r.Failf(w.at, "cannot include the file: %v", err)
			} else if fields := r.included(path, text); fields != nil {
				parts = append(parts, part{path, fields})
			}
		}
	}
	return parts
}

func (r *reader) matches(w word) (paths []string) {
	const wildcards = `*?[`
	path := r.resolvePath(w.text)
	_, malformed := filepath.Match(filepath.Base(path), "")
	switch {
	case !strings.ContainsAny(w.text, wildcards):
		return []string{path}
	case malformed != nil || strings.ContainsAny(filepath.Dir(w.text), wildcards):
		r.Failf(w.at, "bad pattern %s: use *, ? and [...] in the file's name alone, as in conf.d/*.yaml", wording.Quote(w.text))
		return nil
	}
	listing, err := r.files.read(path + listingMark)
	if err != nil {
		r.Failf(w.at, "cannot look for the files: %v", err)
	}
	for name := range strings.FieldsFuncSeq(string(listing), func(c rune) bool { return c == '/' }) {
		paths = append(paths, filepath.Join(filepath.Dir(path), name))
	}
	return paths
}

func (r *reader) included(path string, text []byte) map[string]*yaml.Node {
	defer func(main string) { r.path = main }(r.path)
	r.path = path
	return r.fields(r.document(text, true), "an included file", "zones", "rules", "profiles", "block", "healthChecks")
}
