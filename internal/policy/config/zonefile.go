package config

import (
	"crypto/sha256"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

// Cache lets a daemon read a policy again without parsing the zone files that have not changed.
// The zero value is ready. It is not safe for concurrent use.
type Cache struct{ files map[string]*zoneFile }

// Parse is like the function Parse. It keeps the zone files that this text names, and forgets others.
func (c *Cache) Parse(path string, text []byte, readFile func(path string) ([]byte, error)) (*policy.Policy, error) {
	if readFile == nil {
		readFile = ReadFile
	}
	r := &reader{path: path, zoneFiles: zoneFiles{read: readFile, earlier: c.files, current: map[string]*zoneFile{}}}
	p, err := r.read(text)
	// A text that was too broken to name its files will most likely name the same ones once repaired.
	if err == nil || len(r.zoneFiles.current) > 0 {
		c.files = r.zoneFiles.current
	}
	return p, err
}

// zoneFiles is what one reading of a policy knows about zone files.
type zoneFiles struct {
	read             func(path string) ([]byte, error)
	earlier, current map[string]*zoneFile
	paths            []string
}

// zoneFile is a parsed zone file.
type zoneFile struct {
	policy.Findings
	sum     [sha256.Size]byte
	members addrset.Set
	entries int
}

// zoneFile returns the members in the file that w names.
func (r *reader) zoneFile(w word) addrset.Set {
	if r.Exhausted() || r.prefixes > MaxPrefixes {
		return addrset.Set{}
	}
	file, err := r.zoneFiles.load(r.resolvePath(w.text))
	if err != nil {
		r.Failf(w.at, "cannot use the zone file: %v", err)
		return addrset.Set{}
	}
	r.Adopt(&file.Findings)
	if file.entries == 0 && file.Failures == 0 {
		r.Warnf(w.at, "the zone file %s lists no address, so it admits nobody", wording.Quote(w.text))
	}
	r.countPrefixes(file.entries, w.at)
	return file.members
}

// load reads each file once, so that all zones see the same version of it.
func (z *zoneFiles) load(path string) (*zoneFile, error) {
	if file := z.current[path]; file != nil {
		return file, nil
	}
	raw, err := z.read(path)
	if err != nil {
		return nil, err
	}
	if len(raw) > MaxZoneFileBytes {
		return nil, tooLarge(MaxZoneFileBytes)
	}
	file := z.earlier[path]
	if sum := sha256.Sum256(raw); file == nil || file.sum != sum {
		file = &zoneFile{sum: sum}
		file.parse(path, raw)
	}
	z.current[path] = file
	z.paths = append(z.paths, path)
	return file, nil
}

func (f *zoneFile) parse(path string, raw []byte) {
	text, err := decodeText(raw)
	if err != nil {
		f.Failf(policy.Position{File: path, Line: 1, Column: 1}, "%v", err)
		return
	}
	b := builderFor(text)
	number := 0
	for line := range strings.Lines(text) {
		number++
		line, _, _ = strings.Cut(line, "#")
		for item, offset := range listItems(line) {
			if f.entries++; f.entries > MaxPrefixes || f.Exhausted() {
				return
			}
			addAddress(&f.Findings, &b, word{unquote(item), policy.Position{File: path, Line: number, Column: offset + 1}})
		}
	}
	f.members = b.Set()
}

// builderFor makes room for the file's entries at once: growing would leave garbage of several times their size.
func builderFor(text string) addrset.Builder {
	var lines [len(addrset.Families)]int
	for line := range strings.Lines(text) {
		switch line, _, _ = strings.Cut(line, "#"); {
		case strings.Contains(line, ":"):
			lines[addrset.IPv6]++
		case strings.Contains(line, "."):
			lines[addrset.IPv4]++
		}
	}
	var b addrset.Builder
	for _, family := range addrset.Families {
		b.Grow(family, min(lines[family], MaxPrefixes))
	}
	return b
}

// unquote removes the quotes in which spreadsheets and jq put a value.
func unquote(item string) string {
	if last := len(item) - 1; last > 0 && item[0] == '"' && item[last] == '"' {
		return item[1:last]
	}
	return item
}
