package controller

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

// lingerTime is how long a selector that has left the policy is still published: each node gets the new file in its own time.
const lingerTime = 10 * time.Minute

// policies says what has to be published, for the file and for the NodeGuardPolicies.
type policies struct {
	file, rollouts members.Supplier
	log            *slog.Logger

	last *members.File
	// fromFile is the last without a mistake.
	fromFile []*policy.Policy
	all      []*policy.Policy
	// good is what all of them need, and since is when that was first seen.
	good  kube.Needs
	since time.Time
}

// needs returns what they need, with the selectors that are published already for as long as a node may need them.
func (p *policies) needs(ctx context.Context, published publication.Selectors, now time.Time) kube.Needs {
	var in members.Inputs
	if p.file.Supply(ctx, &in); in.File != nil && in.File != p.last {
		if p.last = in.File; p.last.Err != nil {
			p.log.Warn("the policy cannot be read, so the selectors stay as they are", "error", p.last.Err)
		} else {
			p.fromFile = []*policy.Policy{p.last.Request.Policy}
		}
	}
	in.Policies = slices.Clone(p.fromFile)
	if p.rollouts.Supply(ctx, &in); !slices.Equal(in.Policies, p.all) {
		p.all, p.good, p.since = in.Policies, kube.NeedsOf(in.Policies...), now
	}
	needs := p.good
	needs.OwnNodeOnly = false // a node may have another file
	if p.last == nil || p.last.Err != nil || now.Sub(p.since) < lingerTime {
		needs.Selectors = needs.Union(published)
	}
	return needs
}
