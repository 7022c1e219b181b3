package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"strings"
	"syscall"
	"unicode"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ReadFile reads a regular file of at most MaxZoneFileBytes. It never waits on a pipe or a device.
func ReadFile(path string) ([]byte, error) {
	if _, isPattern := PatternDir(path); isPattern {
		return listMatches(path)
	}
	return readAtMost(path, MaxZoneFileBytes)
}

func readAtMost(path string, limit int64) ([]byte, error) {
	refuse := func(cause error) ([]byte, error) { return nil, &fs.PathError{Op: "read", Path: path, Err: cause} }
	// Look before opening: merely opening a device can have effects.
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return refuse(errors.Unwrap(err))
	case info.IsDir():
		return refuse(errors.New("it is a directory: name a file in it"))
	case !info.Mode().IsRegular():
		return refuse(errors.New("it is a pipe, socket or device: save the text in a regular file"))
	case info.Size() > limit:
		return refuse(tooLarge(limit))
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	if _, err := text.ReadFrom(io.LimitReader(file, limit+1)); err != nil {
		return nil, err
	}
	if int64(text.Len()) > limit {
		return refuse(tooLarge(limit))
	}
	return text.Bytes(), nil
}

func tooLarge(limit int64) error {
	way := "merge its entries into shorter prefixes"
	if limit == MaxPolicyBytes {
		way = "move long lists of addresses to zone files"
	}
	return fmt.Errorf("the file is larger than the limit of %d MiB: %s", limit>>20, way)
}

// decodeText returns raw as UTF-8 with no byte order mark, and with every line ending in LF.
func decodeText(raw []byte) (string, error) {
	raw, _, err := transform.Bytes(utf.BOMOverride(transform.Nop), raw)
	if err != nil {
		return "", fmt.Errorf("the file cannot be decoded: save it as UTF-8: %w", err)
	}
	if bytes.IndexByte(raw, 0) >= 0 {
		return "", errors.New("the file holds NUL bytes, so it is damaged, not text, or UTF-16 without a byte order mark: save it as UTF-8")
	}
	return strings.ReplaceAll(strings.ReplaceAll(string(raw), "\r\n", "\n"), "\r", "\n"), nil
}

// isBlank also covers the invisible characters that come with pasted text and joined files.
func isBlank(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' }

func trim(text string) string { return strings.TrimFunc(text, isBlank) }

// listItems yields each item of a list that commas or lines separate, trimmed, with its byte offset.
func listItems(text string) iter.Seq2[string, int] {
	return func(yield func(string, int) bool) {
		for start := 0; start < len(text); {
			end := start
			for end < len(text) && text[end] != ',' && text[end] != '\n' {
				end++
			}
			item := strings.TrimLeftFunc(text[start:end], isBlank)
			if item != "" && !yield(trim(item), end-len(item)) {
				return
			}
			start = end + 1
		}
	}
}
