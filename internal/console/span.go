package console

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"time"
)

const day = 24 * time.Hour

// Span is a flag that takes a length of time as Go spells it, with weeks and days too, or plain seconds.
type Span struct {
	Value *time.Duration
	// ForEver, if it is set, is the text that stands for no end.
	ForEver string
}

var spanParts = regexp.MustCompile(`^(?:([0-9.]+)w)?(?:([0-9.]+)d)?(?:([0-9.]+)|([0-9.][0-9.a-z]*))?$`)

// Type implements pflag.Value.
func (s Span) Type() string   { return "string" }
func (s Span) String() string { return SpanText(*s.Value) }

// Set implements pflag.Value.
func (s Span) Set(text string) error {
	const longest = 100 * 365 * day
	if text == s.ForEver && text != "" {
		*s.Value = 0
		return nil
	}
	parts := spanParts.FindStringSubmatch(text)
	seconds, valid := 0.0, parts != nil && (parts[3] == "" || parts[3] == text)
	for i, unit := range []time.Duration{7 * day, day, time.Second} {
		if valid && parts[i+1] != "" {
			count, err := strconv.ParseFloat(parts[i+1], 64)
			seconds, valid = seconds+count*unit.Seconds(), err == nil
		}
	}
	if valid && parts[4] != "" {
		rest, err := time.ParseDuration(parts[4])
		seconds, valid = seconds+rest.Seconds(), err == nil
	}
	if !valid || seconds < 1 || seconds > longest.Seconds() {
		return errors.New("write a time from 1s to 100 years, such as 600 (seconds), 90m, 12h, 7d or 2w")
	}
	*s.Value = time.Duration(seconds * float64(time.Second))
	return nil
}

// SpanText spells whole seconds as Span reads them.
func SpanText(d time.Duration) (text string) {
	for i, unit := range []time.Duration{day, time.Hour, time.Minute, time.Second} {
		if count := int64(d / unit); count > 0 {
			text += fmt.Sprintf("%d%c", count, "dhms"[i])
		}
		d %= unit
	}
	return text
}
