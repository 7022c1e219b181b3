package agent

import (
	"fmt"
	"os"
	"strings"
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

func TestTheUnitsAllowAsLongAsAPassMayTake(t *testing.T) {
	for _, unit := range []string{"portguard.service", "portguard-restore.service"} {
		text, err := os.ReadFile("../../deploy/systemd/" + unit)
		if want := fmt.Sprintf("\nTimeoutStartSec=%.0fmin\n", stuckTime.Minutes()); !strings.Contains(string(text), want) {
			t.Errorf("%s lacks %q (%v)", unit, want, err)
		}
	}
}
