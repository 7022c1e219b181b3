package config

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"portguard/internal/policy"
	"portguard/internal/wording"

	"go.yaml.in/yaml/v4"
)

// reader takes values out of one file's YAML nodes. After a mistake it goes on with a zero value.
// A nil node stands for a key that is absent.
type reader struct {
	policy.Findings
	path string
	// directories says where a file's relative paths start, if not beside it.
	directories map[string]string
	// prefixes counts the address entries read so far, those of zone files too.
	prefixes  int
	feedCount int
	files     namedFiles
	// nodePorts is what `nodeports` stands for, if the file says.
	nodePorts policy.PortRange
}

// word is a piece of the file's text and its place.
type word struct {
	text string
	at   policy.Position
}

// pair is one entry of a mapping.
type pair struct {
	key   word
	value *yaml.Node
}

func (r *reader) at(n *yaml.Node) policy.Position {
	return policy.Position{File: r.path, Line: n.Line, Column: n.Column}
}

func dereference(n *yaml.Node) *yaml.Node {
	if n != nil && n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return n == nil || n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// pairs returns a mapping's entries, then those that its merge keys add.
func (r *reader) pairs(n *yaml.Node, what string) []pair {
	if isNull(n) {
		return nil
	}
	if n.Kind != yaml.MappingNode {
		r.Failf(r.at(n), "%s must be a mapping: write `key: value` lines, with a space after each colon", what)
		return nil
	}
	var pairs, merged []pair
	lines := map[string]int{}
	for entry := range slices.Chunk(n.Content, 2) {
		key, value := dereference(entry[0]), dereference(entry[1])
		if key.Tag == "!!merge" {
			for _, source := range items(value) {
				merged = append(merged, r.pairs(source, "what `<<` merges")...)
			}
			continue
		}
		name, ok := r.scalar(key, "a key")
		if line, repeated := lines[name.text]; ok && repeated {
			r.Failf(name.at, "the key %s is repeated: merge it with the one on line %d", wording.Quote(name.text), line)
		} else if ok {
			lines[name.text] = key.Line
			pairs = append(pairs, pair{name, value})
		}
	}
	for _, p := range merged {
		if _, overridden := lines[p.key.text]; !overridden {
			lines[p.key.text] = p.key.at.Line
			pairs = append(pairs, p)
		}
	}
	return pairs
}

// fields returns a mapping's values by key. A misspelt key is reported and then read as the key
// that was meant, so that one slip does not also report that key as missing.
func (r *reader) fields(n *yaml.Node, what string, keys ...string) map[string]*yaml.Node {
	fields := map[string]*yaml.Node{}
	for _, p := range r.pairs(n, what) {
		if slices.Contains(keys, p.key.text) {
			fields[p.key.text] = p.value
			continue
		}
		if r.Exhausted() {
			break
		}
		r.Failf(p.key.at, "%s", wording.Unknown("key", p.key.text, keys))
		if meant := wording.Closest(p.key.text, keys); meant != "" && fields[meant] == nil {
			fields[meant] = p.value
		}
	}
	return fields
}

// items returns the items of a list, or the one value that stands in place of a list.
func items(n *yaml.Node) []*yaml.Node {
	switch {
	case isNull(n):
		return nil
	case n.Kind != yaml.SequenceNode:
		return []*yaml.Node{n}
	}
	list := make([]*yaml.Node, len(n.Content))
	for i, item := range n.Content {
		list[i] = dereference(item)
	}
	return list
}

// scalar returns a single value as it was written, trimmed.
func (r *reader) scalar(n *yaml.Node, what string) (word, bool) {
	switch {
	case n.Kind != yaml.ScalarNode:
		r.Failf(r.at(n), "%s must be a single value: quote it if it holds a bracket, or a colon and a space", what)
	case n.Style&yaml.TaggedStyle != 0 && !slices.Contains([]string{"!!str", "!!int", "!!bool"}, n.Tag):
		r.Failf(r.at(n), "YAML reads %s as a tag: quote a value that starts with !", wording.Quote(n.Tag))
	case strings.ContainsRune(n.Value, utf8.RuneError):
		r.Failf(r.at(n), "%s is not valid UTF-8: save the file as UTF-8", what)
	default:
		return word{trim(n.Value), r.at(n)}, true
	}
	return word{}, false
}

// text returns a single value that must not be empty.
func (r *reader) text(n *yaml.Node, what string) (word, bool) {
	w, ok := r.scalar(n, what)
	if ok && (w.text == "" || isNull(n)) {
		r.Failf(w.at, "%s has no value: give it one, or remove it", what)
		return word{}, false
	}
	return w, ok
}

// words returns the values of a list, each split at its commas. An item may itself be a list,
// so that an alias can stand among other items.
func (r *reader) words(n *yaml.Node, what string) []word {
	var words []word
	for _, item := range items(n) {
		if item.Kind == yaml.SequenceNode {
			words = append(words, r.words(item, what)...)
			continue
		}
		item = rejoinAddress(item)
		if _, ok := r.text(item, "an entry of "+what); !ok {
			continue
		}
		count := len(words)
		for text, offset := range listItems(item.Value) {
			at := r.at(item)
			if offset > 0 && item.Style&(yaml.LiteralStyle|yaml.FoldedStyle) == 0 {
				at.Column += offset
				if item.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0 {
					at.Column++
				}
			}
			words = append(words, word{text, at})
		}
		if len(words) == count {
			r.Failf(r.at(item), "an entry of %s holds only commas: give it a value, or remove it", what)
		}
	}
	return words
}

// rejoinAddress undoes YAML's reading of an unquoted "fd00::" as the key "fd00:" with no value.
func rejoinAddress(n *yaml.Node) *yaml.Node {
	if n.Kind != yaml.MappingNode || len(n.Content) != 2 || !isNull(n.Content[1]) || !strings.HasSuffix(n.Content[0].Value, ":") {
		return n
	}
	joined := *n.Content[0]
	joined.Value += ":"
	return &joined
}

// value reads a single value with parse, or returns otherwise if it is absent or wrong.
func value[T any](r *reader, n *yaml.Node, what string, otherwise T, parse func(string) (T, error)) T {
	if n == nil {
		return otherwise
	}
	w, ok := r.text(n, what)
	if !ok {
		return otherwise
	}
	parsed, err := parse(w.text)
	if err != nil {
		r.Failf(w.at, "%v", err)
		return otherwise
	}
	return parsed
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "yes", "on":
		return true, nil
	case "no", "off":
		return false, nil
	}
	choice, err := parseChoice("value", text, "true", "false")
	return choice == "true", err
}

// resolvePath makes a path in the file relative to the file's directory.
func (r *reader) resolvePath(path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(cmp.Or(r.directories[r.path], filepath.Dir(r.path)), path)
}

// isIdentifier reports whether name is fit to stand in a list or a URL's path.
func isIdentifier(name string) bool {
	for i, r := range name {
		if !unicode.IsLetter(r) && !unicode.IsDigit(r) && (i == 0 || !strings.ContainsRune("-_.", r)) {
			return false
		}
	}
	return name != "" && len(name) <= MaxNameBytes
}

const identifierRule = `use up to 63 letters, digits, "-", "_" and ".", starting with a letter or a digit`
