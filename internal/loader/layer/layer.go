// Package layer is what the fast path and the fallback have in common.
// Every call acts on the network namespace of the calling thread.
package layer

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// ErrUnavailable marks a layer that this kernel or these privileges cannot give at all,
// as opposed to a change that failed. The wrapping error names the cause and the way out.
var ErrUnavailable = errors.New("not available")

// Want is what a layer should hold.
type Want struct {
	Ruleset *policy.Ruleset
	Host    *host.Snapshot
	// FastPathAudits lists, sorted, the indexes of the interfaces on which the fast path counts
	// audited packets. The fallback counts them everywhere else, so that each is counted once.
	FastPathAudits []int
	// Flows holds flows that this side opened from a guarded port to a non-member, and that a layer may not
	// have recorded. The layer adds them to its record, even if nothing else differs. An idle pass has none.
	Flows []host.Flow
}

// BanChange is a change to the bans that a layer holds. Networks that are banned at one time never overlap,
// but a single address may lie in one.
type BanChange struct {
	// Lift goes first. Lifting what is not banned is no error.
	Lift []netip.Prefix
	// Set adds bans, or gives them a new end.
	Set []policy.Ban
	// Flows holds flows that this side opened to those who are now banned, as Want.Flows does.
	Flows []host.Flow
}

// Bans is the part of a layer that holds bans. They outlast changes of policy, and the kernel ends each by itself.
// A layer that holds no policy holds no bans, and ignores a change.
type Bans interface {
	// ChangeBans rebuilds nothing, and its cost grows with neither the zones nor the other bans.
	ChangeBans(BanChange) error
	// Bans returns those that have not ended, to within a second.
	Bans() ([]policy.Ban, error)
}

// Reading is what a layer found in the kernel.
type Reading struct {
	// Present is set if the kernel holds anything of this layer.
	Present bool
	// Digest is that of the Ruleset that the layer was last given.
	Digest string
	// Drift says how the kernel differs from what is wanted. It is empty if it does not.
	Drift []string
	// HoldsBans is set if the layer has been given a ban since its tables were made. It may have ended.
	HoldsBans bool
}

// Count is the packets that a rule has dropped and audited.
type Count struct {
	Dropped uint64 `json:"dropped"`
	Audited uint64 `json:"audited"`
}

// Event is one dropped or audited packet.
type Event struct {
	Time time.Time
	// Layer is "tc", "xdp" or "nftables".
	Layer               string
	Rule                policy.RuleID
	Action              policy.Action
	InterfaceIndex      int
	Protocol            policy.Protocol
	Source, Destination netip.AddrPort
}

// AuditedSource sums up the audited packets of one source under one rule.
type AuditedSource struct {
	Rule        policy.RuleID
	Source      netip.Addr
	Packets     uint64
	First, Last time.Time
}

// Layer is the part of a layer that the loader treats alike. It is safe for concurrent use.
type Layer interface {
	Bans
	// Inspect reads the kernel back and compares it with want, whose Ruleset may be nil.
	// It changes nothing, and its cost does not grow with the zones.
	Inspect(want Want) (Reading, error)
	// Remove takes away all that the layer put in the kernel. Finding nothing is no error.
	Remove() error
	// Counts returns each rule's counters, which last for as long as the rule keeps its name.
	Counts() (map[policy.RuleID]Count, error)
	// AuditedSources returns the sources that were audited, from a table of bounded size in the kernel.
	AuditedSources() ([]AuditedSource, error)
	// Events follows a rate-limited sample of packets until ctx ends, and then closes the channel.
	// Several processes can follow at once, and following goes on when the layer is replaced.
	Events(ctx context.Context) (<-chan Event, error)
}
