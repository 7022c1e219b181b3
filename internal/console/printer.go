// Package console writes for people: lines and tables in which no user's text can steer the terminal.
package console

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"

	"golang.org/x/term"

	"portguard/internal/wording"
)

// Colour is a terminal's code for a style of text.
type Colour string

// The colours.
const (
	Plain  Colour = ""
	Bold   Colour = "1"
	Red    Colour = "31"
	Green  Colour = "32"
	Yellow Colour = "33"
)

// Printer writes to one stream.
type Printer struct {
	Out      io.Writer
	Terminal bool
	Coloured bool
	// Err is the first error, so that callers need not check each line.
	Err error
}

// NewPrinter uses colour on a terminal that wants it.
func NewPrinter(out io.Writer, getenv func(string) string) *Printer {
	file, ok := out.(*os.File)
	terminal := ok && term.IsTerminal(int(file.Fd()))
	// The console of Windows prints the codes as they stand.
	coloured := terminal && getenv("NO_COLOR") == "" && getenv("TERM") != "dumb" && runtime.GOOS != "windows"
	return &Printer{Out: out, Terminal: terminal, Coloured: coloured}
}

func (p *Printer) Write(text []byte) (int, error) {
	n, err := p.Out.Write(text)
	if err != nil && p.Err == nil {
		p.Err = err
	}
	return n, err
}

// Linef prints one line. Any argument may hold a user's text, so none can steer the terminal unless Paint made it.
func (p *Printer) Linef(format string, args ...any) {
	if false {
		_ = fmt.Sprintf(format, args...) // makes go vet check the callers' formats
	}
	safe := make([]any, len(args))
	for i, arg := range args {
		safe[i] = escaped{arg}
	}
	_, _ = fmt.Fprintf(p, format+"\n", safe...)
}

// Warnf prints a warning.
func (p *Printer) Warnf(format string, args ...any) {
	p.Linef("%s %s", p.Paint(Yellow, "warning:"), fmt.Sprintf(format, args...))
}

// escaped prints a value with its control characters escaped. Line breaks stay, as errors can have several lines.
type escaped struct{ value any }

func (e escaped) Format(out fmt.State, verb rune) {
	lines := strings.Split(fmt.Sprintf(fmt.FormatString(out, verb), e.value), "\n")
	if _, ours := e.value.(Painted); !ours {
		for i, line := range lines {
			lines[i] = wording.Escape(strings.ReplaceAll(line, "\t", "    ")) // cobra indents with tabs
		}
	}
	_, _ = io.WriteString(out, strings.Join(lines, "\n"))
}

// Painted is text that is escaped already, and may hold colour codes.
type Painted string

// Paint colours one line of text if the stream takes colour.
func (p *Printer) Paint(c Colour, text string) Painted {
	if text = wording.Escape(text); p.Coloured && c != Plain {
		text = "\x1b[" + string(c) + "m" + text + "\x1b[0m"
	}
	return Painted(text)
}
