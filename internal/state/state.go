// Package state keeps what must outlast a process: the last good policy, the trial, and the right to change them.
package state

import (
	"time"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// State is all that is stored. What it points to is immutable, and each part may be nil.
type State struct {
	// Good is the policy that was last enforced for good, which a boot restores.
	Good        *Revision
	Trial       *Trial
	Unconfirmed *Unconfirmed
}

// Revision is a request, resolved for this node: it can be enforced again with no file, no API and no compiler.
type Revision struct {
	config.Request
	Facts policy.Facts `json:"facts"`
	// Digest is what the kernel shows while it holds the Ruleset. It is empty for a policy that is disabled.
	Digest string `json:"digest"`
	// Applied is when a command asked for it. It is zero if the daemon found it in its file.
	Applied time.Time `json:"applied,omitzero"`
	// Unanswered is what the Facts lacked, and for want of which the Ruleset drops less.
	Unanswered Unanswered `json:"unanswered,omitzero"`
	// Ruleset has no Zones while the request has no Policy.
	Ruleset *policy.Ruleset `json:"-"`

	// savedDigest differs from Digest for a record with no ruleset whose text has come to mean something else.
	savedDigest string
}

// Resolve compiles a request. It keeps only the facts that the policy takes.
func Resolve(request *config.Request, facts policy.Facts) (*Revision, error) {
	facts = facts.For(request.Policy)
	ruleset, err := policy.Compile(request.Policy, facts)
	if err != nil {
		return nil, err
	}
	revision := &Revision{Request: *request, Facts: facts, Ruleset: ruleset}
	if !revision.Disabled() {
		revision.Digest, revision.Unanswered = ruleset.Digest(), unansweredIn(request.Policy, facts, ruleset)
	}
	return revision, nil
}

// Disabled reports whether the policy asks for no guard at all.
func (r *Revision) Disabled() bool { return r.Ruleset.Mode == policy.Disabled }

// HasDigest reports whether a kernel that shows the digest holds this policy, as any release compiled it.
func (r *Revision) HasDigest(digest string) bool {
	return digest != "" && (digest == r.Digest || digest == r.savedDigest)
}

// Parsed returns the revision with its Policy and, if its text still compiles to the same ruleset, its Zones.
func (r *Revision) Parsed() (*Revision, error) {
	if r.Policy != nil {
		return r, nil
	}
	request, err := r.Reparse(config.Overrides{})
	if err != nil {
		return nil, err
	}
	parsed := *r
	parsed.Policy = request.Policy
	if again, err := Resolve(request, r.Facts); err == nil && again.Digest == r.Digest {
		parsed.Ruleset = again.Ruleset
	}
	return &parsed, nil
}
