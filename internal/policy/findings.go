package policy

import (
	"cmp"
	"fmt"
	"slices"
)

// MaxFindings bounds the mistakes, and the warnings, that one reading reports.
const MaxFindings = 100

// Findings collects mistakes and warnings, so that all are reported at once.
type Findings struct {
	mistakes, warnings Problems
	// Failures counts mistakes, also those that are repeated or beyond MaxFindings.
	Failures int
}

// Failf adds a mistake.
func (f *Findings) Failf(at Position, format string, args ...any) {
	f.Failures++
	f.mistakes = addProblem(f.mistakes, Problem{Position: at, Message: fmt.Sprintf(format, args...)})
}

// Warnf adds a warning.
func (f *Findings) Warnf(at Position, format string, args ...any) {
	f.warnings = addProblem(f.warnings, Problem{Position: at, Message: fmt.Sprintf(format, args...)})
}

func (f *Findings) warnUntilKnown(at Position, format string, args ...any) {
	f.warnings = addProblem(f.warnings, Problem{at, fmt.Sprintf(format, args...), true})
}

// addProblem leaves out repeats, which come from text that an alias uses again.
func addProblem(problems Problems, p Problem) Problems {
	switch {
	case len(problems) > MaxFindings || slices.Contains(problems, p):
		return problems
	case len(problems) == MaxFindings:
		p = Problem{Message: fmt.Sprintf("there are more; only the first %d are shown", MaxFindings)}
	}
	return append(problems, p)
}

// Adopt adds what other has found.
func (f *Findings) Adopt(other *Findings) {
	for _, p := range other.mistakes {
		f.Failf(p.Position, "%s", p.Message)
	}
	for _, p := range other.warnings {
		f.warnings = addProblem(f.warnings, p)
	}
}

// WantsWarnings reports whether another warning would be shown.
func (f *Findings) WantsWarnings() bool { return len(f.warnings) <= MaxFindings }

// Exhausted reports whether reading on could only find mistakes that would not be shown.
func (f *Findings) Exhausted() bool { return len(f.mistakes) > MaxFindings }

// Err returns the mistakes in the order of the text, or nil.
func (f *Findings) Err() error {
	if len(f.mistakes) == 0 {
		return nil
	}
	return inTextOrder(f.mistakes)
}

func inTextOrder(problems Problems) Problems {
	slices.SortStableFunc(problems[:min(len(problems), MaxFindings)], func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column))
	})
	return problems
}
