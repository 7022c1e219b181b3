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

// Problem is a mistake or a warning: its place, its cause and the fix.
type Problem struct {
	Position
	Message string `json:"message"`
}

func (p Problem) String() string {
	switch {
	case p.File == "":
		return p.Message
	case p.Line == 0:
		return p.File + ": " + p.Message
	}
	return fmt.Sprintf("%s:%d:%d: %s", p.File, p.Line, max(p.Column, 1), p.Message)
}

// Problems is the error for a policy that cannot be used. It holds every mistake found.
type Problems []Problem

func (ps Problems) Error() string { return strings.Join(wording.Strings(ps), "\n") }
