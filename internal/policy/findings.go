package policy

import (
	"cmp"
	"fmt"
	"slices"
)

// maxFindings bounds the mistakes, and the warnings, that one reading reports.
const maxFindings = 100

// findings collects mistakes and warnings, so that all are reported at once.
type findings struct {
	mistakes, warnings Problems
	// failures counts mistakes, also those that are repeated or beyond maxFindings.
	failures int
}

func (f *findings) failf(at Position, format string, args ...any) {
	f.failures++
	f.mistakes = addProblem(f.mistakes, Problem{at, fmt.Sprintf(format, args...)})
}

func (f *findings) warnf(at Position, format string, args ...any) {
	f.warnings = addProblem(f.warnings, Problem{at, fmt.Sprintf(format, args...)})
}

// addProblem leaves out repeats, which come from text that an alias uses again.
func addProblem(problems Problems, p Problem) Problems {
	switch {
	case len(problems) > maxFindings || slices.Contains(problems, p):
		return problems
	case len(problems) == maxFindings:
		p = Problem{Message: fmt.Sprintf("there are more; only the first %d are shown", maxFindings)}
	}
	return append(problems, p)
}

func (f *findings) adopt(other *findings) {
	for _, p := range other.mistakes {
		f.failf(p.Position, "%s", p.Message)
	}
	for _, p := range other.warnings {
		f.warnings = addProblem(f.warnings, p)
	}
}

// exhausted reports whether reading on could only find mistakes that would not be shown.
func (f *findings) exhausted() bool { return len(f.mistakes) > maxFindings }

// err returns the mistakes in the order of the text, or nil.
func (f *findings) err() error {
	if len(f.mistakes) == 0 {
		return nil
	}
	return inTextOrder(f.mistakes)
}

func inTextOrder(problems Problems) Problems {
	slices.SortStableFunc(problems[:min(len(problems), maxFindings)], func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column))
	})
	return problems
}
