package agent

import (
	"net/netip"
	"time"

	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

const minRetry, maxRetry = 250 * time.Millisecond, 30 * time.Second

// longer returns the delay that follows another.
func longer(delay time.Duration) time.Duration { return min(max(2*delay, minRetry), maxRetry) }

// attempt is a request that the kernel does not hold yet.
type attempt struct {
	policy *policy.Policy
	facts  policy.Facts
	// revision is nil if the request does not compile with those facts.
	revision *state.Revision
	// err says why the kernel does not hold it.
	err, compileErr error
	delay           time.Duration
	retryAt         state.Instant
	sshPeers        []netip.Addr
}

// resolve compiles a request, unless it already has with the same facts. A new request is not kept waiting by an old failure.
func (a *attempt) resolve(request *config.Request, facts policy.Facts, applied time.Time) *state.Revision {
	facts = facts.For(request.Policy)
	if isNew := a.policy != request.Policy; isNew || !members.SameFacts(a.facts, facts) {
		if isNew {
			*a = attempt{policy: request.Policy}
		}
		a.facts = facts
		if a.revision, a.compileErr = state.Resolve(request, facts); a.revision != nil {
			a.revision.Applied = applied
		}
	}
	if a.compileErr != nil {
		a.err = a.compileErr
	}
	return a.revision
}
