package config

import (
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"strings"

	"portguard/internal/policy"

	"go.yaml.in/yaml/v4"
)

const (
	// maxExpandedBytes bounds a document with each alias replaced by what it stands for.
	maxExpandedBytes = 2 * MaxPolicyBytes
	// maxListItems leaves room for rules and comments beside the most addresses allowed.
	maxListItems = MaxPrefixes + MaxPrefixes/10
)

// noBreakSpace comes with text copied from a web page. YAML takes it for a letter.
const noBreakSpace = "\u00a0"

var separatingSpaces = regexp.MustCompile(`(?m)(^|[:-])[ \x{a0}]+`)

// document returns the root of the one YAML document in raw, or nil after reporting why there is none.
// Values stay as they were written: YAML's reading of 010 or 1:30 as numbers never applies.
func (r *reader) document(raw []byte, mayBeEmpty bool) *yaml.Node {
	start := policy.Position{File: r.path, Line: 1, Column: 1}
	if len(raw) > MaxPolicyBytes {
		r.Failf(start, "%v", tooLarge(MaxPolicyBytes))
		return nil
	}
	text, err := decodeText(raw)
	if err != nil {
		r.Failf(start, "%v", err)
		return nil
	}
	// Comments saved in a legacy encoding are harmless; in a value, the replacement character is refused.
	text = strings.ToValidUTF8(text, "\ufffd")
	if json.Valid([]byte(text)) {
		text = jsonAsYAML(text)
	} else if strings.Contains(text, noBreakSpace) {
		text = separatingSpaces.ReplaceAllStringFunc(text, strings.NewReplacer(noBreakSpace, " ").Replace)
	}
	// The parser needs hundreds of bytes for each item, however short, so count them first.
	if strings.Count(text, ",")+strings.Count(text, "- ") > maxListItems {
		r.Failf(start, "the file lists more than the limit of 1,000,000 entries: use port ranges and shorter prefixes")
		return nil
	}
	roots, err := loadDocuments(text)
	switch {
	case err != nil:
		r.syntaxMistake(text, err)
	case len(roots) == 0 && mayBeEmpty:
		r.Warnf(start, "the file is empty, so it adds nothing to the policy")
	case len(roots) == 0:
		r.Failf(start, "the file is empty: a policy needs `version: %d` and rules or profiles", Version)
	case len(roots) > 1:
		r.Failf(r.at(roots[1]), "a second YAML document starts here: remove the `---` line and merge the two")
	case r.expandedSize(roots[0], map[*yaml.Node]int{}) <= maxExpandedBytes:
		return roots[0]
	}
	return nil
}

// An escaped backslash is matched too, so that it is not taken for the start of an escape.
var surrogatePairs = regexp.MustCompile(`\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w`)

// jsonAsYAML rewrites the two things that JSON allows and YAML does not: tabs, and surrogate pairs.
func jsonAsYAML(text string) string {
	return surrogatePairs.ReplaceAllStringFunc(strings.ReplaceAll(text, "\t", " "), func(escape string) string {
		var character string
		if escape == `\\` || json.Unmarshal([]byte(`"`+escape+`"`), &character) != nil {
			return escape
		}
		return character
	})
}

// loadDocuments returns the first two documents that are not empty.
func loadDocuments(text string) ([]*yaml.Node, error) {
	var roots []*yaml.Node
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for len(roots) < 2 {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if len(document.Content) == 1 && !isNull(document.Content[0]) {
			roots = append(roots, document.Content[0])
		}
	}
	return roots, nil
}

var slashComment = regexp.MustCompile(`(?m)^\s*//`)

func (r *reader) syntaxMistake(text string, err error) {
	at, message := policy.Position{File: r.path, Line: 1, Column: 1}, err.Error()
	if cause, ok := errors.AsType[*yaml.LoadError](err); ok {
		at.Line, at.Column, message = max(cause.Mark.Line, 1), max(cause.Mark.Column, 1), cause.Message
		if cause.ContextMark.Line > 0 && cause.ContextMark.Line < at.Line {
			message += " (" + cause.ContextMsg + " at " + cause.ContextMark.String() + ")"
		}
	}
	line, number := "", 0
	for line = range strings.Lines(text) {
		if number++; number == at.Line {
			break
		}
	}
	fix := "check the indentation, brackets and quotes"
	switch {
	case strings.Contains(line[:len(line)-len(strings.TrimLeft(line, " \t"))], "\t"):
		fix = "indent with spaces, not tabs"
	case strings.HasPrefix(line, "```"):
		fix = "remove the ``` lines"
	case slashComment.MatchString(text):
		fix = "a comment starts with #, not with //"
	case strings.HasSuffix(trim(line), "::"):
		fix = "quote an address that ends in ::"
	case strings.Contains(line, "*"):
		fix = "define an anchor before its alias, and quote a value that starts with *"
	}
	r.Failf(at, "not valid YAML: %s: %s", message, fix)
}

// expandedSize measures n with its aliases expanded, without expanding them.
// It reports a cycle or an excess once, and then returns more than maxExpandedBytes.
func (r *reader) expandedSize(n *yaml.Node, anchors map[*yaml.Node]int) int {
	if n.Kind == yaml.AliasNode {
		size, closed := anchors[n.Alias]
		if !closed {
			r.Failf(r.at(n), "the alias *%s is inside its own anchor: write the value out", n.Value)
			return maxExpandedBytes + 1
		}
		return size
	}
	size := len(n.Value) + 1
	for _, child := range n.Content {
		if size += r.expandedSize(child, anchors); size > maxExpandedBytes {
			if r.Failures == 0 {
				r.Failf(r.at(child), "aliases expand the file beyond the limit of %d MiB: name a zone instead of repeating a list",
					maxExpandedBytes>>20)
			}
			return size
		}
	}
	if n.Anchor != "" {
		anchors[n] = size
	}
	return size
}
