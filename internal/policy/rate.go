package policy

import (
	"fmt"
	"time"
)

// Bounds on rate limits, on which the layers rely.
const (
	MaxRate = 1_000_000
	// MaxRatedSources is the number of sources that a layer remembers before it forgets the oldest.
	MaxRatedSources = 65_536
)

// RateUnits holds what a Rate may be counted by.
var RateUnits = map[string]time.Duration{"second": time.Second, "minute": time.Minute, "hour": time.Hour}

// Rate bounds the new TCP connections, or the packets of other protocols, of each allowed source (a /64 for IPv6),
// with a burst of Count. The zero value bounds nothing.
type Rate struct {
	Count uint32
	Per   time.Duration
}

// String spells the rate as a policy file does, or is empty.
func (r Rate) String() string {
	for name, unit := range RateUnits {
		if unit == r.Per {
			return fmt.Sprintf("%d/%s", r.Count, name)
		}
	}
	return ""
}
