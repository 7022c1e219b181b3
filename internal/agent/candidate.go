package agent

import (
	"cmp"
	"time"

	"portguard/internal/policy"
)

const minRetry, maxRetry = 250 * time.Millisecond, 30 * time.Second

// backoff spaces out attempts that fail. The zero value is due.
type backoff struct {
	delay time.Duration
	next  time.Time
}

func (b *backoff) fail() {
	b.delay = min(max(2*b.delay, minRetry), maxRetry)
	b.next = time.Now().Add(b.delay)
}

func (b *backoff) due() bool { return !time.Now().Before(b.next) }

// candidate is a policy that the daemon may enforce.
type candidate struct {
	// latest is compiled with the newest facts that it can be.
	latest *Loaded
	// proven is the last version that the kernel accepted, or nil.
	proven *Loaded
	// factsSeen numbers the facts that were last offered, and factsErr says why they did not compile.
	factsSeen int
	factsErr  error
	// failure says why latest is not proven.
	failure error
	retry   backoff
	born    time.Time
}

func newCandidate(loaded *Loaded) *candidate {
	return &candidate{latest: loaded, factsSeen: -1, born: time.Now()}
}

// offer compiles the policy again if the facts are new.
func (c *candidate) offer(facts policy.Facts, number int) {
	if c.factsSeen == number {
		return
	}
	next, err := c.latest.WithFacts(facts)
	c.factsSeen, c.factsErr = number, err
	if err == nil {
		c.latest = next
	}
}

// problem says why the kernel does not hold the latest version, or is nil if nothing is known to be wrong.
func (c *candidate) problem() error { return cmp.Or(c.factsErr, c.failure) }
