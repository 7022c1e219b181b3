package bootunit

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"portguard/internal/state"
)

// MaxAbsence is the uptime with no pod after which the unit restores nothing:
// a node that missed the uninstall must not enforce old members for ever.
const MaxAbsence = 7 * 24 * time.Hour

// absence is the uptime for which no pod has run, summed over boots. The pod resets it, and the units add to it.
// It is not read off the clock, so a node that was switched off for a month still boots guarded.
type absence struct {
	Length time.Duration `json:"length"`
	Until  state.Instant `json:"until"`
}

func absencePath(stateDir string) string { return filepath.Join(folderIn(stateDir), "absence.json") }

// readAbsence takes a lost or damaged record for no absence, which keeps the ports closed.
func readAbsence(stateDir string) (a absence) {
	if text, err := os.ReadFile(absencePath(stateDir)); err != nil || json.Unmarshal(text, &a) != nil {
		return absence{}
	}
	return a
}

func (a absence) write(stateDir string) error {
	text, err := json.Marshal(a)
	if err != nil {
		return err
	}
	return renameio.WriteFile(absencePath(stateDir), text, 0o600, renameio.WithTempDir(folderIn(stateDir)))
}

// Count adds the uptime since the last count, or since boot.
func Count(stateDir string, now state.Instant) error {
	a := readAbsence(stateDir)
	if a == (absence{}) {
		a.Until = now
	} else if a.Until.Boot != now.Boot {
		a.Until.Uptime = 0
	}
	return absence{Length: a.Length + max(0, now.Uptime-a.Until.Uptime), Until: now}.write(stateDir)
}

// Abandoned reports whether no pod has run for MaxAbsence.
func Abandoned(stateDir string) bool { return readAbsence(stateDir).Length >= MaxAbsence }
