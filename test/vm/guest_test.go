//go:build vm

package vm

import (
	"encoding/json"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
)

// guest is a machine that runs scripts as root.
type guest interface {
	Run(t testing.TB, script string) string
}

// status is what `portguard status -o json` prints.
type status struct {
	Ready, InSync bool
	Trial         *struct{}
	loader.Status
}

func readStatus(t *testing.T, g guest) (s status) {
	t.Helper()
	// Exit status 1 only means "not ready".
	out := g.Run(t, "portguard status -o json 2>/dev/null || [ $? = 1 ]")
	labtest.Check(t, json.Unmarshal([]byte(out), &s))
	return s
}

func (s status) on(name string) loader.InterfaceStatus {
	for _, link := range s.Interfaces {
		if link.Name == name {
			return link
		}
	}
	return loader.InterfaceStatus{}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// steps runs steps that build on each other, and stops at the first that fails.
func steps(t *testing.T, list []step) {
	for _, s := range list {
		if !t.Run(s.name, s.run) {
			t.FailNow()
		}
	}
}

type step struct {
	name string
	run  func(*testing.T)
}
