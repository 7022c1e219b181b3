package wording

import "testing"

func TestEscape(t *testing.T) {
	for text, want := range map[string]string{
		`büro "a" \ 🔒`:           `büro "a" \ 🔒`,
		"a\x1b[2J\n\t\r":         `a\x1b[2J\n\t\r`,
		"\u009b\x9b\u202e\ufffd": `\u009b\x9b\u202e` + "\ufffd",
	} {
		if got := Escape(text); got != want || Escape(got) != got {
			t.Errorf("%q gave %s, want %s", text, got, want)
		}
	}
}
