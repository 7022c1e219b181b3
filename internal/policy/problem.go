package policy

import (
	"fmt"
	"strings"

	"portguard/internal/wording"
)

// Position is a place in a file. Line and Column count from 1; zero means unknown.
type Position struct {
	File   string `json:"file,omitempty"`
	Line   int    `json:"line,omitempty"`
	Column int    `json:"column,omitempty"`
}

// SeenFrom words the place for a message that is about another.
func (p Position) SeenFrom(other Position) string {
	if p.File == other.File {
		return fmt.Sprintf("on line %d", p.Line)
	}
	return fmt.Sprintf("at %s:%d", p.File, p.Line)
}

// Problem is a mistake or a warning: its place, its cause and the fix.
type Problem struct {
	Position
	Message string `json:"message"`
	// UntilKnown is set for a warning that only tells of an answer that Kubernetes has yet to give.
	UntilKnown bool `json:"untilKnown,omitempty"`
}

// String is always one line, whatever the file is called.
func (p Problem) String() string {
	place := ""
	if p.Line > 0 && p.File != "" {
		place = fmt.Sprintf("%s:%d:%d: ", p.File, p.Line, max(p.Column, 1))
	} else if p.File != "" {
		place = p.File + ": "
	}
	return wording.Escape(place + p.Message)
}

// Problems is the error for a policy that cannot be used. It holds every mistake found.
type Problems []Problem

func (ps Problems) Error() string { return strings.Join(wording.Strings(ps), "\n") }
