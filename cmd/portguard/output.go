package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"portguard/internal/wording"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// outputFormat is the value of -o.
type outputFormat struct{ json bool }

func (f *outputFormat) Type() string { return "string" }

func (f *outputFormat) String() string {
	if f.json {
		return "json"
	}
	return "table"
}

func (f *outputFormat) Set(text string) error {
	switch strings.ToLower(text) {
	case "json":
		f.json = true
	case "table", "text":
		f.json = false
	default:
		return errors.New("use table or json")
	}
	return nil
}

// withOutputFlag gives a reading command its -o flag.
func (a *app) withOutputFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().VarP(&a.output, "output", "o", "the `FORMAT` of the result: table or json")
	completeWith(cmd, "output", "table", "json")
	return cmd
}

// show prints a result: as JSON if -o asks for that, and otherwise by calling forPeople.
func (a *app) show(result any, forPeople func()) error {
	if !a.output.json {
		forPeople()
		return nil
	}
	encoder := json.NewEncoder(a.stdout)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(result)
}

// colour is a terminal's code for a style of text.
type colour string

const (
	plain  colour = ""
	bold   colour = "1"
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

// printer writes to one stream. It remembers the first error, so that callers need not check each line.
type printer struct {
	out      io.Writer
	terminal bool
	coloured bool
	err      error
}

func newPrinter(out io.Writer, getenv func(string) string) *printer {
	file, ok := out.(*os.File)
	terminal := ok && term.IsTerminal(int(file.Fd()))
	return &printer{out: out, terminal: terminal, coloured: terminal && getenv("NO_COLOR") == "" && getenv("TERM") != "dumb"}
}

func (p *printer) Write(text []byte) (int, error) {
	n, err := p.out.Write(text)
	if err != nil && p.err == nil {
		p.err = err
	}
	return n, err
}

// linef prints one line. Any argument may hold a user's text, so none can steer the terminal unless paint made it.
func (p *printer) linef(format string, args ...any) {
	if false {
		_ = fmt.Sprintf(format, args...) // makes go vet check the callers' formats
	}
	safe := make([]any, len(args))
	for i, arg := range args {
		safe[i] = escaped{arg}
	}
	_, _ = fmt.Fprintf(p, format+"\n", safe...)
}

// escaped prints a value with its control characters escaped. Line breaks stay, as errors can have several lines.
type escaped struct{ value any }

func (e escaped) Format(out fmt.State, verb rune) {
	lines := strings.Split(fmt.Sprintf(fmt.FormatString(out, verb), e.value), "\n")
	if _, ours := e.value.(painted); !ours {
		for i, line := range lines {
			lines[i] = wording.Escape(strings.ReplaceAll(line, "\t", "    ")) // cobra indents with tabs
		}
	}
	_, _ = io.WriteString(out, strings.Join(lines, "\n"))
}

// painted is text that is escaped already, and may hold colour codes.
type painted string

// paint colours one line of text if the stream takes colour.
func (p *printer) paint(c colour, text string) painted {
	if text = wording.Escape(text); p.coloured && c != plain {
		text = "\x1b[" + string(c) + "m" + text + "\x1b[0m"
	}
	return painted(text)
}

// cell is a value that a table shows in colour.
type cell struct {
	text   string
	colour colour
}

// table lines up rows under a heading. Unlike text/tabwriter it does not count colour codes as width.
type table struct{ rows [][]cell }

func newTable(headings ...string) *table {
	row := make([]cell, len(headings))
	for i, heading := range headings {
		row[i] = cell{heading, bold}
	}
	return &table{rows: [][]cell{row}}
}

// add appends a row with a value for each heading: a cell, or anything that fmt can print.
func (t *table) add(values ...any) {
	row := make([]cell, len(values))
	for i, value := range values {
		c, ok := value.(cell)
		if !ok {
			c.text = fmt.Sprint(value)
		}
		row[i] = cell{wording.Escape(c.text), c.colour}
	}
	t.rows = append(t.rows, row)
}

// withoutEmpty drops the columns, from the given one on, in which no row has a value.
func (t *table) withoutEmpty(from int) *table {
	for i := len(t.rows[0]) - 1; i >= from; i-- {
		if !slices.ContainsFunc(t.rows[1:], func(row []cell) bool { return row[i].text != "" }) {
			for j, row := range t.rows {
				t.rows[j] = slices.Delete(row, i, i+1)
			}
		}
	}
	return t
}

// table prints t.
func (p *printer) table(t *table) {
	widths := map[int]int{}
	for _, row := range t.rows {
		for i, c := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(c.text))
		}
	}
	for _, row := range t.rows {
		var line strings.Builder
		for i, c := range row {
			line.WriteString(string(p.paint(c.colour, c.text)))
			line.WriteString(strings.Repeat(" ", widths[i]-utf8.RuneCountInString(c.text)+2))
		}
		p.linef("%s", painted(strings.TrimRight(line.String(), " ")))
	}
}

// plural counts things whose plural ends in "s".
func plural[N int | uint64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// orEmpty keeps a list from being null in JSON.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
