package state

import "portguard/internal/policy"

// Unanswered holds the missing answers that make no rule audit, and yet leave a way in.
type Unanswered struct {
	// BlockFeeds names, by key, the feeds of `block` of which there is no copy.
	BlockFeeds map[string]string `json:"blockFeeds,omitempty"`
	// LoadBalancers is set if the Services' addresses are wanted and not known.
	LoadBalancers bool `json:"loadBalancers,omitempty"`
}

// IsZero reports whether no answer is missing.
func (u Unanswered) IsZero() bool { return len(u.BlockFeeds) == 0 && !u.LoadBalancers }

func unansweredIn(p *policy.Policy, facts policy.Facts, rs *policy.Ruleset) (u Unanswered) {
	if rs.Mode != policy.Enforce {
		return u
	}
	if u.LoadBalancers = p.LoadBalancers && !facts.LoadBalancersKnown; rs.Block == nil {
		return u
	}
	for _, i := range rs.Block.IPSets {
		zone := p.Zones[rs.IPSets[i].Zone]
		if zone == nil {
			continue
		}
		for _, feed := range zone.Feeds {
			if facts.Feeds[feed.Key()] != nil {
				continue
			}
			if u.BlockFeeds == nil {
				u.BlockFeeds = map[string]string{}
			}
			u.BlockFeeds[feed.Key()] = feed.String()
		}
	}
	return u
}
