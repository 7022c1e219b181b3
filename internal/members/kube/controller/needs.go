package controller

import (
	"context"
	"log/slog"
	"time"

	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/members/kube/publication"
)

// lingerTime is how long a selector that has left the policy is still published: each node gets the new file in its own time.
const lingerTime = 10 * time.Minute

// policyFile says what has to be published.
type policyFile struct {
	files members.Supplier
	log   *slog.Logger

	last *members.File
	// good is what the last file without a mistake needed, and since is when that was first seen.
	good  kube.Needs
	since time.Time
}

// needs returns what the file needs, with the selectors that are published already for as long as a node may need them.
func (p *policyFile) needs(ctx context.Context, published publication.Selectors, now time.Time) kube.Needs {
	var in members.Inputs
	if p.files.Supply(ctx, &in); in.File != nil && in.File != p.last {
		if p.last = in.File; p.last.Err != nil {
			p.log.Warn("the policy cannot be read, so the selectors stay as they are", "error", p.last.Err)
		} else {
			p.good, p.since = kube.NeedsOf(p.last.Request.Policy), now
		}
	}
	needs := p.good
	needs.OwnNodeOnly = false // a node may have another file
	if p.last == nil || p.last.Err != nil || now.Sub(p.since) < lingerTime {
		needs.Selectors = needs.Union(published)
	}
	return needs
}
