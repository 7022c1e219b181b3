// Package policytest compiles policies for other packages' tests.
package policytest

import (
	"testing"

	"portguard/internal/policy"
)

// Compile returns the Ruleset of a policy's text, without Kubernetes facts. A mistake ends the test.
func Compile(t testing.TB, text string) *policy.Ruleset {
	t.Helper()
	parsed, err := policy.Parse("test.yaml", []byte(text), nil)
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, text)
	}
	rs, err := policy.Compile(parsed, policy.Facts{})
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, text)
	}
	return rs
}
