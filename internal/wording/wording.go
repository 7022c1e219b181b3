// Package wording holds the phrases that messages share.
package wording

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
)

// Quote makes a user's text safe and short enough for a message.
func Quote(text string) string {
	const longest = 100
	if len(text) > longest {
		return strconv.Quote(strings.ToValidUTF8(text[:longest], "")) + "..."
	}
	return strconv.Quote(text)
}

// Unknown words the mistake of a name that is not among the known ones.
func Unknown(what, name string, known []string) string {
	if guess := Closest(name, known); guess != "" {
		return fmt.Sprintf("unknown %s %s: did you mean %q?", what, Quote(name), guess)
	}
	return fmt.Sprintf("unknown %s %s: use %s", what, Quote(name), Enumerate(known, "or"))
}

// Closest returns the known name of which name is most likely a misspelling, or "".
func Closest(name string, known []string) string {
	const longest = 128 // comparing takes time, and no known name is near so long
	if name == "" || len(name) > longest {
		return ""
	}
	name = strings.ToLower(name)
	best, bestDistance := "", min(len(name)/2, 3)+1
	for _, candidate := range known {
		lower := strings.ToLower(candidate)
		distance := levenshtein.ComputeDistance(name, lower)
		if len(name) >= 3 && (strings.HasPrefix(lower, name) || strings.HasPrefix(name, lower)) {
			distance = min(distance, 1)
		}
		if distance < bestDistance {
			best, bestDistance = candidate, distance
		}
	}
	return best
}

// Enumerate joins items as a sentence does, and cuts a long list short.
func Enumerate(items []string, conjunction string) string {
	const most = 16
	switch last := len(items) - 1; {
	case last <= 0:
		return strings.Join(items, "")
	case last > most:
		return fmt.Sprintf("%s %s %d more", strings.Join(items[:most], ", "), conjunction, len(items)-most)
	default:
		return strings.Join(items[:last], ", ") + " " + conjunction + " " + items[last]
	}
}

// Abridge lists the first few of total items, or returns none if there are none.
func Abridge(items []string, total, most int, none string) string {
	if total > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), total-most)
	}
	return cmp.Or(strings.Join(items, ", "), none)
}

// Strings spells each value. The list is never nil.
func Strings[T fmt.Stringer](values []T) []string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = value.String()
	}
	return texts
}

// Escape spells as Go does each character that could break a line or steer a terminal.
func Escape(text string) string {
	var escaped strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if character := text[:size]; strconv.IsPrint(r) && utf8.ValidString(character) {
			escaped.WriteString(character)
		} else {
			escaped.WriteString(strings.Trim(strconv.Quote(character), `"`))
		}
		text = text[size:]
	}
	return escaped.String()
}

// Plural counts things whose plural ends in "s".
func Plural[N int | uint64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
