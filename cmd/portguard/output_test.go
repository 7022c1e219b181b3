package main

import (
	"errors"
	"strings"
	"testing"
)

func TestOnlyOurOwnColoursReachTheTerminal(t *testing.T) {
	var out strings.Builder
	p := &printer{out: &out, coloured: true}
	p.linef("%s %-3s|%02d %v", p.paint(red, "a\x1b[1m"), "b", 7, errors.New("c\x1b[31m\nd"))
	if want := "\x1b[31m" + `a\x1b[1m` + "\x1b[0m" + ` b  |07 c\x1b[31m` + "\nd\n"; out.String() != want {
		t.Errorf("got %q, want %q", &out, want)
	}
}
