package console

import (
	"bytes"
	"errors"
	"strings"
	"testing"
)

func TestTablesLineUpAndEscapeControlCharacters(t *testing.T) {
	var out bytes.Buffer
	rows := NewTable("A", "B")
	rows.Add(Cell{"größer", Red}, 1)
	rows.Add("a\nb", "")
	(&Printer{Out: &out, Coloured: true}).Table(rows)
	want := "\x1b[1mA\x1b[0m       \x1b[1mB\x1b[0m\n\x1b[31mgrößer\x1b[0m  1\na\\nb\n"
	if out.String() != want {
		t.Errorf("want %q, got %q", want, out.String())
	}
}

func TestOnlyOurOwnColoursReachTheTerminal(t *testing.T) {
	var out strings.Builder
	p := &Printer{Out: &out, Coloured: true}
	p.Linef("%s %-3s|%02d %v", p.Paint(Red, "a\x1b[1m"), "b", 7, errors.New("c\x1b[31m\nd"))
	if want := "\x1b[31m" + `a\x1b[1m` + "\x1b[0m" + ` b  |07 c\x1b[31m` + "\nd\n"; out.String() != want {
		t.Errorf("got %q, want %q", &out, want)
	}
}
