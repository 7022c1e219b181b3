package console

import (
	"testing"
	"time"
)

func TestSpans(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"600": 10 * time.Minute, "90m": 90 * time.Minute, "1.5d": 36 * time.Hour, "2w1d3h": 15*day + 3*time.Hour,
		"": 0, "0": 0, "-1": 0, "500ms": 0, "1d5": 0, "1y": 0, "99999w": 0, "1..2d": 0,
	} {
		var got time.Duration
		if err := (Span{Value: &got}).Set(text); got != want || (err != nil) != (want == 0) {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func FuzzSpan(f *testing.F) {
	f.Add("2w1d3h0.5s")
	f.Fuzz(func(t *testing.T, text string) {
		var first, second time.Duration
		if (Span{Value: &first}).Set(text) != nil {
			return
		}
		if err := (Span{Value: &second}).Set(SpanText(first)); err != nil || (first-second).Abs() > time.Second {
			t.Errorf("%q is %v, and spelled again %v (%v)", text, first, second, err)
		}
	})
}
