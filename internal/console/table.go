package console

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"portguard/internal/wording"
)

// Cell is a value that a table shows in colour.
type Cell struct {
	Text   string
	Colour Colour
}

// Cell returns the text in this colour.
func (c Colour) Cell(text string) Cell { return Cell{text, c} }

// Table lines up rows under a heading. Unlike text/tabwriter it does not count colour codes as width.
type Table struct{ rows [][]Cell }

// NewTable returns a table with no rows.
func NewTable(headings ...string) *Table {
	row := make([]Cell, len(headings))
	for i, heading := range headings {
		row[i] = Cell{heading, Bold}
	}
	return &Table{rows: [][]Cell{row}}
}

// Add appends a row with a value for each heading: a Cell, or anything that fmt can print.
func (t *Table) Add(values ...any) {
	row := make([]Cell, len(values))
	for i, value := range values {
		c, ok := value.(Cell)
		if !ok {
			c.Text = fmt.Sprint(value)
		}
		row[i] = Cell{wording.Escape(c.Text), c.Colour}
	}
	t.rows = append(t.rows, row)
}

// Empty reports whether no row has been added.
func (t *Table) Empty() bool { return len(t.rows) == 1 }

// WithoutEmpty drops the columns, from the given one on, in which no row has a value.
func (t *Table) WithoutEmpty(from int) *Table {
	for i := len(t.rows[0]) - 1; i >= from; i-- {
		if !slices.ContainsFunc(t.rows[1:], func(row []Cell) bool { return row[i].Text != "" }) {
			for j, row := range t.rows {
				t.rows[j] = slices.Delete(row, i, i+1)
			}
		}
	}
	return t
}

// Table prints t.
func (p *Printer) Table(t *Table) {
	widths := map[int]int{}
	for _, row := range t.rows {
		for i, c := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(c.Text))
		}
	}
	for _, row := range t.rows {
		var line strings.Builder
		for i, c := range row {
			line.WriteString(string(p.Paint(c.Colour, c.Text)))
			line.WriteString(strings.Repeat(" ", widths[i]-utf8.RuneCountInString(c.Text)+2))
		}
		p.Linef("%s", Painted(strings.TrimRight(line.String(), " ")))
	}
}
