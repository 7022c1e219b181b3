package config

import (
	"cmp"
	"regexp"
	"strings"

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

// List is a parsed zone file, or a list that was fetched.
type List struct {
	policy.Findings
	Members addrset.Set
	Entries int
	// TooWide holds the entries that were left out of a fetched list.
	TooWide []string

	path string
	// feed is nil for a zone file.
	feed    *policy.Feed
	builder addrset.Builder
}

// ParseFetched reads a list that somebody else publishes, and so leaves out any entry that is too wide.
func ParseFetched(name string, raw []byte, feed policy.Feed) *List {
	l := &List{path: name, feed: &feed}
	l.parse(raw, feed.Query)
	return l
}

func (l *List) parse(raw []byte, query string) {
	start := policy.Position{File: l.path, Line: 1, Column: 1}
	whole, err := decodeText(raw)
	switch text := trim(whole); {
	case err != nil:
		l.Failf(start, "%v", err)
	case strings.HasPrefix(text, "<"):
		l.Failf(start, "this is a web page or XML, not a list of addresses")
	case strings.HasPrefix(text, "{") || strings.HasPrefix(text, "["):
		l.parseJSON(text, query)
	default:
		l.parseLines(whole)
	}
	l.Members, l.builder = l.builder.Set(), addrset.Builder{}
}

// add takes one entry, and reports whether there is any use in reading on.
func (l *List) add(w word) bool {
	if l.Entries++; l.Entries > MaxPrefixes {
		return false
	}
	if l.feed != nil {
		if entry, err := parseEntry(w.text); err == nil && (entry.widerThan(l.feed.Widest()) || entry.looksCutShort()) {
			l.TooWide = append(l.TooWide, w.text)
			return true
		}
	}
	addAddress(&l.Findings, &l.builder, w)
	return !l.Exhausted()
}

var (
	// addressStart tells an address, even a mistyped one, from other text, such as a date, a time or a MAC address.
	addressStart = regexp.MustCompile(`^(\d{1,3}\.\d{1,3}\.\d{1,3}(\D|$)|[[:xdigit:]:]*::|([[:xdigit:]]+:){6})`)
	netmask      = regexp.MustCompile(`^255\.\d+\.\d+\.\d+$`)
	// A semicolon starts a comment only after a space: spreadsheets put it between fields.
	comment = regexp.MustCompile(`#|(^|\s);`)
	// openCell matches a row of CSV whose last cell goes on in the next line.
	openCell = regexp.MustCompile(`^([^"#]|"[^"]*")*[,;\t]"([^"]|"")*$`)
	// Spaces separate entries, unless they stand around the slash of a CIDR or the dash of a range.
	token = regexp.MustCompile(`[^\s\p{Z},;"\x{feff}\x{200b}]+?(?:[\s\p{Z}]*[/\-\x{2013}][\s\p{Z}]*[[:xdigit:]:.]+)?(?:[\s\p{Z},;"\x{feff}\x{200b}]|$)`)
)

// parseLines reads the entries with which each line starts. What follows them is a note, or other columns.
func (l *List) parseLines(text string) {
	l.builder = builderFor(text)
	at := policy.Position{File: l.path}
	const mostHeadings = 5 // A spreadsheet may have a title above its header.
	var header word
	headings := 0
	var quoted policy.Position // where the cell starts that has not ended yet
	for line := range strings.Lines(text) {
		at.Line++
		if quoted.Line > 0 {
			if strings.Count(line, `"`)%2 == 1 {
				quoted.Line = 0
			}
			continue
		}
		words := wordsOf(line, at)
		switch {
		case len(words) == 0:
			continue
		case l.Entries == 0 && headings < mostHeadings && isHeading(words[0].text) && !holdsAddress(words):
			header, headings = cmp.Or(header, words[0]), headings+1
		case !l.addLine(words, header.text != ""):
			return
		}
		if header.text != "" && strings.Count(line, `"`)%2 == 1 && openCell.MatchString(line) {
			quoted = words[0].at
		}
	}
	if quoted.Line > 0 {
		l.Failf(quoted, "a quoted cell in this row never ends: close it with a quote")
	} else if l.Entries == 0 && l.Failures == 0 && header.text != "" {
		l.Failf(header.at, "there is no address below %s: list some, or start that line with #", wording.Quote(header.text))
	}
}

func wordsOf(line string, at policy.Position) (words []word) {
	// Nearly every line of a large list is one bare entry.
	if entry := strings.TrimSuffix(line, "\n"); entry != "" && strings.Trim(entry, "0123456789abcdefABCDEF.:/") == "" {
		at.Column = 1
		return []word{{entry, at}}
	}
	if start := comment.FindStringIndex(line); start != nil {
		line = line[:start[0]]
	}
	for _, span := range token.FindAllStringIndex(line, -1) {
		at.Column = span[0] + 1
		words = append(words, word{strings.TrimRight(trim(line[span[0]:span[1]]), `,;"`), at})
	}
	return words
}

// isHeading is false for a host name, which must not be passed over in silence.
func isHeading(text string) bool { return startsWithLetter(text) && !strings.ContainsAny(text, ".:") }

func holdsAddress(words []word) bool {
	for _, w := range words {
		if addressStart.MatchString(w.text) {
			return true
		}
	}
	return false
}

func (l *List) addLine(words []word, hasHeader bool) bool {
	for i, w := range words {
		switch {
		case i == 0 && len(words) > 1 && !addressStart.MatchString(w.text) && !looksLikeAddress(w.text) && holdsAddress(words):
			l.Failf(w.at, "the line starts with %s: put the addresses first, as in a table's first column", wording.Quote(w.text))
			return !l.Exhausted()
		case i > 0 && netmask.MatchString(w.text):
			l.Failf(w.at, "%s is a netmask: write a prefix length, as in 192.0.2.0/24", w.text)
		case i > 0 && !addressStart.MatchString(w.text):
			if !hasHeader && l.WantsWarnings() && holdsAddress(words[i:]) {
				l.Warnf(w.at, "what follows %s is taken for a note, though it holds an address: give that a line of its own, or start the note with #",
					wording.Quote(words[i-1].text))
			}
			return true
		case !l.add(w):
			return false
		}
	}
	return !l.Exhausted()
}

// builderFor makes room for the file's entries at once: growing would leave garbage of several times their size.
func builderFor(text string) addrset.Builder {
	var lines [len(addrset.Families)]int
	for line := range strings.Lines(text) {
		switch i := strings.IndexAny(line, ":.#"); line[max(i, 0)] {
		case ':':
			lines[addrset.IPv6]++
		case '.':
			lines[addrset.IPv4]++
		}
	}
	var b addrset.Builder
	for _, family := range addrset.Families {
		b.Grow(family, min(lines[family], MaxPrefixes))
	}
	return b
}

// looksCutShort picks what is left of 192.0.2.1/32 when an answer of no stated length ends a byte early.
func (e addressEntry) looksCutShort() bool {
	return e.prefix != e.prefix.Masked() && e.widerThan(policy.Feed{}.Widest())
}

// widerThan reports whether the entry has more addresses than a prefix of its family's length.
func (e addressEntry) widerThan(ipv4Bits, ipv6Bits int) bool {
	first, family := addrset.Number(cmp.Or(e.first, e.prefix.Addr()))
	bits := [...]int{addrset.IPv4: ipv4Bits, addrset.IPv6: ipv6Bits}[family]
	if e.prefix.IsValid() {
		return e.prefix.Bits() < bits
	}
	last, _ := addrset.Number(e.last)
	size := last.Minus(first)
	if family == addrset.IPv4 {
		return size.Lo>>(32-bits) > 0
	}
	return size.Hi>>(64-bits) > 0
}
