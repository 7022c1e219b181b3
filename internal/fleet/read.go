package fleet

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"portguard/internal/wording"
)

// A snapshot may come from a node that has been broken into, so these limits hold for each.
const (
	// MaxSize is in bytes.
	MaxSize = 16 << 20
	// maxEntries keeps a small text from becoming a great many large values.
	maxEntries = 500_000
	// maxText is in bytes; a longer text is cut.
	maxText = 600
)

var (
	// ErrTooLarge means that a snapshot is past MaxSize.
	ErrTooLarge = fmt.Errorf("it is larger than the limit of %d MiB", MaxSize>>20)
	errForeign  = errors.New("it is not a snapshot; make one with `portguard snapshot`")
	errCut      = errors.New("it is cut short")
	errEmpty    = errors.New("it is empty")
)

// Parse reads one snapshot. Every text in the result is one printable line.
func Parse(text []byte) (*Snapshot, error) { return newReader(bytes.NewReader(text)).next() }

// reader takes snapshots one after the other, as a loop over ssh writes them, and UTF-16, as PowerShell does.
type reader struct {
	decoder *json.Decoder
	in      *meter
}

func newReader(in io.Reader) reader {
	m := &meter{in: transform.NewReader(in, unicode.BOMOverride(transform.Nop))}
	return reader{json.NewDecoder(m), m}
}

// meter fails once a snapshot is past a limit, which is before any of it is decoded.
type meter struct {
	in            io.Reader
	size, entries int
	failure       error
}

func (m *meter) Read(text []byte) (int, error) {
	const piece = 64 << 10
	n, err := m.in.Read(text[:min(len(text), piece)])
	switch m.size, m.entries = m.size+n, m.entries+bytes.Count(text[:n], []byte(",")); {
	case m.size > MaxSize:
		m.failure = ErrTooLarge
	case m.entries > maxEntries:
		m.failure = fmt.Errorf("it has more than the limit of %d entries", maxEntries)
	case errors.Is(err, io.EOF):
		return n, err
	default:
		if m.failure = err; err == nil {
			return n, nil
		}
	}
	return 0, m.failure
}

func (r reader) next() (*Snapshot, error) {
	r.in.size, r.in.entries = 0, 0
	// Kind and Version come first, so they are read whatever a newer snapshot has changed.
	var s Snapshot
	switch err := r.decoder.Decode(&s); {
	case r.in.failure != nil:
		return nil, r.in.failure
	case errors.Is(err, io.EOF):
		return nil, errEmpty
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, errCut
	case s.Kind != Kind:
		return nil, errForeign
	case s.Version > Version:
		return nil, fmt.Errorf("it has version %d, and this program reads version %d; use a newer portguard", s.Version, Version)
	case err != nil:
		return nil, fmt.Errorf("it is damaged: %w", err)
	case s.Version < 1 || s.Node == "" || s.Status == nil || s.Ports == nil:
		return nil, errors.New("it is damaged: its version, node, status or ports are missing")
	}
	for _, rule := range s.Rules {
		if slices.ContainsFunc(rule.Sources, func(s Source) bool { return !s.Address.IsValid() || s.Address.Zone() != "" }) {
			return nil, errors.New("it is damaged: a source has no plain address")
		}
	}
	Tame(&s)
	return &s, nil
}

// Tame makes every text that a pointer leads to one short, printable line.
func Tame(pointer any) { tame(reflect.ValueOf(pointer)) }

func tame(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		tame(v.Elem())
	case reflect.Slice:
		for i := range v.Len() {
			tame(v.Index(i))
		}
	case reflect.Struct:
		for i := range v.NumField() {
			if field := v.Field(i); field.CanSet() {
				tame(field)
			}
		}
	case reflect.String:
		v.SetString(oneLine(v.String()))
	}
}

func oneLine(text string) string {
	if len(text) > maxText {
		text = strings.ToValidUTF8(text[:maxText], "") + "..."
	}
	if !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		return text
	}
	return wording.Escape(strings.ReplaceAll(strings.TrimSpace(text), "\n", "; "))
}

// AddFiles adds files, the *.json files under directories, and stdin for "-". What it cannot use, it notes as skipped.
func (m *Merger) AddFiles(paths []string, stdin io.Reader) {
	for _, path := range paths {
		if path == "-" {
			m.addStream("stdin", stdin)
		} else if info, err := os.Stat(path); err == nil && info.IsDir() {
			m.addDirectory(path)
		} else {
			m.addFile(path)
		}
	}
}

func (m *Merger) addDirectory(dir string) {
	found := false
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if path := filepath.Join(dir, name); err != nil {
			found = true
			m.skip(path, err)
		} else if !entry.IsDir() && strings.EqualFold(filepath.Ext(name), ".json") {
			found = true
			m.addFile(path)
		}
		return nil
	})
	if !found {
		m.skip(dir, errors.New("it holds no *.json file"))
	}
}

func (m *Merger) addFile(path string) {
	file, err := os.Open(path)
	if err != nil {
		m.skip(path, err)
		return
	}
	defer file.Close()
	m.addStream(path, file)
}

func (m *Merger) addStream(origin string, in io.Reader) {
	r := newReader(in)
	for number, place := 1, origin; ; number++ {
		if number > 1 {
			place = fmt.Sprintf("%s, snapshot %d", origin, number)
		}
		s, err := r.next()
		switch {
		case err == nil:
			m.Add(s, place)
		case errors.Is(err, errEmpty) && number > 1:
			return
		default:
			// Only after a whole snapshot is there any telling where the next begins.
			if m.skip(place, err); r.in.failure != nil || slices.Contains([]error{errEmpty, errCut, errForeign}, err) {
				return
			}
		}
	}
}

func (m *Merger) skip(origin string, err error) {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	m.skipped = append(m.skipped, Skipped{oneLine(origin), oneLine(err.Error())})
}
