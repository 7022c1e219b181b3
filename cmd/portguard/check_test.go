package main

import (
	"regexp"
	"strings"
	"testing"

	"portguard/internal/console"
	"portguard/internal/policy/policytest"
	"portguard/internal/state"
)

func TestCheckPrintsTheHintAndNoWarning(t *testing.T) {
	rs := policytest.CompileKeys(t, "kubernetes: true\nprofiles: kubernetes", policytest.KnownCluster())
	var out strings.Builder
	a, revision := &app{stdout: &console.Printer{Out: &out}}, &state.Revision{Ruleset: rs}
	result := newCheckResult(revision)
	a.printCheck(revision, result)
	if !regexp.MustCompile(`(?m)^Hint: .*nodes: \["10.0.0.0/24"`).MatchString(out.String()) || len(result.Warnings)+len(result.Waiting) > 0 {
		t.Errorf("got %+v, printed as:\n%s", result, &out)
	}
}
