package main

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestSpans(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"600": 10 * time.Minute, "90m": 90 * time.Minute, "1.5d": 36 * time.Hour, "2w1d3h": 15*day + 3*time.Hour,
		"": 0, "0": 0, "-1": 0, "500ms": 0, "1d5": 0, "1y": 0, "99999w": 0, "1..2d": 0,
	} {
		var got time.Duration
		if err := (span{value: &got}).Set(text); got != want || (err != nil) != (want == 0) {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func FuzzSpan(f *testing.F) {
	f.Add("2w1d3h0.5s")
	f.Fuzz(func(t *testing.T, text string) {
		var first, second time.Duration
		if (span{value: &first}).Set(text) != nil {
			return
		}
		if err := (span{value: &second}).Set(spanText(first)); err != nil || (first-second).Abs() > time.Second {
			t.Errorf("%q is %v, and spelled again %v (%v)", text, first, second, err)
		}
	})
}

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
