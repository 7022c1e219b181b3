package main

import (
	"slices"
	"strings"
	"testing"
)

func wordsIn(text string) (found []string, err error) {
	err = eachWord(strings.NewReader(text), func(word string) error {
		found = append(found, word)
		return nil
	})
	return found, err
}

func TestStdinMayBeSpelledAsAZoneFileIs(t *testing.T) {
	for _, text := range []string{"a\nb", "\ufeffa,b\r\n", "a # c\rb ; d", "\xff\xfea\x00\n\x00b\x00"} {
		if got, err := wordsIn(text); err != nil || !slices.Equal(got, []string{"a", "b"}) {
			t.Errorf("%q: got %q, %v", text, got, err)
		}
	}
}

func FuzzStdin(f *testing.F) {
	f.Add("192.0.2.1, ::1 # note\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		found, _ := wordsIn(text)
		if slices.ContainsFunc(found, func(word string) bool { return word == "" || strings.ContainsAny(word, "#;, \r\n") }) {
			t.Errorf("%q gives %q", text, found)
		}
	})
}
