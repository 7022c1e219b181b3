package agent

import (
	"testing"
	"time"
)

func TestOnlyAPassThatIsStuckFailsTheWatchdog(t *testing.T) {
	var d daemon
	if err := d.live(); err != nil {
		t.Errorf("between passes: %v", err)
	}
	for busy, stuck := range map[time.Duration]bool{time.Second: false, 2 * stuckTime: true} {
		since := time.Now().Add(-busy)
		if d.busySince.Store(&since); (d.live() != nil) != stuck {
			t.Errorf("after %s: %v", busy, d.live())
		}
	}
}
