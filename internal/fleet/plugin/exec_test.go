package plugin

import (
	"errors"
	"strings"
	"testing"

	"portguard/internal/console"
)

func TestProgressIsForATerminalAndLeavesNoTrace(t *testing.T) {
	const last = "1 of 2 nodes have answered, and 1 will not"
	for terminal, want := range map[bool]string{
		false: "",
		true:  "\r0 of 2 nodes have answered\r1 of 2 nodes have answered\r" + last + "\r" + strings.Repeat(" ", len(last)) + "\r",
	} {
		var out strings.Builder
		a := &app{parallel: 1, stderr: &console.Printer{Out: &out, Terminal: terminal}}
		askAll(a, &cluster{chosen: []*node{{}, {down: true}}}, func(n *node) (_ int, err error) {
			if n.down {
				err = errors.New("down")
			}
			return 0, err
		}, func(*node, int, error) {})
		if out.String() != want {
			t.Errorf("got %q, want %q", &out, want)
		}
	}
}
